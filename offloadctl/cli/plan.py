"""`offloadctl plan`."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType
from rich.text import Text

from offloadctl.analysis.files import check_destination, write_whole
from offloadctl.analysis.models import find_model
from offloadctl.analysis.plan.job import Attention, Engine, Job
from offloadctl.analysis.recipe import OPTIMIZER_HELP, PRECISION_HELP, OptimizerName, Precision
from offloadctl.cli import output
from offloadctl.errors import OffloadError
from offloadctl.units import GiB, MiB, format_bytes

if TYPE_CHECKING:
    from offloadctl.analysis.plan.breakdown import Phase
    from offloadctl.analysis.plan.estimate import Estimate, Outcome
    from offloadctl.policy.placement import Tier

_ZERO_STAGES = (Engine.NONE, Engine.ZERO1, Engine.ZERO2, Engine.ZERO3)


def _job_option(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The job", **settings)


def _count(*names: str, help: str, **settings: Any) -> Any:
    return _job_option(*names, help=help, min=1, max=10**7, metavar="N", **settings)


def _size(*names: str, help: str, shown: str = "this machine's") -> Any:
    option = output.size_option(*names, help=help)
    option.rich_help_panel, option.show_default = "The machine", shown
    return option


def plan(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name, a folder, a config.json, or a count such as 7B.")
    ],
    precision: Annotated[Precision, _job_option(help=PRECISION_HELP, metavar="NAME")] = Job.precision,
    optimizer: Annotated[OptimizerName, _job_option(help=OPTIMIZER_HELP, metavar="NAME")] = Job.optimizer,
    batch: Annotated[int, _count(help="Sequences in one pass, on each rank.")] = Job.batch,
    sequence: Annotated[
        int | None,
        _count(
            "--sequence",
            "--seq",
            help="Tokens in a sequence.",
            show_default=f"{Job.sequence}, or the model's longest",
        ),
    ] = None,
    accumulate: Annotated[int, _count(help="Passes to a step.")] = Job.accumulate,
    checkpointing: Annotated[bool, _job_option("--checkpointing", help="Recompute activations.")] = False,
    attention: Annotated[Attention, _job_option(help="sdpa stands for flash attention too.")] = Job.attention,
    zero: Annotated[int, _job_option(help="DeepSpeed's ZeRO stage.", min=0, max=3, metavar="STAGE")] = 0,
    gemini: Annotated[bool, _job_option("--gemini", help="Under ColossalAI's Gemini.")] = False,
    ranks: Annotated[int, _count(help="Processes on all nodes together, each with one GPU.")] = Job.ranks,
    nodes: Annotated[int, _count(help="Machines.")] = Job.nodes,
    gpu: Annotated[int | None, _size(help="Each GPU's memory, such as 80GiB, or 0 for no GPU.")] = None,
    ram: Annotated[int | None, _size(help="Each node's RAM.")] = None,
    disk: Annotated[int | None, _size(help="Each node's free disk space, or 0 for no disk.")] = None,
    link_rate: Annotated[int, _size(help="What a GPU copies in a second.", shown="20GiB")] = 20 * GiB,
    disk_rate: Annotated[int, _size(help="What a node's disks move in a second.", shown="3GiB")] = 3 * GiB,
    compute_seconds: Annotated[
        float | None,
        typer.Option(help="A step's time with nothing offloaded, if known.", rich_help_panel="The machine"),
    ] = None,
    folder: Annotated[
        Path | None, typer.Option(help="The folder for swap files.", rich_help_panel="The machine")
    ] = None,
    write_policy: Annotated[
        Path | None, typer.Option(help="Write the policy there, if the job fits.", metavar="FILE")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Let --write-policy replace a file.")] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Estimate whether a job fits, before renting the machine.

    It traces the model without data, and downloads only its config. Exits with 1 if the job does not fit.

    Example: offloadctl plan 7B --precision bf16 --zero 3 --ranks 2 --gpu 24GiB --ram 128GiB
    """
    if gemini and zero:
        raise OffloadError("--zero and --gemini are different engines; give one of them")
    if not (link_rate and disk_rate and (compute_seconds is None or 0 < compute_seconds < math.inf)):
        raise OffloadError("--link-rate, --disk-rate and --compute-seconds must be above 0")
    if ram == 0:
        raise OffloadError("nothing runs in 0 bytes of RAM; raise --ram, or leave it out")
    if folder and disk is None and not folder.is_dir():
        raise OffloadError(f"{folder}: no such folder; if it is on another machine, give --disk too")
    engine = Engine.GEMINI if gemini else _ZERO_STAGES[zero]
    job = Job(
        precision,
        optimizer,
        batch,
        sequence or Job.sequence,
        accumulate,
        checkpointing,
        attention,
        engine,
        ranks,
        nodes,
    )
    if write_policy is not None:
        check_destination(write_policy, replace=force)

    with output.waiting("Tracing the model"):
        source = find_model(model)
        if sequence is None:
            job = replace(job, sequence=min(job.sequence, source.longest_sequence or job.sequence))
        from offloadctl.analysis.plan import estimate, machine, policy_file, traffic, verdict

        hardware = machine.describe_machine(gpu, ram, disk, folder)
        found = estimate.estimate(
            source, job, hardware, traffic.Speeds(link_rate, disk_rate, compute_seconds)
        )
    policy = policy_file.policy_of(found) if found.with_offloadctl.fits else None
    if policy and write_policy:
        write_whole(write_policy, policy_file.policy_text(found).encode())
    lines = verdict.verdict(found)
    if policy and (hint := policy_file.usage_hint(found)):
        lines.append(hint)
    if as_json:
        output.print_json(asdict(found) | {"verdict": lines, "policy": policy})
    else:
        names = verdict.TIER_NAMES
        output.show(
            *_inputs(found, names), *_tables(found, names), *lines, *(_costs(found) if policy else ())
        )
    if write_policy:
        output.note(
            f"Wrote {write_policy}." if policy else f"No policy fits, so {write_policy} was not written."
        )
    if not found.fits:
        raise typer.Exit(output.ExitCode.NO)


def _inputs(found: "Estimate", names: "dict[Tier, str]") -> Iterator[str]:
    job, machine = found.job, found.machine
    settings = {
        f"{job.precision}, {job.optimizer}, {job.batch} x {job.sequence} tokens": True,
        f"{job.accumulate} passes a step": job.accumulate > 1,
        "checkpointing": job.checkpointing,
        "DDP" if job.engine == Engine.NONE else job.engine: job.engine != Engine.NONE or job.ranks > 1,
        f"{job.ranks} ranks, {job.ranks_per_node} to a node": job.ranks > 1,
    }
    yield f"Model    {found.model}: {found.parameters:,} parameters, traced as {found.traced}"
    yield f"Job      {', '.join(setting for setting, applies in settings.items() if applies)}"
    yield "Machine  " + ", ".join(
        (f"{names[tier]} {format_bytes(nbytes)}" if nbytes else f"no {names[tier]}")
        + ("" if tier in machine.given else " (this machine)")
        for tier, nbytes in machine.capacity_bytes.items()
    )
    yield from found.notes


def _tables(found: "Estimate", names: "dict[Tier, str]") -> Iterator[RenderableType]:
    columns = {
        f">{names[tier]}\n{word}": (outcome, tier)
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
    yield from (output.table(["", *columns], rows), "")


def _total(outcome: "Outcome", tier: "Tier", phase: "Phase") -> Text:
    size = format_bytes(sum(outcome.phases[phase][tier].values()))
    overflows = any((each.phase, each.tier) == (phase, tier) for each in outcome.overflows)
    return output.plain(f"! {size}", "bold red") if overflows else output.plain(size)


def _fullest(outcome: "Outcome", tier: "Tier") -> dict[str, int]:
    return max(
        (usage[tier] for usage in outcome.phases.values()), key=lambda contents: sum(contents.values())
    )


def _costs(found: "Estimate") -> Iterator[str]:
    traffic = found.traffic
    moves = {
        "to each GPU": traffic.to_gpu_bytes,
        "back": traffic.from_gpu_bytes,
        "read from disk": traffic.disk_read_bytes,
        "written": traffic.disk_written_bytes,
    }
    if moved := ", ".join(f"{format_bytes(nbytes)} {where}" for where, nbytes in moves.items() if nbytes):
        yield (
            f"Transfers take about {traffic.transfer_seconds:.1f} s a step, beside "
            f"{traffic.compute_seconds:.1f} s of computing: {moved}."
        )
    if traffic.disk_written_bytes:
        terabytes = traffic.disk_written_bytes_per_day / 1e12
        yield f"SSD writes: about {terabytes:,.1f} TB a day on each node, against the drives' rated TBW."
