"""A long run with constant moves holds no more at its end than near its start."""

import gc
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from offloadctl import AdaptiveOffload
from tests.children import MiB, run_child, status_bytes
from tests.faults.runs import descriptor_count, swap_descriptors
from tests.native.system import thread_ids
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, mlp_loss

STEPS, ROUND = 1000, 50


def is_kernels_own(thread):
    """io_uring starts and ends workers of its own, within a bound."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/self/task/{thread}/comm").read_text().startswith("iou-wrk")
    return True


def endure(folder):
    torch.set_num_threads(1)
    model = nn.Linear(33, 601, bias=False)
    opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), None, model)
    state = {"offload": ["optimizer"]}
    elsewhere = {"nvme": {"path": Path(folder, "other"), "engine": "threads"}}
    cycle = [ON_DISK | state, HALF_ON_DISK | state, ON_DISK | elsewhere, ON_DISK, HALF_ON_DISK | state]
    # What only the collector frees would pile up in a run that rarely triggers it.
    gc.disable()
    samples, steps_with_moves = [], 0
    for step in range(STEPS):
        moved_bytes = opt.stats().moved_bytes
        # In the first half, files and threads also come and go. In the second, one file lives throughout.
        if step < STEPS // 2:
            opt.set_policy(ADAPTIVE if step % 10 == 0 else cycle[step % 5])
        else:
            opt.set_policy([ON_DISK, HALF_ON_DISK | state][step % 2])
        opt.zero_grad()
        mlp_loss(model, step).backward()
        opt.step()
        steps_with_moves += opt.stats().moved_bytes > moved_bytes
        if step % ROUND == ROUND - 1:
            opt.flush()
            files = [link.stat() for link in swap_descriptors(folder)]
            with opt._session.store.lock:  # The monitor opens files in /proc for a moment.
                descriptors = descriptor_count()
            samples.append(
                {
                    "resident": status_bytes("VmRSS"),
                    "threads": sum(not is_kernels_own(thread) for thread in thread_ids()),
                    "descriptors": descriptors,
                    "file size": sum(file.st_size for file in files),
                    "allocated": sum(file.st_blocks * 512 for file in files),
                }
            )
    return steps_with_moves, samples


def test_memory_threads_descriptors_and_swap_stay_flat(swap_folder):
    steps_with_moves, samples = run_child(endure, folder=swap_folder)
    print(steps_with_moves, samples[2], samples[-1])
    assert steps_with_moves >= 0.75 * STEPS
    for name, slack in {
        "resident": 2 * MiB,
        "threads": 0,
        "descriptors": 0,
        "file size": 0,
        "allocated": 8192,
    }.items():
        values = [sample[name] for sample in samples]
        assert 0 < max(values[4:]) <= max(values[:4]) + slack, (name, values)
