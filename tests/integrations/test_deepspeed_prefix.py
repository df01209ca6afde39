"""Programs that are not edited, under DeepSpeed with the prefix and without."""

import os
import re
import shutil
import socket
import subprocess
import sys
from itertools import product

import pytest

from tests.children import MiB
from tests.integrations.ranks import ROOT, RankFailed
from tests.long import IS_LONG, long
from tests.training import ON_DISK

# The stage, and whether the config names the optimizer and the scheduler.
CASES = list(product(range(4), (False, True))) if IS_LONG else [(0, True), (1, False), (2, True), (3, False)]
each_case = pytest.mark.parametrize("case", CASES, ids=str)
PARAMETERS = 134_000
LARGE = {"width": 384, "layers": 12}
FIRST_STEP_BYTES = 300 * MiB
"""What a rank may map once it has its imports: enough for a pass, but not for the state as well."""


@pytest.fixture(scope="module")
def model(deepspeed_ranks, module_folder):
    deepspeed_ranks.run("create_model", 1, folder=module_folder / "model")
    return module_folder / "model"


@pytest.fixture(scope="module")
def large_model(deepspeed_ranks, module_folder):
    deepspeed_ranks.run("create_model", 1, folder=module_folder / "large", **LARGE)
    return module_folder / "large"


@pytest.fixture(scope="module")
def runs(deepspeed_ranks, module_folder, model):
    ways = {
        "bare": {},
        "prefix": {"policy": ON_DISK},
        "left": {"resumes": module_folder / "prefix"},
        "joined": {"policy": ON_DISK, "resumes": module_folder / "bare"},
    }
    return {
        way: deepspeed_ranks.run(
            "trainer_runs", model=model, folder=module_folder / way, cases=CASES, **arguments
        )
        for way, arguments in ways.items()
    }


@each_case
def test_a_stock_trainer_script_gives_the_same_results_with_its_state_on_disk(runs, case):
    for bare, ours in zip(runs["bare"], runs["prefix"], strict=True):
        assert ours[case]["results"] == bare[case]["results"]
        assert ours[case]["bytes"]["nvme"] >= 12 * PARAMETERS / 2
        assert bare[case]["bytes"] is None


@each_case
@pytest.mark.parametrize("way", ["left", "joined"])
def test_it_resumes_in_both_directions(runs, case, way):
    for bare, resumed in zip(runs["bare"], runs[way], strict=True):
        assert resumed[case]["results"] == bare[case]["results"]


def test_its_checkpoints_need_no_other_library(runs):
    assert "torch" in runs["prefix"][0]["modules"] == runs["bare"][0]["modules"]


def test_the_first_rank_says_once_what_was_wrapped(runs):
    lines = [
        f"offloadctl: wrapped AdamW in DeepSpeed under ZeRO-{stage}, on each of 2 ranks" for stage, _ in CASES
    ]
    assert [of_rank["said"] for of_rank in runs["prefix"]] == [lines, []]


def test_offload_blocks_give_only_the_swap_folder(deepspeed_ranks, module_folder, model):
    (outcomes,) = deepspeed_ranks.run("offload_blocks", 1, model=model, folder=module_folder / "blocks")
    for name in ("cpu", "nvme", "on disk"):
        assert outcomes[name]["results"] == outcomes["no blocks"]["results"]
        assert outcomes[name]["optimizer"] == "AdamW"
    for name in ("cpu", "nvme", "named"):
        assert outcomes[name]["moved"] == outcomes[name]["bytes"]["nvme"] == 0
    assert outcomes["named"]["optimizer"] == "DeepSpeedCPUAdam"
    assert outcomes["on disk"]["bytes"]["nvme"] >= 12 * PARAMETERS
    assert (module_folder / "blocks/swap").is_dir()
    assert not (module_folder / "blocks/unused").exists()


@long
@pytest.mark.parametrize(("stage", "has_blocks"), list(product((2, 3), (False, True))))
def test_checkpoints_go_to_and_from_deepspeeds_own_offloading(
    deepspeed_ranks, module_folder, model, stage, has_blocks
):
    def run(name, is_prefixed, resumes=None):
        arguments = dict(model=model, stage=stage, has_blocks=has_blocks, is_prefixed=is_prefixed)
        arguments |= dict(folder=here / name, resumes=resumes and here / resumes)
        return deepspeed_ranks.run("with_own_offloading", **arguments)[0]

    here = module_folder / f"cpu-adam-{stage}-{has_blocks}"
    bare = run("bare", False)
    assert bare["optimizer"] == "DeepSpeedCPUAdam"
    # The two kernels round differently.
    for outcome in (run("prefix", True), run("left", False, "prefix"), run("joined", True, "bare")):
        assert outcome["results"]["losses"] == pytest.approx(bare["results"]["losses"], rel=1e-5)


def _swap_files(folder):
    return {
        str(file.relative_to(folder)): file.stat().st_size
        for file in (folder / "saved/offloaded_tensors").rglob("*.swp")
    }


@pytest.fixture(scope="module")
def swapped(deepspeed_ranks, module_folder):
    return deepspeed_ranks.run("swaps_as_with_nvme", folder=module_folder / "nvme", is_prefixed=True)


def test_with_nvme_in_the_config_it_saves_swap_files_as_deepspeed_does(
    deepspeed_ranks, module_folder, swapped
):
    # In whole blocks of 2 KiB. The second sub-group has a bias too, and the last bias is too small for files.
    assert _swap_files(module_folder / "nvme") == {
        f"saved/offloaded_tensors/rank0{rank}/{kind}{name}.tensor.swp": nbytes
        for rank in (0, 1)
        for kind in ("", "exp_avg-", "exp_avg_sq-")
        for name, nbytes in (("0_0", 522 * 2048), ("1_2", 523 * 2048))
    }
    assert all(file.stat().st_size < MiB // 10 for file in (module_folder / "nvme").rglob("*_states.pt"))
    arguments = dict(folder=module_folder / "nvme-again", is_prefixed=True)
    assert deepspeed_ranks.run("swaps_as_with_nvme", resumes=module_folder / "nvme", **arguments) == swapped
    damaged = shutil.copytree(module_folder / "nvme", module_folder / "nvme-damaged")
    next(damaged.rglob("exp_avg-*.swp")).unlink()
    with pytest.raises(RankFailed, match=r"CheckpointError: .*exp_avg-.* is missing"):
        deepspeed_ranks.run("swaps_as_with_nvme", resumes=damaged, **arguments)


@long
def test_checkpoints_go_to_and_from_deepspeeds_nvme_offloading(deepspeed_ranks, module_folder, swapped):
    def run(name, is_prefixed, resumes=None):
        arguments = dict(
            folder=module_folder / name, is_prefixed=is_prefixed, resumes=resumes and module_folder / resumes
        )
        return deepspeed_ranks.run("swaps_as_with_nvme", **arguments)[0]

    bare = run("nvme-bare", False)
    assert _swap_files(module_folder / "nvme-bare") == _swap_files(module_folder / "nvme")
    assert run("nvme-joined", True, "nvme-bare")[0] == bare[0]
    # From its own checkpoints too, DeepSpeed alone restores only what has a swap file: all but the last bias.
    assert run("nvme-left", False, "nvme")[0][:-1] == swapped[0][0][:-1]


def test_the_first_step_case_dies_without_the_prefix_and_finishes_with_it(
    deepspeed_ranks, module_folder, large_model
):
    arguments = dict(model=large_model, folder=module_folder / "first-step", extra_bytes=FIRST_STEP_BYTES)
    errors = "".join(map(str, deepspeed_ranks.attempt("first_step_case", is_prefixed=False, **arguments)))
    assert "can't allocate memory" in errors
    assert "in _take_model_step" in errors
    for outcome in deepspeed_ranks.run("first_step_case", is_prefixed=True, **arguments):
        assert len(outcome["losses"]) == 2


@long
def test_the_first_step_case_as_a_command(module_folder, large_model):
    def run(prefix, extra_bytes):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            launcher = [
                "torch.distributed.run",
                "--nproc-per-node=2",
                f"--master-port={probe.getsockname()[1]}",
            ]
        script = [
            "-m",
            "tests.integrations.deepspeed_script",
            large_model,
            module_folder / "command",
            str(extra_bytes),
        ]
        return subprocess.run(
            [*prefix, sys.executable, "-m", *launcher, "--master-addr=127.0.0.1", *script],
            cwd=ROOT,
            env=os.environ
            | {"DS_ACCELERATOR": "cpu", "OFFLOADCTL_NVME_PATH": str(module_folder / "command-swap")},
            capture_output=True,
            text=True,
            timeout=900,
        )

    bare, unlimited = run([], FIRST_STEP_BYTES), run([], 0)
    assert bare.returncode != 0
    assert "can't allocate memory" in bare.stderr
    ours = run([sys.executable, "-m", "offloadctl", "run", "--"], FIRST_STEP_BYTES)
    assert ours.returncode == 0, ours.stderr
    assert "wrapped AdamW in DeepSpeed under ZeRO-3" in ours.stderr
    assert re.search(r"took 2 steps; offloaded up to \d+.* MiB on disk", ours.stderr)
    (outcome,), (expected,) = (re.findall("outcome: .*", each.stdout) for each in (ours, unlimited))
    assert outcome == expected


@long
@pytest.mark.simulated_gpu
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_what_fitted_with_offload_optimizer_fits_with_no_policy(deepspeed_ranks, stage):
    ((taken_bytes, *_),) = deepspeed_ranks.run("fits_where_offload_optimizer_does", 1, stage=stage)
    ((_, steps, races),) = deepspeed_ranks.run(
        "fits_where_offload_optimizer_does", 1, stage=stage, capacity=taken_bytes
    )
    assert (steps, races) == (3, [])


def test_from_pretrained_stays_within_the_limit_under_zero_3(deepspeed_ranks, module_folder, large_model):
    def run(**arguments):
        return deepspeed_ranks.run(
            "loads_within_a_limit", 1, model=large_model, folder=module_folder / "load", **arguments
        )[0]

    (free_rise, free_on_disk, expected), (rise, on_disk, results) = run(), run(extra_bytes=48 * MiB)
    assert free_on_disk == 0 < on_disk
    assert rise < 48 * MiB < free_rise
    assert results == expected


@pytest.fixture(scope="module")
def direct(deepspeed_ranks):
    return deepspeed_ranks.run("direct_callers", 1)[0]


def test_direct_callers_get_the_innermost_policy_and_the_same_results(direct):
    stock = direct["after the block"]
    assert stock["on disk"] is None
    for name in (
        "in a block",
        "prefix",
        "block under the prefix",
        "ours",
        "wrapped",
        "wrapped, with a block",
    ):
        assert (direct[name]["optimizer"], direct[name]["weights"]) == ("AdamW", stock["weights"]), name
    assert direct["in a block"]["on disk"] == direct["prefix"]["on disk"] > 0
    assert direct["block under the prefix"]["on disk"] == direct["ours"]["on disk"] == 0


def test_a_wrapped_optimizer_keeps_its_policy_and_an_engine_without_one_passes_through(direct):
    parameters = 3 * (301 * 301 + 301)
    assert direct["wrapped"]["on disk"] == pytest.approx(8 * parameters / 2, rel=0.1)
    assert direct["wrapped, with a block"]["on disk"] == pytest.approx(14 * parameters / 2, rel=0.1)
    assert direct["wrapped, with offload_param"]["on disk"] > 14 * parameters / 2 * 0.9
    assert direct["no optimizer"]["optimizer"] == "NoneType"
    assert len(direct["said"]) == 2


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("trains_beside_a_reference_model", marks=long),
        "only_infers",
        pytest.param("trains_in_fp32_with_small_sub_groups", marks=long),
        "trains_in_fp32_with_one_sub_group",
    ],
)
def test_models_from_zero_init_keep_within_a_gpus_limit(deepspeed_ranks, scenario):
    (stock,), (ours,) = (deepspeed_ranks.run(scenario, 1, limit_bytes=limit) for limit in (None, 18 * MiB))
    outcome, peak_bytes, partitions_away, races = ours
    assert (outcome, races) == (stock[0], [])
    assert peak_bytes <= 18 * MiB < stock[1]
    assert partitions_away > 0


def test_a_second_engine_takes_the_partitions_over(deepspeed_ranks, module_folder, model):
    (bare,), (ours,) = (
        deepspeed_ranks.run(
            "trains_twice", 1, model=model, folder=module_folder / f"twice-{flag}", is_prefixed=flag
        )
        for flag in (False, True)
    )
    assert ours[0] == bare[0]
    assert ours[1] >= 16 * PARAMETERS
