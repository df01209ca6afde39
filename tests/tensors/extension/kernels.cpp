// Takes addresses as a C++ extension does. Torch's binding headers would take ten times as long to compile.
#include <Python.h>
#include <c10/core/TensorImpl.h>

namespace {

template <typename Body>
double reporting_errors(Body body) {
  try {
    return body();
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
    return 0;
  }
}

}  // namespace

extern "C" double last(c10::TensorImpl* tensor) {
  return reporting_errors([&] { return static_cast<const float*>(tensor->data())[tensor->numel() - 1]; });
}

extern "C" double halve_last(c10::TensorImpl* tensor) {
  return reporting_errors([&] { return static_cast<float*>(tensor->mutable_data())[tensor->numel() - 1] /= 2; });
}
