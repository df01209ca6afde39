#include "cuda/event.h"

#include <mutex>

namespace offloadctl {

struct CudaEvent::State {
  ~State() {
    if (handle) context->release(context->api.cuEventDestroy_v2, handle);
  }

  std::shared_ptr<const CudaContext> context;
  cuda::Event handle = nullptr;
  std::mutex slabs_mutex;
  Slabs slabs;
};

CudaEvent::CudaEvent(std::shared_ptr<const CudaContext> context, cuda::Stream stream, Slabs slabs)
    : state_(new State) {
  State& state = state_.get();
  state.context = std::move(context);
  state.slabs = std::move(slabs);
  const CudaContext::Current current(*state.context);
  // Without blocking sync, a waiting thread would spin on a core.
  OFFLOADCTL_CUDA_CALL(*state.context, cuEventCreate, &state.handle,
                       cuda::kEventBlockingSync | cuda::kEventDisableTiming);
  OFFLOADCTL_CUDA_CALL(*state.context, cuEventRecord, state.handle, stream);
}

CudaEvent::~CudaEvent() = default;

void CudaEvent::wait() {
  const CudaContext& context = *state_->context;
  const CudaContext::Current current(context);
  OFFLOADCTL_CUDA_CALL(context, cuEventSynchronize, handle());
  release_slabs();
}

bool CudaEvent::done() {
  const CudaContext& context = *state_->context;
  const CudaContext::Current current(context);
  const cuda::Result result = context.api.cuEventQuery(handle());
  if (result == cuda::kNotReady) return false;
  context.check("cuEventQuery", result);
  release_slabs();
  return true;
}

void CudaEvent::block(cuda::Stream stream) const {
  const CudaContext& context = *state_->context;
  const CudaContext::Current current(context);
  OFFLOADCTL_CUDA_CALL(context, cuStreamWaitEvent, stream, handle(), 0);
}

cuda::Event CudaEvent::handle() const { return state_->handle; }

bool CudaEvent::holds_slabs() const {
  State& state = state_.get();
  const std::lock_guard lock(state.slabs_mutex);
  return !state.slabs.empty();
}

void CudaEvent::release_slabs() {
  State& state = state_.get();
  const std::lock_guard lock(state.slabs_mutex);
  state.slabs.clear();
}

}  // namespace offloadctl
