import json

import pytest

from tests.test_engine_seams import Zero
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, Twins, mlp


def test_scalars_are_the_statistics_under_flat_names(device):
    stats = Twins(policy=HALF_ON_DISK, model=mlp(device)).step(2).opt.stats()
    scalars = stats.scalars()
    assert scalars["offload/bytes/nvme"] == stats.bytes["nvme"] > 0
    assert scalars["offload/offload_fraction"] == stats.offload_fraction
    assert scalars["offload/steps"] == 2
    limit = stats.limits[str(device)]
    name = str(device).replace(":", "")
    assert scalars[f"offload/limits/{name}/headroom_bytes"] == limit.limit_bytes - limit.used_bytes
    assert {type(value) for value in scalars.values()} == {float}
    assert stats.scalars(prefix="")["bytes/cpu"] == stats.bytes["cpu"]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_step_says_where_its_time_went():
    resident, streamed = (Twins(policy=policy).step(2).opt.stats() for policy in (ADAPTIVE, ON_DISK))
    for stats in (resident, streamed):
        assert sum(stats.step_phases.values()) == pytest.approx(stats.step_seconds)
        assert stats.step_phases["planning"] > 0
        assert stats.step_phases["computing"] > 0
        assert stats.step_phases["moving"] == 0
    assert resident.step_phases["waiting"] == 0 < streamed.step_phases["waiting"]


def test_the_log_says_what_moved_between_which_tiers(device, tmp_path):
    log, home = tmp_path / "log", "cpu" if device.type == "cpu" else "gpu"
    twins = Twins(policy={"log": log}, model=mlp(device)).step(2)
    state_bytes = twins.opt.stats().bytes[home]
    for policy in (ON_DISK, ADAPTIVE):
        twins.opt.set_policy(policy | {"log": log})
        twins.step(2)
    common = {"bytes": state_bytes, "when": "in the step", "reason": "the policy changed"}
    down, up = {"source": home, "target": "nvme"} | common, {"source": "nvme", "target": home} | common
    assert [record["moves"] for record in records(log)] == [[], [], [down], [], [up], []]
    assert [record["step_phases"]["moving"] > 0 for record in records(log)] == [0, 0, 1, 0, 1, 0]


def test_a_log_that_starts_late_has_no_old_moves(tmp_path):
    twins = Twins(policy=ADAPTIVE).step()
    twins.opt.set_policy(ON_DISK)
    twins.step().opt.set_policy(ON_DISK | {"log": tmp_path / "log"})
    assert twins.step().opt.stats().moved_bytes > 0
    assert [record["moves"] for record in records(tmp_path / "log")] == [[]]


def test_a_record_names_its_rank_and_its_least_headroom(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    Twins(policy={"log": tmp_path / "log"}).step(2)
    first, second = records(tmp_path / "log")
    assert (first["rank"], first["started"]) == (3, second["started"])
    cpu = second["limits"]["cpu"]
    assert 0 < cpu["least_free_bytes"] <= cpu["limit_bytes"] - cpu["used_bytes"]
    assert second["between_steps"]["other"] > 0


def test_an_engines_calls_in_one_iteration_add_up(tmp_path):
    zero = Zero(ON_DISK | {"log": tmp_path / "log"}, count=3)
    zero.step(0)
    zero.step(1)
    lines = records(tmp_path / "log")
    assert [record["steps"] for record in lines] == [1, 1, 1, 2, 2, 2]
    for iteration in (lines[:3], lines[3:]):
        first, second, third = (record["step_phases"]["computing"] for record in iteration)
        assert 0 < first < second < third
    stopwatch = zero.opt._session.store.tiers.stopwatch
    computing = sum(record["step_phases"]["computing"] for record in lines[2::3])
    assert computing == pytest.approx(stopwatch.seconds["computing"])
