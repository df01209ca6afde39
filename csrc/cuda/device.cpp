#include "cuda/device.h"

#include <mutex>
#include <optional>
#include <stdexcept>

namespace offloadctl {
namespace {

class CudaPin : public Pin {
 public:
  CudaPin(std::shared_ptr<const CudaContext> context, const Slab& slab)
      : context_(std::move(context)), address_(slab.data()) {
    if (!context_->supports_pinning()) throw CudaError("the device does not support cuMemHostRegister");
    const CudaContext::Current current(*context_);
    // Portable, so that one registration serves every device.
    OFFLOADCTL_CUDA_CALL(*context_, cuMemHostRegister_v2, address_, slab.nbytes(), cuda::kHostRegisterPortable);
  }
  ~CudaPin() override { context_->release(context_->api.cuMemHostUnregister, address_); }

 private:
  const std::shared_ptr<const CudaContext> context_;
  void* const address_;
};

}  // namespace

struct CudaDevice::State {
  State(const std::string& library, int ordinal)
      : context(std::make_shared<CudaContext>(library, ordinal)),
        uploads(std::in_place, context, CopyDirection::kUpload),
        downloads(std::in_place, context, CopyDirection::kDownload) {}

  // Every call starts here, because there is no thread to notice that a dropped event has finished.
  std::unique_lock<std::mutex> enter() {
    std::unique_lock lock(mutex);
    if (!context) throw std::runtime_error("the CUDA device is closed");
    uploads->forget_finished();
    downloads->forget_finished();
    return lock;
  }

  std::mutex mutex;
  std::shared_ptr<const CudaContext> context;
  std::optional<CudaCopyStream> uploads;
  std::optional<CudaCopyStream> downloads;
};

CudaDevice::CudaDevice(const std::string& library, int ordinal) : state_(new State(library, ordinal)) {}

CudaDevice::~CudaDevice() = default;

void CudaDevice::pin(Slab& slab) {
  State& state = state_.get();
  const auto lock = state.enter();
  slab.pin_with([&] { return std::make_unique<CudaPin>(state.context, slab); });
}

std::shared_ptr<CudaEvent> CudaDevice::record(cuda::Stream stream) {
  State& state = state_.get();
  const auto lock = state.enter();
  return std::make_shared<CudaEvent>(state.context, stream);
}

std::shared_ptr<CudaEvent> CudaDevice::copy(CopyDirection direction, const std::vector<CudaCopy>& copies,
                                            const CudaEvent* after) {
  State& state = state_.get();
  const auto lock = state.enter();
  return (direction == CopyDirection::kUpload ? state.uploads : state.downloads)->enqueue(copies, after);
}

void CudaDevice::close() {
  if (!state_.is_reachable()) return;
  State& state = state_.get();
  const std::lock_guard lock(state.mutex);
  state.uploads.reset();
  state.downloads.reset();
  state.context.reset();
}

}  // namespace offloadctl
