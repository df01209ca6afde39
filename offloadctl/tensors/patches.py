"""Every change that offloadctl makes to torch's own functions.

They mend the places where torch neither dispatches nor asks the tensor, or would fill memory. Plain tensors
see no change.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from importlib import import_module
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState
from torch.nn.parameter import is_lazy

from offloadctl.errors import OffloadError
from offloadctl.tensors import cuda_graphs, guarded_class
from offloadctl.tensors.mapped_sources import dropping_sources
from offloadctl.tensors.operators import names_in
from offloadctl.tensors.registry import every_storage, managed_storage, resident
from offloadctl.tensors.seal import ACCESS_ERROR, shape_profilers

_torch: Any = torch._C
_GUARD_CLASSES = guarded_class.guard_class(Tensor), guarded_class.guard_class(nn.Parameter)
_SCRIPT_READERS = ("save", "save_to_buffer", "_save_for_mobile", "_save_to_buffer_for_mobile", "__deepcopy__")


class Kernels(Protocol):
    def add(self, name: str) -> None: ...

    def remove(self, name: str) -> None: ...


def _patch(owner: Any, name: str, replacement: Callable[..., Any], is_static: bool = False) -> None:
    """The replacement gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    if isinstance(owner, type):  # Pickle finds a function by these.
        patched.__module__, patched.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    setattr(owner, name, staticmethod(patched) if is_static else patched)


def _new_parameter(new: Any, cls: type[Tensor], data: Any = None, requires_grad: bool = True) -> Any:
    # Torch wants exact types here.
    if guarded_class.is_guarded(data):
        return Tensor._make_subclass(cls, data, requires_grad)
    return new(cls, data, requires_grad)


def _make_subclass(make: Any, cls: type[Tensor], data: Tensor, *args: Any, **kwargs: Any) -> Any:
    if guarded_class.is_guarded(data):
        return guarded_class.alias_as(cls, data, lambda plain: make(plain, data, *args, **kwargs))
    return make(cls, data, *args, **kwargs)


def _new_tensor(new: Any, cls: type[Tensor], *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and guarded_class.is_guarded(args[0]):
        return args[0].as_subclass(cls)
    return new(cls, *args, **kwargs)


def _is_subclass_to_fake_mode(is_subclass: Any, value: object) -> bool:
    return type(value) not in _GUARD_CLASSES and bool(is_subclass(value))


def _script_tensors(module: Any) -> Iterator[Tensor]:
    for slots in (_torch.ParameterDict(module), _torch.BufferDict(module)):
        yield from (tensor for _, tensor in slots.items())
    for _, child in _torch.ModuleDict(module).items():
        yield from _script_tensors(child)


def _read_script(read: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    with resident(list(_script_tensors(module))):
        try:
            return read(module, *args, **kwargs)
        except RuntimeError as error:
            if ACCESS_ERROR in str(error):
                raise OffloadError(
                    "TorchScript cannot copy an offloaded tensor that is a constant of its graph. Make the "
                    "tensor a parameter or a buffer, or script a copy.deepcopy of the model."
                ) from error
            raise


def _load_weights(load: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    is_managed = any(not is_lazy(param) and managed_storage(param) for param in model.parameters())
    with dropping_sources(model) if is_managed else nullcontext():
        return load(model, *args, **kwargs)


def _to_dlpack(export: Any, data: Tensor, *args: Any, **kwargs: Any) -> Any:
    return guarded_class.export_memory(lambda alias: export(alias, *args, **kwargs), data)


def _patch_to_dlpack() -> None:
    """In every module, because it is usually imported by name."""
    original = _torch._to_dlpack
    _patch(_torch, "_to_dlpack", _to_dlpack)
    for module in list(sys.modules.values()):
        namespace = vars(module) if issubclass(type(module), type(sys)) else {}
        for name in [name for name, value in list(namespace.items()) if value is original]:
            namespace[name] = _torch._to_dlpack


def _start_profiler(start: Any, profiler: Any) -> None:
    if profiler.record_shapes:
        shape_profilers.add(profiler)
        _update_seals()
    start(profiler)


def _stop_profiler(stop: Any) -> None:
    stop()
    shape_profilers.clear()
    _update_seals()


def _update_seals() -> None:
    for storage in every_storage():
        storage.update_seal()


def _admit_guard_classes() -> None:
    """Torch goes by exact type to trace, and to pick multi-tensor kernels, which may round differently."""
    for module in ("torch.utils._foreach_utils", "torch.optim.optimizer"):
        sys.modules[module]._foreach_supported_types.extend(_GUARD_CLASSES)
    proxy_tensor: Any = import_module("torch.fx.experimental.proxy_tensor")
    proxy_tensor.HANDLED_TYPES += _GUARD_CLASSES
    _patch(
        import_module("torch._subclasses.fake_tensor"), "_check_for_subclass_arg", _is_subclass_to_fake_mode
    )


def _follow_operators(kernels: Kernels) -> None:
    def find(find: Any, namespace: Any, name: str) -> Any:
        for overload in names_in(packet := find(namespace, name)):
            kernels.add(overload)
        return packet

    def define(define: Any, library: Any, schema: str, *args: Any, **kwargs: Any) -> Any:
        # A kernel left from an earlier definition would keep torch's stale pointer to that one.
        kernels.remove(f"{library.ns}::{schema.partition('(')[0].strip().rpartition('::')[2]}")
        return define(library, schema, *args, **kwargs)

    _patch(torch._ops._OpNamespace, "__getattr__", find)
    _patch(torch.library.Library, "define", define)


def patch_for_guarded_tensors(kernels: Kernels) -> None:
    """Once, before the first tensor is guarded."""
    _follow_operators(kernels)
    _patch(nn.Parameter, "__new__", _new_parameter, is_static=True)
    _patch(Tensor, "_make_subclass", _make_subclass, is_static=True)
    _patch(Tensor, "__new__", _new_tensor, is_static=True)
    for name in _SCRIPT_READERS:
        _patch(_torch.ScriptModule, name, _read_script)
    _patch(nn.Module, "load_state_dict", _load_weights)
    _patch_to_dlpack()
    _patch(torch.autograd.profiler.profile, "_start_trace", _start_profiler)
    _patch(torch.autograd.profiler, "_run_on_profiler_stop", _stop_profiler)
    if torch.autograd.profiler._is_profiler_enabled:
        shape_profilers.add("one that started earlier")
    # Ahead of torch's own tagger, so that a copy in RAM is saved as being on its tensor's GPU.
    torch.serialization.register_package(9, guarded_class.saved_device, lambda *_: None)  # type: ignore[arg-type]
    _admit_guard_classes()


def _stage(stage: Any, stager: Any, tensor: Tensor, memo: dict[int, Any], *args: Any, **kwargs: Any) -> Any:
    # Another process could not open a snapshot.
    if stager.share_memory or (copy := guarded_class.copy_if_evicted(tensor)) is None:
        return stage(stager, tensor, memo, *args, **kwargs)
    memo[id(tensor)] = copy
    return copy


_patch_once = functools.cache(_patch)


def patch_async_save() -> None:
    """The stager of `torch.distributed.checkpoint` asks a tensor nothing before it copies it into RAM."""
    if module := sys.modules.get("torch.distributed.checkpoint._state_dict_stager"):
        _patch_once(module.StateDictStager, "_offload_tensor", _stage)


def _unscale(unscale: Any, scaler: Any, optimizer: Any) -> None:
    wrapper = optimizer if scaler.is_enabled() else None
    # A framework may have put its own wrapper around ours.
    while isinstance(wrapper, torch.optim.Optimizer) and not hasattr(wrapper, "_unscaling"):
        wrapper = getattr(wrapper, "optimizer", None)
    with getattr(wrapper, "_unscaling", nullcontext)():
        unscale(scaler, optimizer)


def _wraps_a_fused_one(optimizer: Any) -> bool:
    """The scaler leaves unscaling and skipping to a fused optimizer, but not to our wrapper of one."""
    is_ours = hasattr(type(optimizer), "_skip_step")
    return is_ours and getattr(optimizer.optimizer, "_step_supports_amp_scaling", False)


def _step_scaled(step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A fused kernel divides by the scale. Multiplying by its reciprocal rounds alike for powers of 2."""
    if _wraps_a_fused_one(optimizer) and math.frexp(scaler.get_scale())[0] != 0.5:
        state = scaler._per_optimizer_states[id(optimizer)]
        params = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if state["stage"] is OptState.READY:
            with optimizer._unscaling():
                if all(param.grad.dtype.itemsize >= 4 for param in params):
                    scaler._check_inf_per_device(optimizer)
                    for param in params:
                        param.grad.div_(scaler._get_scale_async().to(param.device))
                    state["stage"] = OptState.UNSCALED
    return step(scaler, optimizer, *args, **kwargs)


def _step_if_finite(step: Any, scaler: Any, optimizer: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    """A fused `step` is called even on an overflow. Hooks see that, and accelerate's schedule goes by it."""
    if _wraps_a_fused_one(optimizer) and any(flag.item() for flag in state["found_inf_per_device"].values()):
        return optimizer._skip_step(*args, **kwargs)
    return step(scaler, optimizer, state, *args, **kwargs)


def patch_grad_scaler() -> None:
    """`unscale_`, which `step` calls too, tells an optimizer nothing. Ours gets to prepare the gradients."""
    _patch_once(torch.amp.GradScaler, "unscale_", _unscale)
    _patch_once(torch.amp.GradScaler, "step", _step_scaled)
    _patch_once(torch.amp.GradScaler, "_maybe_opt_step", _step_if_finite)


def patch_graph_capture() -> None:
    for cls in cuda_graphs.graph_classes():
        _patch_once(cls, "capture_begin", cuda_graphs.begin_capture)
        _patch_once(cls, "capture_end", cuda_graphs.end_capture)
