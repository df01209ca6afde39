#include "kernels/compute_threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <list>
#include <mutex>
#include <system_error>

#include "worker_thread.h"

namespace offloadctl {
namespace {

// Threads take tasks as they become free, so one that shares its core delays nobody for long.
struct Tasks {
  const std::function<void(size_t)>& task;
  const size_t count;
  std::atomic<size_t> next{0};

  void run_remaining() noexcept {
    for (size_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(index);
  }
};

class ComputeThreads {
 public:
  void run(Tasks& tasks, size_t helper_count) {
    const std::lock_guard turn(turn_);
    start_threads(helper_count);
    std::unique_lock lock(mutex_);
    tasks_ = &tasks;
    vacancies_ = helper_count;
    lock.unlock();
    has_news_.notify_all();
    tasks.run_remaining();

    lock.lock();
    vacancies_ = 0;  // A thread that has not woken yet is not waited for.
    all_left_.wait(lock, [this] { return working_count_ == 0; });
  }

  void stop() {
    const std::lock_guard turn(turn_);
    set_stopping(true);
    threads_.clear();
    set_stopping(false);
  }

 private:
  void start_threads(size_t count) {
    try {
      while (threads_.size() < count) threads_.emplace_back("offload-compute", [this] { work(); });
    } catch (const std::system_error&) {
      // At a limit on memory or processes, fewer threads give the same result.
    }
  }

  void set_stopping(bool stopping) {
    const std::lock_guard lock(mutex_);
    stopping_ = stopping;
    has_news_.notify_all();
  }

  void work() noexcept {
    // Not the mode of whoever started it. See Note [The same bits everywhere].
    std::fesetenv(FE_DFL_ENV);
    std::unique_lock lock(mutex_);
    for (;;) {
      has_news_.wait(lock, [this] { return stopping_ || vacancies_ > 0; });
      if (stopping_) return;
      ++working_count_;
      --vacancies_;
      Tasks& tasks = *tasks_;
      lock.unlock();
      tasks.run_remaining();
      lock.lock();
      vacancies_ = 0;  // No task is left.
      if (--working_count_ == 0) all_left_.notify_one();
    }
  }

  std::mutex turn_;  // guards threads_
  std::list<WorkerThread> threads_;

  std::mutex mutex_;  // guards the rest
  std::condition_variable has_news_, all_left_;
  Tasks* tasks_ = nullptr;
  size_t vacancies_ = 0, working_count_ = 0;
  bool stopping_ = false;
};

// Never destroyed: a daemon thread may be using it at exit, and a child abandons its parent's, whose
// threads it lacks and whose locks may be held.
ComputeThreads* compute_threads = [] {
  pthread_atfork(nullptr, nullptr, [] { compute_threads = new ComputeThreads; });
  return new ComputeThreads;
}();

}  // namespace

void run_in_parallel(size_t task_count, size_t thread_count, const std::function<void(size_t)>& task) {
  Tasks tasks{task, task_count};
  const size_t useful_count = std::min(thread_count, task_count);
  if (useful_count <= 1) return tasks.run_remaining();
  compute_threads->run(tasks, useful_count - 1);
}

void stop_compute_threads() { compute_threads->stop(); }

}  // namespace offloadctl
