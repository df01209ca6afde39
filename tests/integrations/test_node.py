"""Real ranks under one limit. `tests/sensors/test_ranks.py` has the launchers and the cgroups."""

import re

import pytest

from offloadctl.sensors.board import SHARED_MEMORY
from tests.children import MiB
from tests.integrations.launchers import torch_ranks
from tests.integrations.ranks import RankFailed


@pytest.fixture
def ranks():
    return torch_ranks()


def excess_bytes(results):
    """Even if the ranks' peaks had fallen together."""
    return sum(result.peak_bytes for result in results) - results[0].budget_bytes


@pytest.mark.parametrize(
    ("limit", "source", "only_a_group"),
    [("node_limit", "cpu.node_limit", False), ("machine", "system memory", True)],
)
def test_two_ranks_stay_within_a_limit_that_they_break_without_the_division(
    ranks, limit, source, only_a_group
):
    job = dict(limit=limit, state_mib=[96, 96], room_mib=112, only_a_group=only_a_group)
    results = ranks.run("share_ram", **job)
    assert excess_bytes(results) <= 0
    for result in results:
        assert result.source == f"{source} divided between 2 ranks"
        assert 24 * MiB < result.placements[-1]["cpu"] < 60 * MiB
    assert excess_bytes(ranks.run("share_ram", **job, divides=False, steps=1)) > 16 * MiB


def test_a_rank_gets_what_another_does_not_need_and_keeps_it(ranks):
    large, small = results = ranks.run(
        "share_ram", limit="node_limit", state_mib=[96, 4], room_mib=96, steps=14
    )
    assert excess_bytes(results) <= 0
    assert large.placements[0]["cpu"] < 48 * MiB < large.placements[-1]["cpu"]
    settled = [placement["cpu"] for placement in large.placements[-5:]]
    assert max(settled) - min(settled) <= 4 * MiB
    assert not any(placement["nvme"] for placement in small.placements)


def test_a_rank_may_take_more_than_half_for_what_cannot_be_offloaded(ranks):
    results = ranks.run("share_ram", limit="node_limit", state_mib=[64, 64], room_mib=80, ballast_mib=256)
    assert excess_bytes(results) <= 0
    assert results[0].peak_bytes > results[0].budget_bytes / 2 + 64 * MiB
    assert all(result.placements[-1]["cpu"] > 16 * MiB for result in results)


def test_without_a_disk_unequal_ranks_fit_if_their_sum_does(ranks):
    results = ranks.run("share_ram", limit="node_limit", state_mib=[96, 4], room_mib=104, nvme="off")
    assert excess_bytes(results) <= 0
    assert results[0].placements[-1]["cpu"] == 96 * MiB


def test_ranks_that_fit_only_alone_are_refused_before_they_break_the_limit(ranks):
    results = ranks.run("share_ram", limit="node_limit", state_mib=[96, 96], room_mib=112, nvme="off")
    assert excess_bytes(results) <= 0
    error = next(result.error for result in results if result.error)
    assert "cpu.node_limit divided between 2 ranks allows" in error
    assert re.search(r"raise cpu.node_limit( by|\.)", error)


@pytest.mark.parametrize(
    ("limit", "source"), [("disk", "the free space of"), ("node_limit", "nvme.node_limit")]
)
def test_a_disk_takes_unequal_ranks_only_if_their_sum_fits(ranks, limit, source):
    results = ranks.run("share_disk", limit=limit, state_mib=[16, 4], room_mib=22)
    assert [result.placements[-1]["nvme"] for result in results] == [16 * MiB, 4 * MiB]
    results = ranks.run("share_disk", limit=limit, state_mib=[16, 16], room_mib=22)
    error = next(result.error for result in results if result.error)
    assert f"({source}" in error
    assert "divided between 2 ranks)" in error


def test_the_disk_limit_of_a_process_is_not_divided(ranks):
    results = ranks.run("share_disk", limit="limit", state_mib=[16, 16], room_mib=22)
    assert [result.placements[-1]["nvme"] for result in results] == [16 * MiB, 16 * MiB]


def test_a_killed_rank_holds_up_no_other_and_leaves_no_notice(ranks):
    (steps, killed), failure = ranks.attempt("outlive_the_other_rank")
    assert isinstance(failure, RankFailed)
    assert steps == 2
    assert not list(SHARED_MEMORY.glob(f"offloadctl-*/*-{killed}-*"))
