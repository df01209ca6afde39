"""`doctor`'s look at the swap folders and the I/O engines. It writes only to nameless files."""

import os
import resource
from contextlib import closing
from pathlib import Path

from offloadctl import _native
from offloadctl.analysis.bench.workload import ENGINES
from offloadctl.analysis.findings import Diagnosis, TierRoom
from offloadctl.errors import PolicyError, StorageError
from offloadctl.memory.disk_budget import DiskBudget
from offloadctl.policy.schema import Policy
from offloadctl.sensors.disk import SWAP_FOLDER_VARIABLE, file_system
from offloadctl.tiers.engines import open_engine
from offloadctl.tiers.swap_file import SwapFile
from offloadctl.units import GiB, MiB, format_bytes

_ELSEWHERE = f"Point nvme.path or {SWAP_FOLDER_VARIABLE} at a folder on a local SSD."
_PROBE_BYTES = MiB


def examine(diagnosis: Diagnosis, policy: Policy) -> None:
    if policy.log:
        _check_log(diagnosis, policy.log)
    if not policy.nvme.enabled:
        diagnosis.add("swap folder", "ok", "none: the policy switches the disk off")
        return
    try:
        room = DiskBudget(policy.nvme)
    except PolicyError as error:
        detail, _, fix = str(error).rpartition(". ")
        diagnosis.add("swap folder", "problem", detail, fix)
        return
    if not room.folders:
        diagnosis.add("swap folder", "problem", "none of the usual places is on a local disk", _ELSEWHERE)
        return
    _check_room(diagnosis, policy, room)
    for folder in room.folders:
        _check_file_system(diagnosis, folder)
        try:
            # A folder that training would create is not doctor's to leave behind.
            with closing(SwapFile(_nearest_existing(folder))) as file:
                _check_engines(diagnosis, folder, file, policy.nvme.engine)
        except OSError as error:
            detail = f"{folder} takes no swap file: {error.strerror}"
            diagnosis.add("swap folder", "problem", detail, _ELSEWHERE)


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _check_log(diagnosis: Diagnosis, log: Path) -> None:
    existing = _nearest_existing(log)
    if existing.is_dir() != (existing == log) and os.access(existing, os.W_OK):
        diagnosis.add("log", "ok", f"{log} can be written")
    else:
        diagnosis.add("log", "problem", f"{log} cannot be written", "Name a file in a folder of your own.")


def _check_room(diagnosis: Diagnosis, policy: Policy, room: DiskBudget) -> None:
    gauge = room.read({}, checkpoint_bytes=0)
    systems = {system.device_id: system for system in map(file_system, room.folders)}
    diagnosis.tiers.append(
        TierRoom(
            "nvme",
            "disk",
            sum(system.total_bytes for system in systems.values()),
            gauge.source,
            gauge.room_bytes + gauge.reserve_bytes,
            gauge.reserve_bytes if policy.nvme.reserve else None,
        )
    )
    if gauge.room_bytes < GiB and not gauge.source.startswith("nvme."):
        detail = f"{gauge.source} leaves only {format_bytes(gauge.room_bytes)} for swap files"
        diagnosis.add("disk", "warning", detail, "Free some space, or name another folder in nvme.path.")
    if len(systems) < len(room.folders):
        detail = "several folders lie on one file system, which adds neither room nor speed"
        diagnosis.add(
            "disk", "warning", detail, "List one folder for each disk, and check that all are mounted."
        )
    if 0 <= (largest_bytes := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) < gauge.room_bytes:
        detail = f"RLIMIT_FSIZE holds each swap file to {format_bytes(largest_bytes)}"
        diagnosis.add("disk", "warning", detail, "Lift it with `ulimit -f unlimited`.")


def _check_file_system(diagnosis: Diagnosis, folder: Path) -> None:
    system = file_system(folder)
    verb = "is" if folder.exists() else "will be created"
    where = f"{folder} {verb} on {system.type} at {system.mount_point}"
    if system.network:
        detail = f"{where}, so every step crosses the network"
        diagnosis.add("swap folder", "warning", detail, _ELSEWHERE)
    elif system.solid_state:
        diagnosis.add("swap folder", "ok", f"{where}, on an SSD")
    else:
        fix = "Measure it with `offloadctl bench io`: virtual disks often hide what they are."
        diagnosis.add("swap folder", "warning", f"{where}, which the kernel does not report as an SSD", fix)


def _round_trip(engine_name: str, file: SwapFile) -> str | None:
    """Why the engine does not work on this file, if it does not."""
    pool, data = _native.SlabPool(), os.urandom(_PROBE_BYTES)
    written, read, offset = pool.take(_PROBE_BYTES), pool.take(_PROBE_BYTES), file.reserve(_PROBE_BYTES)
    memoryview(written)[:] = data
    try:
        with closing(open_engine(engine_name)) as engine:
            engine.write([(file.fd, offset, written, 0, _PROBE_BYTES)]).wait()
            engine.read([(file.fd, offset, read, 0, _PROBE_BYTES)]).wait()
    except (OSError, StorageError) as error:
        return getattr(error.__cause__ or error, "strerror", None) or str(error)
    return None if bytes(read) == data else "it read back other bytes than it wrote"


def _check_engines(diagnosis: Diagnosis, folder: Path, file: SwapFile, wanted: str) -> None:
    if file.direct:
        diagnosis.add("direct I/O", "ok", f"works in {folder}")
    else:
        detail = f"{folder} refuses it, so each transfer passes through the page cache and is flushed"
        diagnosis.add("direct I/O", "warning", detail, "Use a folder on ext4 or XFS for full speed.")
    failures = {name: failure for name in ENGINES if (failure := _round_trip(name, file))}
    working = [name for name in ENGINES if name not in failures]
    try:
        with closing(open_engine(wanted)) as engine:
            chosen = engine.name
    except StorageError:
        chosen = "threads" if wanted == "auto" else wanted
    if working:
        picks = f"; nvme.engine {wanted} uses {chosen}" if chosen in working else ""
        diagnosis.add("I/O engines", "ok", f"{', '.join(working)} work in {folder}{picks}")
    for name, failure in failures.items():
        detail = f"{name} fails in {folder}: {failure}"
        if name == chosen:
            fix = f"Set nvme.engine to {working[0]}." if working else f"Check the disk. {_ELSEWHERE}"
            diagnosis.add("I/O engines", "problem", detail, fix)
        elif chosen in working:
            remedy = " To get it, allow it in the container's seccomp profile and kernel.io_uring_disabled."
            diagnosis.add("I/O engines", "warning", detail, f"None is needed.{remedy * (name == 'io_uring')}")
