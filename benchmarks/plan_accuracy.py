"""`offloadctl plan`'s estimate against the peak resident memory of real training, each in a fresh process."""

import argparse
import io
import json
import sys
import tempfile
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from offloadctl.analysis.bench.fresh_process import Failure, in_fresh_process
from offloadctl.cli.main import app
from offloadctl.sensors.process import read_process_memory
from offloadctl.units import MiB, parse_size

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 0.15
STEPS = 3


@dataclass(frozen=True)
class Run:
    model: str
    sequence: int
    batch: int = 1
    optimizer: str = "adamw"
    checkpointing: bool = False
    ram: str | None = None
    """With it, the run is offloaded under the policy that `plan` writes."""

    @property
    def options(self) -> list[str]:
        changed = {name: value for name, value in vars(self).items() if value != getattr(Run, name, None)}
        del changed["model"]
        return [f"--{name}" if value is True else f"--{name}={value}" for name, value in changed.items()]


RUNS = {
    "plain": [Run(model, sequence) for model in (GPT2, DISTILGPT2, SMOLLM2) for sequence in (128, 512)],
    "other": [Run(DISTILGPT2, 192, batch=2, optimizer="sgd-momentum", checkpointing=True)],
    "paged": [Run(DISTILGPT2, 128, ram="1300MiB")],
    "offloaded": [Run(GPT2, 128, ram="2200MiB")],
}


def train(run: Run, policy: Path, pages: bool) -> int:
    import torch
    import transformers

    import offloadctl

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with offloadctl.offloaded_init(policy) if pages else nullcontext():
        model = transformers.AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32).train()
    if run.checkpointing:
        model.gradient_checkpointing_enable()
    opt = {
        "adamw": torch.optim.AdamW,
        "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
    }[run.optimizer](model.parameters(), lr=1e-5)
    if run.ram:
        opt = offloadctl.AdaptiveOffload(opt, policy, model=model if pages else None)
    for _ in range(STEPS):
        tokens = torch.randint(model.config.vocab_size, (run.batch, run.sequence))
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        opt.step()
        opt.zero_grad()
    assert not run.ram or opt.stats().bytes["nvme"], "nothing was offloaded"
    return read_process_memory("/proc/self").resident_peak_bytes


def planned(run: Run, policy: Path) -> dict:
    options = [*run.options, "--gpu=0", "--json", f"--write-policy={policy}", "--force"]
    with redirect_stdout(io.StringIO()) as printed:
        app(["plan", run.model, *options], standalone_mode=False)
    return json.loads(printed.getvalue())


def compare(run: Run, policy: Path) -> float:
    """Prints a row, and returns the estimate's error."""
    plan = planned(run, policy)
    estimated = plan["with_offloadctl" if run.ram else "without_offloadctl"]["peak_bytes"]["cpu"]
    measured = in_fresh_process(partial(train, run, policy, bool(plan["offload"]["pages"])), 1800)
    if isinstance(measured, Failure):
        sys.exit(f"{run}: {measured.reason}")
    if run.ram and measured > parse_size(run.ram):
        sys.exit(f"{run}: its peak of {measured / MiB:,.0f} MiB broke the policy's limit")
    error = estimated / measured - 1
    sizes = f"{estimated / MiB:,.0f} MiB | {measured / MiB:,.0f} MiB"
    print(f"| {run.model.split('/')[1]} | `{' '.join(run.options)}` | {sizes} | {error:+.0%} |", flush=True)
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(RUNS), default=list(RUNS))
    args = parser.parse_args()
    print("| Model | Options | Estimated | Measured | Error |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        errors = [compare(run, Path(folder, "policy.yaml")) for name in args.sets for run in RUNS[name]]
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"An estimate is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
