"""Real ColossalAI on gloo ranks. Most assertions are in the scenarios, on the ranks."""

import os

import pytest

from tests.children import MiB
from tests.integrations.ranks import Launcher
from tests.limits.engine_job import SUDDEN_BATCH, assert_refused_in_time
from tests.training import ON_DISK, assert_identical

# Each has 2**20 parameters.
LAYERS = 32
long = pytest.mark.skipif(not os.environ.get("OFFLOADCTL_LONG_TESTS"), reason="set OFFLOADCTL_LONG_TESTS=1")


def if_long(*values):
    return [pytest.param(value, marks=long) for value in values]


@pytest.fixture(scope="module")
def ranks():
    with Launcher("tests.integrations.colossalai_scenarios") as launcher:
        yield launcher


@pytest.mark.parametrize(
    "variant",
    ["bf16", "fp16-accumulating", "keep-gathered", *if_long("fp16", "prefetch", "zero-2", "replicated")],
)
def test_weights_are_stock_geminis_while_each_rank_changes_placement(ranks, variant):
    first, second = ranks.run("tours_the_tiers", variant=variant)
    weight_bytes = 0 if variant == "keep-gathered" else 2
    assert first.on_disk[0] == first.on_disk[4] == second.on_disk[3] == 0
    assert first.on_disk[3] == 12 * first.elements
    assert first.on_disk[5] == (12 + weight_bytes) * first.elements
    assert second.on_disk[4] == (12 + weight_bytes) * second.elements
    assert first.norm is None or first.norm > 0.5
    (steps,) = first.steps
    assert 1 < steps < 6 if "fp16" in variant else steps == 6


@long
def test_weights_are_those_of_mixed_precision_adamw_in_plain_torch(ranks):
    ranks.run("matches_plain_torch")


@pytest.mark.simulated_gpu
def test_shards_and_state_move_between_a_gpu_ram_and_disk(ranks):
    assert ranks.run("tours_from_a_gpu")[0] == [{"gpu", "cpu", "nvme"}, {"cpu"}, {"gpu"}]


@long
def test_pieces_are_never_touched_on_geminis_side_streams(ranks):
    ranks.run("keeps_pieces_on_the_compute_stream")


@pytest.mark.parametrize("name", ["hybrid", *if_long("adam", "hybrid-coupled")])
def test_adam_and_hybrid_adam_train_and_keep_their_scheduler(ranks, tmp_path, name):
    ranks.run("takes_other_optimizers", name=name, folder=tmp_path)


@pytest.mark.parametrize("variant", ["prefetch", *if_long("bf16", "zero-2", "keep-gathered")])
def test_loaded_weights_replace_the_masters(ranks, variant):
    ranks.run("evaluates_and_loads_weights", variant=variant)


@long
def test_an_optimizer_may_cover_part_of_the_model(ranks, tmp_path):
    assert sorted(ranks.run("trains_part_of_a_model", folder=tmp_path)) == [0, 2]


@pytest.mark.parametrize(
    ("variant", "other_size"),
    [("bf16", 3), pytest.param("fp16", 1, marks=long), pytest.param("keep-gathered", 1, marks=long)],
)
def test_a_resume_in_new_processes_is_exact_and_any_number_of_them_loads(
    ranks, tmp_path, variant, other_size
):
    whole, expected = ranks.run("saves", folder=tmp_path, variant=variant)[0]
    assert_identical(ranks.run("resumes", folder=tmp_path, variant=variant), [expected] * 2)
    ranks.run("loads_elsewhere", other_size, folder=tmp_path, variant=variant, whole=whole)


@long
def test_a_checkpoint_of_stock_gemini_loads(ranks, tmp_path):
    ranks.run("loads_a_stock_checkpoint", folder=tmp_path)


@long
def test_a_save_that_fails_on_one_rank_raises_on_all_and_training_goes_on(ranks, tmp_path):
    ranks.run("one_rank_cannot_save", folder=tmp_path)


def test_with_a_disk_for_each_node_all_ranks_load_one_save_or_all_raise(ranks, tmp_path):
    ranks.run("resumes_with_a_disk_each", folder=tmp_path)


def test_with_all_on_disk_little_is_resident_and_checkpoints_gather_nothing(ranks, swap_folder):
    for resident, rises in ranks.run("measures_memory", policy=ON_DISK, layers=LAYERS, folder=swap_folder):
        print(f"{resident:.2f} bytes a parameter; {rises}")
        assert resident <= 2.5
        assert max(rises.saving, rises.loading) <= 128 * MiB < rises.state_bytes


@pytest.mark.parametrize(
    ("policy", "least", "most"),
    [pytest.param(None, 13.5, 15, marks=long), (ON_DISK | {"offload": ["optimizer"]}, 2, 4.5)],
    ids=["geminis-cpu-offload", "state-on-disk"],
)
def test_resident_bytes_a_parameter_between_steps(ranks, policy, least, most):
    for resident, _ in ranks.run("measures_memory", policy=policy, layers=LAYERS):
        print(f"{resident:.2f} bytes a parameter")
        assert least <= resident <= most


@long
def test_shards_leave_as_one_ranks_headroom_falls_and_come_back(ranks):
    (roomy, pressed, relieved), other = ranks.run("follows_headroom")
    assert roomy["nvme"] == 0
    assert pressed["nvme"] > 12 / 14 * roomy["cpu"]
    assert relieved == roomy
    assert all(placed["nvme"] == 0 for placed in other)


def test_what_cannot_be_honoured_is_refused_before_the_model_changes(ranks):
    ranks.run("refuses", 1)


def test_a_version_whose_seams_moved_is_refused(ranks):
    ranks.run("meets_another_version", 1)


@pytest.mark.parametrize(
    ("stage", "precision", "shard", "more"),
    [
        (2, "bf16", True, {}),
        pytest.param(1, "fp32", False, {}, marks=long),
        pytest.param(2, "fp16", False, {"cpu_offload": True}, marks=long),
        pytest.param(1, "fp32", True, {"overlap_allgather": True}, marks=long),
        pytest.param(2, "bf16", False, {"master_weights": False}, marks=long),
    ],
)
def test_low_level_zero_takes_the_wrapper_as_it_is(ranks, tmp_path, stage, precision, shard, more):
    ranks.run("low_level_zero", stage=stage, precision=precision, shard=shard, folder=tmp_path, **more)


def test_low_level_zeros_masters_leave_ram(ranks):
    for plain_bytes, offloaded_bytes, master_bytes in ranks.run("low_level_zero_resident"):
        print(f"resident: {plain_bytes >> 20} MiB without, {offloaded_bytes >> 20} MiB with offloadctl")
        assert plain_bytes - offloaded_bytes > 2.5 * master_bytes  # The moments alone are twice their size.


def test_the_example_trains_and_resumes(ranks, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("placement: {nvme: 100%}")
    small = ["README.md", "--layers", "1", "--heads", "1", "--policy", policy]
    in_halves = [*small, "--steps", "2", "--checkpoint", tmp_path / "run"]
    whole = ranks.run("runs_the_example", arguments=[*small, "--steps", "4"])[0]
    halves = [line for _ in range(2) for line in ranks.run("runs_the_example", arguments=in_halves)[0]]
    assert halves == whole
    losses = [float(line.split()[3].rstrip(";")) for line in whole]
    assert losses[-1] < losses[0]


def test_activations_move(ranks):
    assert all(ranks.run("moves_activations"))


def test_a_loss_that_cannot_fit_in_ram_is_refused_before_it_crosses(ranks):
    assert_refused_in_time(*ranks.run("trains_under_a_ram_limit", 1, **SUDDEN_BATCH), 2)


def test_a_set_up_that_cannot_fit_in_ram_is_refused_before_it_crosses(ranks):
    ((refusal, spare_bytes),) = ranks.run("boosts_under_a_ram_limit", 1, room_bytes=12 * MiB)
    assert "Gemini's set-up needs" in refusal
    assert spare_bytes > 0
