// Adam and AdamW in one pass over memory.
//
// Note [The same bits everywhere]
// Placement decides where slices start and end, and must never change results. So every kernel runs
// the one formula in adam_formula.h, which uses only operations that IEEE 754 rounds exactly, writes
// out each fused multiply-add, and stores a single NaN, since CPUs differ in which one they produce.
// Every thread computes in the default floating-point mode, whatever the program chose for itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace offloadctl {

enum class FloatFormat { kFloat32, kBFloat16, kFloat16 };

struct AdamSettings {
  double learning_rate, beta1, beta2, epsilon, weight_decay;
  bool decoupled_decay, maximize;
  double gradient_divisor;
};

// Arrays of `length` elements, by address. The master and the moments are fp32.
struct AdamSlice {
  size_t length;
  uintptr_t weight;
  FloatFormat weight_format;
  uintptr_t gradient;
  FloatFormat gradient_format;
  uintptr_t master;  // 0 for an fp32 weight
  uintptr_t exp_avg, exp_avg_sq;
  uintptr_t max_exp_avg_sq;  // 0 without AMSGrad
  double step;               // 1 for the first update
  bool moments_are_new, master_is_new;
  double gradient_factor = 1;  // the product is rounded to the gradient's format, as if it had been stored
};

// The kernels that this CPU can run, fastest first.
std::vector<std::string> adam_kernel_names();

// Throws std::invalid_argument before it changes anything. Slices that overlap are stepped in order.
void adam_update(const AdamSettings& settings, const std::vector<AdamSlice>& slices, size_t thread_count,
                 const std::string& kernel_name);

}  // namespace offloadctl
