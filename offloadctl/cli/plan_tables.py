"""What `offloadctl plan` prints below its verdict."""

from collections.abc import Iterator

import yaml
from rich.console import RenderableType
from rich.text import Text

from offloadctl.analysis.plan.breakdown import Phase
from offloadctl.analysis.plan.estimate import Estimate, Outcome
from offloadctl.analysis.plan.job import Attention, Engine, Job, UpdateOn
from offloadctl.analysis.plan.machine import TIER_NAMES
from offloadctl.cli import output
from offloadctl.policy.mistakes import shorten
from offloadctl.policy.placement import Tier
from offloadctl.policy.schema import Policy
from offloadctl.units import MiB, format_bytes

_LONGEST_TEXT_CHARS = 300


def inputs(found: Estimate, policy: Policy | None) -> Iterator[str]:
    machine, name = found.machine, shorten(found.model, _LONGEST_TEXT_CHARS)
    yield f"Model    {name}: {found.parameters:,} parameters, traced as {found.traced}"
    yield f"Job      {', '.join(_settings(found.job, found.trained_parameters))}"
    yield "Machine  " + ", ".join(
        (f"{TIER_NAMES[tier]} {format_bytes(nbytes)}" if nbytes else f"no {TIER_NAMES[tier]}")
        + ("" if tier in machine.given else " (this machine)")
        for tier, nbytes in machine.capacity_bytes.items()
    )
    if policy is not None:
        text = yaml.safe_dump(policy.to_mapping(), default_flow_style=True, sort_keys=False)
        yield f"Policy   {shorten(' '.join(text.split()), _LONGEST_TEXT_CHARS)}"


def _settings(job: Job, trained_parameters: int) -> Iterator[str]:
    yield f"{job.precision}, {job.optimizer}, {job.batch} x {job.sequence} tokens"
    if job.lora:
        yield f"{'Q' * job.lora.is_quantized}LoRA of rank {job.lora.rank} ({trained_parameters:,} parameters)"
    others = {
        f"{job.accumulate} passes a step": job.accumulate > 1,
        "checkpointing": job.checkpointing,
        "eager attention": job.attention == Attention.EAGER,
        "chunked loss": job.chunked_loss,
        "a reference model": job.reference,
        "an averaged model": job.averaged,
        "updates on the CPU": job.update_on == UpdateOn.CPU,
        "DDP" if job.engine == Engine.NONE else job.engine: job.engine != Engine.NONE or job.ranks > 1,
        f"{job.ranks} ranks, {job.ranks_per_node} to a node": job.ranks > 1,
    }
    yield from (setting for setting, applies in others.items() if applies)


def peaks(found: Estimate) -> Iterator[RenderableType]:
    columns = {
        f">{TIER_NAMES[tier]}\n{word}": (outcome, tier)
        for word, outcome in (("without", found.without_offloadctl), ("with", found.with_offloadctl))
        for tier, nbytes in outcome.peak_bytes.items()
        if nbytes
    }
    phases = found.with_offloadctl.phases
    yield output.plain("\nEstimated peaks of one GPU and one node, without and with offloadctl", "bold")
    yield output.table(
        ["", *columns], ([p, *(_total(*each, p) for each in columns.values())] for p in phases)
    )
    parts = [_fullest(*column) for column in columns.values()]
    rows = [
        [label, *(format_bytes(each[label]) if label in each else "" for each in parts)]
        for label in dict.fromkeys(label for contents in parts for label in contents)
        if any(each.get(label, 0) >= MiB for each in parts)
    ]
    yield output.plain("\nWhat fills each at its peak", "bold")
    yield output.table(["", *columns], rows)


def _total(outcome: Outcome, tier: Tier, phase: Phase) -> Text:
    size = format_bytes(sum(outcome.phases[phase][tier].values()))
    overflows = any((each.phase, each.tier) == (phase, tier) for each in outcome.overflows)
    return output.plain(f"! {size}", "bold red") if overflows else output.plain(size)


def _fullest(outcome: Outcome, tier: Tier) -> dict[str, int]:
    return max(
        (usage[tier] for usage in outcome.phases.values()), key=lambda contents: sum(contents.values())
    )
