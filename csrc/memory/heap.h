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

#if defined(__GLIBC__)
// The most that glibc raises its mmap threshold to by itself. It ignores anything larger.
constexpr int kLargestThresholdBytes = 32 * kMebibyte;
inline bool frees_unmap = false;
#endif

// Whether free() leaves the heap's top resident, for the next allocations. trim_heap() still releases it.
inline void hold_heap_top([[maybe_unused]] bool holds) {
#if defined(__GLIBC__)
  if (frees_unmap) return;
  // Setting either threshold stops glibc from adjusting the other.
  mallopt(M_MMAP_THRESHOLD, kLargestThresholdBytes);
  mallopt(M_TRIM_THRESHOLD, holds ? std::numeric_limits<int>::max() : 2 * kLargestThresholdBytes);
#endif
}

// Allocations of at least this size get a mapping of their own, which free() unmaps.
inline void unmap_large_frees(int64_t threshold_bytes) {
  if (threshold_bytes <= 0) throw std::invalid_argument("the threshold must be positive");
#if defined(__GLIBC__)
  const int threshold = static_cast<int>(std::min<int64_t>(threshold_bytes, kLargestThresholdBytes));
  mallopt(M_MMAP_THRESHOLD, threshold);
  mallopt(M_TRIM_THRESHOLD, 2 * threshold);
  frees_unmap = true;
#endif
}

inline uintptr_t heap_end() { return reinterpret_cast<uintptr_t>(sbrk(0)); }

// Applies to the whole pages within the range. Advice that the kernel does not know is no error.
inline void advise_pages(uintptr_t address, uintptr_t nbytes, int advice) {
  const auto page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t start = (address + page_bytes - 1) / page_bytes * page_bytes;
  const uintptr_t stop = (address + nbytes) / page_bytes * page_bytes;
  if (start < stop) madvise(reinterpret_cast<void*>(start), stop - start, advice);
}

}  // namespace offloadctl
