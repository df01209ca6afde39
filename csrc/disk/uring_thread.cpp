#include "disk/uring_thread.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <utility>

#include "disk/transfer.h"

namespace offloadctl {

UringThread::UringThread(WorkerPool& workers)
    : workers_(workers),
      doorbell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"),
      thread_("offloadctl-ring", [this] { run(); }) {}

UringThread::~UringThread() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  eventfd_write(doorbell_.fd(), 1);
}

void UringThread::submit(Request& request) noexcept {
  std::unique_lock lock(mutex_);
  const bool needs_waking = !std::exchange(is_due_to_look_, true);
  queue_.push(request);
  lock.unlock();
  if (needs_waking) eventfd_write(doorbell_.fd(), 1);
}

void UringThread::run() noexcept {
  while (!may_stop()) {
    sleep_until_news();
    RequestQueue completed = take_completed();
    // The disk first: a worker that is woken may take this thread's core.
    while (Request* request = take_queued()) start(*request);
    while (Request* request = completed.pop()) {
      if (request->is_settled() && !request->transfer->has_checksums()) {
        request->transfer->finish(*request);
      } else {
        workers_.submit(*request);
      }
    }
  }
}

Request* UringThread::take_queued() noexcept {
  const std::lock_guard lock(mutex_);
  if (in_flight_count_ == Uring::kDepth) return nullptr;
  Request* request = queue_.pop_first([this](const Request& queued) { return loads_.admits(queued); });
  if (!request) is_due_to_look_ = false;
  return request;
}

void UringThread::start(Request& request) noexcept {
  const uint8_t opcode =
      request.direction == Direction::kRead ? uring_abi::kReadVector : uring_abi::kWriteVector;
  request.ring_buffer = {request.data, request.nbytes};
  if (ring_.submit(opcode, request.file->fd(), request.ring_buffer, request.file_offset, &request) == 0) {
    ++in_flight_count_;
    loads_.add(request);
  } else {
    workers_.submit(request);
  }
}

RequestQueue UringThread::take_completed() noexcept {
  RequestQueue completed;
  while (const auto completion = ring_.take_completion()) {
    --in_flight_count_;
    Request& request = *reinterpret_cast<Request*>(completion->tag);
    loads_.remove(request);
    request.record_attempt(completion->result);
    completed.push(request);
  }
  return completed;
}

bool UringThread::may_stop() noexcept {
  const std::lock_guard lock(mutex_);
  return stopping_ && queue_.empty() && in_flight_count_ == 0;
}

void UringThread::sleep_until_news() noexcept {
  pollfd sources[] = {{doorbell_.fd(), POLLIN, 0}, {ring_.fd(), POLLIN, 0}};
  poll(sources, 2, -1);
  eventfd_t ring_count;
  if (sources[0].revents & POLLIN) eventfd_read(doorbell_.fd(), &ring_count);
}

}  // namespace offloadctl
