"""What each rank does in the tests of DDP, FSDP2, the node and several ranks' checkpoints."""

import contextlib
import copy
import gc
import io
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import distributed, nn, optim
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from offloadctl import AdaptiveOffload, CheckpointError
from offloadctl.checkpoint import resharding
from offloadctl.tensors import guard
from offloadctl.tensors.shards import local
from offloadctl.update.inventory import is_paged
from tests.checkpoint.folders import flip_bit, shards_of
from tests.children import MiB, cap_data
from tests.compiling.blocks import Stack
from tests.integrations.ddp_scenarios import *  # noqa: F403
from tests.integrations.node_scenarios import outlive_the_other_rank, share_disk, share_ram  # noqa: F401
from tests.integrations.resume_scenarios import *  # noqa: F403
from tests.integrations.torch_runs import POLICIES, Run, join
from tests.limits import engine_job
from tests.training import ACTIVATIONS_TOO, ADAPTIVE, ON_DISK, assert_identical, move_small_activations_too

guard._install()  # Every rank would, at its first eviction.
gc.freeze()  # Every rank's collections would walk, and so copy, all that is imported.


class RowScaled(optim.Optimizer):
    """Has a sharded tensor with a value for each row, and a replicated one with a value for each column."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for param in (param for param in self.param_groups[0]["params"] if param.dim() == 2):
            state, squares = self.state[param], param.grad.square()
            columns = squares.sum(0).redistribute(placements=[Replicate()])
            state["rows"] = state.get("rows", 0) + squares.sum(1, keepdim=True)
            state["columns"] = state.get("columns", 0) + columns
            param.sub_(param.grad / (1 + state["rows"] + state["columns"]))


def _on_disk(opt):
    return opt.stats().bytes["nvme"]


def train_and_save(engine, dtypes, savers, folder, is_factored=False):
    """By dtype, the unwrapped run's contents when the wrapped one saved, and a step later."""
    expected, make = {}, RowScaled if is_factored else optim.AdamW
    for dtype in dtypes:
        plain, run = Run(engine, dtype, make=make), Run(engine, dtype, ON_DISK, make=make)
        initial, on_disk = copy.deepcopy(local(plain.bare[2].weight.detach())), []
        for step in range(3):
            plain.train(step)
            on_disk.append(_on_disk(run.train(step, moves=True).opt))
        assert min(on_disk) == 0 < max(on_disk)
        assert not torch.equal(local(run.bare[2].weight), initial)
        run.opt.set_policy(ON_DISK)
        run.train(3).evaluate()
        uploads = [run.save(saver, folder / dtype / saver) for saver in savers]
        expected[dtype] = plain.train(3).contents(), plain.train(4).contents()
        assert_identical(run.train(4).contents(), expected[dtype][1])
        for upload in filter(None, uploads):
            upload.result()
    return expected


def resume(engine, savers, folder, expected, is_as_saved=False, is_factored=False):
    make = RowScaled if is_factored else optim.AdamW
    resharding.BAND_BYTES = 1000 if join()[1] == 3 else 50_000  # Less than a row, and many rows.
    for dtype, (saved, final) in expected.items():
        endings = [final] if is_as_saved else []
        for saver in savers:
            run = Run(engine, dtype, POLICIES[2 * (join()[0] % 2)], seed=1, make=make)
            if is_as_saved:
                run.evaluate()
            assert _on_disk(run.load(saver, folder / dtype / saver).opt) > 0
            assert_identical(run.contents(), saved)
            endings.append(run.train(4).contents())
            assert_identical(endings[-1], endings[0])
        assert not torch.equal(endings[-1]["weights"]["2.weight"], saved["weights"]["2.weight"])


def with_masters(folder):
    """Against fp32 AdamW on copies of the shards. The state passes through a checkpoint and a state dict."""

    class Mixed(optim.AdamW):
        def __init__(self, params):
            self.weights = list(params)
            super().__init__(weight.detach().float() for weight in self.weights)

        def step(self):
            pairs = list(zip(self.weights, self.param_groups[0]["params"], strict=True))
            for weight, master in pairs:
                master.grad, weight.grad = weight.grad.float(), None
            super().step()
            for weight, master in pairs:
                weight.detach().copy_(master)

    policy = ON_DISK | {"master_weights": True}
    Run("fsdp2", "bfloat16", policy).train(0).opt.save(folder)
    run = Run("fsdp2", "bfloat16", policy, seed=1).load("opt.save", folder).train(2)
    run.opt.load_state_dict(copy.deepcopy(run.opt.state_dict()))
    plain = Run("fsdp2", "bfloat16", make=Mixed).train(0, 2, 4)
    shards = [[local(param) for param in each.model.parameters()] for each in (run.train(4), plain)]
    assert_identical(*shards)
    assert _on_disk(run.opt) == 12 * sum(shard.numel() for shard in shards[0])


def touch_offloaded_state():
    """Twice, since DTensor takes a shorter way through an operator that it has seen."""

    def touch(run):
        first, second = (run.opt.state[run.bare[index].weight] for index in (2, 0))
        first["exp_avg"].mul_(2)
        view = first["exp_avg_sq"].detach()[:, 5:9]
        run.train(1)
        view.add_(1)
        torch._foreach_add_([first["exp_avg"], second["exp_avg"]], 0.5)
        seen = (
            first["exp_avg"].norm(),
            second["exp_avg"] + second["exp_avg_sq"],
            copy.deepcopy(first)["exp_avg"],
        )
        return [tensor.full_tensor() for tensor in seen], run.train(2).contents()

    plain, run = Run("fsdp2").train(0), Run("fsdp2", policy=ON_DISK).train(0)
    for _ in range(2):
        assert_identical(touch(run), touch(plain))
    assert run.train(3).opt.stats().offload_fraction == 1


def _counter(is_sharded):
    """After n steps, its momentum is n times the rank's number, or n for a DTensor."""
    rank, world_size = join()
    param = torch.zeros(100)
    if is_sharded:
        param = distribute_tensor(param, init_device_mesh("cpu", (world_size,)), [Shard(0)])
    param = nn.Parameter(param)
    param.grad = torch.full_like(param, 1 if is_sharded else rank + 1)
    return AdaptiveOffload(optim.SGD([param], momentum=1), ON_DISK)


def _count(opt):
    (param,) = opt.param_groups[0]["params"]
    (count,) = (local(opt.state[param]["momentum_buffer"]) / local(param.grad)).unique().tolist()
    return count


def count_and_save(folder, is_sharded, saves, killed=None):
    """Saves after each of these steps. Rank `killed` dies in the last, once the others have published."""
    opt = _counter(is_sharded)
    for step in range(1, max(saves) + 1):
        opt.step()
        distributed.barrier()
        if step == max(saves) and distributed.get_rank() == killed:
            _die_before_publishing(folder)
        if step in saves:
            opt.save(folder)


def _die_before_publishing(folder):
    other = folder / f"rank-{1 - distributed.get_rank()}-of-{distributed.get_world_size()}/offloadctl.json"
    before = other.exists() and other.read_text()

    def die(*_):
        while not other.exists() or other.read_text() == before:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    Path.replace = die


def loaded_count(folder, is_sharded):
    (opt := _counter(is_sharded)).load(folder)
    return _count(opt)


def resume_and_save(folder, is_sharded):
    (opt := _counter(is_sharded)).load(folder)
    opt.step()
    distributed.barrier()
    opt.save(folder)


def one_rank_fails(folder, has_a_disk_each):
    """Each error is raised on both ranks, which then carry on together."""
    opt, rank = _counter(is_sharded=True), join()[0]
    folder /= f"node-{rank * has_a_disk_each}"
    opt.step()
    opt.save(folder)
    opt.step()
    opt.param_groups[0]["extra"] = print if rank else None
    with pytest.raises(CheckpointError, match="extra cannot be stored"):
        opt.save(folder)
    hook = opt.register_state_dict_pre_hook(lambda _: 1 / (1 - rank))
    with hook, pytest.raises(ZeroDivisionError if rank else CheckpointError, match="division by zero"):
        opt.save(folder)
    opt.load(folder)
    assert _count(opt) == 1
    opt.step()
    opt.save(folder)
    opt.step()
    if rank:
        flip_bit(*shards_of(folder / "rank-1-of-2"), -1)
    with pytest.raises(CheckpointError, match="was altered"):
        opt.load(folder)
    assert _count(opt) == 3


def never_mixes_saves(folder):
    opt, rank = _counter(is_sharded=True), join()[0]
    for name in "01":
        opt.step()
        opt.save(folder / name)
    with pytest.raises(CheckpointError, match=f"rank {1 - rank} another after step {2 - rank}"):
        opt.load(folder / str(rank))
    assert _count(opt) == 2
    distributed.destroy_process_group()
    with pytest.raises(CheckpointError, match="Save before destroy_process_group"):
        opt.save(folder / "0")


def tied_dtensors(folder):
    opt = _counter(is_sharded=True)
    opt.step()
    (state,) = opt.state.values()
    state["again"] = state["momentum_buffer"]
    opt.save(folder)
    opt.load(folder)
    (state,) = opt.state.values()
    state["again"].add_(4)
    assert _count(opt) == 5
    state["again"] = state["momentum_buffer"].view(100, 1)
    with pytest.raises(CheckpointError, match="overlap in memory"):
        opt.save(folder)


def rank_0_saves_alone(folder):
    run = Run("ddp", policy=ON_DISK).train(0)
    if run.rank == 0:
        run.opt.save(folder)
    distributed.barrier()
    loaded = Run("ddp", policy=ON_DISK, seed=1).load("opt.save", folder / "rank-0-of-2")
    assert_identical(loaded.contents(), run.contents())


def one_rank_has_no_room(engine):
    run = Run(engine, policy=ON_DISK).train(0)
    if run.rank == 1:
        run.opt.set_policy(ON_DISK | {"nvme": {"limit": "1KiB"}})
    run.train(1, 2)


def _large():
    """128 MiB of Adam's state on each of two ranks."""
    mesh = init_device_mesh("cpu", (join()[1],))
    shards = (
        distribute_tensor(torch.zeros(1024, 1024), mesh, [Shard(0)], src_data_rank=None) for _ in range(32)
    )
    model = nn.ParameterList(shard.clone() for shard in shards)
    gradient = torch.ones_like(model[0])
    for param in model:
        param.grad = gradient
    opt = AdaptiveOffload(optim.Adam(model.parameters(), betas=(0.5, 0.5), fused=True), ON_DISK)
    opt.step()
    return model, opt


def save_under_a_cap(folder):
    model, opt = _large()
    group = distributed.new_group()
    dcp.async_save({"warm": torch.ones(1)}, checkpoint_id=folder / "warm", process_group=group).result()
    cap_data(96 * MiB)
    opt.save(folder / "opt")
    dcp.save(get_optimizer_state_dict(model, opt), checkpoint_id=folder / "dcp")
    state = get_optimizer_state_dict(model, opt)
    upload = dcp.async_save(state, checkpoint_id=folder / "async", process_group=group)
    opt.step()
    upload.result()
    return _on_disk(opt)


def load_under_a_cap(folder):
    def assert_loaded():
        assert all(local(state["exp_avg"]).eq(0.5).all() for state in opt.state.values())
        opt.step()

    model, opt = _large()
    opt.step()
    cap_data(96 * MiB)
    opt.load(folder / "opt")
    assert_loaded()
    for name in ("dcp", "async"):
        dcp.load(state := get_optimizer_state_dict(model, opt), checkpoint_id=folder / name)
        set_optimizer_state_dict(model, opt, state)
        assert_loaded()
    return _on_disk(opt)


def run_example(arguments):
    sys.argv = ["fsdp2.py", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path("examples/fsdp2.py", run_name="__main__")
    return output.getvalue()


def pressed_in_the_middle_of_passes(engine):
    """The kinds that left, when all that could was told to while the engine's parameters were in use."""
    run, kinds = Run(engine, policy=ADAPTIVE), set()
    session = run.opt._session

    def press(*_):
        with session.store.exclusive():
            session.controller.shed([torch.device("cpu")], 1)
        kinds.update(storage.kind.name for storage in session.store.storages if storage.blocks)

    run.bare[2].register_forward_pre_hook(press)
    run.bare[3].register_forward_pre_hook(press)
    run.bare[1].register_full_backward_hook(press)
    assert_identical(run.train(0, 1).contents(), Run(engine).train(0, 1).contents())
    return kinds


def through_torch_save(folder):
    run, path = Run("fsdp2", policy=ON_DISK).train(0), folder.with_name(f"{join()[0]}.pt")
    torch.save(run.opt.state_dict(), path)
    assert run.opt.stats().offload_fraction == 1
    run.opt.load_state_dict(torch.load(path, mmap=True))
    assert run.opt.stats().offload_fraction == 1
    assert_identical(run.train(1).contents(), Run("fsdp2").train(0, 1).contents())


def moves_activations(engine):
    move_small_activations_too()
    run = Run(engine, policy=ACTIVATIONS_TOO).train(0, 1, 2)
    assert_identical(run.contents(), Run(engine).train(0, 1, 2).contents())
    return run.opt.stats().activation_bytes["nvme"]


def compiled_blocks_and_a_reference(backend, compile_):
    """Returns whether the weights of each model are paged."""
    rank, outcomes = join()[0], []
    for is_wrapped in (False, True):
        student, reference = Stack(), Stack(inner=700)
        for each in (student, reference):
            compile_(each, backend=backend)
        model = DistributedDataParallel(student)
        opt = optim.AdamW(model.parameters())
        if is_wrapped:
            opt = AdaptiveOffload(opt, ON_DISK | {"offload": "all"}, model, manage=[reference])
        with torch.compiler.set_stance("fail_on_recompile" if is_wrapped else "default"):
            for step in range(3):
                for part, syncing in enumerate((model.no_sync, contextlib.nullcontext)):
                    inputs = torch.full((4, 33), (1 + rank + step + part) / 8)
                    with torch.no_grad():
                        target = reference(inputs)
                    with syncing():
                        (model(inputs) - 2 * target).square().mean().backward()
                    getattr(opt, "sleep", int)()
                opt.step()
                opt.zero_grad()
        outcomes.append([list(student.parameters()), opt.state_dict()])
    assert_identical(*outcomes)
    return [all(map(is_paged, each.parameters())) for each in (student, reference)]


def trains_under_a_ram_limit(names_model, **job):
    join()

    def start(model, policy):
        fully_shard(model.layers)
        fully_shard(model)
        opt = AdaptiveOffload(optim.AdamW(model.parameters()), policy, model if names_model else None)
        return lambda tokens: (model(tokens).backward(), opt.step(), opt.zero_grad())

    return engine_job.train(start, **job)
