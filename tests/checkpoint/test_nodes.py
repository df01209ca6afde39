"""With a disk for each node and no DTensors, all ranks load one save, or all raise."""

import shutil

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload, CheckpointError
from tests.checkpoint.folders import manifest_of, shards_of
from tests.integrations.launchers import torch_ranks


def save(folder, *saves, **options):
    torch_ranks().run("save_on_nodes", folder=folder, saves=saves, **options)


def load(folder, **options):
    return torch_ranks().run("load_on_nodes", folder=folder, **options)


def assert_all_raise(outcomes, cause):
    assert [cause in str(outcome) for outcome in outcomes] == [True, True], outcomes


def take_node_1(source, folder):
    shutil.rmtree(folder / "node-1")
    shutil.copytree(source / "node-1", folder / "node-1")


def save_alone(folder, momentum):
    opt = AdaptiveOffload(optim.SGD([param := nn.Parameter(torch.zeros(100))], momentum=1))
    param.grad = torch.full_like(param, momentum)
    opt.step()
    opt.save(folder)


@pytest.mark.parametrize("failing", [0, 1])
def test_the_last_save_of_all_outlasts_any_number_that_one_node_misses(failing, folder):
    save(folder, None, None, failing, failing, failing)
    assert load(folder) == [2, 2]
    # The next job knows from its load which of the two saves on a node to keep.
    save(folder, failing, gradient=10, resumes=True)
    assert load(folder) == [2, 2]
    save(folder, None, gradient=10, resumes=True)
    assert load(folder) == [12, 12]


def test_a_node_keeps_two_saves_at_most_and_drops_that_of_another_size(folder):
    for node in ("node-0", "node-1"):
        save_alone(folder / node, 7)
    save(folder, None, None, None, None)
    for rank in (0, 1):
        (part,) = (folder / f"node-{rank}").iterdir()
        assert (manifest_of(part)["steps"], len(list(part.glob("*.safetensors")))) == (4, 2)
    assert load(folder) == [4, 4]


def test_a_rank_that_saves_alone_keeps_one_save_and_all_load_its_subfolder(folder):
    torch_ranks().run("rank_0_saves_on_its_node", folder=folder)
    part = folder / "node-0/rank-0-of-2"
    assert list(part.glob("*.safetensors")) == shards_of(part)
    assert_all_raise(load(folder, place=part.name), "is missing")
    shutil.copytree(folder / "node-0", folder / "node-1")
    assert load(folder, place=part.name) == [3, 3]


@pytest.mark.parametrize("steps", [1, 3], ids=["the same step", "another step"])
def test_nodes_with_saves_of_different_jobs(steps, folder):
    save(folder / "first", None)
    save(folder / "second", *[None] * steps, gradient=2)
    take_node_1(folder / "second", folder / "first")
    assert_all_raise(load(folder / "first"), "another after step")


@pytest.mark.parametrize(("retrying", "momentum"), [([], 1), ([1], 9), ([0, 1], 9)])
def test_two_saves_of_one_job_at_one_step_are_never_mixed(retrying, momentum, folder):
    assert torch_ranks().run("save_again_at_one_step", folder=folder, retrying=retrying) == [momentum] * 2


def test_a_rank_that_runs_ahead_keeps_the_save_that_the_other_has(folder):
    assert torch_ranks().run("run_ahead_at_one_step", folder=folder) == [1, 1]


def test_a_node_with_nothing(folder):
    save(folder, 1)
    assert_all_raise(load(folder), "offloadctl.json is missing")


def test_a_damaged_part_on_one_node(folder):
    save(folder, None)
    shards_of(folder / "node-1/rank-1-of-2")[0].write_bytes(b"")
    assert_all_raise(load(folder), "truncated")


def test_saves_of_single_processes_load_together_only_if_they_are_equal(folder):
    save_alone(folder / "node-0", 7)
    save_alone(folder / "node-1", 8)
    assert_all_raise(load(folder), "another after step")
    save_alone(folder / "node-1", 7)
    assert load(folder) == [7, 7]


def test_a_late_rank_takes_the_save_of_the_early_one_or_raises(folder):
    save(folder, None, 1)
    assert load(folder, late=0) == [1, 1]
    early, late = load(folder, late=1)
    assert early == 2
    assert "rank 0 another after step 2" in late


def test_a_lone_load_puts_no_later_one_out_of_step(folder):
    save(folder, None, 1)
    assert torch_ranks().run("load_alone_and_then_together", folder=folder) == [[2, 1], [1]]


def test_a_load_needs_no_barrier_after_a_save(folder):
    assert torch_ranks().run("load_right_after_saving", folder=folder) == [2, 2]


def test_a_rank_that_outlives_the_store_still_names_its_job(folder):
    save(folder, 1)
    torch_ranks().run("save_after_rank_0_has_ended", folder=folder / "node-0")
    opt = AdaptiveOffload(optim.SGD([nn.Parameter(torch.zeros(100))], momentum=1))
    with pytest.raises(CheckpointError, match="no complete save"):
        opt.load(folder / "node-0")
