"""The private parts of torch that offloadctl relies on, and the check that they are where it expects."""

import sys
from operator import attrgetter

import torch

from offloadctl.errors import OffloadError

INTERNALS = {
    "torch._C": """
        DispatchKeySet.raw_repr ScriptModule._save_for_mobile ScriptModule._save_to_buffer_for_mobile
        ScriptModule.__deepcopy__ TensorBase._base TensorBase._is_view
        TensorBase._make_subclass TensorBase._make_wrapper_subclass TensorBase._use_count TensorBase._version
        _DisableAutocast _DisableFuncTorch _DisableTorchDispatch _InferenceMode _set_grad_enabled
        _are_functorch_transforms_active _get_tracing_state _set_tracing_state
        _ExcludeDispatchKeyGuard _autograd._top_saved_tensors_default_hooks
        _current_graph_task_id _disabled_torch_function_impl _dispatch_get_all_op_names
        _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _dispatch_key_parse _dispatch_keys
        _dispatch_has_backend_fallback _dispatch_keyset_full_after _dispatch_tls_set_dispatch_key_included
        _dispatch_library _is_alias_of _SetExcludeDispatchKeyGuard _autograd._get_sequence_nr
        _has_storage _is_any_autocast_enabled _set_conj _set_neg _set_throw_on_mutable_data_ptr
        _autograd.SavedTensor.data _autograd.SavedTensor.unpack_hook _functorch.peek_interpreter_stack
        _functorch.is_functorch_wrapped_tensor
        _should_allow_numbers_as_tensors _storage_Use_Count _storage_id _to_dlpack
        _dynamo.eval_frame.set_code_exec_strategy _dynamo.eval_frame._FrameExecStrategy
        _dynamo.guards._empty_strided_cpu
    """,
    "torch": """
        UntypedStorage._cdata UntypedStorage._free_weak_ref UntypedStorage._weak_ref _foreach_add_
        _guards.CompileContext.try_get _lazy_clone _ops._OpNamespace.__getattr__ nn.Module._call_impl
        ops.aten._has_compatible_shallow_copy_type ops.aten._reshape_alias ops.aten._to_copy
        ops.aten.add.Tensor._schema ops.aten.add._qualified_op_name _disable_dynamo
        nn.modules.module._has_any_global_hook _ops.resolve_key ops.aten.add.Tensor._op_dk
        _foreach_clamp_max_ _foreach_clamp_min_ _foreach_mul_ _foreach_norm
    """,
    "torch._dynamo": "eval_frame._maybe_set_eval_frame eval_frame._stance eval_frame.OptimizeContext",
    "torch._functorch._aot_autograd.runtime_wrappers": "call_func_at_runtime_with_args",
    "torch._inductor.codecache": "PyCodeCache.modules",
    "torch._tensor": "Tensor",
    "torch.amp": "GradScaler._check_inf_per_device GradScaler._get_scale_async GradScaler._maybe_opt_step",
    "torch.autograd.forward_ad": "_current_level",
    "torch.autograd.profiler": "_is_profiler_enabled _run_on_profiler_stop profile._start_trace",
    "torch.distributed.checkpoint._state_dict_stager": "StateDictStager._offload_tensor",
    "torch.distributed.distributed_c10d": """
        ProcessGroup._get_sequence_number_for_group _get_default_store _world.pg_map
    """,
    "torch.distributed.tensor": """
        DTensor._local_tensor DTensor._spec _dtensor_spec.DTensorSpec _dtensor_spec.TensorMeta
        _utils.compute_local_shape_and_global_offset
    """,
    "torch.fx.experimental.proxy_tensor": "HANDLED_TYPES",
    "torch._subclasses.fake_tensor": "_check_for_subclass_arg",
    "torch.optim.optimizer": "Optimizer._patch_step_function _foreach_supported_types",
    "torch.utils._foreach_utils": "_foreach_supported_types",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "torch.utils.checkpoint": "_CheckpointFrame",
    "torch.utils._pytree": "tree_leaves tree_map_only",
}
"""By module. Those that are slow to import are checked once the program has imported them."""


def unsupported_torch(what: str) -> OffloadError:
    return OffloadError(
        f"offloadctl relies on private parts of torch, and in torch {torch.__version__} {what}. "
        "Upgrade offloadctl, or install a torch that its package accepts."
    )


def _is_missing(module: str, name: str) -> bool:
    try:
        attrgetter(name)(sys.modules[module])
    except AttributeError:
        return True
    return False


def require_torch_internals() -> None:
    imported = ((module, names) for module, names in INTERNALS.items() if module in sys.modules)
    if moved := [f"{m}.{name}" for m, names in imported for name in names.split() if _is_missing(m, name)]:
        raise unsupported_torch(f"these have moved: {', '.join(moved)}")
