// The Python face of the extension. offloadctl/_native.pyi documents it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <system_error>
#include <tuple>

#include "alignment.h"
#include "cuda/device.h"
#include "disk/engine.h"
#include "disk/file_space.h"
#include "kernels/adam.h"
#include "kernels/checked_copy.h"
#include "kernels/checksum.h"
#include "kernels/compute_threads.h"
#include "memory/heap.h"
#include "memory/page_dropper.h"
#include "memory/slab.h"
#include "memory/storage_seal.h"
#include "process_local.h"
#include "python_gil.h"

namespace py = pybind11;
using namespace py::literals;

namespace offloadctl {
namespace {

using WithoutGil = py::call_guard<GilReleased>;

// OSError(errno, text) picks the matching subclass, such as PermissionError.
void translate_os_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code().value(), error.what()).ptr());
  }
}

// Converts tuples of `Fields` to `Record`s. A malformed one is a ValueError like any other bad one.
template <typename Record, typename... Fields>
std::vector<Record> to_records(const py::iterable& tuples, const char* expected) {
  std::vector<Record> records;
  for (const py::handle item : tuples) {
    try {
      records.push_back(std::apply([](auto... fields) { return Record{std::move(fields)...}; },
                                   item.cast<std::tuple<Fields...>>()));
    } catch (const py::cast_error&) {
      throw py::value_error(std::string("expected ") + expected + ", not " + std::string(py::repr(item)));
    }
  }
  return records;
}

uint64_t checksum_buffer(const py::buffer& buffer) {
  const py::buffer_info info = buffer.request();
  if (!PyBuffer_IsContiguous(info.view(), 'C')) throw py::value_error("the buffer must be contiguous");
  const GilReleased released;
  return checksum(static_cast<const uint8_t*>(info.ptr), info.view()->len);
}

std::vector<uint64_t> copy_ranges(const py::iterable& tuples, size_t threads) {
  const auto copies = to_records<Copy, uintptr_t, uintptr_t, size_t>(tuples, "(target, source, nbytes)");
  const GilReleased released;
  return copy_with_checksums(copies, threads);
}

void bind_host_memory(py::module_& module) {
  py::class_<Slab, std::shared_ptr<Slab>>(module, "Slab", py::buffer_protocol())
      .def_static("borrow", [](uintptr_t address, int64_t nbytes) { return std::make_shared<Slab>(address, nbytes); })
      .def_buffer([](Slab& slab) { return py::buffer_info(slab.data(), py::ssize_t(slab.nbytes())); })
      .def_property_readonly("address", [](Slab& slab) { return reinterpret_cast<uintptr_t>(slab.data()); })
      .def_property_readonly("nbytes", &Slab::nbytes)
      .def_property_readonly("pinned", &Slab::pinned);

  py::class_<SlabPool>(module, "SlabPool")
      .def(py::init<>())
      .def("take", &SlabPool::take, "nbytes"_a)
      .def_property_readonly("mapped_bytes", &SlabPool::mapped_bytes);

  // An owner is let go only after the destructor, so not even an interrupt frees pages that are yet to be dropped.
  using Dropper = ProcessLocal<PageDropper>;
  py::class_<Dropper>(module, "PageDropper")
      .def(py::init([] { return std::make_unique<Dropper>(new PageDropper); }))
      .def("drop", [](Dropper& self, py::handle, uintptr_t address, uintptr_t nbytes) { self->drop(address, nbytes); },
           "owner"_a, "address"_a, "nbytes"_a, py::keep_alive<1, 2>())
      .def("finish", [](Dropper& self) { self->finish(); }, WithoutGil());

  module.def("checksum", checksum_buffer, "buffer"_a);
  module.def("copy_with_checksums", copy_ranges, "copies"_a, "threads"_a);
  module.def("trim_heap", trim_heap, WithoutGil());
  module.def("heap_used_bytes", heap_used_bytes, WithoutGil());
  module.def("advise_pages", advise_pages, "address"_a, "nbytes"_a, "advice"_a, WithoutGil());
  module.def("set_malloc_thresholds", set_malloc_thresholds, "mmap_bytes"_a, "trim_bytes"_a);
}

// Holds a weak reference to its storage. A destructor in Python could be interrupted before it lifts the seal.
class OwnedSeal : public StorageSeal {
 public:
  OwnedSeal(uintptr_t storage, const StorageLayout& layout, py::object release)
      : StorageSeal(storage, layout), release_(std::move(release)) {}
  OwnedSeal(const OwnedSeal&) = delete;

  ~OwnedSeal() {
    set(false, false);
    const py::error_scope pending;
    Py_XDECREF(PyObject_CallOneArg(release_.ptr(), py::int_(storage()).ptr()));
  }

 private:
  py::object release_;
};

void bind_seal(py::module_& module) {
  py::class_<StorageLayout>(module, "StorageLayout")
      .def(py::init([](size_t resizable, size_t checks_reads, size_t checks_writes, size_t refuses_writes,
                       size_t refuses_all, size_t materializer, size_t extra_meta, std::string error) {
             return StorageLayout{resizable,   checks_reads, checks_writes, refuses_writes,
                                  refuses_all, materializer, extra_meta,    new StorageExtraMeta{std::move(error)}};
           }),
           py::kw_only(), "resizable"_a, "checks_reads"_a, "checks_writes"_a, "refuses_writes"_a,
           "refuses_all"_a, "materializer"_a, "extra_meta"_a, "error"_a);

  py::class_<OwnedSeal>(module, "StorageSeal")
      .def(py::init<uintptr_t, const StorageLayout&, py::object>())
      .def("set_resizable", &OwnedSeal::set_resizable)
      .def("set", &OwnedSeal::set)
      .def("watch", &OwnedSeal::watch)
      .def("stop_watching", &OwnedSeal::stop_watching);
}

template <Direction direction>
std::unique_ptr<Transfer> submit_segments(DiskEngine& engine, const py::iterable& tuples,
                                          bool with_checksums) {
  auto segments = to_records<Segment, int, int64_t, std::shared_ptr<Slab>, int64_t, int64_t>(
      tuples, "(fd, file_offset, slab, slab_offset, nbytes)");
  return engine.submit(direction, std::move(segments), with_checksums);
}

void bind_disk(py::module_& module) {
  module.attr("ALIGNMENT") = kAlignmentBytes;

  py::class_<Transfer>(module, "Transfer")
      .def("wait", &Transfer::wait, WithoutGil())
      .def("done", &Transfer::done);

  py::class_<DiskEngine>(module, "DiskEngine")
      .def(py::init<std::string>(), "kind"_a)
      .def_property_readonly("name", &DiskEngine::name)
      .def("read", submit_segments<Direction::kRead>, "segments"_a, "with_checksums"_a = true)
      .def("write", submit_segments<Direction::kWrite>, "segments"_a, "with_checksums"_a = true)
      .def("close", &DiskEngine::close, WithoutGil());

  module.def("allocate_space", allocate_space, "fd"_a, "offset"_a, "nbytes"_a, WithoutGil());
  module.def("punch_hole", punch_hole, "fd"_a, "offset"_a, "nbytes"_a, WithoutGil());
}

cuda::Stream to_stream(uintptr_t handle) { return reinterpret_cast<cuda::Stream>(handle); }

template <CopyDirection direction>
std::shared_ptr<CudaEvent> enqueue_copies(CudaDevice& device, const py::iterable& tuples,
                                          const CudaEvent* after) {
  const auto copies = to_records<CudaCopy, cuda::DeviceAddress, std::shared_ptr<Slab>, int64_t, int64_t>(
      tuples, "(device_address, slab, slab_offset, nbytes)");
  const GilReleased released;  // a copy with pageable memory may block
  return device.copy(direction, copies, after);
}

void bind_cuda(py::module_& module) {
  py::register_local_exception<CudaError>(module, "CudaError", PyExc_RuntimeError);

  py::class_<CudaEvent, std::shared_ptr<CudaEvent>>(module, "CudaEvent")
      .def("wait", &CudaEvent::wait, WithoutGil())
      .def("done", &CudaEvent::done, WithoutGil())
      .def(
          "block", [](CudaEvent& event, uintptr_t stream) { event.block(to_stream(stream)); },
          "stream_handle"_a, WithoutGil());

  py::class_<CudaDevice>(module, "CudaDevice")
      .def(py::init([](const std::string& library, int ordinal) {
             const GilReleased released;
             return std::make_unique<CudaDevice>(library, ordinal);
           }),
           "library"_a, "ordinal"_a)
      .def("pin", &CudaDevice::pin, py::arg("slab").none(false), WithoutGil())
      .def(
          "record", [](CudaDevice& device, uintptr_t stream) { return device.record(to_stream(stream)); },
          "stream_handle"_a, WithoutGil())
      .def("upload", enqueue_copies<CopyDirection::kUpload>, "copies"_a, "after"_a)
      .def("download", enqueue_copies<CopyDirection::kDownload>, "copies"_a, "after"_a)
      .def("close", &CudaDevice::close, WithoutGil());
}

void update_slices(const py::iterable& tuples, double lr, double beta1, double beta2, double eps,
                   double weight_decay, bool decoupled, bool maximize, double gradient_divisor,
                   size_t threads, const std::string& kernel) {
  const auto slices =
      to_records<AdamSlice, size_t, uintptr_t, FloatFormat, uintptr_t, FloatFormat, uintptr_t, uintptr_t,
                 uintptr_t, uintptr_t, double, bool, bool, double>(tuples, "an AdamSlice");
  const GilReleased released;
  adam_update({lr, beta1, beta2, eps, weight_decay, decoupled, maximize, gradient_divisor}, slices, threads,
              kernel);
}

void bind_adam(py::module_& module) {
  py::enum_<FloatFormat>(module, "FloatFormat")
      .value("FLOAT32", FloatFormat::kFloat32)
      .value("BFLOAT16", FloatFormat::kBFloat16)
      .value("FLOAT16", FloatFormat::kFloat16);

  module.attr("ADAM_KERNELS") = py::tuple(py::cast(adam_kernel_names()));
  module.def("adam_update", update_slices, "slices"_a, py::kw_only(), "lr"_a, "beta1"_a, "beta2"_a, "eps"_a,
             "weight_decay"_a, "decoupled"_a, "maximize"_a, "gradient_divisor"_a, "threads"_a, "kernel"_a);
  module.def("stop_compute_threads", stop_compute_threads, WithoutGil());
}

}  // namespace
}  // namespace offloadctl

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(offloadctl::translate_os_error);
  offloadctl::bind_host_memory(module);
  offloadctl::bind_seal(module);
  offloadctl::bind_disk(module);
  offloadctl::bind_cuda(module);
  offloadctl::bind_adam(module);
}
