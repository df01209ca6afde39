"""Explains what fills a tier, and what would help."""

import torch

from offloadctl.control.planner import Plan
from offloadctl.control.unmanaged import unmanaged_models
from offloadctl.errors import CapacityError
from offloadctl.memory.disk_budget import DiskGauge
from offloadctl.memory.headroom import Gauge
from offloadctl.memory.ledger import NAMES, home_tier, in_use
from offloadctl.policy.placement import PLACED, Kind
from offloadctl.policy.readings import divided
from offloadctl.policy.schema import Policy
from offloadctl.sensors.process import read_process_memory
from offloadctl.transfer.store import Store
from offloadctl.units import format_bytes
from offloadctl.update.inventory import LIVE_COPIES, Inventory, bytes_by_device

_LOWER_BOUND = "(a lower bound, since what the iteration has yet to allocate is not known)"
_STUCK = "No lower tier has room for activations."


class Usage:
    """What fills a device just now."""

    def __init__(self, device: torch.device, inventory: Inventory, store: Store) -> None:
        params = inventory.all_params()
        self.device, self.gauge = device, store.headroom.read(device)
        self.parameter_bytes = bytes_by_device([*params, *inventory.other_params()], resident_only=True)[
            device
        ]
        # A small one would distract from the cause.
        self.unmanaged = [
            (n, name) for n, name in unmanaged_models(inventory, device) if n > self.gauge.reserve_bytes // 4
        ]
        self.unmanaged_bytes = sum(nbytes for nbytes, _ in self.unmanaged)
        self.gradient_bytes = bytes_by_device((param.grad for param in params), resident_only=True)[device]
        self.model_bytes = self.parameter_bytes + self.gradient_bytes
        self.held_bytes = store.ledger.held_bytes(device, [Kind.OPTIMIZER, "staging"])
        known_bytes = self.model_bytes + self.held_bytes + self.unmanaged_bytes
        self.untouched_bytes = 0
        """What an rlimit counts but is not resident, such as libraries' unused buffers and stacks."""
        if self.gauge.binding.counts_address_space:
            resident_bytes = read_process_memory("/proc/self").resident_bytes
            self.untouched_bytes = max(self.gauge.binding.used_bytes - max(resident_bytes, known_bytes), 0)
        self.other_bytes = max(self.gauge.binding.used_bytes - known_bytes - self.untouched_bytes, 0)
        self.peak_depth_bytes = store.forecast.peak_depth_bytes(device)
        self.outside_bytes = store.headroom.others_bytes(device)
        self.moves_the_model = inventory.has_model and Kind.PARAMETER in inventory.movable_kinds
        self.is_in_undivided_step = store.status.is_in_undivided_step
        self.activations_are_stuck = False
        self.in_one_operator, self.for_activations = "", "use a smaller batch or activation checkpointing"
        nbytes, what = inventory.largest_activation
        if LIVE_COPIES * nbytes > self.gauge.reserve_bytes:
            size = format_bytes(nbytes)
            self.in_one_operator = f" What one operator works on cannot leave, and {what} takes {size}."
            self.for_activations = "use fewer tokens at once, or a loss or attention that works in chunks"
        if Kind.ACTIVATION not in inventory.movable_kinds:
            self.for_activations += "; or let activations move, with model= and adaptive placement"
        elif inventory.activations_lack_room:
            self.activations_are_stuck = True
            self.for_activations += "; or let activations leave, with nvme on and more space for it"

    @property
    def for_unmanaged(self) -> str:
        names = ", ".join(dict.fromkeys(name for _, name in self.unmanaged))
        return (
            f"let the other model ({names}, {format_bytes(self.unmanaged_bytes)}) move too, with "
            "opt.manage(model), or manage=[model] when wrapping"
        )

    def __str__(self) -> str:
        rows = {
            "parameters": self.parameter_bytes,
            "gradients": self.gradient_bytes,
            "optimizer state and staging": self.held_bytes,
            "models that are not managed": self.unmanaged_bytes,
            "activations, data and libraries": self.other_bytes,
            "mappings that were never touched": self.untouched_bytes,
            "more activations at the peak": self.peak_depth_bytes,
            "other processes and the CUDA context": self.outside_bytes,
        }
        return in_use(rows)


def raise_the_limit(gauge: Gauge) -> str:
    """Return the advice for the limit that binds, such as "raise cpu.limit"."""
    source = gauge.binding.source.removesuffix(divided("", gauge.binding.ranks))
    return "free other memory" if source.startswith(("system memory", "GPU memory")) else f"raise {source}"


def of_memory(
    usage: Usage, missing_bytes: int, state_bytes: int, gradient_bytes: int, policy: Policy
) -> CapacityError:
    """Return the error for RAM or a GPU that lacks `missing_bytes`.

    `state_bytes` would stay on the device, and `gradient_bytes` are yet to be created.
    """
    binding, wanted_bytes = usage.gauge.binding, missing_bytes + usage.gauge.reserve_bytes
    needed, allowed = format_bytes(binding.limit_bytes + missing_bytes), format_bytes(binding.limit_bytes)
    if needed == allowed:
        needed += f" plus {format_bytes(missing_bytes)}"
    lines = [
        f"{home_tier(usage.device)}: training needs at least {needed}, but {binding.source} allows "
        f"{allowed}, of which {format_bytes(max(binding.free_bytes, 0))} is free.",
        str(usage),
    ]
    each = " for each rank" if binding.ranks > 1 else ""
    remedies = [
        f"{raise_the_limit(usage.gauge)} by at least {format_bytes(wanted_bytes)}{each} {_LOWER_BOUND}"
    ]
    if usage.unmanaged:
        remedies.insert(0, usage.for_unmanaged)
    if gradient_bytes:
        lines.append(f"The first backward pass adds {format_bytes(gradient_bytes)} of gradients.")
        remedies.append("freeze parameters that need no gradient")
    if state_bytes >= missing_bytes:
        if usage.is_in_undivided_step:
            lines.append(f"{format_bytes(state_bytes)} must stay during a step that cannot be divided.")
            remedies.append("use an optimizer that keeps less state, or one that can be divided")
        else:
            lines.append(f"{format_bytes(state_bytes)} that could be offloaded cannot leave.")
            remedies.append(_free_the_state(policy))
    elif usage.unmanaged_bytes < missing_bytes and not usage.activations_are_stuck:
        what = "more" if usage.moves_the_model else "optimizer state"
        lines.append(f"Offloading {what} cannot make up the difference.")
    if usage.activations_are_stuck:
        lines.append(_STUCK)
    # A pass is stopped at its first missing byte, so state that covers only those is not the whole cause.
    if state_bytes < wanted_bytes or usage.activations_are_stuck:
        if usage.unmanaged_bytes < wanted_bytes:
            lines[-1] += usage.in_one_operator
        if not usage.moves_the_model and usage.model_bytes + gradient_bytes > missing_bytes:
            remedies.append("pass model=, so that parameters and gradients can move too")
        remedies += [usage.for_activations, "use 16-bit weights"]
    return CapacityError(" ".join([*lines, f"To fit: {'; or '.join(remedies)}."]))


def of_crossing(usage: Usage, excess_bytes: int) -> CapacityError:
    """Return the error for a pass that has already gone over `cpu.limit`."""
    return CapacityError(
        f"cpu: a pass went {format_bytes(excess_bytes)} over cpu.limit between two of offloadctl's hooks. "
        f"{usage} To fit: raise cpu.limit by at least {format_bytes(excess_bytes)}; or allocate less at "
        "once, as with a smaller batch. To have such an allocation fail instead, set RLIMIT_DATA."
    )


def out_of_memory(usage: Usage) -> str:
    """Describe a failed allocation: what fills the device, and the remedy for its largest part."""
    binding = usage.gauge.binding
    not_activations = "Activations are not the main cause, but"
    for_weights = "use 16-bit weights" if usage.moves_the_model else "pass model=, so that they can move"
    for_mappings = f"raise {binding.source}, or set cpu.limit in its place, which does not count them"
    activation_bytes = usage.other_bytes + usage.peak_depth_bytes
    unused_bytes = binding.free_bytes - usage.peak_depth_bytes
    for_activations = f"{usage.in_one_operator} To fit: {usage.for_activations}."
    causes = {
        f"Activations are the main cause.{for_activations}": activation_bytes,
        f"{not_activations} parameters and gradients: {for_weights}.": usage.model_bytes,
        f"{not_activations} optimizer state: raise the reserve, or place less there.": usage.held_bytes,
        f"{not_activations} weights that are not managed: {usage.for_unmanaged}.": usage.unmanaged_bytes,
        f"{not_activations} mappings that were never touched: {for_mappings}.": usage.untouched_bytes,
        f"{not_activations} other processes.": usage.outside_bytes,
        f"The main cause is one allocation, larger than all that is free.{for_activations}": unused_bytes,
    }
    return (
        f"{home_tier(usage.device)}: out of memory on {usage.device}, where {binding.source} allows "
        f"{format_bytes(binding.limit_bytes)}. {usage} {max(causes, key=causes.__getitem__)}"
    )


def _free_the_state(policy: Policy) -> str:
    if policy.offload == ():
        return "set `offload: optimizer`"
    if not policy.is_adaptive:
        return "set `placement: adaptive`"
    if not policy.nvme.enabled:
        return "switch nvme on"
    return "give nvme more space, and drop any views, arrays or CUDA graphs that hold tensors in place"


def _for_more_disk(disk: DiskGauge, policy: Policy) -> list[str]:
    source = disk.source.removesuffix(divided("", disk.ranks))
    remedies = [f"raise {source}" if source.startswith("nvme.") else "name a folder with room in nvme.path"]
    if not policy.nvme.enabled:
        remedies = ["switch nvme on"]
    if disk.reserve_bytes:
        remedies.append("lower nvme.reserve")
    return remedies


def of_sleep(coming_bytes: int, missing_bytes: int, disk: DiskGauge, policy: Policy) -> CapacityError:
    """Return the error for a `sleep()` that the disk has no room for."""
    remedies = [
        *_for_more_disk(disk, policy),
        f"free {format_bytes(missing_bytes)} less, with sleep(free=...)",
    ]
    return CapacityError(
        f"nvme: sleeping would put {format_bytes(coming_bytes)} on disk, which is "
        f"{format_bytes(missing_bytes)} more than fits ({disk.source}). Nothing was moved. "
        f"To fit: {'; or '.join(remedies)}."
    )


def of_disk(plan: Plan, disk: DiskGauge, policy: Policy, ram: Gauge) -> CapacityError:
    """Return the error for a plan that puts more on disk than fits."""
    reserve = f" after a reserve of {format_bytes(disk.reserve_bytes)}" if disk.reserve_bytes else ""
    remedies = _for_more_disk(disk, policy)
    if policy.is_adaptive:
        cause = (
            f"does not fit in RAM, where {ram.binding.source} allows {format_bytes(ram.binding.limit_bytes)}"
        )
        remedies.append(raise_the_limit(ram))
    else:
        cause = "is placed on disk"
        remedies.append("give nvme a smaller share")
    placed = list(zip(plan.items, plan.splits, strict=True))
    contents = {
        NAMES[kind]: sum(split.nvme for item, split in placed if item.kind == kind) for kind in PLACED
    }
    return CapacityError(
        f"nvme: {format_bytes(plan.disk_bytes)} {cause}, but only "
        f"{format_bytes(disk.room_bytes)} is free{reserve} ({disk.source}). {in_use(contents)} "
        f"To fit: {'; or '.join(remedies)}."
    )
