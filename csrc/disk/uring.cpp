#include "disk/uring.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

namespace offloadctl {

using uring_abi::Completion;
using uring_abi::Submission;

Uring::SharedRegion::SharedRegion(int fd, int64_t offset, size_t nbytes)
    : data_(mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, offset)),
      nbytes_(nbytes) {
  if (data_ == MAP_FAILED) throw_os_error(errno, "mmap of an io_uring queue");
}

Uring::SharedRegion::~SharedRegion() { munmap(data_, nbytes_); }

Uring::Uring()
    : ring_(syscall(uring_abi::kSetupSyscall, kDepth, &parameters_), "io_uring_setup"),
      submission_ring_(fd(), uring_abi::kSubmissionRingOffset,
                       parameters_.submission_ring.indices + parameters_.submission_count * sizeof(uint32_t)),
      completion_ring_(
          fd(), uring_abi::kCompletionRingOffset,
          parameters_.completion_ring.completions + parameters_.completion_count * sizeof(Completion)),
      submissions_(fd(), uring_abi::kSubmissionsOffset, parameters_.submission_count * sizeof(Submission)) {
  probe();
}

// Sandboxes may allow the set-up call and still refuse submissions, or some kinds of them.
void Uring::probe() {
  int ends[2] = {-1, -1};
  if (pipe2(ends, O_CLOEXEC) != 0) throw_os_error(errno, "pipe2");
  const Descriptor read_end(ends[0], "pipe2"), write_end(ends[1], "pipe2");
  uint8_t byte = 0;
  const iovec buffer{&byte, 1};

  const auto run = [&](uint8_t opcode, const Descriptor& end) {
    if (const int error_number = submit(opcode, end.fd(), buffer, 0, nullptr)) {
      throw_os_error(error_number, "io_uring_enter");
    }
    std::optional<Completion> completion;
    pollfd ring{fd(), POLLIN, 0};
    while (!(completion = take_completion())) poll(&ring, 1, -1);
    if (completion->result != 1) {
      throw_os_error(completion->result < 0 ? -completion->result : EIO, "an io_uring operation");
    }
  };
  run(uring_abi::kWriteVector, write_end);
  run(uring_abi::kReadVector, read_end);
}

int Uring::submit(uint8_t opcode, int file_fd, const iovec& buffer, uint64_t file_offset,
                  void* tag) noexcept {
  const auto& layout = parameters_.submission_ring;
  uint32_t* tail = submission_ring_.at<uint32_t>(layout.tail);
  const uint32_t position = *tail;
  const uint32_t slot = position & *submission_ring_.at<uint32_t>(layout.mask);

  Submission& submission = submissions_.at<Submission>(0)[slot];
  submission = {};
  submission.opcode = opcode;
  submission.fd = file_fd;
  submission.file_offset = file_offset;
  submission.vectors = reinterpret_cast<uintptr_t>(&buffer);
  submission.vector_count = 1;
  submission.tag = reinterpret_cast<uintptr_t>(tag);
  submission_ring_.at<uint32_t>(layout.indices)[slot] = slot;
  __atomic_store_n(tail, position + 1, __ATOMIC_RELEASE);

  const long result = syscall(uring_abi::kEnterSyscall, fd(), 1, 0, 0, nullptr, 0L);
  const int error_number = result < 0 ? errno : EAGAIN;
  if (__atomic_load_n(submission_ring_.at<uint32_t>(layout.head), __ATOMIC_ACQUIRE) != position) return 0;
  // The kernel reads the queue only inside that call, so an entry it left can be taken back.
  __atomic_store_n(tail, position, __ATOMIC_RELEASE);
  return error_number;
}

std::optional<Completion> Uring::take_completion() noexcept {
  const auto& layout = parameters_.completion_ring;
  uint32_t* head = completion_ring_.at<uint32_t>(layout.head);
  const uint32_t position = *head;
  if (position == __atomic_load_n(completion_ring_.at<uint32_t>(layout.tail), __ATOMIC_ACQUIRE)) {
    return std::nullopt;
  }
  const uint32_t slot = position & *completion_ring_.at<uint32_t>(layout.mask);
  const Completion completion = completion_ring_.at<Completion>(layout.completions)[slot];
  __atomic_store_n(head, position + 1, __ATOMIC_RELEASE);
  return completion;
}

}  // namespace offloadctl
