"""Stands in for the GPU that ColossalAI insists on. Import it before `colossalai.zero`."""

import contextlib

import torch
from colossalai.accelerator import CpuAccelerator, set_accelerator


class _Device(str):
    """Torch reads the text, and ColossalAI the type."""

    type = "cuda"


class Stream:
    """All work is done at once, so there is nothing to wait for."""

    def _nothing(self, *_):
        return None

    wait_stream = wait_event = record_event = synchronize = _nothing


class _Accelerator(CpuAccelerator):
    def __init__(self):
        super().__init__()
        self._name = "cuda"
        self.device = _Device("cpu:0")
        self.compute_stream = self._stream = Stream()

    def use(self, device):
        self.device = _Device(device)

    def get_current_device(self):
        return self.device

    def device_count(self):
        return 1

    def synchronize(self, device=None):
        pass

    def Stream(self, *_, **__):
        return Stream()

    def current_stream(self, device=None):
        return self._stream

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self._stream = self._stream, stream or self._stream
        try:
            yield
        finally:
            self._stream = previous


ACCELERATOR = _Accelerator()
set_accelerator(ACCELERATOR)
torch.Tensor.record_stream = lambda *_: None
