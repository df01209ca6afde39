#include "cuda/copy_stream.h"

#include <stdexcept>

namespace offloadctl {

CudaCopyStream::CudaCopyStream(std::shared_ptr<const CudaContext> context, CopyDirection direction)
    : context_(std::move(context)), direction_(direction) {
  const CudaContext::Current current(*context_);
  // A blocking stream would take turns with torch's default stream instead of overlapping it.
  OFFLOADCTL_CUDA_CALL(*context_, cuStreamCreate, &handle_, cuda::kStreamNonBlocking);
}

CudaCopyStream::~CudaCopyStream() {
  drain();
  for (const auto& event : events_) event->release_slabs();
  context_->release(context_->api.cuStreamDestroy_v2, handle_);
}

std::shared_ptr<CudaEvent> CudaCopyStream::enqueue(const std::vector<CudaCopy>& copies,
                                                   const CudaEvent* after) {
  CudaEvent::Slabs slabs;
  for (const CudaCopy& copy : copies) {
    if (!copy.slab) throw std::invalid_argument("a copy needs a slab");
    copy.slab->range(copy.slab_offset, copy.nbytes);
    slabs.push_back(copy.slab);
  }

  const CudaContext::Current current(*context_);
  if (after) OFFLOADCTL_CUDA_CALL(*context_, cuStreamWaitEvent, handle_, after->handle(), 0);
  try {
    for (const CudaCopy& copy : copies) start(copy);
    return events_.emplace_back(std::make_shared<CudaEvent>(context_, handle_, std::move(slabs)));
  } catch (...) {
    // The caller gets no event for the copies that did start, so they must end now.
    drain();
    throw;
  }
}

void CudaCopyStream::start(const CudaCopy& copy) {
  uint8_t* host = copy.slab->range(copy.slab_offset, copy.nbytes);
  if (direction_ == CopyDirection::kUpload) {
    OFFLOADCTL_CUDA_CALL(*context_, cuMemcpyHtoDAsync_v2, copy.device_address, host, copy.nbytes, handle_);
  } else {
    OFFLOADCTL_CUDA_CALL(*context_, cuMemcpyDtoHAsync_v2, host, copy.device_address, copy.nbytes, handle_);
  }
}

void CudaCopyStream::forget_finished() {
  for (auto event = events_.begin(); event != events_.end();) {
    if ((*event)->holds_slabs()) {
      if (event->use_count() > 1) {
        ++event;  // its caller will wait for it
        continue;
      }
      if (!(*event)->done()) return;  // nor are any later ones
    }
    event = events_.erase(event);
  }
}

}  // namespace offloadctl
