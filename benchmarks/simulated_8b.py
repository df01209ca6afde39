"""Llama 3's 8B on the simulated GPU's virtual clock, with offloadctl and without. Nothing runs on a real GPU.

bf16 weights with fp32 masters, fused AdamW, activation checkpointing and clipping. docs/simulator.md has the
rates. Host time is this machine's own CPU time, so run it while the machine is otherwise idle.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import yaml
from simulated_training import H100, RTX_4090, Job, Lane, Log, Measurement, measure

from offloadctl.units import GiB, format_bytes

GPUS = {"h100": Job(H100, None, batch=4), "4090": Job(RTX_4090, None, batch=1, names_model=True)}
TOKENS = {"8k": 8192, "32k": 32_768}
MODES = {"default": {}, "cpu": {"update_on": "cpu"}}
ROW = "{:9} {:15} {:>9} {:>7} {:>6} {:>6} {:>10} {:>9} {:>10} {:>13}"
HEADINGS = "", "", "iteration", "added", "up", "down", "link share", "host step", "host added", "host waits"
LEGEND = """
All are simulated seconds an iteration.
added       beyond no offload
up, down    how long each direction of the link is busy
link share  of the added time, in which the link is busy and no kernel runs
host step   Python and launches in step() and zero_grad(), without waits and CPU kernels
host added  the same over the whole iteration, beyond no offload
host waits  how often and how long the host waits for the GPU or a disk, other than for a full queue"""
COLUMNS = 100
SHADES = " .:+#"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--tokens", nargs="+", choices=TOKENS, default=list(TOKENS), help="for each step")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--policy", type=yaml.safe_load, default={}, help="YAML to add to each mode's")
    parser.add_argument("--model", action="store_true", help="pass model= on the H100 too")
    parser.add_argument("--no-clipping", action="store_true")
    parser.add_argument("--no-checkpointing", action="store_true", help="with --model, activations move")
    parser.add_argument("--foreach", action="store_true", help="AdamW's default kernels")
    parser.add_argument("--whole", action="store_true", help="step whole parameters, as for 8-bit optimizers")
    parser.add_argument("--ram-gib", type=int, default=256, help="with less, the disk takes part")
    parser.add_argument("--python-factor", type=float, default=1, help="0 leaves Python's time out")
    parser.add_argument("--warm-ups", type=int, default=6, help="placement takes about this many to settle")
    parser.add_argument("--iterations", type=int, default=2)
    parser.add_argument("--timeline", action="store_true", help="show where each row's time goes")
    parser.add_argument("--traces", type=Path, help="a folder for traces, which Perfetto opens")
    args = parser.parse_args(argv)
    if args.iterations < 1 or args.warm_ups < 0:
        parser.error("--iterations must be at least 1, and --warm-ups at least 0")
    if not isinstance(args.policy, dict):
        parser.error("--policy must be a YAML mapping")
    return args


def plain_job(args: argparse.Namespace, gpu: str, tokens: str) -> Job:
    job = GPUS[gpu]
    rates = replace(job.machine.rates, python_factor=args.python_factor)
    return replace(
        job,
        machine=replace(job.machine, rates=rates, ram_bytes=args.ram_gib * GiB),
        micro_batches=TOKENS[tokens] // (job.batch * job.sequence),
        names_model=job.names_model or args.model,
        clips=not args.no_clipping,
        style=replace(job.style, checkpointing=not args.no_checkpointing),
        is_fused=not args.foreach,
        is_sliced=not args.whole,
    )


def figures(run: Measurement, plain: Measurement) -> list[str]:
    added_seconds, waits = run.seconds - plain.seconds, run.waits()
    link_share = f"{run.link_alone_seconds() / added_seconds:.0%}" if added_seconds > 0 else "-"
    return [
        *(f"{seconds:.2f}" for seconds in (run.seconds, added_seconds)),
        *(f"{run.busy_seconds(lane):.2f}" for lane in (Lane.UPLOAD, Lane.DOWNLOAD)),
        link_share,
        f"{run.host_seconds('step'):.3f}",
        f"{run.host_seconds() - plain.host_seconds():.3f}",
        f"{len(waits.intervals) / run.iterations:.0f} in {waits.seconds() / run.iterations:.2f}",
    ]


def largest_parts(log: Log, iterations: int) -> str:
    parts = [(part.seconds(), name, len(part.intervals)) for name, part in log.by_name().items()]
    return ", ".join(
        f"{name.removeprefix('aten::')} {seconds / iterations:.3f} s ({count / iterations:.0f})"
        for seconds, name, count in sorted(parts, reverse=True)[:6]
    )


def timeline(run: Measurement) -> str:
    """The measured iterations from left to right. The darker a lane, the busier."""
    begin, end = run.gpu_window
    width, shown = (end - begin) / COLUMNS, run.whole_log.between(begin, end)
    columns = [(begin + at * width, begin + (at + 1) * width) for at in range(COLUMNS)]
    letters = (next((p.name[0] for p in run.phases if p.end > left + width / 2), " ") for left, _ in columns)
    lines = [f"{'host is in':12}|{''.join(letters)}| {width * 1000:.0f} ms a column"]
    lanes = {lane.name.lower().replace("_", " "): lane for lane in Lane if shown.on(lane).intervals}
    for name, lane in lanes.items():
        log = shown.on(lane)
        shares = (log.between(*column).seconds() / width for column in columns)
        lines.append(f"{name:12}|{''.join(SHADES[round(share * (len(SHADES) - 1))] for share in shares)}|")
    lines += [f"{name:12} {largest_parts(run.log.on(lane), run.iterations)}" for name, lane in lanes.items()]
    phases = dict.fromkeys(phase.name for phase in run.phases)
    lines += [
        f"{'host time':12} {', '.join(f'{name} {run.host_seconds(name):.3f} s' for name in phases)}",
        f"{'placed':12} {', '.join(f'{tier} {format_bytes(n)}' for tier, n in run.placed_bytes.items())}",
        f"{'iterations':12} {' '.join(f'{seconds:.2f}' for seconds in run.all_seconds)} s, from the first; "
        f"each took {run.real_seconds:.1f} s of real CPU time",
    ]
    return "".join(f"  {line}\n" for line in lines)


def write_trace(run: Measurement, path: Path) -> None:
    spans = [("PHASES", each) for each in run.phases]
    spans += [(f"{each.lane.name} {each.unit}", each) for each in run.whole_log.intervals]
    events = [
        dict(name=each.name, ph="X", pid=0, tid=lane, ts=each.begin * 1e6, dur=(each.end - each.begin) * 1e6)
        for lane, each in spans
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(events))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    print(ROW.format("SIMULATED", *HEADINGS[1:]))
    for gpu, tokens in product(args.gpus, args.tokens):
        job = plain_job(args, gpu, tokens)
        # Without offloading there is nothing to settle.
        plain = measure(job, warm_ups=2, iterations=1)
        print(ROW.format(f"{gpu} {tokens}", "no offload", *figures(plain, plain)), flush=True)
        for mode in args.modes:
            run = measure(replace(job, policy=MODES[mode] | args.policy), args.warm_ups, args.iterations)
            title = "update_on: cpu" if MODES[mode] else "offloadctl"
            print(ROW.format("", title, *figures(run, plain)), flush=True)
            if args.timeline:
                print(timeline(run), flush=True)
            if args.traces:
                write_trace(run, args.traces / f"{gpu}-{tokens}-{mode}.json")
    print(LEGEND)


if __name__ == "__main__":
    main()
