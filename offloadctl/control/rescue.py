"""Survives running out of memory where that is possible, and explains it where it is not."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

from offloadctl.control import shortfall
from offloadctl.control.controller import Controller
from offloadctl.control.replay import AllModules, Replay, Zeroed
from offloadctl.errors import CapacityError, IncompleteStepError, StorageError
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.status import HALFWAY_ADVICE
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory

T = TypeVar("T")
# Shares of what is still on the device. Each attempt costs a pass, so a few large cuts beat many small ones.
_SHARES_TO_FREE = (1 / 4, 1 / 2, 1)
_SHARES_OF_ACTIVATIONS = (1 / 2, 1)
_NONE_LEFT, _FIXED = "Nothing more can leave.", "Fixed shares let nothing leave."
IN_THE_STEP = "It happened during the optimizer's step."
# Only torch's GPU allocator raises an error of its own class. These come as a plain RuntimeError.
_RAM_SIGNS = re.compile("DefaultCPUAllocator|std::bad_alloc")
_GPU_LIBRARY_SIGNS = re.compile(
    r"\bCU[A-Z]+_(STATUS_)?ALLOC(ATION)?_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    r"|CUDA_ERROR_OUT_OF_MEMORY|(?i:cuda)( driver error:| error:|\]:| failure( 2)?) '?out of memory"
)


class OutOfMemoryError(CapacityError, torch.OutOfMemoryError):
    """Also torch's own error, so that code which shrinks its batch on that still does."""


def _says(error: BaseException, signs: re.Pattern[str]) -> bool:
    return isinstance(error, RuntimeError) and bool(signs.search(str(error)))


def _is_of_a_gpu(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or _says(error, _GPU_LIBRARY_SIGNS)


def is_out_of_memory(error: BaseException) -> bool:
    is_of_ram = isinstance(error, MemoryError) or _says(error, _RAM_SIGNS)
    return not isinstance(error, CapacityError) and (is_of_ram or _is_of_a_gpu(error))


def invites_a_retry(error: BaseException) -> bool:
    """Whether programs answer it by making room, or mending the disk, and calling again."""
    return isinstance(error, CapacityError | StorageError) or is_out_of_memory(error)


class Rescuer:
    def __init__(self, inventory: Inventory, store: Store, controller: Controller) -> None:
        self.retries = 0
        self.zeroed = Zeroed()
        self._modules: AllModules | None = None
        self._inventory = inventory
        self._store = store
        self._controller = controller

    def _exhausted_devices(self, error: BaseException) -> list[torch.device]:
        gpus = [device for device in self._store.headroom.devices if device != HOST]
        return gpus if gpus and _is_of_a_gpu(error) else [HOST]

    def explain(self, error: BaseException, outcome: str) -> OutOfMemoryError:
        """Turn an out-of-memory error into one that says what fills the device, followed by `outcome`."""
        with self._store.lock:
            self._store.headroom.read_all()
            devices = self._exhausted_devices(error)
            usages = [shortfall.Usage(device, self._inventory, self._store) for device in devices]
        fullest = min(usages, key=lambda usage: usage.gauge.spare_bytes - usage.peak_depth_bytes)
        quote = f" Torch said: {error}" if str(error) else ""
        return OutOfMemoryError(f"{shortfall.out_of_memory(fullest)} {outcome}{quote}")

    @contextmanager
    def explaining(self, outcome: str, unless: Callable[[], bool] = bool) -> Iterator[None]:
        """Raise `explain`'s error for running out of memory in this block, unless `unless()` is true."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error) and not unless():
                raise self.explain(error, outcome) from error
            raise

    def incomplete_step(self, error: BaseException) -> IncompleteStepError:
        """Return the error to raise in place of one that invites a retry, once the step has begun."""
        if not self._store.status.damage:
            self._store.status.stop_halfway(error)
        reason = str(error).removesuffix(HALFWAY_ADVICE).rstrip() or "Out of memory."
        if is_out_of_memory(error):
            with suppress(MemoryError, OSError, RuntimeError):  # Measuring takes memory too.
                reason = str(self.explain(error, IN_THE_STEP))
        return IncompleteStepError(f"{reason} {HALFWAY_ADVICE}")

    def run(
        self, function: Callable[[], T], model: torch.nn.Module | None, count_steps: Callable[[], int]
    ) -> T:
        """Call the function, and whenever it runs out of memory, undo it, offload more and call it again."""
        self._modules = self._modules or AllModules()
        replay = Replay(self._inventory.trainable(), self.zeroed, model, self._modules.found)
        shares, steps = iter(_SHARES_TO_FREE), count_steps()
        activation_shares, activations = iter(_SHARES_OF_ACTIVATIONS), self._controller.activations
        has_emptied_caches = False
        while True:
            try:
                with replay.watching():
                    return function()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                obstacle = "it had stepped the optimizer" if count_steps() != steps else replay.obstacle()
                if obstacle:
                    raise self.explain(error, f"The pass cannot be retried, because {obstacle}.") from error
                devices = self._exhausted_devices(error)
                # Made now, while the activations can still be seen. Leaving this block frees them.
                failure = self.explain(error, _NONE_LEFT if self._controller.policy.is_adaptive else _FIXED)
                held = {device: activations.resident_bytes(device) for device in devices}
                # A library allocates beside torch, and cannot have what torch has merely cached.
                may_be_cached = not isinstance(error, torch.OutOfMemoryError) and _is_of_a_gpu(error)
            replay.rewind()
            if may_be_cached and not has_emptied_caches:
                self._store.headroom.release_caches(*devices)
                has_emptied_caches = True
                self.retries += 1
                continue
            with self._store.exclusive():
                # Activations would only fill the room that anything else made, so they give way first.
                cuts = (Counter({d: int(n * share) for d, n in held.items()}) for share in activation_shares)
                has_spared = any(held.values()) and any(map(activations.spare, cuts))
                if not (has_spared or any(self._controller.shed(devices, share) for share in shares)):
                    activations.reset_spared()
                    raise failure
            self.retries += 1

    def close(self) -> None:
        self._modules = None
