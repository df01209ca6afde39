"""Training in processes that are limited, killed, or whose system calls fail through faulty_disk.cpp."""

import errno
import gc
import os
import resource
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from offloadctl import CapacityError, OffloadError, StorageError
from offloadctl.sensors import disk as disk_sensor
from offloadctl.sensors.procfs import read_mounts
from tests.faults.runs import Run, swap_descriptors
from tests.native import system
from tests.native.scenarios import fault
from tests.sensors.trees import mount_line, write_mounts
from tests.training import ON_DISK, Twins

ENGINES = ["threads", "aiofiles", *["io_uring"] * system.kernel_allows_io_uring()]


def on(folder, engine="auto"):
    return ON_DISK | {"nvme": {"path": folder, "engine": engine}}


def cached_pages(folder):
    with open(*swap_descriptors(folder), "r+b") as file:  # noqa: PTH123
        return system.cached_page_count(file.fileno())


def is_direct(folder):
    (link,) = swap_descriptors(folder)
    flags = Path("/proc/self/fdinfo", link.name).read_text().split()[3]
    return bool(int(flags, 8) & os.O_DIRECT)


def short_and_interrupted_transfers(folder):
    fault("largest_transfer_bytes").value = 4096
    for engine in ENGINES:
        run = Run(policy=on(folder, engine)).step()
        calls, fault("interrupt_calls").value = fault("call_count").value, 1
        stats = run.step().opt.stats()
        assert fault("call_count").value - calls >= 2 * stats.bytes["nvme"] // 4096
        run.assert_identical()
        fault("interrupt_calls").value = 0
        run.opt.close()


def full_disk(folder):
    run = Run(policy=on(folder)).backward()
    fault("free_disk_bytes").value = 4096
    with pytest.raises(CapacityError, match="No space left on device"):
        run.opt.step()
    fault("free_disk_bytes").value = -1
    run.finish_step().step().assert_identical()


def file_size_limit(folder):
    run = Run(policy=on(folder)).backward()
    system.set_limit(resource.RLIMIT_FSIZE, 100_000)
    with pytest.raises(CapacityError, match="File too large"):
        run.opt.step()
    system.set_limit(resource.RLIMIT_FSIZE, 1 << 30)
    run.finish_step().step().assert_identical()


def direct_io_refused(folder):
    for engine in ENGINES:
        run = Run(policy=on(folder, engine))
        with patch.object(os, "pwrite", side_effect=_refuse_direct_writes):
            run.step(2).opt.flush()
        assert not is_direct(folder)
        assert cached_pages(folder) == 0
        run.assert_identical()
        run.opt.close()


def _refuse_direct_writes(fd, data, offset, pwrite=os.pwrite):
    if os.O_DIRECT & int(Path(f"/proc/self/fdinfo/{fd}").read_text().split()[3], 8):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return pwrite(fd, data, offset)


def io_uring_blocked(folder):
    system.block_syscall("io_uring_setup", errno.EPERM)
    run = Run(policy=on(folder, "io_uring")).backward()
    with pytest.raises(StorageError, match=r"set nvme\.engine to auto or threads"):
        run.opt.step()
    run.opt.set_policy(on(folder))
    assert run.finish_step().opt.stats().engine == "threads"
    run.step().assert_identical()


def nfs(folder):
    """No O_TMPFILE, fallocate or direct I/O, and a quota that shows only when data is flushed."""
    folder.mkdir()
    write_mounts(folder.parent / "proc", mount_line(folder, "nfs4", source="server:/export"))
    patch.object(disk_sensor, "read_mounts", lambda _: read_mounts(folder.parent / "proc")).start()
    patch.object(os, "pwrite", side_effect=_refuse_direct_writes).start()
    assert disk_sensor.file_system(folder).network
    fault("refuse_tmpfile").value = 1
    system.block_syscall("fallocate", errno.EOPNOTSUPP)
    run = Run(policy=on(folder)).step(2)
    assert list(folder.iterdir()) == []
    run.opt.flush()
    fault("flush_errno").value = errno.EDQUOT
    run.step().opt.flush()
    assert run.opt.stats().bytes["nvme"] == 0
    fault("flush_errno").value = 0
    assert run.step().opt.stats().offload_fraction == 1
    run.assert_identical()


def limit_of_64_open_files(folder):
    system.set_limit(resource.RLIMIT_NOFILE, 64)
    for engine in ENGINES:
        model = nn.Sequential(nn.Linear(33, 9), *(nn.Linear(9, 9) for _ in range(12)))
        twins = Twins(policy=on([folder / "a", folder / "b"], engine), model=model, pages=True).step(2)
        assert twins.opt.stats().offload_fraction == 1
        twins.assert_identical()
        twins.opt.close()


def killed_with_writes_in_flight(folder):
    def train():
        run = Run(policy=on(folder)).step().backward()
        assert swap_descriptors(folder)
        threading.Thread(target=kill_when_stalled, args=[stall()]).start()
        run.opt.step()
        run.opt.flush()  # The step may return with its writes in flight.

    def kill_when_stalled(wait):
        wait()
        os.kill(os.getpid(), signal.SIGKILL)

    assert exit_code(fork(train)) == -signal.SIGKILL
    assert list(folder.iterdir()) == []


def two_processes_share_a_folder(folder):
    (ready, is_ready), (go, may_go) = os.pipe(), os.pipe()

    def train(lr):
        run = Run(lambda params: torch.optim.AdamW(params, lr), on(folder)).step()
        os.write(is_ready, b".")
        os.read(go, 1)
        run.step(5).assert_identical()

    children = [fork(lambda lr=lr: train(lr)) for lr in (0.1, 0.001)]
    for _ in children:
        os.read(ready, 1)
    files = {link.stat().st_ino for pid in children for link in swap_descriptors(folder, pid)}
    os.write(may_go, b"..")
    assert (len(files), list(map(exit_code, children))) == (2, [0, 0])


def data_loader_forks_during_io(folder):
    for engine in ENGINES:
        run = Run(policy=on(folder, engine)).step().backward()
        state = run.opt.state[run.model[0].weight]["exp_avg"]

        def in_worker(batch, state=state, opt=run.opt):
            assert swap_descriptors(folder) == []
            for use in (state.sum, opt.step):
                with pytest.raises(OffloadError, match="forked child"):
                    use()
            opt.close()
            return batch

        wait_until_stalled, step = (
            stall(),
            threading.Thread(target=lambda run=run: run.finish_step().opt.flush()),
        )
        step.start()
        wait_until_stalled()
        try:
            loader = DataLoader(
                range(4), 2, num_workers=2, collate_fn=in_worker, multiprocessing_context="fork"
            )
            assert list(loader) == [[0, 1], [2, 3]]
            assert step.is_alive()
        finally:
            fault("stall_from_offset").value = 1 << 62
        step.join()
        run.step().assert_identical()
        run.opt.close()


def stall():
    """Hold up all I/O, and return a function that waits until some is held."""
    fault("stall_from_offset").value, before = 0, fault("stalled_milliseconds").value

    def wait():
        while fault("stalled_milliseconds").value == before:
            time.sleep(0.001)

    return wait


def fork(body):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(50)
        body()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


SCENARIOS = [
    *(short_and_interrupted_transfers, full_disk, file_size_limit, direct_io_refused, io_uring_blocked, nfs),
    *(limit_of_64_open_files, killed_with_writes_in_flight, two_processes_share_a_folder),
    data_loader_forks_during_io,
]


def serve():
    """Runs each scenario named on the standard input in a fork, so that torch is imported only once."""
    torch.set_num_threads(1)
    Run(policy={}).step().opt.close()
    gc.freeze()
    for line in sys.stdin:
        name, folder = line.rstrip("\n").split(maxsplit=1)
        print(exit_code(fork(lambda: globals()[name](Path(folder)))), flush=True)  # noqa: B023
