#include "kernels/checksum.h"

#include <algorithm>
#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are loaded first byte lowest");

namespace offloadctl {
namespace {

// Polynomials are bit-reversed throughout: bit 63 is x^0 and bit 0 is x^63.
constexpr uint64_t kPolynomial = 0xC96C5795D7870F42;
// Starting from ones is what tells runs of zeros of different lengths apart.
constexpr uint64_t kInitial = ~uint64_t{0};

constexpr uint64_t times_x_to_the(size_t power, uint64_t value) {
  for (size_t i = 0; i < power; ++i) value = (value >> 1) ^ (value & 1 ? kPolynomial : 0);
  return value;
}

// kTables[n][byte] is the remainder of that byte followed by n zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint64_t, 256>, 8> tables{};
  for (size_t n = 0; n < 8; ++n) {
    for (size_t byte = 0; byte < 256; ++byte) {
      tables[n][byte] = times_x_to_the(8, n == 0 ? byte : tables[n - 1][byte]);
    }
  }
  return tables;
}();

uint64_t extend_by_tables(uint64_t crc, const uint8_t* data, size_t nbytes) {
  for (; nbytes >= 8; data += 8, nbytes -= 8) {
    uint64_t word;
    std::memcpy(&word, data, 8);
    word ^= crc;
    crc = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) crc ^= kTables[7 - i][(word >> (8 * i)) & 0xFF];
  }
  for (; nbytes > 0; ++data, --nbytes) crc = (crc >> 8) ^ kTables[0][(crc ^ *data) & 0xFF];
  return crc;
}

uint64_t checksum_by_tables(const uint8_t* data, size_t nbytes) {
  return ~extend_by_tables(kInitial, data, nbytes);
}

// Folding keeps one block that has the same remainder as all the blocks seen so far. Each 16-byte
// lane is moved forward by a block with two carry-less multiplications, and added to the next.
constexpr size_t kBlockBytes = 128;
constexpr uint64_t kOne = uint64_t{1} << 63;
// One power short, because a product of bit-reversed operands comes out multiplied by x.
constexpr uint64_t kFirstHalfFactor = times_x_to_the(8 * kBlockBytes + 64 - 1, kOne);
constexpr uint64_t kSecondHalfFactor = times_x_to_the(8 * kBlockBytes - 1, kOne);

// Folds the blocks from `begin` to `end`. Unless `target` is null, they are copied there too.
using Fold = void(uint8_t* folded, const uint8_t* begin, const uint8_t* end, uint8_t* target);

template <Fold fold>
uint64_t fold_all(uint8_t* target, const uint8_t* data, size_t nbytes) {
  const size_t tail_bytes = nbytes % kBlockBytes;
  const uint8_t* tail = data + nbytes - tail_bytes;

  uint8_t folded[kBlockBytes];
  std::memcpy(folded, data, kBlockBytes);
  for (size_t i = 0; i < 8; ++i) folded[i] ^= static_cast<uint8_t>(kInitial >> (8 * i));
  fold(folded, data + kBlockBytes, tail, target ? target + kBlockBytes : nullptr);
  if (target) {
    std::memcpy(target, data, kBlockBytes);
    std::memcpy(target + nbytes - tail_bytes, tail, tail_bytes);
  }
  return ~extend_by_tables(extend_by_tables(0, folded, kBlockBytes), tail, tail_bytes);
}

template <Fold fold>
uint64_t checksum_by_folding(const uint8_t* data, size_t nbytes) {
  return nbytes < 2 * kBlockBytes ? checksum_by_tables(data, nbytes) : fold_all<fold>(nullptr, data, nbytes);
}

template <auto checksum_of>
uint64_t copy_in_two_passes(uint8_t* target, const uint8_t* data, size_t nbytes) {
  std::copy_n(data, nbytes, target);
  return checksum_of(data, nbytes);
}

template <Fold fold>
uint64_t copy_by_folding(uint8_t* target, const uint8_t* data, size_t nbytes) {
  // Stores that bypass the cache need an aligned target.
  const bool is_suited = nbytes >= 2 * kBlockBytes && reinterpret_cast<uintptr_t>(target) % 64 == 0;
  return (is_suited ? fold_all<fold> : copy_in_two_passes<checksum_by_folding<fold>>)(target, data, nbytes);
}

template <Fold fold>
ChecksumKernel folding_kernel(const char* name) {
  return {name, checksum_by_folding<fold>, copy_by_folding<fold>};
}

#if defined(__x86_64__)

// The CPU's own prefetcher stops at every page. An address beyond the data is harmless.
inline void prefetch_beyond(const uint8_t* block) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(block) + 32 * kBlockBytes;
  __builtin_prefetch(reinterpret_cast<const void*>(ahead));
  __builtin_prefetch(reinterpret_cast<const void*>(ahead + kBlockBytes / 2));
}

__attribute__((target("pclmul"))) void fold_pclmul(uint8_t* folded, const uint8_t* begin, const uint8_t* end,
                                                   uint8_t* target) {
  const __m128i factors = _mm_set_epi64x(kSecondHalfFactor, kFirstHalfFactor);
  __m128i lanes[8];
  std::memcpy(lanes, folded, kBlockBytes);
  for (const uint8_t* block = begin; block != end; block += kBlockBytes) {
    prefetch_beyond(block);
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) {
      const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(block) + i);
      if (target) _mm_stream_si128(reinterpret_cast<__m128i*>(target + (block - begin)) + i, bytes);
      lanes[i] = _mm_clmulepi64_si128(lanes[i], factors, 0x00) ^
                 _mm_clmulepi64_si128(lanes[i], factors, 0x11) ^ bytes;
    }
  }
  _mm_sfence();
  std::memcpy(folded, lanes, kBlockBytes);
}

__attribute__((target("avx2,pclmul,vpclmulqdq"))) void fold_vpclmul(uint8_t* folded, const uint8_t* begin,
                                                                    const uint8_t* end, uint8_t* target) {
  const __m256i factors =
      _mm256_set_epi64x(kSecondHalfFactor, kFirstHalfFactor, kSecondHalfFactor, kFirstHalfFactor);
  __m256i lane_pairs[4];
  std::memcpy(lane_pairs, folded, kBlockBytes);
  for (const uint8_t* block = begin; block != end; block += kBlockBytes) {
    prefetch_beyond(block);
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) {
      const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(block) + i);
      if (target) _mm256_stream_si256(reinterpret_cast<__m256i*>(target + (block - begin)) + i, bytes);
      lane_pairs[i] = _mm256_clmulepi64_epi128(lane_pairs[i], factors, 0x00) ^
                      _mm256_clmulepi64_epi128(lane_pairs[i], factors, 0x11) ^ bytes;
    }
  }
  _mm_sfence();
  std::memcpy(folded, lane_pairs, kBlockBytes);
}

__attribute__((target("avx512f,pclmul,vpclmulqdq"))) void fold_vpclmul512(
    uint8_t* folded, const uint8_t* begin, const uint8_t* end, uint8_t* target) {
  const __m512i factors =
      _mm512_set4_epi64(kSecondHalfFactor, kFirstHalfFactor, kSecondHalfFactor, kFirstHalfFactor);
  __m512i halves[2];
  std::memcpy(halves, folded, kBlockBytes);
  for (const uint8_t* block = begin; block != end; block += kBlockBytes) {
    prefetch_beyond(block);
#pragma GCC unroll 2
    for (size_t i = 0; i < 2; ++i) {
      const __m512i bytes = _mm512_loadu_si512(reinterpret_cast<const __m512i*>(block) + i);
      if (target) _mm512_stream_si512(reinterpret_cast<__m512i*>(target + (block - begin)) + i, bytes);
      halves[i] = _mm512_clmulepi64_epi128(halves[i], factors, 0x00) ^
                  _mm512_clmulepi64_epi128(halves[i], factors, 0x11) ^ bytes;
    }
  }
  _mm_sfence();
  std::memcpy(folded, halves, kBlockBytes);
}

// Asks CPUID itself, because older compilers do not know this feature by name.
bool has_vpclmul() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __builtin_cpu_supports("avx2") && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (ecx & bit_VPCLMULQDQ);
}

#elif defined(__aarch64__)

#if defined(__clang__)
__attribute__((target("aes")))
#else
__attribute__((target("+crypto")))
#endif
void fold_pmull(uint8_t* folded, const uint8_t* begin, const uint8_t* end, uint8_t* target) {
  const poly64x2_t factors = vcombine_p64(vcreate_p64(kFirstHalfFactor), vcreate_p64(kSecondHalfFactor));
  uint8x16_t lanes[8];
  std::memcpy(lanes, folded, kBlockBytes);
  for (const uint8_t* block = begin; block != end; block += kBlockBytes) {
    if (target) std::memcpy(target + (block - begin), block, kBlockBytes);
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) {
      const poly64x2_t lane = vreinterpretq_p64_u8(lanes[i]);
      lanes[i] = vreinterpretq_u8_p128(vmull_p64(vgetq_lane_p64(lane, 0), kFirstHalfFactor)) ^
                 vreinterpretq_u8_p128(vmull_high_p64(lane, factors)) ^ vld1q_u8(block + 16 * i);
    }
  }
  std::memcpy(folded, lanes, kBlockBytes);
}

#endif

// Chosen at load time, so that worker threads never allocate.
const ChecksumKernel fastest_kernel = supported_checksum_kernels().front();

}  // namespace

std::vector<ChecksumKernel> supported_checksum_kernels() {
  std::vector<ChecksumKernel> kernels;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (has_vpclmul() && __builtin_cpu_supports("avx512f")) {
    kernels.push_back(folding_kernel<fold_vpclmul512>("vpclmul512"));
  }
  if (has_vpclmul()) kernels.push_back(folding_kernel<fold_vpclmul>("vpclmul"));
  if (__builtin_cpu_supports("pclmul")) kernels.push_back(folding_kernel<fold_pclmul>("pclmul"));
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_PMULL) kernels.push_back(folding_kernel<fold_pmull>("pmull"));
#endif
  kernels.push_back({"tables", checksum_by_tables, copy_in_two_passes<checksum_by_tables>});
  return kernels;
}

uint64_t checksum(const uint8_t* data, size_t nbytes) noexcept { return fastest_kernel.run(data, nbytes); }

uint64_t copy_with_checksum(uint8_t* target, const uint8_t* data, size_t nbytes) noexcept {
  return fastest_kernel.copy(target, data, nbytes);
}

}  // namespace offloadctl
