#include "kernels/adam.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <stdexcept>

#include "kernels/adam_kernels.h"
#include "kernels/compute_threads.h"

namespace offloadctl {
namespace {

// About a megabyte of traffic: worth waking a thread for, and small enough to share out an extent.
constexpr size_t kElementsPerTask = 32 * 1024;

// Never destroyed, since a daemon thread may be updating at exit.
const std::vector<AdamKernel>& adam_kernels = *new auto(supported_adam_kernels());

// torch.set_flush_denormal changes the calling thread's mode.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_;
};

const AdamKernel& kernel_named(const std::string& name) {
  for (const AdamKernel& kernel : adam_kernels) {
    if (name == kernel.name) return kernel;
  }
  throw std::invalid_argument("this CPU has no Adam kernel named '" + name + "'");
}

void require_valid(const AdamSlice& slice) {
  if (!(slice.step >= 1)) throw std::invalid_argument("the first step's number is 1");
  if (slice.length == 0) return;
  if (!(slice.weight && slice.gradient && slice.exp_avg && slice.exp_avg_sq)) {
    throw std::invalid_argument("a weight, gradient or moment has no memory");
  }
  if ((slice.master != 0) == (slice.weight_format == FloatFormat::kFloat32)) {
    throw std::invalid_argument("a 16-bit weight needs a master, and an fp32 weight takes none");
  }
}

AdamFactors factors_of(const AdamSlice& slice, const AdamSettings& settings) {
  const double step = slice.step;
  AdamFactors factors;
  factors.gradient_factor = slice.gradient_factor;
  factors.gradient_divisor = settings.maximize ? -settings.gradient_divisor : settings.gradient_divisor;
  factors.l2_decay = settings.decoupled_decay ? 0 : settings.weight_decay;
  factors.decoupled_shrink =
      1 - (settings.decoupled_decay ? settings.learning_rate * settings.weight_decay : 0);
  factors.beta1 = settings.beta1;
  factors.one_minus_beta1 = 1 - settings.beta1;
  factors.beta2 = settings.beta2;
  factors.one_minus_beta2 = 1 - settings.beta2;
  factors.root_correction = 1 / std::sqrt(1 - std::pow(settings.beta2, step));
  factors.epsilon = settings.epsilon;
  factors.negative_step_size = -settings.learning_rate / (1 - std::pow(settings.beta1, step));
  return factors;
}

bool share_memory(const std::vector<AdamSlice>& slices) {
  std::vector<std::pair<uintptr_t, uintptr_t>> spans;
  for (const AdamSlice& slice : slices) {
    const auto add = [&](uintptr_t start, FloatFormat format) {
      const size_t nbytes = slice.length * (format == FloatFormat::kFloat32 ? 4 : 2);
      if (start && nbytes) spans.emplace_back(start, start + nbytes);
    };
    add(slice.weight, slice.weight_format);
    add(slice.gradient, slice.gradient_format);
    for (uintptr_t state : {slice.master, slice.exp_avg, slice.exp_avg_sq, slice.max_exp_avg_sq}) {
      add(state, FloatFormat::kFloat32);
    }
  }
  std::sort(spans.begin(), spans.end());
  const auto overlap = [](const auto& first, const auto& second) { return first.second > second.first; };
  return std::adjacent_find(spans.begin(), spans.end(), overlap) != spans.end();
}

struct SlicePart {
  const AdamSlice& slice;
  AdamFactors factors;
  size_t begin, end;
};

// Cuts long slices and gathers short ones. Task n is the parts from task_starts[n] to task_starts[n + 1].
struct AdamPlan {
  std::vector<SlicePart> parts;
  std::vector<size_t> task_starts;

  AdamPlan(const AdamSettings& settings, const std::vector<AdamSlice>& slices) {
    size_t task_elements = kElementsPerTask;
    for (const AdamSlice& slice : slices) {
      require_valid(slice);
      const AdamFactors factors = factors_of(slice, settings);
      for (size_t begin = 0; begin < slice.length; begin += kElementsPerTask) {
        if (task_elements >= kElementsPerTask) {
          task_starts.push_back(parts.size());
          task_elements = 0;
        }
        parts.push_back({slice, factors, begin, std::min(begin + kElementsPerTask, slice.length)});
        task_elements += parts.back().end - begin;
      }
    }
    task_starts.push_back(parts.size());
  }
};

}  // namespace

std::vector<std::string> adam_kernel_names() {
  std::vector<std::string> names;
  for (const AdamKernel& kernel : adam_kernels) names.push_back(kernel.name);
  return names;
}

void adam_update(const AdamSettings& settings, const std::vector<AdamSlice>& slices, size_t thread_count,
                 const std::string& kernel_name) {
  const AdamKernel& kernel = kernel_named(kernel_name);
  const DefaultFloatMode mode;
  const AdamPlan plan(settings, slices);
  run_in_parallel(plan.task_starts.size() - 1, share_memory(slices) ? 1 : thread_count, [&](size_t task) {
    for (size_t index = plan.task_starts[task]; index < plan.task_starts[task + 1]; ++index) {
      const SlicePart& part = plan.parts[index];
      kernel.run(part.slice, part.factors, part.begin, part.end);
    }
  });
}

}  // namespace offloadctl
