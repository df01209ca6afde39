"""`offloadctl plan`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from offloadctl.analysis.files import check_destination, write_whole
from offloadctl.analysis.models import find_model
from offloadctl.analysis.plan.job import (
    LOSS_CHUNK_TOKENS,
    ZERO_STAGES,
    Attention,
    Engine,
    Job,
    Lora,
    UpdateOn,
)
from offloadctl.analysis.plan.settings import settle
from offloadctl.analysis.recipe import PRECISION_HELP, OptimizerName, Precision
from offloadctl.cli import output
from offloadctl.errors import OffloadError
from offloadctl.units import GiB


def _job_option(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The job", **settings)


def _name(help: str, default: str) -> Any:
    return _job_option(help=help, metavar="NAME", show_default=str(default), case_sensitive=False)


def _count(*names: str, help: str, **settings: Any) -> Any:
    return _job_option(*names, help=help, min=1, max=10**7, metavar="N", **settings)


def _file_option(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Files", **settings)


def _size(help: str, shown: str = "this machine's", suffix: str = "") -> Any:
    option = output.size_option(help=help, suffix=suffix)
    option.rich_help_panel, option.show_default = "The machine", shown
    return option


def _rate(help: str, shown: str) -> Any:
    return _size(help, shown, suffix="/s")


def plan(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name, a folder, a config.json, or a count such as 7B.")
    ],
    precision: Annotated[Precision | None, _name(PRECISION_HELP, Job.precision)] = None,
    optimizer: Annotated[OptimizerName | None, _name(f"{', '.join(OptimizerName)}.", Job.optimizer)] = None,
    batch: Annotated[
        int | None, _count(help="Sequences in one pass, on each rank.", show_default="1")
    ] = None,
    sequence: Annotated[
        int | None,
        _count(
            "--sequence",
            "--seq",
            help="Tokens in a sequence.",
            show_default=f"{Job.sequence}, or the model's longest",
        ),
    ] = None,
    accumulate: Annotated[int | None, _count(help="Passes to a step.", show_default="1")] = None,
    checkpointing: Annotated[bool, _job_option("--checkpointing", help="Recompute activations.")] = False,
    attention: Annotated[Attention, _job_option(help="sdpa stands for flash attention too.")] = Job.attention,
    chunked_loss: Annotated[
        bool, _job_option("--chunked-loss", help=f"Make logits for {LOSS_CHUNK_TOKENS} tokens at a time.")
    ] = False,
    lora: Annotated[int | None, _count(help="Train only LoRA adapters of this rank.")] = None,
    qlora: Annotated[int | None, _count(help="The same, on a model in 4 bits.")] = None,
    lora_targets: Annotated[
        str | None, _job_option(help="Such as q_proj,v_proj.", metavar="NAMES", show_default="all-linear")
    ] = None,
    reference: Annotated[bool, _job_option("--reference", help="With a reference, as in DPO.")] = False,
    averaged: Annotated[bool, _job_option("--averaged", "--ema", help="With an averaged copy.")] = False,
    update_on: Annotated[UpdateOn | None, _job_option(help="As in a policy.", show_default="compute")] = None,
    zero: Annotated[
        int | None, _job_option(help="DeepSpeed's ZeRO stage.", min=0, max=3, metavar="STAGE")
    ] = None,
    gemini: Annotated[bool, _job_option("--gemini", help="Under ColossalAI's Gemini.")] = False,
    ranks: Annotated[
        int | None, _count(help="Processes on all nodes together, each with one GPU.", show_default="1")
    ] = None,
    nodes: Annotated[int | None, _count(help="Machines.", show_default="1")] = None,
    gpu: Annotated[int | None, _size(help="Each GPU's memory, such as 80GiB, or 0 for no GPU.")] = None,
    ram: Annotated[int | None, _size(help="Each node's RAM.")] = None,
    disk: Annotated[int | None, _size(help="Each node's free disk space, or 0 for no disk.")] = None,
    link_rate: Annotated[int, _rate(help="What a GPU copies in a second.", shown="20GiB")] = 20 * GiB,
    disk_rate: Annotated[int, _rate(help="What a node's disks move in a second.", shown="3GiB")] = 3 * GiB,
    gpu_rate: Annotated[int, _rate(help="A GPU's memory bandwidth.", shown="1500GB")] = 1500 * 10**9,
    ram_rate: Annotated[int, _rate(help="A node's memory bandwidth.", shown="100GB")] = 100 * 10**9,
    tflops: Annotated[
        float | None,
        typer.Option(
            help="What matrix products sustain.", rich_help_panel="The machine", show_default="an A100's"
        ),
    ] = None,
    compute_seconds: Annotated[
        float | None,
        typer.Option(
            help="An iteration's time with nothing offloaded, if known.", rich_help_panel="The machine"
        ),
    ] = None,
    folder: Annotated[
        Path | None, typer.Option(help="The folder for swap files.", rich_help_panel="The machine")
    ] = None,
    policy: Annotated[Path | None, _file_option(help="Plan under this policy.", metavar="FILE")] = None,
    deepspeed: Annotated[
        Path | None,
        _file_option(
            "--deepspeed", "--ds-config", help="Plan this ds_config, or accelerate's.", metavar="FILE"
        ),
    ] = None,
    adaptive: Annotated[
        bool, _file_option("--adaptive", help="Let offloadctl decide what moves, whatever those two say.")
    ] = False,
    write_policy: Annotated[
        Path | None, _file_option(help="Write the policy there, if the job fits.", metavar="FILE")
    ] = None,
    force: Annotated[bool, _file_option("--force", help="Let --write-policy replace a file.")] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Estimate whether a job fits and how fast it runs, before renting the machine.

    It traces the model without data, and downloads only its config. Exits with 1 if the job does not fit.

    Example: offloadctl plan 7B --precision bf16 --zero 3 --ranks 2 --gpu 24GiB --ram 128GiB
    """
    if gemini and (zero or deepspeed):
        raise OffloadError("DeepSpeed and --gemini are different engines; give one of them")
    speeds = (link_rate, disk_rate, gpu_rate, ram_rate, tflops, compute_seconds)
    if not all(speed is None or 1e-6 < speed < 1e18 for speed in speeds):
        raise OffloadError("the rates, --tflops and --compute-seconds must be above 0, and finite")
    if ram == 0:
        raise OffloadError("nothing runs in 0 bytes of RAM; raise --ram, or leave it out")
    if folder and disk is None and not folder.is_dir():
        raise OffloadError(f"{folder}: no such folder; if it is on another machine, give --disk too")
    if write_policy is not None:
        check_destination(write_policy, replace=force)
    options = dict(
        precision=precision,
        optimizer=optimizer,
        batch=batch,
        sequence=sequence,
        accumulate=accumulate,
        checkpointing=checkpointing,
        attention=attention,
        engine=Engine.GEMINI if gemini else None if zero is None else ZERO_STAGES[zero],
        ranks=ranks,
        nodes=nodes,
        lora=_adapters(lora, qlora, lora_targets),
        reference=reference,
        averaged=averaged,
        chunked_loss=chunked_loss,
        update_on=update_on,
    )
    given = {name: value for name, value in options.items() if value is not None}

    with output.waiting("Tracing the model"):
        source = find_model(model)
        from offloadctl.analysis.plan import advice, estimate, machine, policy_file, verdict
        from offloadctl.cli import plan_tables

        hardware = machine.describe_machine(gpu, ram, disk, folder)
        settings = settle(source, given, policy, deepspeed, adaptive, has_gpu=hardware.home == "gpu")
        rates = machine.Speeds(*speeds)
        scenario = estimate.Scenario(settings.job, hardware, rates, settings.policy, settings.has_total_batch)
        estimator = estimate.Estimator(source)
        found = estimator.estimate(scenario)
        found = replace(found, notes=(*found.notes, *settings.notes))
        advised = advice.Adviser(estimator, scenario, found).advise()
    fitting = policy_file.policy_of(found, settings.policy) if found.with_offloadctl.fits else None
    if fitting is not None and write_policy:
        write_whole(write_policy, policy_file.policy_text(found, fitting).encode())
    lines = verdict.verdict(found, advised)
    if as_json:
        output.print_json(asdict(found) | {"verdict": lines, "advice": advised, "policy": fitting})
    else:
        headline = output.plain(lines[0], "bold")
        output.show(
            headline, *lines[1:], "", *plan_tables.inputs(found, settings.policy), *plan_tables.peaks(found)
        )
    if write_policy:
        output.note(
            f"No policy fits, so {write_policy} was not written."
            if fitting is None
            else f"Wrote {write_policy}."
        )
    if not found.fits:
        raise typer.Exit(output.ExitCode.NO)


def _adapters(rank: int | None, quantized_rank: int | None, targets: str | None) -> Lora | None:
    if rank and quantized_rank:
        raise OffloadError("--qlora is --lora on a model in 4 bits; give one of them")
    if not (given_rank := rank or quantized_rank):
        if targets is not None:
            raise OffloadError("--lora-targets needs a rank; give --lora or --qlora too")
        return None
    names = () if targets in (None, "all-linear") else tuple(targets.replace(",", " ").split())
    return Lora(given_rank, names, is_quantized=rank is None)
