// One io_uring instance, for one thread at a time.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "disk/uring_abi.h"
#include "posix.h"

namespace offloadctl {

class Uring {
 public:
  // The most operations that may be in flight; beyond it, completions could be lost.
  static constexpr uint32_t kDepth = 64;

  // Throws std::system_error unless a real write and read succeed.
  Uring();

  // Polls as readable while a completion is waiting.
  int fd() const { return ring_.fd(); }
  // Returns 0, or an errno if the kernel did not take the operation.
  int submit(uint8_t opcode, int fd, const iovec& buffer, uint64_t file_offset, void* tag) noexcept;
  std::optional<uring_abi::Completion> take_completion() noexcept;

 private:
  class SharedRegion {
   public:
    SharedRegion(int fd, int64_t offset, size_t nbytes);
    SharedRegion(const SharedRegion&) = delete;
    SharedRegion& operator=(const SharedRegion&) = delete;
    ~SharedRegion();

    template <typename T>
    T* at(uint32_t offset) const {
      return reinterpret_cast<T*>(static_cast<uint8_t*>(data_) + offset);
    }

   private:
    void* const data_;
    const size_t nbytes_;
  };

  void probe();

  uring_abi::Parameters parameters_{};
  const Descriptor ring_;
  const SharedRegion submission_ring_;
  const SharedRegion completion_ring_;
  const SharedRegion submissions_;
};

}  // namespace offloadctl
