#include "cuda/context.h"

#include <dlfcn.h>

#include "posix.h"

namespace offloadctl {
namespace {

void* find_symbol(void* library, const char* symbol) {
  void* function = dlsym(library, symbol);
  if (!function) throw_os_error(ENOSYS, (std::string("the CUDA driver lacks ") + symbol).c_str());
  return function;
}

// Never unloaded: the driver has threads and exit handlers of its own.
cuda::Api load_driver(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library)
    throw_os_error(ENOENT, (std::string("cannot load the CUDA driver (") + dlerror() + ")").c_str());
  cuda::Api api;
#define OFFLOADCTL_LOAD(symbol, parameters) \
  api.symbol = reinterpret_cast<decltype(api.symbol)>(find_symbol(library, #symbol));
  OFFLOADCTL_CUDA_FUNCTIONS(OFFLOADCTL_LOAD)
#undef OFFLOADCTL_LOAD
  return api;
}

}  // namespace

CudaContext::CudaContext(const std::string& library, int ordinal) : api(load_driver(library)) {
  OFFLOADCTL_CUDA_CALL(*this, cuInit, 0);
  OFFLOADCTL_CUDA_CALL(*this, cuDeviceGet, &device_, ordinal);
  int supported = 0;
  OFFLOADCTL_CUDA_CALL(*this, cuDeviceGetAttribute, &supported, cuda::kHostRegisterSupported, device_);
  supports_pinning_ = supported != 0;
  OFFLOADCTL_CUDA_CALL(*this, cuDevicePrimaryCtxRetain, &handle_, device_);
}

void CudaContext::check(const char* call, cuda::Result result) const {
  if (result == cuda::kSuccess) return;
  const char* name = nullptr;
  api.cuGetErrorName(result, &name);
  throw CudaError(std::string(call) + " failed with " + (name ? name : "an unknown error") + " (" +
                  std::to_string(result) + ")");
}

void CudaContext::pop() const noexcept {
  cuda::Context popped;
  api.cuCtxPopCurrent_v2(&popped);
}

CudaContext::Current::Current(const CudaContext& context) : context_(context) {
  OFFLOADCTL_CUDA_CALL(context, cuCtxPushCurrent_v2, context.handle_);
}

CudaContext::Current::~Current() { context_.pop(); }

}  // namespace offloadctl
