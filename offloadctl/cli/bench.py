"""`offloadctl bench` and `offloadctl bench io`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from offloadctl.analysis.bench import advice
from offloadctl.analysis.bench.comparison import Comparison
from offloadctl.analysis.bench.picture import draw_results
from offloadctl.analysis.bench.transfers import check_file_size, fastest_engine, measure_engines
from offloadctl.analysis.bench.workload import (
    ENGINES,
    MODE_NAMES,
    Workload,
    choose_folder,
)
from offloadctl.analysis.pictures import check_picture_path
from offloadctl.analysis.recipe import BENCHED_OPTIMIZERS, PRECISION_HELP, OptimizerName, Precision
from offloadctl.cli import bench_tables
from offloadctl.cli.output import ExitCode, JsonOption, print_json, progress, size_option, waiting
from offloadctl.errors import OffloadError
from offloadctl.sensors.disk import file_system

_JOB, _COMPARISON = "The job", "The comparison"

app = typer.Typer()


def _chosen(text: str, choices: Sequence[str], what: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    for name in names or [text]:
        if name not in choices:
            raise OffloadError(f"{name!r} is no {what}; choose from {', '.join(choices)}")
    return list(dict.fromkeys(names))


@app.callback(invoke_without_command=True, subcommand_metavar="[io]")
def bench(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Option(
            help="A Hugging Face name or folder, or a built-in Llama of any size, such as builtin:1.3B.",
            rich_help_panel=_JOB,
        ),
    ] = "builtin:60M",
    batch: Annotated[
        int, typer.Option(min=1, metavar="N", help="Sequences a step.", rich_help_panel=_JOB)
    ] = 1,
    sequence: Annotated[
        int,
        typer.Option(
            "--sequence", "--seq", min=1, metavar="N", help="Tokens a sequence.", rich_help_panel=_JOB
        ),
    ] = 128,
    precision: Annotated[
        Precision,
        typer.Option(
            metavar="NAME",
            help=PRECISION_HELP,
            rich_help_panel=_JOB,
        ),
    ] = Precision.FP32,
    optimizer: Annotated[
        OptimizerName,
        typer.Option(metavar="NAME", help=f"{', '.join(BENCHED_OPTIMIZERS)}.", rich_help_panel=_JOB),
    ] = OptimizerName.ADAMW,
    device: Annotated[
        str,
        typer.Option(help="cpu, cuda:1 and so on. auto is the GPU if there is one.", rich_help_panel=_JOB),
    ] = "auto",
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Read only the model's config.", rich_help_panel=_JOB)
    ] = False,
    trust_remote_code: Annotated[
        bool,
        typer.Option("--trust-remote-code", help="Let the model run its own code.", rich_help_panel=_JOB),
    ] = False,
    any_kernels: Annotated[
        bool,
        typer.Option(
            "--any-kernels",
            help="Allow nondeterministic ones, so that losses may differ.",
            rich_help_panel=_JOB,
        ),
    ] = False,
    modes: Annotated[
        str,
        typer.Option(
            help="Which to run, with commas between.", show_default="all", rich_help_panel=_COMPARISON
        ),
    ] = ",".join(MODE_NAMES),
    steps: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="Timed steps, after an untimed first.", rich_help_panel=_COMPARISON
        ),
    ] = 5,
    rounds: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="Run every mode this often, in turns.", rich_help_panel=_COMPARISON
        ),
    ] = 1,
    sweep: Annotated[
        bool,
        typer.Option(
            "--sweep",
            help="Also run adaptive under five limits, and plot memory saved against time lost.",
            rich_help_panel=_COMPARISON,
        ),
    ] = False,
    cpu_limit: Annotated[
        int | None, size_option(help="RAM for adaptive to work in, and for a recommended mode to fit in.")
    ] = None,
    gpu_limit: Annotated[int | None, size_option(help="The same for GPU memory.")] = None,
    folder: Annotated[
        Path | None, typer.Option(help="A folder on the disk to measure.", show_default="as nvme.path")
    ] = None,
    engine: Annotated[str, typer.Option(help=f"auto, {', '.join(ENGINES)}.")] = "auto",
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a picture: .png, .svg or .pdf.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure what NVMe saves against CPU offloading, on this machine.

    Trains a model in each of these modes, in a fresh process for each:

    none      the optimizer, unwrapped
    cpu       optimizer state in RAM
    nvme      optimizer state on disk
    nvme-all  parameters and gradients on disk too
    adaptive  only what does not fit moves
    """
    if context.invoked_subcommand is not None:
        sources = map(context.get_parameter_source, context.params)
        if any(source and source.name == "COMMANDLINE" for source in sources):
            raise OffloadError("the options of `bench io` go after io")
        return
    if 0 in (cpu_limit, gpu_limit):
        raise OffloadError("nothing runs in 0 bytes; raise the limit, or leave it out")
    if engine not in ("auto", *ENGINES):
        raise OffloadError(f"{engine!r} is no engine; choose from auto, {', '.join(ENGINES)}")
    if plot is not None:
        check_picture_path(plot)
    workload = Workload(
        model=model,
        swap_folder=choose_folder(folder),
        steps=steps,
        batch=batch,
        sequence=sequence,
        precision=precision,
        optimizer=optimizer,
        device=device,
        engine=engine,
        random_weights=random_weights,
        trust_remote_code=trust_remote_code,
        deterministic=not any_kernels,
    )
    mode_names = _chosen(modes, MODE_NAMES, "mode")
    _compare(Comparison(workload, mode_names, rounds, sweep, cpu_limit, gpu_limit), plot, as_json)


def _compare(comparison: Comparison, plot: Path | None, as_json: bool) -> None:
    with waiting(f"Preparing {comparison.workload.model}"):
        setup = comparison.prepare()
    with progress("", comparison.total_steps) as meter:
        results = comparison.measure(setup, meter)
    recommendation = advice.recommend(results)
    if as_json:
        notes = advice.notes(results) + advice.nvme_against_cpu(results)
        print_json(vars(results) | {"notes": notes, "recommendation": recommendation})
    else:
        bench_tables.show_results(results, recommendation, comparison.sweep)
    if plot is not None:
        draw_results(results, plot)
    if results.has_problems or recommendation.mode is None:
        raise typer.Exit(ExitCode.NO)


@app.command()
def io(
    folder: Annotated[
        Path | None, typer.Argument(help="A folder on the disk to measure.", show_default="as nvme.path")
    ] = None,
    size: Annotated[int, size_option(help="Of the file. A round writes it three times.")] = "1GiB",  # type: ignore[assignment]
    engines: Annotated[str, typer.Option(help="Which to run, with commas between.")] = ",".join(ENGINES),
    rounds: Annotated[
        int, typer.Option(min=1, metavar="N", help="Run every engine this often, in turns.")
    ] = 3,
    as_json: JsonOption = False,
) -> None:
    """Measure each disk engine on a folder, with checksums and past the page cache."""
    folder, names = choose_folder(folder), _chosen(engines, ENGINES, "engine")
    check_file_size(folder, size)
    with progress(f"Measuring {folder}", len(names) * rounds) as meter:
        rows = measure_engines(folder, size, names, rounds, meter.advance)
    fastest, system = fastest_engine(rows), file_system(folder).type
    if as_json:
        print_json(dict(folder=folder, file_system=system, file_bytes=size, rows=rows, fastest=fastest))
    else:
        bench_tables.show_engines(f"{folder} ({system})", size, rows, fastest)
    if fastest is None or any(row.reason and not row.was_refused for row in rows):
        raise typer.Exit(ExitCode.NO)
