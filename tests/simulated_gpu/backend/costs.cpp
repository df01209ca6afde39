// What CUDA's kernel for an operator would have to do.
#include <c10/util/ScopeExit.h>

#include <set>

#include "kernel.h"

namespace simgpu {
namespace {

constexpr int64_t kChunkElements = 65536;

thread_local Work* fused_work = nullptr;

template <typename Visit>
void visit_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined() && !value.toTensor().is_sparse()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) visit_tensors(item, visit);
  }
}

double bytes_in(const c10::IValue& value) {
  double nbytes = 0;
  visit_tensors(value, [&](const at::Tensor& tensor) { nbytes += distinct_bytes(tensor); });
  return nbytes;
}

// These write their first argument without reading it.
bool only_writes(const std::string& name) {
  static const std::set<std::string> names = {"aten::fill_", "aten::zero_", "aten::normal_", "aten::uniform_",
                                              "aten::random_", "aten::bernoulli_"};
  return names.contains(name);
}

// These read only as much of their first argument as they put out.
bool gathers(const std::string& name) {
  static const std::set<std::string> names = {"aten::index_select", "aten::gather", "aten::index",
                                              "aten::nll_loss_forward"};
  return names.contains(name);
}

void count_flops(Work& work, const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values) {
  const std::string& name = schema.name();
  const auto argument = [&](const char* key) { return values[schema.argumentIndexWithName(key).value()]; };
  const auto count = [&](const at::Tensor& operand, double flops_per_element) {
    work.flops = flops_per_element * operand.numel();
    work.is_16_bit = operand.itemsize() <= 2;
  };
  if (name == "aten::mm" || name == "aten::bmm") {
    count(values[0].toTensor(), 2.0 * values[1].toTensor().size(-1));
  } else if (name == "aten::addmm" || name == "aten::baddbmm") {
    count(values[1].toTensor(), 2.0 * values[2].toTensor().size(-1));
  } else if (name.starts_with("aten::_scaled_dot_product_flash_attention")) {
    // Two products forward and five backward, of which a causal mask spares half.
    const double products = (name.ends_with("backward") ? 5 : 2) * (argument("is_causal").toBool() ? 0.5 : 1);
    count(argument("query").toTensor(), 2 * products * argument("key").toTensor().size(-2));
  }
}

void count_chunks(Work& work, const c10::IValue& list) {
  visit_tensors(list, [&](const at::Tensor& tensor) {
    work.chunks += (tensor.numel() + kChunkElements - 1) / kChunkElements;
    ++work.list_length;
  });
}

}  // namespace

size_t distinct_bytes(const at::Tensor& tensor) {
  size_t nbytes = tensor.numel() ? tensor.itemsize() : 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) nbytes *= tensor.stride(dim) ? tensor.size(dim) : 1;
  return nbytes;
}

Work work_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values) {
  Work work;
  const bool is_fused_optimizer = schema.name().starts_with("aten::_fused_") && values[0].isTensorList();
  for (size_t i = gathers(schema.name()); i < values.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    // A fused optimizer writes gradients only to unscale them.
    const bool is_in_place = argument.alias_info() && argument.alias_info()->isWrite() && !argument.is_out() &&
                             !only_writes(schema.name()) && !(is_fused_optimizer && argument.name() == "grads");
    work.bytes += bytes_in(values[i]) * (is_in_place || (argument.is_out() && gathers(schema.name())) ? 2 : 1);
  }
  if (is_fused_optimizer) count_chunks(work, values[0]);
  count_flops(work, schema, values);
  return work;
}

void add_results(Work& work, const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> results) {
  for (size_t i = 0; i < results.size(); ++i) {
    if (!schema.returns()[i].alias_info()) work.bytes += bytes_in(results[i]) * (gathers(schema.name()) ? 2 : 1);
  }
}

void charge(StreamId stream, const std::string& name, const Work& work) {
  if (fused_work) {
    fused_work->bytes += work.bytes;
  } else {
    time_kernel(stream, name, work);
  }
}

void run_as_one_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Emulation emulation;
  Work work;
  std::optional<c10::Device> device;
  if (is_timed()) {
    const c10::IValue& list = torch::jit::last(*stack, op.schema().arguments().size())[0];
    count_chunks(work, list);
    visit_tensors(list, [&](const at::Tensor& tensor) { device = tensor.is_cpu() ? device : tensor.device(); });
  }
  {
    Work* const outer = std::exchange(fused_work, &work);
    const auto restore = c10::make_scope_exit([&] { fused_work = outer; });
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  if (device && work.bytes > 0) charge(current_stream(*device), op.schema().name(), work);
}

}  // namespace simgpu
