#include "disk/request.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "alignment.h"

namespace offloadctl {
namespace {

// Bounds the page cache that one buffered request occupies at any moment.
constexpr uint64_t kLargestBufferedCallBytes = 8 * kMebibyte;
constexpr useconds_t kBusyPauseMicroseconds = 1000;

int64_t call_once(Direction direction, int fd, uint8_t* data, uint64_t nbytes, uint64_t offset) {
  const ssize_t result =
      direction == Direction::kRead ? pread(fd, data, nbytes, offset) : pwrite(fd, data, nbytes, offset);
  return result < 0 ? -errno : result;
}

int flush(int fd) {
  while (fdatasync(fd) != 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

int64_t call_once_and_drop_cache(Direction direction, int fd, uint8_t* data, uint64_t nbytes,
                                 uint64_t offset) {
  // Readahead would cache pages beyond the range that is dropped below.
  if (direction == Direction::kRead) posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
  nbytes = std::min(nbytes, kLargestBufferedCallBytes);
  int64_t result = call_once(direction, fd, data, nbytes, offset);

  // Dirty pages cannot be dropped, and some file systems report a full disk only when flushed.
  if (direction == Direction::kWrite && result > 0) {
    if (const int error_number = flush(fd)) result = -error_number;
  }
  // The kernel keeps pages that the range covers only in part.
  const uint64_t start = round_down(offset, page_bytes());
  posix_fadvise(fd, start, round_up(offset + nbytes, page_bytes()) - start, POSIX_FADV_DONTNEED);
  return result;
}

}  // namespace

void Request::record_attempt(int64_t result) noexcept {
  // io_uring cancels a request when it cannot start a kernel thread for it.
  if (result == -EINTR || result == -EAGAIN || result == -ECANCELED) return;
  if (result < 0) {
    error_number = static_cast<int>(-result);
    return;
  }
  // Direct I/O can resume only at a block boundary.
  const uint64_t progress_bytes = file->direct() ? round_down(result, kAlignmentBytes) : result;
  if (progress_bytes == 0) error_number = EIO;  // the file ends early
  moved_bytes += progress_bytes;
}

void Request::settle() noexcept {
  const auto attempt = file->direct() ? call_once : call_once_and_drop_cache;
  while (!is_settled()) {
    const int64_t result =
        attempt(direction, file->fd(), data + moved_bytes, nbytes - moved_bytes, file_offset + moved_bytes);
    if (result == -EAGAIN) usleep(kBusyPauseMicroseconds);
    record_attempt(result);
  }
}

}  // namespace offloadctl
