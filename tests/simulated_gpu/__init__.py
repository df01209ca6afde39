"""A simulated GPU: the device type "simgpu" and a stand-in CUDA driver that share one machine.

`backend/` makes it a torch device, whose kernels are the CPU's, run at once. `machine/` is the driver and the
memory behind both: its copies land as late as CUDA allows, and it reports every broken rule and every access
that no event orders in `violations()`. docs/simulator.md says what is modelled.

Once installed it is the process's accelerator, so keep it out of processes that use a real GPU. As with
CUDA, a forked child cannot use the device, nor call `backward()` if its parent has. Unlike CUDA's, its memory
shows in the process's resident size (as `RssShmem`).
"""

import functools

import torch

from . import build, device_module
from .library import DEVICE_TYPE, Counters, checked_index, controls


@functools.cache
def install() -> None:
    """Build, load and register the device. Autograd counts devices once, so call this before any backward."""
    controls()
    backend = build.backend()
    torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
    torch.ops.load_library(backend)
    torch._register_device_module(DEVICE_TYPE, device_module)
    device_module.add_bindings()


def driver_path() -> str:
    """The library to load in place of libcuda.so.1."""
    return controls()._name


def reset() -> None:
    """Restore the defaults, and forget violations, totals, cached blocks and copies in flight."""
    controls().simgpu_reset()
    for index in range(torch.simgpu.device_count()):  # offloadctl's sensor keeps the program's peaks.
        torch.simgpu.reset_peak_memory_stats(index)


def set_capacity(nbytes: int, index: int = 0) -> None:
    """Set the device's total memory, which is 4 GiB by default. Its cached blocks are released."""
    if not controls().simgpu_set_capacity(checked_index(index), nbytes):
        raise ValueError(f"more than {nbytes} bytes of {DEVICE_TYPE}:{index} are already in use")


def set_neighbour_bytes(nbytes: int, index: int = 0) -> None:
    """Set how much another process holds. It cannot have what this one has reserved, even if only cached."""
    if not controls().simgpu_set_neighbour_bytes(checked_index(index), nbytes):
        raise torch.OutOfMemoryError(f"the neighbour cannot have {nbytes} bytes of {DEVICE_TYPE}:{index}")


def set_integrated(integrated: bool) -> None:
    """Make the devices say that they share the host's memory."""
    controls().simgpu_set_integrated(integrated)


def refuse_pinning(refuse: bool) -> None:
    """Make cuMemHostRegister fail with CUDA_ERROR_OUT_OF_MEMORY, which is no violation."""
    controls().simgpu_refuse_pinning(refuse)


def set_pinning_budget(nbytes: int) -> None:
    """Limit what cuMemHostRegister and torch's `pin_memory` may hold together, as WSL does."""
    controls().simgpu_set_pinning_budget(nbytes)


def use_segments(scale: int = 1) -> None:
    """Place blocks as CUDA's caching allocator does, with its sizes divided by `scale`.

    Until then each block has a segment of just its size, so that a capacity is exact and nothing fragments.
    """
    if not 1 <= scale <= 1024 or scale & (scale - 1):
        raise ValueError(f"the scale must be a power of two from 1 to 1024, not {scale}")
    controls().simgpu_set_allocator_scale(scale)


def make_hollow() -> None:
    """Neither compute nor copy tensors of 64 KiB or more, so that they take no RAM and next to no time.

    Small results of them, such as a loss or a norm, are 1.0, or 0 if they are not floating-point.
    """
    controls().simgpu_make_hollow()


def violations() -> list[str]:
    """The rules broken and races seen since the last reset, in this process and its forked children."""
    return controls().simgpu_violations().decode().splitlines()


def counters() -> Counters:
    return controls().simgpu_counters()
