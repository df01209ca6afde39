#include "memory/slab.h"

#include <sys/mman.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "alignment.h"

namespace offloadctl {
namespace {

constexpr uint64_t kHugePageBytes = 2 * kMebibyte;

uint64_t whole_pages(int64_t nbytes) {
  if (nbytes <= 0) throw std::invalid_argument("a slab needs a positive size, not " + std::to_string(nbytes));
  return round_up(static_cast<uint64_t>(nbytes), page_bytes());
}

[[noreturn]] void throw_out_of_memory(uint64_t nbytes, int error_number) {
  throw OutOfHostMemory("cannot map " + std::to_string(nbytes) +
                        " bytes of host memory: " + std::generic_category().message(error_number));
}

// Inaccessible at first, so that the slack needed for alignment never counts against RLIMIT_DATA.
uint8_t* reserve_addresses(uint64_t nbytes, uint64_t alignment_bytes) {
  const uint64_t slack_bytes = alignment_bytes - page_bytes();
  void* mapping = mmap(nullptr, nbytes + slack_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw_out_of_memory(nbytes, errno);

  const auto address = reinterpret_cast<uintptr_t>(mapping);
  const uint64_t head_bytes = round_up(address, alignment_bytes) - address;
  uint8_t* data = static_cast<uint8_t*>(mapping) + head_bytes;
  if (head_bytes > 0) munmap(mapping, head_bytes);
  if (head_bytes < slack_bytes) munmap(data + nbytes, slack_bytes - head_bytes);
  return data;
}

uint8_t* map_memory(uint64_t nbytes) {
  const uint64_t huge_bytes = round_down(nbytes, kHugePageBytes);
  uint8_t* data = reserve_addresses(nbytes, huge_bytes > 0 ? kHugePageBytes : page_bytes());
  // Without MADV_DONTFORK, a fork during direct I/O could send the data to the child's copy.
  if (mprotect(data, nbytes, PROT_READ | PROT_WRITE) != 0 || madvise(data, nbytes, MADV_DONTFORK) != 0) {
    const int error_number = errno;
    munmap(data, nbytes);
    throw_out_of_memory(nbytes, error_number);
  }
  // Only advice: kernels without huge pages refuse it.
  if (huge_bytes > 0) madvise(data, huge_bytes, MADV_HUGEPAGE);
  return data;
}

}  // namespace

Slab::Slab(int64_t nbytes, ByteCounter mapped_bytes)
    : mapped_bytes_(std::move(mapped_bytes)), nbytes_(whole_pages(nbytes)), data_(map_memory(nbytes_)) {
  *mapped_bytes_ += nbytes_;
}

Slab::Slab(uintptr_t address, int64_t nbytes)
    : nbytes_(whole_pages(nbytes)), data_(reinterpret_cast<uint8_t*>(address)) {
  if (address % page_bytes() != 0 || nbytes_ != static_cast<uint64_t>(nbytes)) {
    throw std::invalid_argument("only whole pages can be borrowed");
  }
}

Slab::~Slab() {
  // See Note [Forked children]. The child may have mapped something else at this address.
  if (!owner_.is_current()) {
    static_cast<void>(pin_.release());
    return;
  }
  pin_.reset();
  if (!mapped_bytes_) return;
  munmap(data_, nbytes_);
  *mapped_bytes_ -= nbytes_;
}

uint8_t* Slab::data() const {
  owner_.require_current();
  return data_;
}

uint8_t* Slab::range(int64_t offset, int64_t nbytes) const {
  const auto size = static_cast<int64_t>(nbytes_);
  if (offset < 0 || nbytes <= 0 || nbytes > size - offset) {
    throw std::invalid_argument(std::to_string(nbytes) + " bytes at offset " + std::to_string(offset) +
                                " are not a range of a slab of " + std::to_string(size) + " bytes");
  }
  return data() + offset;
}

void Slab::pin_with(const std::function<std::unique_ptr<Pin>()>& register_memory) {
  owner_.require_current();
  const std::lock_guard lock(pin_mutex_);
  if (!pin_) pin_ = register_memory();
  pinned_ = true;
}

}  // namespace offloadctl
