#pragma once

#include <memory>
#include <vector>

#include "cuda/context.h"
#include "memory/slab.h"
#include "process_local.h"

namespace offloadctl {

// A point in a stream. It holds the slabs of the copies before it until it is seen to be done.
class CudaEvent {
 public:
  using Slabs = std::vector<std::shared_ptr<Slab>>;

  // Records the event on `stream`.
  CudaEvent(std::shared_ptr<const CudaContext> context, cuda::Stream stream, Slabs slabs = {});
  ~CudaEvent();

  void wait();
  bool done();
  // Makes later work on `stream`, which belongs to this event's device, wait for the event.
  void block(cuda::Stream stream) const;

  cuda::Event handle() const;
  bool holds_slabs() const;
  // Only for a caller who knows that the copies have ended.
  void release_slabs();

 private:
  struct State;

  ProcessLocal<State> state_;
};

}  // namespace offloadctl
