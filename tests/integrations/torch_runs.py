"""A small training run under DDP or FSDP2, on one rank."""

import contextlib
import copy

import torch
from torch import distributed, nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from offloadctl import AdaptiveOffload
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK

POLICIES = (ON_DISK, ADAPTIVE, HALF_ON_DISK)


def join():
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    return distributed.get_rank(), distributed.get_world_size()


def _network(seed, norm):
    """Shards of the middle layer are uneven, and only one rank has any of the last."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(33, 300), nn.Tanh(), nn.Linear(300, 257), norm(257), nn.Linear(257, 1))


def _under(engine, model):
    size = join()[1]
    if engine == "none":
        return model
    if engine.startswith("ddp"):
        return DistributedDataParallel(model, gradient_as_bucket_view=engine == "ddp with bucket views")
    if engine == "fsdp2":
        mesh = init_device_mesh("cpu", (size,))
    else:
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
    if engine == "fsdp2 and tp":
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = mesh["outer"]
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _whole(value):
    if isinstance(value, dict):
        return {key: _whole(child) for key, child in sorted(value.items())}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    return copy.deepcopy(value)


class Run:
    def __init__(self, engine, dtype="float32", policy=None, seed=0, make=torch.optim.AdamW):
        self.rank, self.engine, self.dtype = join()[0], engine, getattr(torch, dtype)
        self.bare = _network(seed, nn.BatchNorm1d if "ddp" in engine or engine == "none" else nn.LayerNorm)
        self.model = _under(engine, self.bare.to(self.dtype))
        self.opt = make(self.model.parameters())
        if policy:
            self.opt = AdaptiveOffload(self.opt, policy, self.model)

    @contextlib.contextmanager
    def _syncing(self, syncs):
        if hasattr(self.model, "set_requires_gradient_sync"):
            self.model.set_requires_gradient_sync(syncs)
        with self.model.no_sync() if "ddp" in self.engine and not syncs else contextlib.nullcontext():
            yield

    def train(self, *steps, moves=False):
        """With `moves`, placement changes at each step, and differs between the ranks."""
        for step in steps:
            if moves:
                self.opt.set_policy(POLICIES[(step + self.rank) % 3])
            for part in range(2):
                reader = self.rank // 2 if "tp" in self.engine else self.rank
                generator = torch.Generator().manual_seed(100 * step + 10 * part + reader)
                with self._syncing(part == 1):
                    outputs = self.model(torch.randn(4, 33, generator=generator).to(self.dtype))
                    (outputs.float() - 1).square().mean().backward()
            if "tp" not in self.engine:  # Torch cannot add up norms from several meshes.
                assert _whole(nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)) > 0.01
            self.opt.step()
            self.opt.zero_grad(set_to_none=step % 2 == 0)
        return self

    def evaluate(self):
        """FSDP2 then leaves gathered parameters in the model."""
        with torch.no_grad():
            self.model(torch.ones(4, 33, dtype=self.dtype))
        return self

    def contents(self):
        """Gathered, so that it can be compared between jobs of any size."""
        weights = {name: self.bare.state_dict()[name] for name, _ in self.bare.named_parameters()}
        return _whole({"weights": weights, "state": self.opt.state_dict()["state"]})

    def for_dcp(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.opt), strict=True))

    def save(self, saver, folder):
        if saver == "opt.save":
            self.opt.save(folder)
        elif saver == "dcp.save":
            dcp.save(self.for_dcp(), checkpoint_id=folder)
        else:
            return dcp.async_save(self.for_dcp(), checkpoint_id=folder, process_group=distributed.new_group())
        return None

    def load(self, saver, folder):
        if saver == "opt.save":
            self.opt.load(folder)
            return self
        dcp.load(state := self.for_dcp(), checkpoint_id=folder)
        set_state_dict(
            self.model, self.opt, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        return self
