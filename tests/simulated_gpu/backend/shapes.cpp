// An operator's results without their values, for a hollow machine.
#include <ATen/ops/empty_strided.h>

#include <mutex>
#include <sstream>
#include <unordered_map>

#include "kernel.h"

namespace simgpu {
namespace {

// An operator's arguments after its meta kernel has run, and its results.
struct Outcome {
  torch::jit::Stack arguments, results;
};

bool is_scalar(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

void describe(std::ostream& out, const c10::IValue& value) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) describe(out, item);
  } else if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    out << tensor.scalar_type() << is_scalar(tensor) << tensor.sizes() << tensor.strides();
  } else if (!value.isTensor() && !value.isGenerator()) {
    out << value;
  }
  out << ';';
}

c10::IValue on_meta(const c10::IValue& value) {
  if (value.isDevice()) return c10::Device(c10::kMeta);
  if (value.isGenerator()) return {};
  return map_tensors(value, [](const at::Tensor& tensor) {
    if (is_scalar(tensor)) return tensor;
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(c10::kMeta));
  });
}

// Many meta kernels are written in Python and take a hundred times as long as this look-up.
const Outcome& outcome_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  static auto* const known = new std::unordered_map<std::string, Outcome>;
  static std::mutex mutex;
  std::ostringstream key;
  key << op.operator_name();
  for (const c10::IValue& value : arguments) describe(key, value);
  if (const std::lock_guard lock(mutex); known->contains(key.str())) return known->at(key.str());

  Outcome outcome;
  for (const c10::IValue& value : arguments) outcome.arguments.push_back(on_meta(value));
  outcome.results = outcome.arguments;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &outcome.results);
  const std::lock_guard lock(mutex);
  return known->emplace(key.str(), std::move(outcome)).first->second;
}

bool is_empty_out(const c10::Argument& argument, const c10::IValue& value) {
  return argument.is_out() && value.isTensor() && value.toTensor().numel() == 0;
}

}  // namespace

void foresee_results(const c10::OperatorHandle& op, torch::jit::Stack& stack, const Resize& resize) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t count = schema.arguments().size();
  const torch::jit::Stack arguments = torch::jit::pop(stack, count);
  if (schema.name() == "aten::equal") return stack.push_back(true);

  for (size_t i = 0; i < count; ++i) {
    if (!is_empty_out(schema.arguments()[i], arguments[i])) continue;
    resize(arguments[i].toTensor(), outcome_of(op, arguments).arguments[i].toTensor());
  }
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    const c10::AliasInfo* alias = schema.returns()[i].alias_info();
    const auto same = std::find_if(schema.arguments().begin(), schema.arguments().end(), [&](const auto& argument) {
      return alias && argument.alias_info() && argument.alias_info()->beforeSets() == alias->beforeSets();
    });
    const size_t index = same - schema.arguments().begin();
    stack.push_back(index < count ? arguments[index] : outcome_of(op, arguments).results[i]);
  }
}

}  // namespace simgpu
