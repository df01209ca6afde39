// Any operator as a device kernel: its CPU kernel, run on aliases of the device's memory.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty_strided.h>

#include <cstring>
#include <unordered_map>

#include "kernel.h"

namespace simgpu {
namespace {

size_t end_byte(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

// CUDA makes the host wait for these, since it needs a value or a shape from the device.
bool blocks_host(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

bool is_written(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  if (argument.alias_info()) return argument.alias_info()->isWrite();
  // This schema does not admit to updating the statistics.
  return schema.name() == "aten::native_batch_norm" && argument.name().starts_with("running_");
}

// What a hollow machine gives for the norm or the loss of tensors that have no values.
void make_up_values(const at::Tensor& alias) {
  if (has_contents(alias.nbytes())) alias.fill_(alias.is_floating_point() ? 1 : 0);
}

class Kernel {
 public:
  explicit Kernel(const c10::OperatorHandle& op) : op_(op), schema_(op.schema()) {}

  void run(torch::jit::Stack& stack) {
    const Emulation emulation;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const size_t first = stack.size() - schema_.arguments().size();
    convert_arguments(&stack[first]);
    const StreamId stream = current_stream(*device_);
    launch(stream, schema_.name(), accesses_);
    accesses_.clear();
    Work work = is_timed() ? work_of(schema_, torch::jit::last(stack, schema_.arguments().size())) : Work{};
    if (has_values_) {
      const auto key = has_sparse_ ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU;
      op_.redispatchBoxed(c10::DispatchKeySet(key), &stack);
    } else {
      foresee_results(op_, stack, [&](const at::Tensor& out, const at::Tensor& like) { resize_hollow(out, like); });
    }
    for (auto& [impl, operand] : operands_) {
      if (!operand.is_written) continue;
      if (operand.tensor.is_sparse()) {
        operand.tensor.zero_().copy_(operand.alias, /*non_blocking=*/true);
      } else if (has_values_) {
        adopt_resize(operand);
      } else if (operand.is_out) {
        make_up_values(host_alias(operand.tensor));
      }
    }
    for (size_t i = first; i < stack.size(); ++i) {
      stack[i] = map_tensors(stack[i], [&](const at::Tensor& result) { return to_device(result); });
    }
    if (!accesses_.empty()) launch(stream, schema_.name(), accesses_);
    if (is_timed()) {
      add_results(work, schema_, torch::jit::last(stack, stack.size() - first));
      charge(stream, schema_.name(), work);
    }
    if (blocks_host(op_)) synchronize(record(stream), schema_.name());
  }

 private:
  struct Operand {
    at::Tensor tensor;
    at::Tensor alias;
    bool is_written = false, is_out = false;
  };

  void convert_arguments(c10::IValue* values) {
    const auto& arguments = schema_.arguments();
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (values[i].isDevice()) {
        use_device(values[i].toDevice());
        values[i] = c10::Device(c10::kCPU);
      }
      values[i] = map_tensors(values[i], [&](const at::Tensor& tensor) { return to_host(tensor, arguments[i]); });
    }
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].name() == "generator") values[i] = engine_of(values[i].toOptional<at::Generator>(), *device_);
    }
  }

  void use_device(c10::Device device) {
    if (!device_) device_ = device;
    TORCH_CHECK(device == *device_, "Expected all tensors to be on the same device, but found at least two devices, ",
                *device_, " and ", device, "! (in ", schema_.name(), ")");
  }

  at::Tensor to_host(const at::Tensor& tensor, const c10::Argument& argument) {
    const bool writes = is_written(schema_, argument);
    const bool may_be_on_host = !writes && (tensor.dim() == 0 || argument.name() == "indices");
    if (tensor.is_cpu() && may_be_on_host) return tensor;
    use_device(tensor.device());
    has_sparse_ |= tensor.is_sparse();
    has_values_ &= tensor.is_sparse() || has_contents(tensor.nbytes());
    note_access(accesses_, tensor, writes);
    // One alias a tensor, because kernels tell in-place calls by identity.
    Operand& operand = operands_[tensor.unsafeGetTensorImpl()];
    if (!operand.tensor.defined()) operand = {tensor, host_alias(tensor)};
    operand.is_written |= writes;
    operand.is_out |= argument.is_out();
    return operand.alias;
  }

  // A kernel may resize its `out=` tensor, which moves the alias into host memory if it has to grow.
  void adopt_resize(const Operand& operand) {
    const auto& [tensor, alias, is_written, is_out] = operand;
    const bool moved = alias.storage().data() != tensor.storage().data();
    if (!moved && alias.sizes() == tensor.sizes() && alias.strides() == tensor.strides()) return;
    if (moved) {
      resize_storage(tensor.storage(), alias.storage().nbytes());
      std::memcpy(tensor.storage().mutable_data(), alias.storage().data(), alias.storage().nbytes());
    }
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    note_access(accesses_, tensor, true);
  }

  void resize_hollow(const at::Tensor& alias, const at::Tensor& like) {
    const at::Tensor tensor = to_device(alias);
    if (end_byte(like) > tensor.storage().nbytes()) resize_storage(tensor.storage(), end_byte(like));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), 0);
    note_access(accesses_, tensor, true);
  }

  at::Tensor to_device(const at::Tensor& result) {
    for (auto& [impl, operand] : operands_) {
      if (operand.alias.is_same(result)) return operand.tensor;
    }
    if (result.is_sparse()) return result.to(*device_, result.scalar_type(), /*non_blocking=*/true);
    at::Tensor tensor = at::empty_strided(result.sizes(), result.strides(), result.options().device(*device_));
    if (result.is_meta()) {
      make_up_values(host_alias(tensor));
    } else if (tensor.numel() > 0) {
      std::memcpy(tensor.mutable_data_ptr(), result.const_data_ptr(), end_byte(tensor));
    }
    note_access(accesses_, tensor, true);
    return tensor;
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  std::optional<c10::Device> device_;
  bool has_sparse_ = false, has_values_ = true;
  std::unordered_map<c10::TensorImpl*, Operand> operands_;
  std::vector<Access> accesses_;
};

}  // namespace

at::Tensor host_alias(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  if (tensor.is_sparse()) {
    return at::_sparse_coo_tensor_unsafe(host_alias(tensor._indices()), host_alias(tensor._values()), tensor.sizes(),
                                         tensor.options().device(c10::kCPU), tensor.is_coalesced());
  }
  const c10::Storage& storage = tensor.storage();
  c10::Storage borrowed(c10::Storage::use_byte_size_t(), storage.nbytes(),
                        c10::DataPtr(const_cast<void*>(storage.data()), c10::Device(c10::kCPU)),
                        c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(borrowed), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void note_access(std::vector<Access>& accesses, const at::Tensor& tensor, bool writes) {
  if (tensor.is_cpu() || tensor.numel() == 0) return;
  if (tensor.is_sparse()) {
    for (const at::Tensor& part : {tensor._indices(), tensor._values()}) note_access(accesses, part, writes);
    return;
  }
  char* const base = static_cast<char*>(const_cast<void*>(tensor.storage().data()));
  accesses.push_back({{base + tensor.storage_offset() * tensor.itemsize(), base + end_byte(tensor)}, writes});
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Kernel(op).run(*stack); }

}  // namespace simgpu
