"""`doctor`'s look at GPUs, RAM and threads, through the sensors that training uses."""

import os
from contextlib import closing
from pathlib import Path

import torch

from offloadctl import _native
from offloadctl.analysis.findings import Diagnosis, TierRoom
from offloadctl.errors import OffloadError
from offloadctl.memory.headroom import Headroom
from offloadctl.memory.ledger import home_tier
from offloadctl.policy.schema import Policy
from offloadctl.sensors.cpu import usable_cores
from offloadctl.sensors.host import HostSensor
from offloadctl.tiers.gpu import DRIVER_LIBRARIES, open_driver
from offloadctl.tiers.tiers import HOST, LARGEST_EXTENT_BYTES
from offloadctl.units import format_bytes

NVIDIA_CONTROL_DEVICE = Path("/dev/nvidiactl")
_MOSTLY_TAKEN_SHARE = 0.5


def examine(diagnosis: Diagnosis, policy: Policy) -> None:
    gpus = [
        torch.device(kind, index)
        for kind in DRIVER_LIBRARIES
        for index in range(torch.get_device_module(kind).device_count())
    ]
    for gpu in gpus:
        try:
            _check_gpu(diagnosis, policy, gpu)
        except (RuntimeError, OSError, OffloadError) as error:
            reason = str(error).strip().partition("\n")[0]
            fix = "Check the driver and the GPU's other users with nvidia-smi."
            diagnosis.add(str(gpu), "problem", f"cannot be used: {reason}", fix)
    if not gpus:
        _explain_no_gpu(diagnosis, policy)
    with closing(Headroom(policy)) as headroom:
        _check_room(diagnosis, policy, headroom, HOST, HostSensor().capacity_bytes())
    _check_threads(diagnosis, updates_on_cpu=not gpus or policy.update_on == "cpu")
    if not gpus:
        _mention_idle_threads(diagnosis)


def _check_room(
    diagnosis: Diagnosis, policy: Policy, headroom: Headroom, device: torch.device, capacity_bytes: int
) -> None:
    tier, gauge, name = home_tier(device), headroom.read(device), "RAM" if device == HOST else str(device)
    source, limit_bytes = gauge.binding.source, gauge.binding.limit_bytes
    diagnosis.tiers.append(TierRoom(tier, name, capacity_bytes, source, limit_bytes, gauge.reserve_bytes))
    section = policy.cpu if device == HOST else policy.gpu
    allows, is_own_limit = f"{source} allows {format_bytes(limit_bytes)}", source.startswith(f"{tier}.")
    if gauge.spare_bytes < 0:
        diagnosis.add(
            name,
            "problem",
            f"{allows}, less than the reserve ({format_bytes(gauge.reserve_bytes)}) and torch itself "
            f"({format_bytes(gauge.binding.used_bytes)}) take",
            f"Allow more memory, or lower {tier}.reserve.",
        )
    elif gauge.binding.counts_address_space:
        flag = "-v" if source == "RLIMIT_AS" else "-d"
        fix = f"Lift it with `ulimit {flag} unlimited`, and set cpu.limit instead."
        diagnosis.add(name, "warning", f"{allows}, and counts memory that is mapped but unused", fix)
    elif beyond := [
        key for key, limit in section.limits().items() if limit and limit.of(capacity_bytes) > capacity_bytes
    ]:
        key = f"{tier}.{beyond[0]}"
        detail = f"{key} is {section.limits()[beyond[0]]}, but there is only {format_bytes(capacity_bytes)}"
        diagnosis.add(name, "warning", detail, f"Lower {key}, or ask for a larger machine or job.")
    elif not is_own_limit and limit_bytes < _MOSTLY_TAKEN_SHARE * capacity_bytes:
        detail = f"{allows} of {format_bytes(capacity_bytes)}: others hold the rest"
        diagnosis.add(name, "warning", detail, "End what is not needed, or expect more offloading.")
    else:
        diagnosis.add(name, "ok", allows)


def _check_gpu(diagnosis: Diagnosis, policy: Policy, gpu: torch.device) -> None:
    capacity_bytes = torch.get_device_module(gpu).get_device_properties(gpu).total_memory
    with closing(Headroom(policy)) as headroom:
        headroom.watch(gpu)
        _check_room(diagnosis, policy, headroom, gpu, capacity_bytes)
        if headroom.has_unified_memory:
            detail = "its memory is the host's RAM, so only the disk relieves it"
            diagnosis.add(str(gpu), "warning", detail, "Point nvme.path at a fast local disk.")
    with closing(open_driver(gpu)) as driver:
        try:
            driver.pin(_native.SlabPool().take(LARGEST_EXTENT_BYTES["cpu"]))
        except _native.CudaError as refusal:
            diagnosis.add(
                "pinning",
                "warning",
                f"the driver refuses to pin memory for {gpu}, so copies are slower: {refusal}",
                "WSL and some virtual machines limit pinning: use native Linux if speed matters.",
            )
        else:
            diagnosis.add("pinning", "ok", f"works for {gpu}")


def _explain_no_gpu(diagnosis: Diagnosis, policy: Policy) -> None:
    if NVIDIA_CONTROL_DEVICE.exists():
        fix = "Check CUDA_VISIBLE_DEVICES, and that the driver is new enough for this torch."
        diagnosis.add(
            "GPU",
            "warning",
            "NVIDIA's driver is loaded, but torch sees no GPU",
            fix if torch.version.cuda else "Install a CUDA build of torch.",
        )
    else:
        diagnosis.add("GPU", "ok", "none: state moves between RAM and the disk")
    diagnosis.add("pinning", "ok", "not needed without a GPU")
    if policy.placement != "adaptive" and policy.placement.gpu:
        fix = "Give that share to cpu, or write `placement: adaptive`."
        diagnosis.add("GPU", "problem", "placement gives a share to a GPU, and there is none", fix)


def _check_threads(diagnosis: Diagnosis, updates_on_cpu: bool) -> None:
    threads, cores = torch.get_num_threads(), usable_cores()
    setting = os.environ.get("OMP_NUM_THREADS")
    detail = f"torch uses {threads}, with {cores} usable cores and OMP_NUM_THREADS {setting or 'unset'}"
    fix = f"Set OMP_NUM_THREADS to {cores}, divided by the ranks on this node."
    if threads > cores:
        diagnosis.add("threads", "warning", f"{detail}: they will wait for each other", fix)
    elif threads == 1 < cores and updates_on_cpu:
        diagnosis.add("threads", "warning", f"{detail}: torch's updates on the CPU will be slow", fix)
    else:
        diagnosis.add("threads", "ok", detail)


def _mention_idle_threads(diagnosis: Diagnosis) -> None:
    # A single thread has no workers that could spin.
    has_every_cpu = torch.get_num_threads() >= max(len(os.sched_getaffinity(0)), 2)
    if has_every_cpu and not os.environ.get("OMP_WAIT_POLICY"):
        diagnosis.add(
            "idle threads",
            "note",
            "torch has a thread for every CPU. OMP_WAIT_POLICY=passive leaves idle cores to the disk "
            "when weights or gradients are paged",
        )
