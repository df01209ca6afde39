#include "disk/worker_pool.h"

#include "disk/transfer.h"

namespace offloadctl {

WorkerPool::WorkerPool(size_t thread_count) {
  try {
    while (threads_.size() < thread_count) threads_.emplace_back("offloadctl-disk", [this] { work(); });
  } catch (...) {
    stop();
    throw;
  }
}

void WorkerPool::submit(Request& request) noexcept {
  {
    const std::lock_guard lock(mutex_);
    queue_.push(request);
  }
  has_news_.notify_one();
}

void WorkerPool::work() noexcept {
  while (Request* request = wait_for_request()) {
    request->settle();
    request->transfer->finish(*request);
  }
}

Request* WorkerPool::wait_for_request() noexcept {
  std::unique_lock lock(mutex_);
  has_news_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
  return queue_.pop();
}

void WorkerPool::stop() noexcept {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  has_news_.notify_all();
  threads_.clear();
}

}  // namespace offloadctl
