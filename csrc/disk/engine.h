// Asynchronous, checksummed reads and writes between slabs and files. Safe from any thread.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "disk/transfer.h"
#include "process_local.h"

namespace offloadctl {

class DiskEngine {
 public:
  // `kind` is "io_uring" or "threads". Throws std::system_error if it cannot start.
  explicit DiskEngine(std::string kind);
  ~DiskEngine();

  const std::string& name() const { return name_; }
  std::unique_ptr<Transfer> submit(Direction direction, std::vector<Segment> segments,
                                   bool with_checksums = true);
  // Finishes every transfer, then ends the threads. Does nothing in a forked child.
  void close();

 private:
  struct Threads;

  const std::string name_;
  ProcessLocal<Threads> threads_;
};

}  // namespace offloadctl
