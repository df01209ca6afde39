// What each instruction set contributes to adam_formula.h.
#include "kernels/adam_kernels.h"

#include <cmath>
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace offloadctl {
namespace {

constexpr uint32_t kQuietNanBits = 0x7FC00000;
constexpr size_t kPrefetchBytes = 1024;

namespace portable {

#define ADAM_INLINE __attribute__((always_inline)) inline
using Floats = float;
using Words = uint32_t;
using Halves = uint16_t;

ADAM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return std::fma(a, b, c); }
ADAM_INLINE Floats square_root(Floats values) { return std::sqrt(values); }
ADAM_INLINE Words to_upper_halves(Halves halves) { return Words{halves} << 16; }
ADAM_INLINE Halves upper_halves(Words words) { return words >> 16; }
Floats from_float16(Halves half);
Halves to_float16(Floats value);

#include "kernels/adam_formula.h"
#undef ADAM_INLINE

// fp16 has 13 fewer bits of fraction than fp32, and an exponent whose bias is 112 less.
constexpr Words kBiasDifference = 112 << 23;
constexpr Words kHalfSign = 0x8000, kHalfInfinity = 0x7C00, kHalfNan = 0x7E00, kHalfLeastNormal = 0x0400;

Floats from_float16(Halves half) {
  const Words bits = half & ~kHalfSign;
  const float magnitude = bits > kHalfInfinity      ? NAN
                          : bits == kHalfInfinity   ? INFINITY
                          : bits < kHalfLeastNormal ? bits * 0x1p-24f
                                                    : same_bits<float>((bits << 13) + kBiasDifference);
  return half & kHalfSign ? -magnitude : magnitude;
}

Halves to_float16(Floats value) {
  if (std::isnan(value)) return kHalfNan;
  const Words sign = std::signbit(value) ? kHalfSign : 0;
  const float magnitude = std::fabs(value);
  if (magnitude >= 0x1p16f) return sign | kHalfInfinity;
  if (magnitude < 0x1p-14f) return sign | std::lrint(magnitude * 0x1p24f);
  const Words bits = same_bits<Words>(magnitude) - kBiasDifference;
  return sign | (bits + 0xFFF + ((bits >> 13) & 1)) >> 13;
}

void run(const AdamSlice& slice, const AdamFactors& factors, size_t begin, size_t end) {
  update_vectors(slice, factors, begin, end);
}

}  // namespace portable

#if defined(__x86_64__)

namespace avx2 {

#define ADAM_INLINE __attribute__((target("avx2,fma,f16c"), always_inline)) inline
using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Halves = long long __attribute__((vector_size(16)));

ADAM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
ADAM_INLINE Floats square_root(Floats values) { return _mm256_sqrt_ps(values); }
ADAM_INLINE Floats from_float16(Halves halves) { return _mm256_cvtph_ps(halves); }
ADAM_INLINE Halves to_float16(Floats values) { return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
ADAM_INLINE Words to_upper_halves(Halves halves) { return Words(_mm256_cvtepu16_epi32(halves)) << 16; }
ADAM_INLINE Halves upper_halves(Words words) {
  const __m256i shifted = __m256i(words >> 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(shifted), _mm256_extracti128_si256(shifted, 1));
}

#include "kernels/adam_formula.h"
#undef ADAM_INLINE

__attribute__((target("avx2,fma,f16c"))) void run(const AdamSlice& slice, const AdamFactors& factors,
                                                  size_t begin, size_t end) {
  portable::run(slice, factors, update_vectors(slice, factors, begin, end), end);
}

// Asks CPUID itself for F16C, because older compilers do not know it by name.
bool is_supported() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

}  // namespace avx2

namespace avx512 {

#define ADAM_INLINE __attribute__((target("avx512f"), always_inline)) inline
using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Halves = long long __attribute__((vector_size(32)));
// The same instructions as without a mask, where GCC 12 warns of its own header's undefined vectors.
constexpr __mmask16 kAll = 0xFFFF;

ADAM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
ADAM_INLINE Floats square_root(Floats values) { return _mm512_maskz_sqrt_ps(kAll, values); }
ADAM_INLINE Floats from_float16(Halves halves) { return _mm512_maskz_cvtph_ps(kAll, halves); }
ADAM_INLINE Halves to_float16(Floats values) {
  return _mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT);
}
ADAM_INLINE Words to_upper_halves(Halves halves) {
  return Words(_mm512_maskz_cvtepu16_epi32(kAll, halves)) << 16;
}
ADAM_INLINE Halves upper_halves(Words words) {
  return _mm512_maskz_cvtepi32_epi16(kAll, __m512i(words >> 16));
}

#include "kernels/adam_formula.h"
#undef ADAM_INLINE

__attribute__((target("avx512f"))) void run(const AdamSlice& slice, const AdamFactors& factors, size_t begin,
                                            size_t end) {
  portable::run(slice, factors, update_vectors(slice, factors, begin, end), end);
}

}  // namespace avx512

#elif defined(__aarch64__)

namespace neon {

#define ADAM_INLINE __attribute__((always_inline)) inline
using Floats = float32x4_t;
using Words = uint32x4_t;
using Halves = uint16x4_t;

ADAM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
ADAM_INLINE Floats square_root(Floats values) { return vsqrtq_f32(values); }
ADAM_INLINE Floats from_float16(Halves halves) { return vcvt_f32_f16(vreinterpret_f16_u16(halves)); }
ADAM_INLINE Halves to_float16(Floats values) { return vreinterpret_u16_f16(vcvt_f16_f32(values)); }
ADAM_INLINE Words to_upper_halves(Halves halves) { return vshll_n_u16(halves, 16); }
ADAM_INLINE Halves upper_halves(Words words) { return vshrn_n_u32(words, 16); }

#include "kernels/adam_formula.h"
#undef ADAM_INLINE

void run(const AdamSlice& slice, const AdamFactors& factors, size_t begin, size_t end) {
  portable::run(slice, factors, update_vectors(slice, factors, begin, end), end);
}

}  // namespace neon

#endif

}  // namespace

std::vector<AdamKernel> supported_adam_kernels() {
  std::vector<AdamKernel> kernels;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) kernels.push_back({"avx512", avx512::run});
  if (avx2::is_supported()) kernels.push_back({"avx2", avx2::run});
#elif defined(__aarch64__)
  kernels.push_back({"neon", neon::run});
#endif
  kernels.push_back({"portable", portable::run});
  return kernels;
}

}  // namespace offloadctl
