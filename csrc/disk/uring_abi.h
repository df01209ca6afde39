// The part of the kernel's io_uring interface that we use, unchanged since Linux 5.1. Declared here
// because build machines often have older headers than the kernels that their wheels run on.
#pragma once

#include <cstdint>

namespace offloadctl::uring_abi {

constexpr long kSetupSyscall = 425;
constexpr long kEnterSyscall = 426;

constexpr int64_t kSubmissionRingOffset = 0;
constexpr int64_t kCompletionRingOffset = 0x8000000;
constexpr int64_t kSubmissionsOffset = 0x10000000;

constexpr uint8_t kReadVector = 1;
constexpr uint8_t kWriteVector = 2;

struct SubmissionRingLayout {
  uint32_t head, tail, mask, entries, flags, dropped, indices, unused[3];
};

struct CompletionRingLayout {
  uint32_t head, tail, mask, entries, overflow, completions, unused[4];
};

struct Parameters {
  uint32_t submission_count, completion_count, unused[8];
  SubmissionRingLayout submission_ring;
  CompletionRingLayout completion_ring;
};

struct Submission {
  uint8_t opcode, flags;
  uint16_t priority;
  int32_t fd;
  uint64_t file_offset, vectors;
  uint32_t vector_count, io_flags;
  uint64_t tag, unused[3];
};

struct Completion {
  uint64_t tag;
  int32_t result;
  uint32_t flags;
};

static_assert(sizeof(Parameters) == 120 && sizeof(Submission) == 64 && sizeof(Completion) == 16);

}  // namespace offloadctl::uring_abi
