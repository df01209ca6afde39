#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "cuda/context.h"
#include "cuda/event.h"
#include "memory/slab.h"

namespace offloadctl {

struct CudaCopy {
  cuda::DeviceAddress device_address;
  std::shared_ptr<Slab> slab;
  int64_t slab_offset;
  int64_t nbytes;
};

enum class CopyDirection { kUpload, kDownload };

// A stream of our own that copies one way, and keeps slabs alive under its copies. Not thread-safe.
class CudaCopyStream {
 public:
  CudaCopyStream(std::shared_ptr<const CudaContext> context, CopyDirection direction);
  CudaCopyStream(const CudaCopyStream&) = delete;
  CudaCopyStream& operator=(const CudaCopyStream&) = delete;
  // Waits for the copies first.
  ~CudaCopyStream();

  // Throws std::invalid_argument for a bad copy, before any starts.
  std::shared_ptr<CudaEvent> enqueue(const std::vector<CudaCopy>& copies, const CudaEvent* after);
  // Lets go of finished events, which frees the slabs of those that their callers dropped.
  void forget_finished();

 private:
  void start(const CudaCopy& copy);
  void drain() noexcept { context_->release(context_->api.cuStreamSynchronize, handle_); }

  const std::shared_ptr<const CudaContext> context_;
  const CopyDirection direction_;
  cuda::Stream handle_ = nullptr;
  std::list<std::shared_ptr<CudaEvent>> events_;  // oldest first
};

}  // namespace offloadctl
