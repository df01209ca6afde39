// The operators that the fallback cannot serve, and the registration of all of them.
#include <ATen/EmptyTensor.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "kernel.h"

namespace simgpu {
namespace {

using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(c10::IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<c10::Device> device, optional<bool>, optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(kDeviceType), kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<c10::Device> device, optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kDeviceType), kKeys,
                                           c10::dtype_or_default(dtype));
}

// The CPU kernels of views and other metadata operators work on any device, and touch no bytes.
void run_on_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void run_on_sparse_structure(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // A new sparse tensor makes its parts on the current device.
  c10::OptionalDeviceGuard guard;
  for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (value.isDevice() && value.toDevice().type() == kDeviceType) guard.reset_device(value.toDevice());
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

// Grows the storage beforehand, so that the CPU kernel never does it behind the race detector's back.
void make_room(const c10::Storage& storage, size_t itemsize, int64_t offset, const std::vector<int64_t>& sizes,
               const std::vector<int64_t>& strides) {
  if (c10::multiply_integers(sizes) <= 0 || storage.device_type() != kDeviceType) return;
  const size_t nbytes = strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, itemsize, offset)
                                        : at::detail::computeStorageNbytes(sizes, strides, itemsize, offset);
  if (nbytes > storage.nbytes()) resize_storage(storage, nbytes);
}

void resize(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);  // self, size, memory_format
  const Tensor& self = arguments[0].toTensor();
  const auto sizes = arguments[1].toIntVector();
  if (self.sizes() != sizes) make_room(self.storage(), self.itemsize(), self.storage_offset(), sizes, {});
  run_on_metadata(op, stack);
}

void set_storage(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 5);  // self, source, storage_offset, size, stride
  make_room(arguments[1].toStorage(), arguments[0].toTensor().itemsize(), arguments[2].toInt(),
            arguments[3].toIntVector(), arguments[4].toIntVector());
  run_on_metadata(op, stack);
}

Tensor& set_empty(Tensor& self) { return self.set_(at::empty({0}, self.options())); }

void record_use(Tensor& self, c10::Stream stream) {
  c10::getDeviceAllocator(kDeviceType)->recordStream(self.storage().data_ptr(), stream);
}

void time_copy(StreamId stream, const Tensor& source, const Tensor& target, bool has_temporary) {
  const size_t both_bytes = distinct_bytes(source) + target.nbytes();
  const bool involves_host = source.is_cpu() || target.is_cpu();
  if (!involves_host || has_temporary) charge(stream, "aten::copy_", {static_cast<double>(both_bytes)});
  if (!involves_host) return;
  const auto& [on_host, on_device] = source.is_cpu() ? std::tie(source, target) : std::tie(target, source);
  const size_t nbytes = target.numel() * (has_temporary ? on_host : on_device).itemsize();
  const bool converts_on_host = !has_temporary && source.dtype() != target.dtype();
  time_host_copy(stream, source.is_cpu(), nbytes, on_host.storage().data(), converts_on_host ? both_bytes : 0);
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  const Emulation emulation;
  const Tensor& on_device = source.is_cpu() ? target : source;
  const StreamId stream = current_stream(on_device.device());
  const bool involves_host = source.is_cpu() || target.is_cpu();
  const bool crosses_devices = !involves_host && source.device() != target.device();

  // CUDA moves only dense bytes over the bus: anything else goes through a temporary on the device.
  Tensor temporary;
  const bool casts_on_device = non_blocking && source.dtype() != target.dtype();
  if (involves_host && (casts_on_device || !on_device.is_non_overlapping_and_dense())) {
    temporary = at::empty(target.sizes(), on_device.options());
  }

  std::vector<Access> accesses;
  note_access(accesses, source, false);
  note_access(accesses, target, true);
  if (crosses_devices) wait(stream, record(current_stream(target.device())));
  launch(stream, "aten::copy_", accesses);
  if (is_timed()) time_copy(stream, source, target, temporary.defined());
  if (crosses_devices) wait(current_stream(target.device()), record(stream));
  if (involves_host && !non_blocking) synchronize(record(stream), "aten::copy_");

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (has_contents(target.nbytes())) host_alias(target).copy_(host_alias(source));
  return target;
}

// The CPU kernel takes no generator, so it would draw from the CPU's.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double p, optional<bool> train) {
  const double keep = train.value_or(true) ? 1 - p : 1;
  Tensor mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(keep);
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

// Choosing as the CPU does gives a fused kernel which, like CUDA's, keeps no attention matrix.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const optional<Tensor>& mask,
                         double dropout, bool is_causal, optional<double> scale, bool enable_gqa) {
  optional<Tensor> host_mask;
  if (mask && mask->defined()) host_mask = host_alias(*mask).set_requires_grad(mask->requires_grad());
  return at::_fused_sdp_choice(host_alias(query), host_alias(key), host_alias(value), host_mask, dropout, is_causal,
                               scale, enable_gqa);
}

template <c10::KernelFunction::BoxedKernelFunction* kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

}  // namespace

TORCH_LIBRARY(simgpu, library) {
  library.def("default_generator(int index) -> Generator?", [](int64_t index) { return default_generator(index); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", boxed<resize>());
  library.impl("set_.source_Storage_storage_offset", boxed<set_storage>());
  library.impl("set_", set_empty);
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", record_use);
  library.impl("native_dropout", native_dropout);
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
                           "set_.source_Storage", "set_.source_Tensor", "is_set_to"}) {
    library.impl(name, boxed<run_on_metadata>());
  }
  // Left alone, these decompose into smaller operators, with other rounding and more memory than CUDA's kernels.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm",
                           "silu_backward", "mish_backward", "addr"}) {
    library.impl(name, boxed<run_on_cpu>());
  }
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::_foreach_") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && op->hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) &&
        !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      library.impl(c10::toString(name).c_str(), boxed<run_as_one_kernel>());
    }
  }
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
}

// torch resolves these lazy bits by copying, which would recurse forever. The aliases carry them instead.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, library) { library.fallback(boxed<run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  for (const char* name : {"_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_indices",
                           "_values", "indices", "values", "sparse_dim", "dense_dim", "_nnz", "is_coalesced",
                           "_coalesced_", "sparse_resize_", "sparse_resize_and_clear_", "resize_as_sparse_", "zero_",
                           "empty.memory_format", "empty_like", "clone", "copy_", "copy_sparse_to_sparse_"}) {
    library.impl(name, boxed<run_on_sparse_structure>());
  }
}

}  // namespace simgpu
