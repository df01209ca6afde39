// Pinning and asynchronous copies for one GPU. Safe from any thread; never waits for the whole device.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cuda/copy_stream.h"
#include "cuda/event.h"
#include "memory/slab.h"
#include "process_local.h"

namespace offloadctl {

class CudaDevice {
 public:
  CudaDevice(const std::string& library, int ordinal);
  ~CudaDevice();

  // For as long as the slab lives. Throws CudaError if the driver refuses; copies then still work, slowly.
  void pin(Slab& slab);
  std::shared_ptr<CudaEvent> record(cuda::Stream stream);
  // The copies start once `after`, if any, is done. The returned event marks their end.
  std::shared_ptr<CudaEvent> copy(CopyDirection direction, const std::vector<CudaCopy>& copies,
                                  const CudaEvent* after);
  // Waits for the copies and releases the streams. Does nothing in a forked child.
  void close();

 private:
  struct State;

  ProcessLocal<State> state_;
};

}  // namespace offloadctl
