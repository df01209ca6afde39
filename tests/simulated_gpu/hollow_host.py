"""A whole machine for the virtual clock, which runs offloadctl at full size without the bytes.

The runtime is the real one, with all of its extents, slices and calls. Its slabs are mapped, never touched.
What would touch them has a double here, which takes virtual time instead: the disk engine, checksums and the
native Adam kernel.
"""

import faulthandler
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import psutil

from offloadctl import _native
from offloadctl.policy.readings import Reading
from offloadctl.sensors import disk, host
from offloadctl.sensors.process import read_process_memory
from offloadctl.tiers import engines, gpu
from offloadctl.tiers.engine_contract import Segment
from offloadctl.units import GiB, MiB
from tests import simulated_gpu

from . import clock
from .library import DEVICE_TYPE
from .rates import Rates

# Every extent has this one, so bytes that may not have changed count as unchanged.
_CHECKSUM = 1
_MOST_TOUCHED_BYTES = 3 * GiB


@dataclass(frozen=True)
class Machine:
    rates: Rates
    gpu_bytes: int
    ram_bytes: int = 256 * GiB
    disk_bytes: int = 2048 * GiB
    context_bytes: int = 512 * MiB
    """What CUDA itself takes of the GPU."""


@dataclass(frozen=True)
class _Request:
    end: float
    checksums: list[int]

    def wait(self) -> list[int]:
        clock.wait_until(self.end, "disk")
        return self.checksums

    def done(self) -> bool:
        return clock.now() >= self.end


class _DiskEngine:
    """Each swap file is on a disk of its own."""

    name = "simulated"

    def __init__(self, rates: Rates) -> None:
        self._rates = rates

    def _start(self, name: str, rate: float, segments: Iterable[Segment], with_checksums: bool) -> _Request:
        delay_seconds = self._rates.disk_seconds
        ends = [clock.use_disk(fd, name, delay_seconds, nbytes / rate) for fd, *_, nbytes in segments]
        return _Request(max(ends, default=0), [_CHECKSUM] * len(ends) * with_checksums)

    def read(self, segments: Iterable[Segment], with_checksums: bool = True) -> _Request:
        return self._start("read", self._rates.disk_read, segments, with_checksums)

    def write(self, segments: Iterable[Segment], with_checksums: bool = True) -> _Request:
        return self._start("write", self._rates.disk_write, segments, with_checksums)

    def close(self) -> None:
        pass


def _adam_bytes(length, _weight, weight_format, _grad, grad_format, master, _m, _v, maximum, *_) -> int:
    weight, grad = (4 if each == _native.FloatFormat.FLOAT32 else 2 for each in (weight_format, grad_format))
    return length * (grad + 2 * (weight + 4 * (2 + bool(master) + bool(maximum))))


def _doubles(machine: Machine) -> dict[object, object]:
    """By what they stand in for."""

    def pass_over(name: str, nbytes: int) -> None:
        clock.compute_on_host(name, nbytes / machine.rates.host_memory)

    def adam_update(slices, **_) -> None:
        pass_over("adam_update", sum(_adam_bytes(*each) for each in slices))

    def checksum(buffer) -> int:
        pass_over("checksum", memoryview(buffer).nbytes)
        return _CHECKSUM

    def copy_with_checksums(copies, _threads) -> list[int]:
        sizes = [nbytes for *_, nbytes in copies]
        pass_over("copy_with_checksums", 2 * sum(sizes))
        return [_CHECKSUM] * len(sizes)

    class HostSensor(host.HostSensor):
        """Mapped memory counts as resident. A reading takes as long as a real one."""

        def read(self) -> list[Reading]:
            return [Reading("simulated RAM", machine.ram_bytes, super().read()[0].used_bytes)]

        def capacity_bytes(self) -> int:
            return machine.ram_bytes

    def all_resident(folder: str):
        memory = read_process_memory(folder)
        return memory._replace(resident_bytes=memory.data_bytes)

    return {
        _native.adam_update: adam_update,
        _native.checksum: checksum,
        _native.copy_with_checksums: copy_with_checksums,
        _native.allocate_space: lambda *_: True,
        engines.open_engine: lambda _name: _DiskEngine(machine.rates),
        disk.free_bytes: lambda _folder: machine.disk_bytes,
        host.HostSensor: HostSensor,
        host.read_process_memory: all_resident,
    }


def _replace(stack: ExitStack, doubles: dict[object, object]) -> None:
    """Under every name by which offloadctl has imported them."""
    by_id = {id(original): double for original, double in doubles.items()}
    for name, module in list(sys.modules.items()):
        for attribute, value in list(vars(module).items()) if name.partition(".")[0] == "offloadctl" else ():
            if id(value) in by_id:
                stack.enter_context(patch.object(module, attribute, by_id[id(value)]))


@contextmanager
def _ending_before_ram_fills() -> Iterator[None]:
    """Code without a double would fill far more memory than there is."""
    process, stopped = psutil.Process(), threading.Event()
    most_bytes = process.memory_info().rss + _MOST_TOUCHED_BYTES

    def watch() -> None:
        while not stopped.wait(0.2):
            if process.memory_info().rss > most_bytes:
                print("Something fills the hollow machine's memory, and needs a double:", file=sys.__stderr__)
                faulthandler.dump_traceback(sys.__stderr__)
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stopped.set()
        watcher.join()


@contextmanager
def running(machine: Machine) -> Iterator[None]:
    """Within it, "simgpu:0" is the machine's GPU and the clock runs. Close wrappers before it ends."""
    import offloadctl.optimizer  # noqa: F401  (its modules have to be there to get their doubles)

    simulated_gpu.install()
    simulated_gpu.reset()
    with ExitStack() as stack:
        stack.callback(simulated_gpu.reset)
        stack.enter_context(patch.dict(gpu.DRIVER_LIBRARIES, {DEVICE_TYPE: simulated_gpu.driver_path()}))
        stack.enter_context(_ending_before_ram_fills())
        _replace(stack, _doubles(machine))
        simulated_gpu.make_hollow()
        simulated_gpu.use_segments()
        simulated_gpu.set_capacity(machine.gpu_bytes)
        simulated_gpu.set_neighbour_bytes(machine.context_bytes)
        clock.start(machine.rates)
        yield
        if violations := simulated_gpu.violations():
            raise RuntimeError(f"the simulated GPU saw {len(violations)} violations, first: {violations[0]}")
