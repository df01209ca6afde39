#pragma once

#include <vector>

#include "kernels/adam.h"

namespace offloadctl {

// The scalars of one slice's update, worked out in double precision and rounded once.
struct AdamFactors {
  float gradient_factor;
  float gradient_divisor;  // negative to maximize
  float l2_decay, decoupled_shrink;
  float beta1, one_minus_beta1, beta2, one_minus_beta2;
  float root_correction, epsilon, negative_step_size;
};

struct AdamKernel {
  const char* name;
  void (*run)(const AdamSlice& slice, const AdamFactors& factors, size_t begin, size_t end);
};

// Fastest first. See Note [The same bits everywhere].
std::vector<AdamKernel> supported_adam_kernels();

}  // namespace offloadctl
