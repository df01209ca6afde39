"""Kills, restarts and real memory limits, in child processes."""

import hashlib
import os
import random
import resource
import shutil
import signal
import threading
import time
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload
from tests.checkpoint.folders import strays_in
from tests.children import MiB, cap_data, run_child, status_bytes
from tests.native.system import set_limit
from tests.training import HALF_ON_DISK, ON_DISK, bits, mlp, mlp_loss

KILLS = int(os.environ.get("OFFLOADCTL_TEST_KILLS", "6"))


def digest(*tensors):
    return hashlib.sha256(b"".join(bits(tensor).clone().numpy().tobytes() for tensor in tensors)).hexdigest()


def train_until(last_step, policy, folder=None):
    model = mlp()
    opt = optim.AdamW(model.parameters())
    scheduler, step = optim.lr_scheduler.ExponentialLR(opt, 0.9), 0
    if policy:
        opt = AdaptiveOffload(opt, policy, model)
    if folder and Path(folder).exists():
        opt.load(folder)
        step = int(opt.state[model[0].bias]["step"])
    for seed in range(step, last_step):
        opt.zero_grad()
        mlp_loss(model, seed).backward()
        opt.step()
        scheduler.step()
    if folder:
        opt.save(folder)
    return [
        step,
        digest(*model.parameters(), *(t for p in model.parameters() for t in opt.state[p].values())),
    ]


def test_a_new_process_resumes_under_another_policy_without_the_swap_folder(folder, swap_folder):
    train_until(3, ON_DISK, folder)
    shutil.rmtree(swap_folder)
    resumed = run_child(train_until, last_step=6, policy=HALF_ON_DISK, folder=folder)
    assert resumed == [3, train_until(6, None)[1]]


def counting_run():
    """After n steps, each momentum is n and each weight n(n + 1)/2."""
    model = nn.ParameterList(torch.zeros(size) for size in (1 << 20, 70_001, 3))
    opt = AdaptiveOffload(optim.SGD(model.parameters(), lr=1, momentum=1, maximize=True), ON_DISK, model)
    return model, opt


def resume_and_keep_saving(folder, report):
    model, opt = counting_run()
    opt.load(folder)
    count = opt.param_groups[0]["count"]
    for param in model:
        assert param.eq(count * (count + 1) // 2).all()
        assert not count or opt.state[param]["momentum_buffer"].eq(-count).all()
    seconds = None
    while True:
        for param in model:
            param.grad = torch.ones_like(param)
        opt.step()
        report.send((count, seconds))
        opt.param_groups[0]["count"] = count = count + 1
        started = time.perf_counter()
        opt.save(folder)
        seconds = time.perf_counter() - started


def kill_saves(folder, kills):
    """Forks its victims, which spares each the import of torch."""
    torch.set_num_threads(1)
    folder, context, saved_count, interrupted = Path(folder), get_context("fork"), 0, 0
    with counting_run()[1] as opt:
        opt.param_groups[0]["count"] = 0
        opt.save(folder)
    for _ in range(kills):
        receiver, sender = context.Pipe(duplex=False)
        victim = context.Process(target=resume_and_keep_saving, args=(folder, sender), daemon=True)
        with sender:
            victim.start()
        assert receiver.recv()[0] >= saved_count
        saved_count, seconds = receiver.recv()
        time.sleep(random.uniform(0, seconds))
        victim.kill()
        victim.join()
        assert victim.exitcode == -signal.SIGKILL
        interrupted += bool(strays_in(folder))
    with counting_run()[1] as opt:
        opt.load(folder)
        assert opt.param_groups[0]["count"] >= saved_count
        opt.save(folder)
    return interrupted


def test_kills_at_random_moments_leave_a_checkpoint_and_nothing_else(folder, swap_folder):
    interrupted = run_child(kill_saves, folder=folder, kills=KILLS)
    print(f"{interrupted} of {KILLS} kills left a save unfinished")
    assert not strays_in(folder)
    assert not list(swap_folder.iterdir())


def resident_range(call):
    """Sampled, because the high-water mark remembers the steps before."""
    before = peak = status_bytes("VmRSS")
    has_ended = threading.Event()

    def sample():
        nonlocal peak
        while not has_ended.wait(0.002):
            peak = max(peak, status_bytes("VmRSS"))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        call()
    finally:
        has_ended.set()
        sampler.join()
    return before, peak


def sums(states):
    return [tensor.sum().item() for state in states.values() for tensor in state.values()]


def under_limits(folder, limit_kind, state_room):
    """256 MiB of state in 512 tensors, with 64 descriptors."""
    torch.set_num_threads(1)
    train_until(1, ON_DISK, f"{folder}-warm-up")
    threading.stack_size(MiB)
    params = [nn.Parameter(torch.zeros(MiB // 8)) for _ in range(256)]
    for param in params:
        param.grad = torch.rand_like(param)
    set_limit(resource.RLIMIT_NOFILE, 64)
    limit = status_bytes("VmRSS") + state_room
    if limit_kind == "RLIMIT_DATA":
        cap_data(state_room)
    policy = {
        "cpu": {"limit": limit, "reserve": "16MiB"} if limit_kind == "cpu.limit" else {"reserve": "16MiB"}
    }
    opt = AdaptiveOffload(optim.Adam(params, fused=True), policy)

    opt.step()
    saved, fraction = sums(opt.state), opt.stats().offload_fraction
    ranges = [resident_range(lambda: opt.save(folder))]
    opt.step()
    assert sums(opt.state) != saved
    ranges.append(resident_range(lambda: opt.load(folder)))
    assert sums(opt.state) == saved
    torch.save(opt.state_dict(), f"{folder}.pt")
    opt.step()
    return {"ranges": ranges, "fraction": fraction, "limit": limit, "sums": saved}


@pytest.mark.parametrize(
    ("limit_kind", "state_room"),
    [("cpu.limit", 64 * MiB), ("RLIMIT_DATA", 64 * MiB), ("cpu.limit", 352 * MiB)],
)
def test_saving_and_loading_stay_within_the_limit(limit_kind, state_room, folder):
    run = run_child(under_limits, folder=folder, limit_kind=limit_kind, state_room=state_room)
    assert run["fraction"] > 0.75 if state_room < 256 * MiB else run["fraction"] == 0
    for before, peak in run["ranges"]:
        assert peak - before < 48 * MiB
        assert peak < run["limit"] or limit_kind == "RLIMIT_DATA"
    stock = torch.load(f"{folder}.pt", mmap=True, weights_only=True)["state"]
    assert sums(stock) == pytest.approx(run["sums"], rel=1e-5)
