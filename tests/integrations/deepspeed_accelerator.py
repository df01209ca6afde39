"""Shows DeepSpeed the simulated GPU, with streams as under CUDA."""

from functools import partial

import torch
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from offloadctl.tensors.registry import managed_storage
from tests.integrations import gpu_ranks
from tests.integrations.gpu_ranks import DEVICE


def _on_the_gpu(dtype):
    return staticmethod(partial(torch.tensor, dtype=dtype, device=DEVICE))


class _Accelerator(CPU_Accelerator):
    Event = staticmethod(partial(torch.Event, DEVICE))
    ByteTensor, FloatTensor = _on_the_gpu(torch.uint8), _on_the_gpu(torch.float32)

    def __init__(self):
        super().__init__()
        self._default_stream = torch.simgpu.current_stream()
        for name in ("stream", "current_stream", "synchronize", "empty_cache"):
            setattr(self, name, getattr(torch.simgpu, name))

    def is_synchronized_device(self):
        return False

    def use_host_timers(self):
        return True

    def device_name(self, device_index=None):
        return DEVICE

    current_device_name = device_name

    def on_accelerator(self, tensor):
        return not tensor.is_cpu

    def Stream(self):
        return torch.simgpu.Stream()

    def default_stream(self, device_index=None):
        return self._default_stream


def _record_stream(tensor, _stream):
    """The device lacks it. For DeepSpeed's own tensors, waiting now does as well as waiting at their end."""
    if managed_storage(tensor) is None:
        torch.simgpu.synchronize()


def install():
    gpu_ranks.install()
    torch.Tensor.record_stream = _record_stream
    set_accelerator(_Accelerator())
