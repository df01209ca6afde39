// Steers memory that others allocated. Only glibc's allocator needs, and offers, help with freed memory.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <stdexcept>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

#include "alignment.h"

namespace offloadctl {

inline void trim_heap() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

// The bytes in malloc's heaps that have not been freed. Zero where that is unknown.
inline uint64_t heap_used_bytes() {
#if defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 33)
  return mallinfo2().uordblks;
#else
  return 0;
#endif
}

// Allocations of at least `mmap_bytes` get a mapping of their own, which free() unmaps, and free() leaves up
// to `trim_bytes` at the heap's top. Both at once, since setting either stops glibc from adjusting the other.
inline void set_malloc_thresholds(int64_t mmap_bytes, int64_t trim_bytes) {
  if (mmap_bytes <= 0 || trim_bytes <= 0) throw std::invalid_argument("the thresholds must be positive");
#if defined(__GLIBC__)
  // The most that glibc raises this threshold to by itself. It ignores anything larger.
  constexpr int64_t kLargestMmapBytes = 32 * kMebibyte;
  constexpr int64_t kLargestTrimBytes = std::numeric_limits<int>::max();
  mallopt(M_MMAP_THRESHOLD, static_cast<int>(std::min(mmap_bytes, kLargestMmapBytes)));
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(std::min(trim_bytes, kLargestTrimBytes)));
#endif
}

// Applies to the whole pages within the range. Advice that the kernel does not know is no error.
inline void advise_pages(uintptr_t address, uintptr_t nbytes, int advice) {
  const auto page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t start = (address + page_bytes - 1) / page_bytes * page_bytes;
  const uintptr_t stop = (address + nbytes) / page_bytes * page_bytes;
  if (start < stop) madvise(reinterpret_cast<void*>(start), stop - start, advice);
}

}  // namespace offloadctl
