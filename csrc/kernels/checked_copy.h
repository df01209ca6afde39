// Copies between a staging slab and a tensor's own memory, which direct I/O cannot reach.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "alignment.h"
#include "kernels/checksum.h"
#include "kernels/compute_threads.h"

namespace offloadctl {

struct Copy {
  uintptr_t target, source;
  size_t nbytes;
};

// Returns each copy's checksum. No target may overlap another range.
inline std::vector<uint64_t> copy_with_checksums(const std::vector<Copy>& copies, size_t thread_count) {
  size_t total_bytes = 0;
  for (const Copy& copy : copies) total_bytes += copy.nbytes;
  // Less than a mebibyte is not worth waking a thread for.
  const size_t useful_count = std::min<size_t>(thread_count, total_bytes / kMebibyte);
  std::vector<uint64_t> checksums(copies.size());
  run_in_parallel(copies.size(), useful_count, [&](size_t index) {
    const auto [target, source, nbytes] = copies[index];
    checksums[index] = copy_with_checksum(reinterpret_cast<uint8_t*>(target),
                                          reinterpret_cast<const uint8_t*>(source), nbytes);
  });
  return checksums;
}

}  // namespace offloadctl
