"""The policy that carries an estimate out."""

from typing import Any

import yaml

from offloadctl.analysis.plan.breakdown import PARAMETERS
from offloadctl.analysis.plan.estimate import Estimate
from offloadctl.analysis.plan.job import Engine
from offloadctl.memory.headroom import DEFAULT_RESERVE
from offloadctl.policy.values import spell_path
from offloadctl.units import MiB, round_up, spell_size


def _needs_the_model(estimate: Estimate) -> bool:
    return bool(estimate.offload.pages or estimate.offload.activation_bytes)


def policy_of(estimate: Estimate) -> dict[str, Any]:
    """Adaptive, so that the controller corrects the estimate. It has limits only for the sizes given."""
    job, machine = estimate.job, estimate.machine
    policy: dict[str, Any] = {"placement": "adaptive"}
    if _needs_the_model(estimate):
        # Written out, it makes a forgotten `model=` an error.
        policy["offload"] = "all"
    if job.precision.has_masters and job.engine == Engine.NONE:
        policy["master_weights"] = True
    for tier in machine.given:
        key = "node_limit" if tier != "gpu" and job.ranks_per_node > 1 else "limit"
        if nbytes := machine.capacity_bytes[tier]:
            policy[tier] = {key: spell_size(nbytes)}
        elif tier == "nvme":
            policy[tier] = "off"
    limit_bytes = machine.capacity_bytes[machine.home] // (1 if machine.home == "gpu" else job.ranks_per_node)
    if estimate.offload.pages and estimate.surge_bytes > DEFAULT_RESERVE.of(limit_bytes):
        # The first pass fills the tier before any peak has been measured, so only the reserve can take one.
        policy.setdefault(machine.home, {})["reserve"] = spell_size(round_up(estimate.surge_bytes, MiB))
    if machine.swap_folder and policy.get("nvme") != "off":
        policy.setdefault("nvme", {})["path"] = spell_path(machine.swap_folder.absolute())
    return policy


def usage_hint(estimate: Estimate) -> str | None:
    """What the training script must do besides passing the policy."""
    if estimate.job.engine != Engine.NONE or not _needs_the_model(estimate):
        return None
    wrapping = "Pass model= to AdaptiveOffload"
    is_built_offloaded = PARAMETERS in estimate.offload.pages
    return f"{wrapping}, and build the model inside offloaded_init." if is_built_offloaded else f"{wrapping}."


def policy_text(estimate: Estimate) -> str:
    comments = ["Written by offloadctl plan, from estimates.", usage_hint(estimate)]
    text = "".join(f"# {line}\n" for line in comments if line)
    return text + yaml.safe_dump(policy_of(estimate), sort_keys=False, default_flow_style=False)
