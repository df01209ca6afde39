"""What `save` and `load` add to the resident size, and the rate of `save` against the disk's own.

Each case runs in a fresh process. Choose the disk with OFFLOADCTL_NVME_PATH.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from offloadctl import AdaptiveOffload
from offloadctl._native import SlabPool, allocate_space
from offloadctl.analysis.bench.fresh_process import Failure, in_fresh_process
from offloadctl.sensors.disk import default_swap_folder
from offloadctl.tiers.engines import open_engine
from offloadctl.units import KiB, MiB, format_bytes

TENSOR_BYTES = 4 * MiB
WRITE_BYTES, WRITES_IN_FLIGHT = 8 * MiB, 4


def status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * KiB


def resident_rise(call: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status_bytes("VmRSS")
    call()
    return status_bytes("VmHWM") - before


def trained(state_bytes: int, ram_bytes: int | None) -> AdaptiveOffload:
    """Fused AdamW after two steps, with `ram_bytes` for its state. All parameters share one gradient."""
    gradient = torch.randn(TENSOR_BYTES // 4)
    params = [nn.Parameter(torch.ones_like(gradient)) for _ in range(state_bytes // (2 * TENSOR_BYTES))]
    for param in params:
        param.grad = gradient
    inner = torch.optim.AdamW(params, fused=True)
    policy = ram_bytes and {"cpu": {"limit": status_bytes("VmRSS") + ram_bytes, "reserve": ram_bytes // 4}}
    opt = AdaptiveOffload(inner, policy)
    for _ in range(2):
        opt.step()
    return opt


def measure_memory(state_bytes: int, ram_bytes: int, folder: Path) -> str:
    opt = trained(state_bytes, ram_bytes)
    fraction = opt.stats().offload_fraction
    saving, loading = (resident_rise(partial(call, folder)) for call in (opt.save, opt.load))
    return f"{fraction:.0%} on disk: save +{saving / MiB:.0f} MiB, load +{loading / MiB:.0f} MiB"


def bare_seconds(target: Path, nbytes: int, source: Path | None = None, read_bytes: int = 0) -> float:
    """Direct, sequential writes with a full queue, and the sync. Any reads are spread evenly among them."""
    engine, pool, in_flight = open_engine("auto"), SlabPool(), deque()
    outgoing, incoming = pool.take(WRITE_BYTES), pool.take(WRITE_BYTES)
    torch.frombuffer(outgoing, dtype=torch.float32).normal_()
    source_fd = source and os.open(source, os.O_RDONLY | os.O_DIRECT)
    started, read_offset = time.perf_counter(), 0
    fd = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    allocate_space(fd, 0, nbytes)
    for offset in range(0, nbytes, WRITE_BYTES):
        in_flight.append([engine.write([(fd, offset, outgoing, 0, WRITE_BYTES)])])
        if read_offset * nbytes < read_bytes * (offset + WRITE_BYTES):
            in_flight[-1].append(engine.read([(source_fd, read_offset, incoming, 0, WRITE_BYTES)]))
            read_offset += WRITE_BYTES
        if len(in_flight) == WRITES_IN_FLIGHT:
            for transfer in in_flight.popleft():
                transfer.wait()
    for transfer in chain.from_iterable(in_flight):
        transfer.wait()
    os.fsync(fd)
    seconds = time.perf_counter() - started
    for each in filter(None, (fd, source_fd)):
        os.close(each)
    engine.close()
    return seconds


def compared(saves: list[float], bare: list[float], nbytes: int) -> str:
    shares = [theirs / ours for ours, theirs in zip(saves, bare, strict=True)]
    return (
        f"{nbytes / MiB / statistics.median(bare):.0f} MiB/s, median share {statistics.median(shares):.0%} "
        f"({min(shares):.0%} to {max(shares):.0%})"
    )


def measure_rate(state_bytes: int, ram_bytes: int | None, rounds: int, folder: Path) -> str:
    """They take turns, since a disk's rate drifts. None is timed removing its files."""
    opt, saves, writing, copying = trained(state_bytes, ram_bytes), [], [], []
    swapped_bytes = opt.stats().bytes["nvme"]
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=folder) as target:
            started = time.perf_counter()
            opt.save(target)
            saves.append(time.perf_counter() - started)
        with tempfile.TemporaryDirectory(dir=folder) as target:
            first, second = Path(target, "first"), Path(target, "second")
            writing.append(bare_seconds(first, state_bytes))
            if swapped_bytes:
                copying.append(bare_seconds(second, state_bytes, first, swapped_bytes))
    rate = state_bytes / MiB / statistics.median(saves)
    lines = [
        f"{opt.stats().offload_fraction:.0%} on disk: save {rate:.0f} MiB/s",
        f"  the disk, only writing: {compared(saves, writing, state_bytes)}",
    ]
    if copying:
        lines.append(f"  the disk, with the same reads and writes: {compared(saves, copying, state_bytes)}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ram-mib", type=int, default=128, help="the RAM allowed for state")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    ram_bytes, parent = args.ram_mib * MiB, default_swap_folder()
    assert parent is not None, "no local disk was found"
    parent.mkdir(parents=True, exist_ok=True)
    cases = [
        *(partial(measure_memory, factor * ram_bytes, ram_bytes) for factor in (4, 40)),
        *(partial(measure_rate, 16 * ram_bytes, allowed, args.rounds) for allowed in (None, 4 * ram_bytes)),
    ]
    for case in cases:
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            result = in_fresh_process(partial(case, Path(folder)), timeout_seconds=1800)
        state_bytes, allowed = case.args[:2]
        room = f"{format_bytes(allowed)} of RAM" if allowed else "no limit"
        outcome = result.reason if isinstance(result, Failure) else result
        print(f"{format_bytes(state_bytes)} of state, {room}, {outcome}", flush=True)


if __name__ == "__main__":
    main()
