"""Copies between slabs and a GPU, ordered against torch's stream by events."""

from collections.abc import Sequence

import torch

from offloadctl import _native
from offloadctl.errors import OffloadError
from offloadctl.tiers.blocks import MemoryBlock
from offloadctl.tiers.pinning import Pinning

DRIVER_LIBRARIES = {"cuda": "libcuda.so.1"}
"""The device types that can be offloaded from, with the CUDA driver of each."""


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
    """A copy starts after the kernels queued so far. Its event says when its bytes have landed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._module = torch.get_device_module(device)
        self._driver = open_driver(device)
        self._pinning = Pinning(self._driver, str(device))

    def _stream(self) -> int:
        return int(self._module.current_stream(self.device).cuda_stream)

    def mark(self) -> "_native.CudaEvent":
        """An event that follows the kernels queued so far."""
        return self._driver.record(self._stream())

    def kernels_wait_for(self, event: "_native.CudaEvent") -> None:
        event.block(self._stream())

    def upload(self, pairs: Sequence[tuple[MemoryBlock, MemoryBlock]]) -> "_native.CudaEvent":
        """Each pair is a block on the GPU, then one in a slab."""
        return self._driver.upload(self._copies(pairs), self.mark())

    def download(self, pairs: Sequence[tuple[MemoryBlock, MemoryBlock]]) -> "_native.CudaEvent":
        """Each pair is a block on the GPU, then one in a slab."""
        return self._driver.download(self._copies(pairs), self.mark())

    def _copies(
        self, pairs: Sequence[tuple[MemoryBlock, MemoryBlock]]
    ) -> list[tuple[int, _native.Slab, int, int]]:
        copies = []
        for on_gpu, on_host in pairs:
            assert on_host.slab is not None
            self._pinning.before_copy(on_host.slab)
            copies.append((on_gpu.address, on_host.slab, on_host.offset, on_host.nbytes))
        return copies

    def close(self) -> None:
        self._driver.close()
