"""Accelerate turns FSDP on only where it finds GPUs. Torch itself shards on the CPU as well."""

from accelerate.state import AcceleratorState, DistributedType, PartialState


def allow_fsdp_on_the_cpu():
    initialize = AcceleratorState.__init__

    def as_on_gpus(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = as_on_gpus
