"""Gives a rank the simulated GPU, which gloo does not know."""

from torch import Tensor, distributed
from torch.utils._pytree import tree_leaves, tree_map_only

from offloadctl.tiers import gpu as gpu_tier
from tests import simulated_gpu

DEVICE = "simgpu:0"
_COLLECTIVES = ("all_gather", "all_gather_into_tensor", "all_reduce", "broadcast", "reduce_scatter_tensor")


def _through_ram(collective):
    def staged(*args, **kwargs):
        copies = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        work = collective(*copies[0], **copies[1])
        if work is not None:
            work.wait()
        # The first argument takes the result.
        results, copied = (
            tree_leaves([*given, *named.values()][0]) for given, named in ((args, kwargs), copies)
        )
        for result, copy in zip(results, copied, strict=True):
            result.data.copy_(copy)
        return work

    return staged


def install():
    simulated_gpu.install()
    gpu_tier.DRIVER_LIBRARIES["simgpu"] = simulated_gpu.driver_path()
    for name in _COLLECTIVES:
        setattr(distributed, name, _through_ram(getattr(distributed, name)))
