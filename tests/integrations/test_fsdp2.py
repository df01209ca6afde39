"""FSDP2 on real gloo ranks, against the same engine unwrapped."""

import re

import pytest

from tests.children import MiB
from tests.integrations.launchers import long, torch_ranks
from tests.integrations.ranks import RankFailed
from tests.limits.engine_job import SUDDEN_BATCH, assert_refused_in_time

SAVERS = ["opt.save", "dcp.async_save"]


@pytest.fixture
def folder(swap_folder):
    return swap_folder.parent / "checkpoints"


def test_two_ranks_train_save_and_resume_on_two_one_and_three(folder):
    job = {"engine": "fsdp2", "folder": folder}
    expected, _ = torch_ranks().run("train_and_save", 2, **job, savers=SAVERS, dtypes=["float32", "bfloat16"])
    torch_ranks().run("resume", 2, **job, savers=SAVERS[:1], expected=expected, is_as_saved=True)
    del expected["float32"]
    for size in (1, 3):
        torch_ranks().run("resume", size, **job, savers=SAVERS, expected=expected)
    torch_ranks().run("resume", 2, engine="fsdp2 and tp", folder=folder, savers=SAVERS[:1], expected=expected)


@long
def test_meshes_of_two_dimensions(folder):
    job = {"folder": folder, "savers": SAVERS[:1]}
    expected = torch_ranks().run("train_and_save", 4, engine="fsdp2 and tp", **job, dtypes=["float32"])[0]
    torch_ranks().run("resume", 3, engine="fsdp2", **job, expected=expected)
    expected = torch_ranks().run("train_and_save", 4, engine="hsdp", **job, dtypes=["float32"])[0]
    torch_ranks().run("resume", 2, engine="fsdp2 and tp", **job, expected=expected)


@long
def test_state_that_is_not_shaped_like_its_parameter(folder):
    job = {"engine": "fsdp2", "folder": folder, "savers": SAVERS[:1], "is_factored": True}
    expected, _ = torch_ranks().run("train_and_save", 2, **job, dtypes=["float32"])
    torch_ranks().run("resume", 2, **job, expected=expected, is_as_saved=True)
    torch_ranks().run("resume", 1, **job, expected=expected)


def test_user_code_reads_and_writes_offloaded_dtensors():
    torch_ranks().run("touch_offloaded_state")


def test_the_engine_keeps_its_parameters_and_gradients_under_pressure():
    assert torch_ranks().run("pressed_in_the_middle_of_passes", engine="fsdp2") == [{"OPTIMIZER"}] * 2


@long
def test_torch_save_and_load_state_dict(folder):
    torch_ranks().run("through_torch_save", folder=folder)


def test_master_weights(folder):
    torch_ranks().run("with_masters", folder=folder)


def test_no_saver_or_loader_needs_ram_for_the_state(folder):
    assert torch_ranks().run("save_under_a_cap", 2, folder=folder) == [128 * MiB] * 2
    assert torch_ranks().run("load_under_a_cap", 1, folder=folder) == [256 * MiB]


def test_one_ranks_error_ends_the_job():
    first, second = torch_ranks().attempt("one_rank_has_no_room", engine="fsdp2")
    assert "CapacityError" in str(second)
    assert isinstance(first, RankFailed)
    assert "RuntimeError" in str(first)


def test_the_example_resumes_on_another_number_of_ranks(folder):
    arguments = ["--checkpoint", folder, "--policy", "configs/all-nvme.yaml", "--steps", 2]
    output = "".join(torch_ranks().run("run_example", size, arguments=arguments)[0] for size in (2, 1))
    steps, losses = zip(*re.findall(r"step (\d): loss (\S+), 100% offloaded", output), strict=True)
    assert steps == ("0", "1", "2", "3")
    assert float(losses[-1]) < float(losses[0])


@pytest.mark.parametrize("names_model", [True, False])
def test_a_loss_that_cannot_fit_in_ram_is_refused_before_it_crosses(names_model):
    (outcome,) = torch_ranks().run("trains_under_a_ram_limit", 1, names_model=names_model, **SUDDEN_BATCH)
    assert_refused_in_time(outcome, 2)


@pytest.mark.parametrize("room_mib", [130, 160, 180])
def test_a_backward_that_cannot_fit_in_ram_is_refused_before_its_buffers_cross(room_mib):
    job = {"room_bytes": room_mib * 2**20, "lengths": [16]}
    (outcome,) = torch_ranks().run("trains_under_a_ram_limit", 1, names_model=True, **job)
    assert_refused_in_time(outcome, 0)
