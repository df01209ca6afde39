// What is in flight on each disk, which decides whether it is given more.
#pragma once

#include <algorithm>
#include <array>

#include "alignment.h"
#include "disk/request.h"

namespace offloadctl {

class DiskLoads {
 public:
  bool admits(const Request& request) noexcept { return lane_of(request) < kSaturatingBytes; }
  void add(const Request& request) noexcept { lane_of(request) += weight_of(request); }
  void remove(const Request& request) noexcept { lane_of(request) -= weight_of(request); }

 private:
  // Enough for a drive. With more, a virtual disk completes in bursts and idles between them.
  static constexpr uint64_t kSaturatingBytes = 12 * kMebibyte;
  // None weighs more than this, so that a disk which ends one request finds the next one waiting.
  static constexpr uint64_t kLargeBytes = kSaturatingBytes / 2;

  // Large requests have a lane for each direction, or reads would take turns with writes.
  struct Load {
    dev_t disk = 0;
    uint64_t small_bytes = 0;
    uint64_t large_read_bytes = 0;
    uint64_t large_write_bytes = 0;
  };

  static uint64_t weight_of(const Request& request) { return std::min(request.nbytes, kLargeBytes); }

  uint64_t& lane_of(const Request& request) noexcept {
    Load& load = load_of(request.file->disk());
    if (request.nbytes < kLargeBytes) return load.small_bytes;
    return request.direction == Direction::kRead ? load.large_read_bytes : load.large_write_bytes;
  }

  Load& load_of(dev_t disk) noexcept {
    for (size_t index = 0; index < disk_count_; ++index) {
      if (loads_[index].disk == disk) return loads_[index];
    }
    if (disk_count_ == loads_.size()) return loads_[disk % loads_.size()];
    loads_[disk_count_].disk = disk;
    return loads_[disk_count_++];
  }

  // Further disks share these. See Note [Workers do not allocate].
  std::array<Load, 32> loads_;
  size_t disk_count_ = 0;
};

}  // namespace offloadctl
