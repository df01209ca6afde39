#include "disk/transfer.h"

#include <limits>
#include <stdexcept>
#include <string>

#include "alignment.h"
#include "kernels/checksum.h"
#include "posix.h"

namespace offloadctl {
namespace {

// Merging further gains nothing, and stops one request's checksum overlapping the next one's I/O.
constexpr uint64_t kLargestMergeBytes = 4 * kMebibyte;

void require_aligned(const char* name, int64_t offset) {
  if (offset < 0 || offset % kAlignmentBytes != 0) {
    throw std::invalid_argument(std::string(name) + " must be a non-negative multiple of " +
                                std::to_string(kAlignmentBytes) + ", not " + std::to_string(offset));
  }
}

bool can_merge(const Request& first, const Request& second) {
  return first.file == second.file && first.file_offset + first.nbytes == second.file_offset &&
         first.data + first.nbytes == second.data && first.nbytes + second.nbytes <= kLargestMergeBytes;
}

}  // namespace

TransferState::TransferState(Direction direction, std::vector<Segment> segments, bool with_checksums)
    : direction_(direction),
      segments_(std::move(segments)),
      checksums_(with_checksums ? segments_.size() : 0) {
  for (size_t index = 0; index < segments_.size(); ++index) plan(index);
}

void TransferState::plan(size_t segment_index) {
  const Segment& segment = segments_[segment_index];
  if (!segment.slab) throw std::invalid_argument("a segment needs a slab");
  require_aligned("file_offset", segment.file_offset);
  require_aligned("slab_offset", segment.slab_offset);

  Request request;
  // A slab is whole pages, so the padding fits wherever the bytes do.
  request.data = segment.slab->range(segment.slab_offset, segment.nbytes);
  request.nbytes = round_up(segment.nbytes, kAlignmentBytes);
  request.file_offset = segment.file_offset;
  if (request.file_offset + request.nbytes > uint64_t{std::numeric_limits<int64_t>::max()}) {
    throw std::invalid_argument("a segment ends beyond the largest file offset");
  }
  request.file = &files_by_callers_fd_.try_emplace(segment.fd, segment.fd).first->second;
  request.transfer = this;
  request.direction = direction_;
  request.first_segment = segment_index;
  request.segment_count = 1;

  if (!requests_.empty() && segments_[segment_index - 1].slab == segment.slab &&
      can_merge(requests_.back(), request)) {
    requests_.back().nbytes += request.nbytes;
    requests_.back().segment_count += 1;
  } else {
    requests_.push_back(request);
  }
}

RequestQueue TransferState::start() noexcept {
  unfinished_requests_ = requests_.size();
  running_ = !requests_.empty();
  RequestQueue queue;
  for (Request& request : requests_) queue.push(request);
  return queue;
}

void TransferState::finish(Request& request) noexcept {
  if (request.error_number == 0 && has_checksums()) {
    const uint8_t* data = request.data;
    for (size_t i = request.first_segment; i < request.first_segment + request.segment_count; ++i) {
      checksums_[i] = checksum(data, segments_[i].nbytes);
      data += round_up(segments_[i].nbytes, kAlignmentBytes);
    }
  }
  if (!count_finished(request.error_number)) return;

  // Before anyone is woken, so that a slab dropped after wait() is unmapped there and then.
  for (Segment& segment : segments_) segment.slab.reset();
  for (auto& entry : files_by_callers_fd_) entry.second.close();

  std::unique_lock lock(mutex_);
  running_ = false;
  became_done_.notify_all();
  const bool abandoned = abandoned_;
  lock.unlock();
  if (abandoned) delete this;
}

// Returns whether that was the last request.
bool TransferState::count_finished(int error_number) noexcept {
  const std::lock_guard lock(mutex_);
  if (first_error_number_ == 0) first_error_number_ = error_number;
  return --unfinished_requests_ == 0;
}

void TransferState::LetGo::operator()(TransferState* state) const noexcept {
  std::unique_lock lock(state->mutex_);
  state->abandoned_ = true;
  const bool running = state->running_;
  lock.unlock();
  if (!running) delete state;
}

bool TransferState::done() {
  const std::lock_guard lock(mutex_);
  return !running_;
}

std::vector<uint64_t> TransferState::wait() {
  std::unique_lock lock(mutex_);
  became_done_.wait(lock, [this] { return !running_; });
  if (first_error_number_ != 0) {
    throw_os_error(first_error_number_, direction_ == Direction::kRead ? "disk read" : "disk write");
  }
  return checksums_;
}

}  // namespace offloadctl
