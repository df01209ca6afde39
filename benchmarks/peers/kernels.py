"""The sides that only update: AdamW in RAM, from bf16 gradients through fp32 masters to bf16 weights."""

import time
from collections.abc import Mapping

import torch

from offloadctl.update import native_adam
from peers.training import ADAMW, import_deepspeed
from peers.turns import Sample

_UPDATES = 5


class _Updater:
    def __init__(self, length: int) -> None:
        self.master = torch.randn(length)
        self.weight, self.grad = self.master.bfloat16(), torch.randn(length, dtype=torch.bfloat16)

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        before = self.master[:4096].clone()
        started = time.perf_counter()
        for _ in range(_UPDATES):
            self.update()
        seconds = time.perf_counter() - started
        after = self.master[:4096]
        if after.equal(before) or not after.bfloat16().equal(self.weight[:4096]):
            raise RuntimeError(f"{type(self).__name__} did not update the weights")
        return {"update": seconds / _UPDATES}


class NativeAdam(_Updater):
    def __init__(self, length: int) -> None:
        super().__init__(length)
        self._group = torch.optim.AdamW([self.master], **ADAMW).param_groups[0]
        moments = torch.zeros(length), torch.zeros(length)
        self._slice = native_adam.Slice(self.weight, self.grad, self.master, *moments, None, step=0)

    def update(self) -> None:
        self._slice = self._slice._replace(step=self._slice.step + 1)
        native_adam.update(self._group, [self._slice])


class DeepSpeedAdam(_Updater):
    """It needs fp32 gradients. With AVX-512 or NEON it can write the weights in its own pass, and so does."""

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self.master.grad = torch.empty(length)
        self._opt = import_deepspeed().ops.adam.DeepSpeedCPUAdam([self.master], **ADAMW)

    def update(self) -> None:
        self.master.grad.copy_(self.grad)
        if self._opt.copy_supported():
            self._opt.step(bf16_copy=(len(self.weight), self._piece_of_weight, lambda *_: None))
        else:
            self._opt.step()
            self.weight.copy_(self.master)

    def _piece_of_weight(self, param: torch.Tensor, start: int, count: int) -> torch.Tensor:
        return self.weight[start : start + count]
