// One contiguous read or write, and the blocking calls that carry it out.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>

#include "disk/held_file.h"

namespace offloadctl {

class TransferState;

enum class Direction { kRead, kWrite };

// Belongs to one thread at a time: whichever last took it from a queue.
struct Request {
  TransferState* transfer = nullptr;
  Direction direction = Direction::kRead;
  const HeldFile* file = nullptr;
  uint64_t file_offset = 0;
  uint8_t* data = nullptr;
  uint64_t nbytes = 0;
  size_t first_segment = 0;
  size_t segment_count = 0;

  uint64_t moved_bytes = 0;
  int error_number = 0;
  iovec ring_buffer{};  // old kernels read this after the submission has returned
  Request* next = nullptr;

  bool is_settled() const { return error_number != 0 || moved_bytes == nbytes; }
  // Accounts for one attempt, which returned a byte count or a negated errno.
  void record_attempt(int64_t result) noexcept;
  // Moves whatever remains with pread or pwrite.
  void settle() noexcept;
};

// First in, first out, and not thread-safe. See Note [Workers do not allocate].
class RequestQueue {
 public:
  bool empty() const { return head_ == nullptr; }

  void push(Request& request) {
    request.next = nullptr;
    (empty() ? head_ : tail_->next) = &request;
    tail_ = &request;
  }

  Request* pop() {
    return pop_first([](const Request&) { return true; });
  }

  template <typename Predicate>
  Request* pop_first(Predicate is_wanted) {
    Request *previous = nullptr, *request = head_;
    for (; request && !is_wanted(*request); request = request->next) previous = request;
    if (!request) return nullptr;
    (previous ? previous->next : head_) = request->next;
    if (request == tail_) tail_ = previous;
    return request;
  }

 private:
  Request* head_ = nullptr;
  Request* tail_ = nullptr;
};

}  // namespace offloadctl
