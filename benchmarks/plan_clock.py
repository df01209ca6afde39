"""`offloadctl plan`'s seconds an iteration against the runtime on the simulated GPU's virtual clock.

Neither is a measurement on a real GPU. Run it after changing the schedule, which plan/traffic.py follows.
"""

import argparse
import io
import json
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from simulated_training import H100, LLAMA_3, RTX_4090, Job, Lane, measure

from offloadctl.cli.main import app
from offloadctl.units import GiB, MiB

TOLERANCE = 0.15
# The simulated device has no CUDA context, for which `plan` sets this much aside.
CONTEXT_BYTES = 768 * MiB
ON_H100, ON_4090 = Job(H100, {}, batch=4), Job(RTX_4090, {}, batch=1, micro_batches=4, names_model=True)
ON_CPU = {"update_on": "cpu"}
JOBS = {
    "h100-roomy": replace(ON_H100, machine=replace(H100, gpu_bytes=256 * GiB)),
    "h100": ON_H100,
    "h100-accumulating": replace(ON_H100, micro_batches=4),
    "h100-cpu": replace(ON_H100, policy=ON_CPU),
    "h100-disk": replace(ON_H100, machine=replace(H100, ram_bytes=40 * GiB)),
    "h100-no-checkpointing": replace(ON_H100, names_model=True, style=replace(LLAMA_3, checkpointing=False)),
    "4090": ON_4090,
    "4090-cpu": replace(ON_4090, policy=ON_CPU),
}


def planned(job: Job) -> dict:
    shape, machine, rates = job.shape, job.machine, job.machine.rates
    # Without a model_type, `plan` traces the same decoder that the simulation trains.
    config = dict(hidden_size=shape.width, intermediate_size=shape.feed_forward, vocab_size=shape.vocabulary)
    config |= dict(num_hidden_layers=shape.layers, num_attention_heads=shape.heads, hidden_act="silu")
    config |= dict(num_key_value_heads=job.style.key_heads, rms_norm_eps=1e-5)
    sizes = {
        "gpu": machine.gpu_bytes + CONTEXT_BYTES,
        "ram": machine.ram_bytes,
        "disk": 4096 * GiB,
        "link-rate": rates.upload,
        "gpu-rate": rates.device_memory,
        "ram-rate": rates.host_memory,
        "disk-rate": 2 / (1 / rates.disk_read + 1 / rates.disk_write),
    }
    options = [f"--{name}={int(nbytes)}B" for name, nbytes in sizes.items()]
    options += [
        f"--tflops={rates.flops_16_bit / 1e12}",
        "--precision=bf16",
        "--optimizer=adamw-fused",
        "--json",
    ]
    options += [f"--batch={job.batch}", f"--sequence={job.sequence}", f"--accumulate={job.micro_batches}"]
    options += ["--checkpointing"] * job.style.checkpointing
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        Path(folder, "config.json").write_text(json.dumps(config))
        (policy := Path(folder, "policy.json")).write_text(json.dumps(dict(job.policy, master_weights=True)))
        app(["plan", folder, f"--policy={policy}", *options], standalone_mode=False)
    return json.loads(printed.getvalue())["traffic"]


def compare(name: str, job: Job, warm_ups: int = 5) -> float:
    """Prints a row, and returns the estimate's error."""
    # Autograd learns of the simulated device only if that is there before the first backward pass.
    run, traffic = measure(job, warm_ups, iterations=3), planned(job)
    # Now and then an iteration pins more RAM.
    seconds = statistics.median(run.all_seconds[warm_ups:])
    error, rates = traffic["iteration_seconds"] / seconds - 1, job.machine.rates
    disk_seconds = (
        traffic["disk_read_bytes"] / rates.disk_read + traffic["disk_written_bytes"] / rates.disk_write
    )
    pairs = [
        (traffic["iteration_seconds"], seconds),
        (traffic["compute_seconds"], run.busy_seconds(Lane.KERNELS) + run.busy_seconds(Lane.CPU_KERNELS)),
        (traffic["to_gpu_bytes"] / rates.upload, run.busy_seconds(Lane.UPLOAD)),
        (traffic["from_gpu_bytes"] / rates.download, run.busy_seconds(Lane.DOWNLOAD)),
        (disk_seconds, run.busy_seconds(Lane.DISK)),
    ]
    print(
        f"| {name} | {error:+.0%} |", *(f"{ours:.2f} / {clocks:.2f} |" for ours, clocks in pairs), flush=True
    )
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    args = parser.parse_args()
    print("Llama 3 8B. Seconds as planned / as SIMULATED.\n")
    print("| Job | Error | Iteration | Computing | Up | Down | Disk |\n" + "|---" * 7 + "|")
    errors = [compare(name, JOBS[name]) for name in args.jobs]
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"An estimate is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
