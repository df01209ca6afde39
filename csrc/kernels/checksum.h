// CRC-64/XZ. Unlike a hash, a CRC is certain to catch any damage confined to 64 consecutive bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace offloadctl {

uint64_t checksum(const uint8_t* data, size_t nbytes) noexcept;
// In one pass, which takes little longer than the checksum alone. The ranges must not overlap.
uint64_t copy_with_checksum(uint8_t* target, const uint8_t* data, size_t nbytes) noexcept;

struct ChecksumKernel {
  const char* name;
  uint64_t (*run)(const uint8_t* data, size_t nbytes);
  uint64_t (*copy)(uint8_t* target, const uint8_t* data, size_t nbytes);
};

// The kernels that this CPU can run, fastest first. They all give the same value.
std::vector<ChecksumKernel> supported_checksum_kernels();

}  // namespace offloadctl
