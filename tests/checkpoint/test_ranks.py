"""A save is atomic over all ranks, whether they hold DTensors or partitions of their own."""

import shutil

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload, CheckpointError
from tests.checkpoint.folders import strays_in
from tests.integrations.launchers import torch_ranks

both_kinds = pytest.mark.parametrize("is_sharded", [False, True], ids=["private", "DTensor"])


def alone():
    return AdaptiveOffload(optim.SGD([nn.Parameter(torch.zeros(100))], momentum=1))


def momentum_in(folder):
    (opt := alone()).load(folder)
    return opt.state_dict()["state"][0]["momentum_buffer"].unique().tolist()


@both_kinds
def test_a_rank_that_is_killed_leaves_the_last_save_of_all(is_sharded, folder):
    job = {"folder": folder, "is_sharded": is_sharded}
    survivor, victim = torch_ranks().attempt("count_and_save", **job, saves=[1, 2, 3], killed=1)
    assert "ended with -9" in str(victim)
    assert "Another rank has ended" in str(survivor) if is_sharded else survivor is None
    # Now the other rank has a part from the same step, but from another job.
    torch_ranks().attempt("count_and_save", **job, saves=[3], killed=0)
    assert torch_ranks().run("loaded_count", **job) == [2, 2]
    torch_ranks().run("resume_and_save", **job)
    assert torch_ranks().run("loaded_count", **job) == [3, 3]
    assert [strays_in(part) for part in folder.iterdir()] == [set(), set()]


def test_private_partitions_are_never_taken_for_replicas(folder):
    torch_ranks().run("count_and_save", folder=folder, is_sharded=False, saves=[1])
    with pytest.raises(CheckpointError, match="2 ranks saved different states"):
        alone().load(folder)
    assert momentum_in(folder / "rank-1-of-2") == [2]
    shutil.rmtree(folder / "rank-1-of-2")
    with pytest.raises(CheckpointError, match="only rank-0-of-2 after step 1"):
        alone().load(folder)
    for outcome in torch_ranks().attempt("loaded_count", folder=folder, is_sharded=False):
        assert "no complete save" in str(outcome)


def test_a_job_of_another_size_saves_over_what_it_loaded(folder):
    torch_ranks().run("count_and_save", folder=folder, is_sharded=True, saves=[1])
    with pytest.raises(CheckpointError, match="only part of"):
        alone().load(folder / "rank-1-of-2")
    (folder / "rank-1-of-2/notes").touch()
    torch_ranks().run("resume_and_save", 3, folder=folder, is_sharded=True)
    assert [path.name for path in folder.glob("*-of-2/*")] == ["notes"]
    assert momentum_in(folder) == [2]
    (opt := alone()).load(folder)
    opt.save(folder)
    assert strays_in(folder) == {"rank-1-of-2"}
    assert torch_ranks().run("loaded_count", folder=folder, is_sharded=True) == [2, 2]


@pytest.mark.parametrize("has_a_disk_each", [False, True])
def test_one_ranks_error_is_raised_on_all_and_leaves_the_last_save(has_a_disk_each, folder):
    torch_ranks().run("one_rank_fails", folder=folder, has_a_disk_each=has_a_disk_each)


def test_shards_of_different_saves_never_load_together_and_a_lone_one_replaces_nothing(folder):
    torch_ranks().run("never_mixes_saves", folder=folder)
    assert momentum_in(folder / "0") == [1]


def test_replicas_may_have_created_their_state_in_any_order(folder):
    for rank, order in enumerate([(0, 1), (1, 0)]):
        params = [nn.Parameter(torch.zeros(3)) for _ in order]
        opt = AdaptiveOffload(optim.SGD(params, momentum=1))
        for index in order:
            opt.state[params[index]]["momentum_buffer"] = torch.full([3], float(index))
        opt.save(folder / f"rank-{rank}-of-2")
    opt.load(folder)
    assert [opt.state[param]["momentum_buffer"][0] for param in params] == [0, 1]
