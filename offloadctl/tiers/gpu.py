"""Copies between slabs and a GPU, ordered against torch's stream by events.

Note [The host runs ahead]
    Python queues work long before a GPU does it, and a host that waits for a copy leaves the GPU with an
    empty queue. So a copy can be *left running*: the current stream waits for it, and so does any other
    stream as soon as offloadctl is called on it. The host waits only before it touches a block in RAM itself.
"""

from collections import deque
from collections.abc import Sequence

import torch

from offloadctl import _native
from offloadctl._native import CudaEvent
from offloadctl.errors import OffloadError
from offloadctl.tiers.blocks import MemoryBlock
from offloadctl.tiers.pinning import Pinning

DRIVER_LIBRARIES = {"cuda": "libcuda.so.1"}
"""The device types that can be offloaded from, with the CUDA driver of each."""
_Pairs = Sequence[tuple[MemoryBlock, MemoryBlock]]
"""Each is a block on the GPU, then one in a slab."""


def open_driver(device: torch.device) -> "_native.CudaDevice":
    """Or say why nothing can be offloaded from the device."""
    if device.type not in DRIVER_LIBRARIES:
        raise OffloadError(f"offloadctl works on the CPU and on CUDA devices, not on {device}.")
    # NVIDIA's driver may be installed too, and would be handed another vendor's addresses.
    if torch.version.hip:
        raise OffloadError(
            f"offloadctl works on the CPU and on NVIDIA's GPUs, not on {device} of a ROCm torch."
        )
    try:
        return _native.CudaDevice(DRIVER_LIBRARIES[device.type], device.index or 0)
    except (OSError, _native.CudaError) as error:
        raise OffloadError(f"gpu: offloading from {device} needs NVIDIA's CUDA driver: {error}") from error


class GpuLink:
    """A copy starts `after` an event, or the kernels queued so far. Its own event says when it has landed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._module = torch.get_device_module(device)
        self._driver = open_driver(device)
        self._pinning = Pinning(self._driver, str(device))
        self._running: deque[CudaEvent] = deque()
        self._waiting_stream = 0

    def follow_stream(self) -> int:
        """The current stream, once it waits for the copies left running. See Note [The host runs ahead]."""
        stream = int(self._module.current_stream(self.device).cuda_stream)
        if stream != self._waiting_stream and not self._module.is_current_stream_capturing():
            for event in self._running:
                event.block(stream)
            self._waiting_stream = stream
        return stream

    def leave_running(self, event: CudaEvent) -> None:
        self.kernels_wait_for(event)
        self._running.append(event)
        while self._running and self._running[0].done():
            self._running.popleft()

    def wait_for_running(self) -> None:
        while self._running:
            self._running[0].wait()
            self._running.popleft()

    def mark(self) -> CudaEvent:
        """An event that follows the kernels queued so far."""
        return self._driver.record(self.follow_stream())

    def kernels_wait_for(self, event: CudaEvent) -> None:
        event.block(self.follow_stream())

    def upload(self, pairs: _Pairs, after: CudaEvent | None = None) -> CudaEvent:
        return self._driver.upload(self._copies(pairs), after or self.mark())

    def download(self, pairs: _Pairs, after: CudaEvent | None = None) -> CudaEvent:
        return self._driver.download(self._copies(pairs), after or self.mark())

    def _copies(self, pairs: _Pairs) -> list[tuple[int, _native.Slab, int, int]]:
        copies = []
        for on_gpu, on_host in pairs:
            assert on_host.slab is not None
            self._pinning.before_copy(on_host.slab)
            copies.append((on_gpu.address, on_host.slab, on_host.offset, on_host.nbytes))
        return copies

    def close(self) -> None:
        self._driver.close()
