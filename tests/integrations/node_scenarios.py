"""Ranks that train side by side under limits that they share."""

import os
import signal
from types import SimpleNamespace

import psutil
import torch
from torch import distributed

from offloadctl import AdaptiveOffload, CapacityError
from offloadctl.control.controller import Controller
from offloadctl.memory import node
from offloadctl.sensors import disk
from offloadctl.sensors.board import nameless_file_bytes
from tests.children import MiB, status_bytes

RESERVE_BYTES = 32 * MiB


def _gathered(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def _weights(state_mib):
    """With their gradients, which stay, so that nothing but the state changes the resident size."""
    weights = [torch.ones(MiB // 4, requires_grad=True) for _ in range(state_mib // 2)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    return weights


def _start(state_mib):
    distributed.init_process_group("gloo")
    # The first streamed step faults in the libraries' pages.
    with AdaptiveOffload(torch.optim.AdamW(_weights(2)), {"placement": {"nvme": 1.0}}) as opt:
        opt.step()
    return torch.optim.AdamW(_weights(state_mib[distributed.get_rank()]))


def _plan_at_the_same_moment():
    replan = Controller.replan

    def then_wait(*args, **kwargs):
        Controller.replan = replan
        try:
            return replan(*args, **kwargs)
        finally:
            distributed.barrier()

    Controller.replan = then_wait


def _shrink_the_machine(total_bytes):
    ranks = [psutil.Process(pid) for pid in _gathered(os.getpid())]
    psutil.virtual_memory = lambda: SimpleNamespace(
        total=total_bytes, available=total_bytes - sum(rank.memory_info().rss for rank in ranks)
    )


def _train(inner, policy, steps):
    opt, placements = AdaptiveOffload(inner, policy), []
    distributed.barrier()
    _plan_at_the_same_moment()
    try:
        for _ in range(steps):
            opt.step()
            placements.append(opt.stats().bytes)
            distributed.barrier()
    except CapacityError as error:
        return SimpleNamespace(error=str(error), peak_bytes=status_bytes("VmHWM"))
    except RuntimeError:  # The other rank was refused, and has left.
        return SimpleNamespace(error=None, peak_bytes=status_bytes("VmHWM"))
    return SimpleNamespace(
        placements=placements, source=opt.stats().limits["cpu"].source, peak_bytes=status_bytes("VmHWM")
    )


def share_ram(
    limit, state_mib, room_mib, steps=3, divides=True, nvme="auto", ballast_mib=0, only_a_group=False
):
    """`room_mib` is what the limit leaves for the state of both ranks."""
    inner = _start(state_mib)
    _ballast = torch.ones(ballast_mib * MiB * (distributed.get_rank() == 0), dtype=torch.uint8)
    budget_bytes = sum(_gathered(status_bytes("VmRSS"))) + room_mib * MiB + RESERVE_BYTES
    policy = {"cpu": {"reserve": RESERVE_BYTES}, "nvme": nvme}
    if limit == "machine":
        _shrink_the_machine(budget_bytes)
    else:
        policy["cpu"]["node_limit"] = budget_bytes
    if not divides:
        node.current_job = lambda: None
    for variable in ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if only_a_group else ():
        del os.environ[variable]
    result = _train(inner, policy, steps)
    result.budget_bytes = budget_bytes
    if limit == "machine":
        distributed.barrier()  # The other rank still asks for this one's size.
    return result


def share_disk(limit, state_mib, room_mib):
    inner, pids = _start(state_mib), _gathered(os.getpid())
    policy = {"placement": {"nvme": 1.0}, "nvme": {"reserve": 0}}
    if limit == "disk":
        device_id = disk.file_system(os.environ["OFFLOADCTL_NVME_PATH"]).device_id
        before = sum(nameless_file_bytes(pid)[device_id] for pid in pids)
        distributed.barrier()
        disk.free_bytes = lambda _: (
            room_mib * MiB + before - sum(nameless_file_bytes(pid)[device_id] for pid in pids)
        )
    else:
        policy["nvme"][limit] = room_mib * MiB
    return _train(inner, policy, steps=2)


def outlive_the_other_rank():
    opt = AdaptiveOffload(_start([8, 8]), {"placement": {"nvme": 1.0}})
    opt.step()
    other = psutil.Process(_gathered(os.getpid())[1])
    if distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    while other.status() != psutil.STATUS_ZOMBIE:
        os.sched_yield()
    opt.step()
    return opt.stats().steps, other.pid
