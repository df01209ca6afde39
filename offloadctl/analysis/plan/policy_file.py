"""The policy that carries an estimate out."""

from typing import Any

import yaml

from offloadctl.analysis.plan.estimate import Estimate
from offloadctl.analysis.plan.footprint import AVERAGED, FROZEN, PARAMETERS, REFERENCE
from offloadctl.analysis.plan.job import Engine, UpdateOn
from offloadctl.memory.headroom import DEFAULT_RESERVE
from offloadctl.policy.schema import Policy
from offloadctl.policy.values import spell_path
from offloadctl.units import MiB, round_up, spell_size


def _needs_the_model(estimate: Estimate) -> bool:
    return bool(estimate.offload.pages or estimate.offload.activation_bytes)


def policy_of(estimate: Estimate, given: Policy | None) -> dict[str, Any]:
    """The user's own if there is one, with what the job's options ask of it."""
    job, policy = estimate.job, _adaptive(estimate) if given is None else given.to_mapping()
    if job.precision.has_masters and job.engine == Engine.NONE:
        policy["master_weights"] = True
    if job.update_on == UpdateOn.CPU or "update_on" in policy:
        policy["update_on"] = job.update_on.value
    return policy


def _adaptive(estimate: Estimate) -> dict[str, Any]:
    """Adaptive, so that the controller corrects the estimate. It has limits only for the sizes given."""
    job, machine = estimate.job, estimate.machine
    policy: dict[str, Any] = {"placement": "adaptive"}
    if _needs_the_model(estimate):
        # Written out, it makes a forgotten `model=` an error.
        policy["offload"] = "all"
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
    pages, steps = estimate.offload.pages, ["Pass model= to AdaptiveOffload"]
    steps += ["build the model inside offloaded_init"] * (PARAMETERS in pages or FROZEN in pages)
    if copies := [f"the {label}" for label in (REFERENCE, AVERAGED) if label in pages]:
        steps.append(f"give {' and '.join(copies)} to opt.manage")
    return f"{', and '.join(steps)}."


def policy_text(estimate: Estimate, policy: dict[str, Any]) -> str:
    comments = ["Written by offloadctl plan, from estimates.", usage_hint(estimate)]
    text = "".join(f"# {line}\n" for line in comments if line)
    return text + yaml.safe_dump(policy, sort_keys=False, default_flow_style=False)
