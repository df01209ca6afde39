#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "disk/request.h"
#include "worker_thread.h"

namespace offloadctl {

// Threads that move whatever is left of a request with blocking calls, and then checksum it.
class WorkerPool {
 public:
  explicit WorkerPool(size_t thread_count);
  // Finishes every request first.
  ~WorkerPool() { stop(); }

  void submit(Request& request) noexcept;

 private:
  void work() noexcept;
  Request* wait_for_request() noexcept;
  void stop() noexcept;

  std::mutex mutex_;
  std::condition_variable has_news_;
  RequestQueue queue_;
  bool stopping_ = false;
  std::list<WorkerThread> threads_;
};

}  // namespace offloadctl
