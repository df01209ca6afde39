// A batch of segments: planned into requests, checksummed, and waited for as one.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "disk/held_file.h"
#include "disk/request.h"
#include "memory/slab.h"
#include "process_local.h"

namespace offloadctl {

struct Segment {
  int fd;
  int64_t file_offset;
  std::shared_ptr<Slab> slab;
  int64_t slab_offset;
  int64_t nbytes;
};

// Shared by the submitter's Transfer and the workers. The submitter deletes it, unless it lets go
// while requests are running: then the last worker does. See Note [Workers do not allocate].
class TransferState {
 public:
  struct LetGo {
    void operator()(TransferState* state) const noexcept;
  };

  // Throws std::invalid_argument for a bad segment.
  TransferState(Direction direction, std::vector<Segment> segments, bool with_checksums);

  // The caller must see to it that `finish` is called for each of the returned requests.
  RequestQueue start() noexcept;
  // Checksums a settled request, which may no longer exist when this returns.
  void finish(Request& request) noexcept;

  bool has_checksums() const { return !checksums_.empty(); }
  bool done();
  std::vector<uint64_t> wait();

 private:
  void plan(size_t segment_index);
  bool count_finished(int error_number) noexcept;

  const Direction direction_;
  std::vector<Segment> segments_;
  std::vector<uint64_t> checksums_;
  std::map<int, HeldFile> files_by_callers_fd_;
  std::vector<Request> requests_;

  std::mutex mutex_;
  std::condition_variable became_done_;
  size_t unfinished_requests_ = 0;
  int first_error_number_ = 0;
  bool running_ = false;
  bool abandoned_ = false;
};

class Transfer {
 public:
  Transfer(Direction direction, std::vector<Segment> segments, bool with_checksums)
      : state_(new TransferState(direction, std::move(segments), with_checksums)) {}

  bool done() const { return state_->done(); }
  // One checksum a segment, or none. Returns or throws only when nothing touches the slabs any more.
  std::vector<uint64_t> wait() const { return state_->wait(); }

 private:
  friend class DiskEngine;
  ProcessLocal<TransferState, TransferState::LetGo> state_;
};

}  // namespace offloadctl
