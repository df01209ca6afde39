// Preloaded into a test's child process. Real I/O still happens, but late, in pieces or not at all,
// as the test chooses by setting the variables below through ctypes.
#include <dlfcn.h>
#include <linux/fcntl.h>
#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <ctime>

#include "disk/uring_abi.h"

extern "C" {
std::atomic<int64_t> stall_from_offset{INT64_MAX};  // I/O at or past it waits until it is raised
std::atomic<int64_t> largest_transfer_bytes{INT64_MAX};
std::atomic<int64_t> interrupt_calls{0};   // two calls in three fail with EINTR or EAGAIN
std::atomic<int64_t> write_errno{0};       // fails every pwrite
std::atomic<int64_t> flush_errno{0};       // fails every fdatasync
std::atomic<int64_t> free_disk_bytes{-1};  // fallocate takes this much, then fails with ENOSPC
std::atomic<int64_t> refuse_tmpfile{0};
std::atomic<int64_t> call_count{0};
std::atomic<int64_t> stalled_milliseconds{0};
}

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

using offloadctl::uring_abi::Submission;

Submission* ring_submissions;
size_t ring_depth, ring_submission_count;

int fail_with(int64_t error_number) {
  errno = static_cast<int>(error_number);
  return -1;
}

// Returns the errno with which to fail the call, or 0.
int disturb(size_t& nbytes, int64_t offset) {
  const int64_t call = call_count++;
  const timespec millisecond{0, 1'000'000};
  for (; offset >= stall_from_offset; ++stalled_milliseconds) nanosleep(&millisecond, nullptr);
  if (static_cast<int64_t>(nbytes) > largest_transfer_bytes) nbytes = largest_transfer_bytes;
  constexpr int kTurns[] = {0, EINTR, EAGAIN};
  return interrupt_calls ? kTurns[call % 3] : 0;
}

struct IoVector {
  void* data;
  size_t nbytes;
};

}  // namespace

extern "C" {

ssize_t pread(int fd, void* data, size_t nbytes, off_t offset) {
  const int error_number = disturb(nbytes, offset);
  return error_number ? fail_with(error_number) : REAL(pread)(fd, data, nbytes, offset);
}

ssize_t pwrite(int fd, const void* data, size_t nbytes, off_t offset) {
  const int error_number = write_errno ? write_errno.load() : disturb(nbytes, offset);
  return error_number ? fail_with(error_number) : REAL(pwrite)(fd, data, nbytes, offset);
}

ssize_t pread64(int, void*, size_t, off_t) __attribute__((alias("pread")));
ssize_t pwrite64(int, const void*, size_t, off_t) __attribute__((alias("pwrite")));

// What os.preadv calls, depending on the C library. The engines pass one vector.
ssize_t preadv64(int fd, const IoVector* vector, int, off_t offset) {
  return pread(fd, vector->data, vector->nbytes, offset);
}

ssize_t preadv64v2(int fd, const IoVector* vector, int count, off_t offset, int) {
  return preadv64(fd, vector, count, offset);
}

int open64(const char* path, int flags, mode_t mode) {
  if (refuse_tmpfile && (flags & O_TMPFILE) == O_TMPFILE) return fail_with(EOPNOTSUPP);
  return REAL(open64)(path, flags, mode);
}

int fdatasync(int fd) { return flush_errno ? fail_with(flush_errno) : REAL(fdatasync)(fd); }

int fallocate64(int fd, int mode, off_t offset, off_t nbytes) {
  if (mode != 0 || free_disk_bytes < 0) return REAL(fallocate64)(fd, mode, offset, nbytes);
  REAL(fallocate64)(fd, mode, offset, free_disk_bytes);
  return fail_with(ENOSPC);
}

void* mmap(void* address, size_t nbytes, int protection, int flags, int fd, off_t offset) {
  void* mapping = REAL(mmap)(address, nbytes, protection, flags, fd, offset);
  if (offset == offloadctl::uring_abi::kSubmissionsOffset) {
    ring_submissions = static_cast<Submission*>(mapping);
    ring_depth = nbytes / sizeof(Submission);
    ring_submission_count = 0;
  }
  return mapping;
}

// Relies on one ring being in use at a time, and on its submissions arriving one a call.
long syscall(long number, ...) {
  va_list list;
  va_start(list, number);
  long args[6];
  for (long& arg : args) arg = va_arg(list, long);
  va_end(list);

  if (number == offloadctl::uring_abi::kEnterSyscall) {
    const Submission& submission = ring_submissions[ring_submission_count % ring_depth];
    auto* vector = reinterpret_cast<IoVector*>(submission.vectors);
    if (const int error_number = disturb(vector->nbytes, submission.file_offset))
      return fail_with(error_number);
    ++ring_submission_count;
  }
  return REAL(syscall)(number, args[0], args[1], args[2], args[3], args[4], args[5]);
}
}
