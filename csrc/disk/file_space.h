// The real fallocate(2). posix_fallocate may emulate it with writes that race with ours.
#pragma once

#include <fcntl.h>

#include <cerrno>
#include <cstdint>

#include "posix.h"

namespace offloadctl {

// Returns false where the file system does not offer `mode`.
inline bool try_fallocate(int fd, int mode, int64_t offset, int64_t nbytes) {
  while (fallocate(fd, mode, offset, nbytes) != 0) {
    if (errno == EOPNOTSUPP || errno == ENOSYS) return false;
    if (errno != EINTR) throw_os_error(errno, "fallocate");
  }
  return true;
}

inline bool allocate_space(int fd, int64_t offset, int64_t nbytes) {
  return try_fallocate(fd, 0, offset, nbytes);
}

inline bool punch_hole(int fd, int64_t offset, int64_t nbytes) {
  return try_fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, nbytes);
}

}  // namespace offloadctl
