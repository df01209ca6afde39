// The loaded driver, and a share in the primary context that torch also uses.
#pragma once

#include <stdexcept>
#include <string>

#include "cuda/api.h"

namespace offloadctl {

class CudaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Calls a driver function, and throws CudaError with its name if it fails.
#define OFFLOADCTL_CUDA_CALL(context, symbol, ...) (context).check(#symbol, (context).api.symbol(__VA_ARGS__))

// Shared by a device, its events and the slabs it pinned, any of which may outlive the others.
class CudaContext {
 public:
  // Makes the context current on this thread, and then restores whichever was before.
  class Current {
   public:
    explicit Current(const CudaContext& context);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    const CudaContext& context_;
  };

  // Throws std::system_error if `library` cannot be loaded.
  CudaContext(const std::string& library, int ordinal);
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext() { api.cuDevicePrimaryCtxRelease_v2(device_); }

  bool supports_pinning() const { return supports_pinning_; }
  void check(const char* call, cuda::Result result) const;

  // For destructors. The driver fails only once it has shut down or lost the context, and then
  // there is nothing left to release.
  template <typename Handle>
  void release(cuda::Result (*function)(Handle), Handle handle) const noexcept {
    if (api.cuCtxPushCurrent_v2(handle_) != cuda::kSuccess) return;
    function(handle);
    pop();
  }

  const cuda::Api api;

 private:
  void pop() const noexcept;

  cuda::Device device_ = 0;
  cuda::Context handle_ = nullptr;
  bool supports_pinning_ = false;
};

}  // namespace offloadctl
