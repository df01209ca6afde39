#pragma once

#include <mutex>

#include "disk/disk_loads.h"
#include "disk/request.h"
#include "disk/uring.h"
#include "disk/worker_pool.h"
#include "posix.h"
#include "worker_thread.h"

namespace offloadctl {

// Gives each request one attempt through io_uring, then passes it to the workers, who checksum it
// and move anything that a short or interrupted attempt left. It is a thread of its own because the
// kernel runs part of each operation on the submitter, and cancels it if the submitter exits.
class UringThread {
 public:
  explicit UringThread(WorkerPool& workers);
  // Passes every request on first.
  ~UringThread();

  void submit(Request& request) noexcept;

 private:
  void run() noexcept;
  Request* take_queued() noexcept;
  void start(Request& request) noexcept;
  RequestQueue take_completed() noexcept;
  bool may_stop() noexcept;
  void sleep_until_news() noexcept;

  WorkerPool& workers_;
  Uring ring_;
  const Descriptor doorbell_;
  uint32_t in_flight_count_ = 0;
  DiskLoads loads_;

  std::mutex mutex_;
  RequestQueue queue_;
  bool is_due_to_look_ = false;  // at the queue, so that it needs no waking
  bool stopping_ = false;

  WorkerThread thread_;  // last, so that it starts after and is joined before all the rest
};

}  // namespace offloadctl
