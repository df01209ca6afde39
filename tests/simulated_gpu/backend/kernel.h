// Runs torch's CPU kernels on device memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>

#include "backend.h"

namespace simgpu {

template <typename Convert>
c10::IValue map_tensors(const c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList converted(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) converted.push_back(map_tensors(item, convert));
  return converted;
}

// A CPU tensor over the same bytes. Host tensors are returned as they are.
at::Tensor host_alias(const at::Tensor& tensor);

// Adds the bytes between a device tensor's first element and its last.
void note_access(std::vector<Access>& accesses, const at::Tensor& tensor, bool writes);

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Replaces the arguments by the results, of which new ones are meta tensors. `resize` is told each empty `out=`.
using Resize = std::function<void(const at::Tensor& out, const at::Tensor& like)>;
void foresee_results(const c10::OperatorHandle& op, torch::jit::Stack& stack, const Resize& resize);

// Without those that broadcasting repeats.
size_t distinct_bytes(const at::Tensor& tensor);
Work work_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);
void add_results(Work& work, const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> results);
void charge(StreamId stream, const std::string& name, const Work& work);

// Runs a foreach operator a tensor at a time, and charges for CUDA's multi-tensor kernel.
void run_as_one_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace simgpu
