#include "cuda/device.h"

#include <mutex>
#include <optional>
#include <stdexcept>

namespace offloadctl {
namespace {

class CudaPin : public Pin {
 public:
  static std::unique_ptr<Pin> attempt(std::shared_ptr<const CudaContext> context, const Slab& slab) {
    if (!context->supports_pinning()) return nullptr;
    const CudaContext::Current current(*context);
    auto pin = std::make_unique<CudaPin>(context);
    // Portable, so that one registration serves every device. Refusals come under many codes, and a
    // broken context will be reported by the next copy anyway.
    const auto result =
        context->api.cuMemHostRegister_v2(slab.data(), slab.nbytes(), cuda::kHostRegisterPortable);
    if (result != cuda::kSuccess) return nullptr;
    pin->address_ = slab.data();
    return pin;
  }

  explicit CudaPin(std::shared_ptr<const CudaContext> context) : context_(std::move(context)) {}
  ~CudaPin() override {
    if (address_) context_->release(context_->api.cuMemHostUnregister, address_);
  }

 private:
  const std::shared_ptr<const CudaContext> context_;
  void* address_ = nullptr;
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

bool CudaDevice::pin(Slab& slab) {
  State& state = state_.get();
  const auto lock = state.enter();
  return slab.pin_with([&] { return CudaPin::attempt(state.context, slab); });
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
