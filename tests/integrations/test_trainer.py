import json

import pytest

from tests.integrations.frameworks import LARGE_STATE_BYTES, STEPS
from tests.integrations.launchers import framework_ranks, long


@pytest.mark.parametrize(("world_size", "bf16"), [(1, True), pytest.param(2, False, marks=long)])
def test_the_stock_trainer_takes_the_wrapper(tmp_path, world_size, bf16):
    framework_ranks().run("stock_trainer_parity", world_size, folder=tmp_path, bf16=bf16)


@pytest.mark.parametrize(("world_size", "bf16"), [pytest.param(1, True, marks=long), (2, False)])
def test_offload_trainer_matches_the_stock_one_and_its_checkpoints_old_and_new_load_on_one_rank(
    tmp_path, world_size, bf16
):
    history = framework_ranks().run("offload_trainer_parity", world_size, folder=tmp_path, bf16=bf16)[0]
    logged = [entry["offload/bytes/nvme"] for entry in history if "offload/bytes/nvme" in entry]
    assert logged[0] > logged[2] > logged[1] == 0
    assert framework_ranks().run("offload_trainer_resumes", 1, folder=tmp_path) == [{STEPS}]


def test_a_subclass_with_its_own_optimizer_rotates_checkpoints_and_loads_the_best(tmp_path):
    [(best_step, kept)] = framework_ranks().run("offload_trainer_keeps_the_best", 1, folder=tmp_path)
    assert best_step < STEPS
    assert kept == [f"checkpoint-{best_step}", f"checkpoint-{STEPS}"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("simgpu", marks=[pytest.mark.simulated_gpu, long])])
def test_saving_and_resuming_take_bounded_memory(tmp_path, device):
    [(rises, placements)] = framework_ranks().run("offload_trainer_memory", 1, folder=tmp_path, device=device)
    assert max(rises) < LARGE_STATE_BYTES / 3
    assert all(placed["nvme"] == sum(placed.values()) > LARGE_STATE_BYTES for placed in placements)


def test_with_a_disk_for_each_node_all_ranks_resume_from_one_save_or_all_raise(tmp_path):
    assert framework_ranks().run("offload_trainer_with_a_disk_each", 2, folder=tmp_path) == [{3}, {3}]


def test_what_cannot_work_is_refused_by_name(tmp_path):
    framework_ranks().run("offload_trainer_refusals", 1, folder=tmp_path)


def test_an_engine_that_is_not_covered_is_refused(tmp_path):
    for failure in framework_ranks().attempt("offload_trainer_under_fsdp1", 2, folder=tmp_path):
        assert "OffloadError: offloadctl cannot offload under FSDP1" in str(failure)


def test_lora_trains_and_resumes_as_under_the_stock_trainer(tmp_path):
    framework_ranks().run("offload_trainer_with_lora", 1, folder=tmp_path)


def test_a_model_that_was_built_offloaded_trains_and_resumes_in_bounded_memory(tmp_path):
    [(rise_bytes, placed)] = framework_ranks().run("offload_trainer_with_offloaded_init", 1, folder=tmp_path)
    assert rise_bytes < 2 * LARGE_STATE_BYTES / 3  # Staging and the paging window, whatever the model.
    assert placed["nvme"] > 1.4 * LARGE_STATE_BYTES
    assert (tmp_path / "checkpoint-1/optimizer.pt").stat().st_size < 1.1 * LARGE_STATE_BYTES


def test_the_example_trains_and_resumes(tmp_path):
    framework_ranks().run("trainer_example", 1, folder=tmp_path)
    history = json.loads((tmp_path / "run/checkpoint-10/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history] == [5, 10]
    assert history[1]["loss"] < history[0]["loss"]
    assert history[1]["offload/offload_fraction"] == 1
