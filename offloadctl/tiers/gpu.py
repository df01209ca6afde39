"""Copies between slabs and a GPU, ordered against torch's stream by events."""

import warnings
from collections.abc import Sequence

import torch

from offloadctl import _native
from offloadctl.errors import OffloadError
from offloadctl.tiers.blocks import MemoryBlock

DRIVER_LIBRARIES = {"cuda": "libcuda.so.1"}
"""The device types that can be offloaded from, with the CUDA driver of each."""


class GpuLink:
    """A copy starts after the kernels queued so far. Its event says when its bytes have landed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._module = torch.get_device_module(device)
        self._pinning_refused = False
        try:
            self._driver = _native.CudaDevice(DRIVER_LIBRARIES[device.type], device.index)
        except OSError as error:
            raise OffloadError(
                f"gpu: offloading from {device} needs NVIDIA's CUDA driver: {error}"
            ) from error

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
            self._pin(on_host.slab)
            copies.append((on_gpu.address, on_host.slab, on_host.offset, on_host.nbytes))
        return copies

    def _pin(self, slab: _native.Slab) -> None:
        if not (slab.pinned or self._pinning_refused or self._driver.pin(slab)):
            self._pinning_refused = True
            warnings.warn(
                f"The driver refused to pin memory for {self.device}. offloadctl carries on with pageable "
                "memory: results are the same, and copies are slower.",
                stacklevel=1,
            )

    def close(self) -> None:
        self._driver.close()
