"""Which job this process is a rank of, and how many of its ranks run on this node."""

import functools
import os
import re
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

_RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT")
# Innermost launcher first, since srun or mpirun may start torchrun. Each with what tells its jobs apart.
_LAUNCHERS = {
    "LOCAL_WORLD_SIZE": _RENDEZVOUS,  # torchrun and accelerate
    "LOCAL_SIZE": _RENDEZVOUS,  # deepspeed
    "OMPI_COMM_WORLD_LOCAL_SIZE": ("PMIX_NAMESPACE",),
    "MV2_COMM_WORLD_LOCAL_SIZE": (),
    "MPI_LOCALNRANKS": (),  # MPICH and Intel MPI
    "PALS_LOCAL_SIZE": ("PALS_APID",),
}
_MOST_RANKS = 4096


class Job(NamedTuple):
    name: str
    """The same in all of its ranks on this node."""
    local_ranks: int


def current_job() -> Job | None:
    """None for a process that trains alone. A process group that starts later changes the answer."""
    for variable, identity in _LAUNCHERS.items():
        if (ranks := _count(os.environ.get(variable, ""))) > 1:
            return Job(_name(identity), ranks)
    if (ranks := _slurm_tasks()) > 1:
        return Job(_name(("SLURM_JOB_ID", "SLURM_STEP_ID")), ranks)
    if (ranks := world_size()) > 1:
        return Job(_name(_RENDEZVOUS), min(ranks, _siblings(os.getpid())))
    return None


def _count(text: str) -> int:
    return min(int(text), _MOST_RANKS) if re.fullmatch(r"[0-9]{1,9}", text.strip()) else 0


def _name(variables: tuple[str, ...]) -> str:
    values = [os.environ[name] for name in variables if os.environ.get(name)]
    return ":".join(values) or f"children of {os.getppid()}"


def _slurm_tasks() -> int:
    """From a list such as `4(x2),3`. Only srun sets it: a batch script's own process is no rank."""
    node = _count(os.environ.get("SLURM_NODEID", ""))
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        if (node := node - (_count(nodes) or 1)) < 0:
            return _count(tasks)
    return 0


def current_rank() -> int:
    return _of_the_group("get_rank", "RANK")


def world_size() -> int:
    return max(_of_the_group("get_world_size", "WORLD_SIZE"), 1)


def _of_the_group(getter: str, variable: str) -> int:
    """A launcher sets the variable before the program makes its process group."""
    distributed = sys.modules.get("torch.distributed")
    # Another thread may be halfway through importing it.
    if hasattr(distributed, getter) and distributed and distributed.is_initialized():
        with suppress(ValueError):  # The group was destroyed just now.
            return int(getattr(distributed, getter)())
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text := os.environ.get(variable, "").strip()) else 0


@functools.cache
def _siblings(pid: int) -> int:
    """The processes that its parent started with the same interpreter, itself included."""
    own, count = psutil.Process(pid), 0
    parent, interpreter = own.ppid(), own.exe()
    for other in psutil.process_iter():
        with suppress(psutil.Error):
            if other.ppid() == parent and other.exe() == interpreter:
                count += "multiprocessing.resource_tracker" not in " ".join(other.cmdline())
    return max(count, 1)
