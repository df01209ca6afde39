// Gives pages back to the system on a thread, since that takes about as long as a fast disk takes to write them.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <system_error>
#include <vector>

#include "memory/heap.h"
#include "worker_thread.h"

namespace offloadctl {

// For one caller at a time. Its thread runs only from a `drop` to the next `finish`.
class PageDropper {
 public:
  ~PageDropper() { finish(); }

  // The whole pages within the range, which must stay allocated and unused until `finish` returns.
  void drop(uintptr_t address, uintptr_t nbytes) {
    try {
      if (!thread_) thread_.emplace("offload-drop", [this] { work(); });
    } catch (const std::system_error&) {
      return advise_pages(address, nbytes, MADV_DONTNEED);  // At a limit on memory or processes.
    }
    const std::lock_guard lock(mutex_);
    ranges_.push_back({address, nbytes});
    has_news_.notify_one();
  }

  void finish() {
    set_finishing(true);
    thread_.reset();
    set_finishing(false);
  }

 private:
  struct Range {
    uintptr_t address, nbytes;
  };

  void set_finishing(bool finishing) {
    const std::lock_guard lock(mutex_);
    finishing_ = finishing;
    has_news_.notify_one();
  }

  void work() noexcept {
    std::unique_lock lock(mutex_);
    for (;;) {
      has_news_.wait(lock, [this] { return finishing_ || !ranges_.empty(); });
      if (ranges_.empty()) return;
      const Range range = ranges_.back();
      ranges_.pop_back();  // It frees nothing. See Note [Workers do not allocate].
      lock.unlock();
      advise_pages(range.address, range.nbytes, MADV_DONTNEED);
      lock.lock();
    }
  }

  std::optional<WorkerThread> thread_;

  std::mutex mutex_;  // guards the rest
  std::condition_variable has_news_;
  std::vector<Range> ranges_;
  bool finishing_ = false;
};

}  // namespace offloadctl
