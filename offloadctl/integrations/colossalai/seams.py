"""The parts of ColossalAI that the plugin relies on. Few of them are public."""

import inspect
import pkgutil

from offloadctl.errors import OffloadError

TESTED_VERSION = "0.5.0"
_INSTALL = (
    "pip install transformers peft einops && "
    f"pip install --no-deps colossalai=={TESTED_VERSION} galore_torch bitsandbytes"
)
# Each function, with the names that its body has to use: an override that is no longer called fails silently.
_SEAMS = {
    "booster.plugin.gemini_plugin:GeminiPlugin.configure": "gemini_config optim_kwargs get_param_info",
    "booster.plugin.gemini_plugin:GeminiCheckpointIO.load_sharded_optimizer": (
        "load_param_groups load_param_states optimizer_loading_epilogue"
    ),
    "zero.gemini.chunk:Chunk.init_grad_chunk": "grad_chunk pin_memory",
    "zero.gemini.chunk:Chunk.release_chunk": "is_gathered",
    "zero.gemini.chunk:Chunk.shard_move": "pin_memory cpu_shard copy_ cuda_shard",
    "zero.gemini.chunk:ChunkManager.access_chunk": "device_type shard_move",
    "zero.gemini.chunk:ChunkManager.rearrange_accumulated_grad_chunk": "cpu_shard to",
    "zero.gemini.gemini_ddp:GeminiDDP._load_from_state_dict": "_load_state_dict_pre_hooks cpu_shard copy_",
    "zero.gemini.gemini_ddp:GeminiDDP.grad_handle": "init_grad_chunk wait_stream release_chunk move_chunk",
    "zero.gemini.gemini_hook:GeminiZeROHook.pre_op": "adjust_layout get_prefetch_chunks",
    "zero.gemini.gemini_optimizer:GeminiOptimizer.__init__": "_AVAIL_OPTIM_LIST chunk16_set param_to_range",
    "zero.gemini.gemini_optimizer:GeminiOptimizer.collect_states": "pack_optimizer_states_to_tensor",
    "zero.gemini.gemini_optimizer:GeminiOptimizer.step": "_set_grad_ptr _get_combined_scale _register_states",
    "zero.gemini.placement_policy:StaticPlacementPolicy.setup_grads_device": "keep_gathered_chunk_mem",
    "zero.gemini.utils:get_temp_total_chunk_on_cuda": "cpu_shard to",
}


def _change_in(seam: str, names: str) -> str | None:
    try:
        used = inspect.unwrap(pkgutil.resolve_name(f"colossalai.{seam}")).__code__.co_names
    except (ImportError, AttributeError) as error:
        return f"{seam} cannot be found ({error})"
    missing = [name for name in names.split() if name not in used]
    return f"{seam} no longer uses {', '.join(missing)}" if missing else None


def require_seams() -> None:
    try:
        import colossalai
    except ImportError as error:
        raise ImportError(f"This integration needs ColossalAI ({error}): {_INSTALL}") from error
    for seam, names in _SEAMS.items():
        if change := _change_in(seam, names):
            raise OffloadError(
                f"offloadctl cannot work with ColossalAI {colossalai.__version__} as it is installed: "
                f"{change}. It is tested with {TESTED_VERSION}: {_INSTALL}"
            )
