"""`plan`'s advice works when it is followed."""

import random
from functools import cache

import pytest

from offloadctl.analysis.plan import estimate
from offloadctl.units import GiB, parse_size
from tests.long import IS_LONG, long

POLICIES = ["{placement: {cpu: 100%}}", "{offload: optimizer, nvme: off}", "{cpu: {reserve: 25%}}"]


@pytest.fixture(autouse=True)
def _traces_are_shared(monkeypatch, make=estimate.Estimator):
    """Following advice plans one model again and again."""
    of_count = cache(lambda count: make(estimate.Model("model", count)))
    monkeypatch.setattr(estimate, "Estimator", lambda model: of_count(model.count))


def random_job(seed, folder):
    choose = random.Random(seed).choice
    engine = choose([[], [], ["--ranks=2"], ["--ranks=4", "--zero=2"], ["--ranks=2", "--zero=3"]])
    (policy := folder / "policy.yaml").write_text(choose(POLICIES))
    return [
        choose(["1B", "3B", "7B"]),
        f"--precision={choose(['fp32', 'bf16', 'bf16', 'autocast'])}",
        f"--batch={choose([1, 4, 16])}",
        f"--sequence={choose([512, 2048, 8192])}",
        f"--gpu={choose([0, 8, 16, 24, 40])}GiB",
        f"--ram={choose([16, 32, 128])}GiB",
        f"--disk={choose([0, 100, 1000])}GiB",
        *engine,
        *choose([[], ["--checkpointing"]]),
        *choose([[], [], ["--attention=eager"], ["--reference"], ["--lora=8"], ["--update-on=cpu"]]),
        *choose([[], [], [f"--policy={policy}"], ["--compute-seconds=2"]]),
        "--json",
    ]


def tokens_a_second(plan):
    job = plan["job"]
    return job["batch"] * job["sequence"] * job["accumulate"] / plan["traffic"]["iteration_seconds"]


@pytest.mark.parametrize("seed", range(24 if IS_LONG else 2))
def test_advice_works_when_followed(command, tmp_path, monkeypatch, seed):
    follow_advice(command, monkeypatch, random_job(seed, tmp_path))


@pytest.mark.parametrize("gpu", ["12GiB", pytest.param("20GiB", marks=long)])
def test_advice_works_under_a_total_batch(command, tmp_path, monkeypatch, gpu):
    (config := tmp_path / "ds.json").write_text('{"train_batch_size": 16, "bf16": {"enabled": true}}')
    job = ["1B", f"--deepspeed={config}", "--checkpointing", "--sequence=2048", "--json"]
    plan = follow_advice(command, monkeypatch, [*job, f"--gpu={gpu}", "--ram=8GiB", "--disk=1TB"])
    assert any({"--batch", "--accumulate"} <= set(each["options"].split()) for each in plan["advice"])


def test_a_job_that_lacks_both_gpu_and_disk_gets_a_smaller_pass_and_no_gpu_that_nobody_has(
    command, monkeypatch
):
    job = ["3B", "--batch=32", "--sequence=32768", "--gpu=16GiB", "--ram=16GiB", "--disk=20GiB", "--json"]
    plan = follow_advice(command, monkeypatch, job)
    assert [each["options"].split()[::2] for each in plan["advice"]] == [["--batch", "--disk"]]
    assert any("for a checkpoint" in line for line in plan["verdict"])


def follow_advice(command, monkeypatch, job):
    before = command("plan", *job).json
    assert before["fits"] or before["advice"]
    monkeypatch.setattr("offloadctl.analysis.plan.advice.Adviser.advise", lambda _: [])
    for advice in before["advice"]:
        assert any(advice["options"] in line for line in before["verdict"])
        followed = command("plan", *job, *advice["options"].split())
        after = followed.json
        assert (followed.code, after["with_offloadctl"]["fits"]) == (0, True), advice
        assert after["traffic"]["iteration_seconds"] == pytest.approx(advice["iteration_seconds"])
        assert ("little to spare" in advice["what"]) != after["with_offloadctl"]["keeps_reserve"]
        if before["fits"]:
            assert tokens_a_second(after) / tokens_a_second(before) == pytest.approx(advice["speedup"])
            assert advice["speedup"] > 1.1
    return before


def advised(plan):
    """The value that each option should get."""
    return {words[0]: words[-1] for words in (each["options"].split() for each in plan["advice"])}


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("eager", marks=long)])
def test_the_batch_and_the_sequence_are_the_largest_that_keep_the_reserve(command, monkeypatch, attention):
    job = ("1B", "--batch=16", "--sequence=4096", "--checkpointing", f"--attention={attention}", "--json")
    job += ("--precision=bf16", "--gpu=24GiB", "--ram=128GiB", "--disk=0")
    sizes = advised(command("plan", *job).json)
    monkeypatch.setattr("offloadctl.analysis.plan.advice.Adviser.advise", lambda _: [])
    for option in ("--batch", "--sequence"):
        size = int(sizes[option])
        plans = [command("plan", *job, option, n).json for n in (size, int(size * 1.1) + 1)]
        assert [plan["with_offloadctl"]["keeps_reserve"] for plan in plans] == [True, False]


def test_the_disk_that_it_asks_for_has_room_for_a_checkpoint_and_little_more(command):
    job = ("7B", "--precision=bf16", "--sequence=64", "--gpu=40GiB", "--ram=32GiB", "--json")
    disk = advised(command("plan", *job, "--disk=50GiB").json)["--disk"]
    plan = command("plan", *job, "--disk", disk).json
    needed_bytes = plan["with_offloadctl"]["peak_bytes"]["nvme"] + plan["checkpoint_bytes"]
    assert 50 * GiB < needed_bytes <= parse_size(disk) < 1.04 * needed_bytes

    # It fits now, but crawls.
    assert {"--ram", "--accumulate"} <= advised(plan).keys()
    faster = command("plan", *job, "--disk", disk, "--ram", advised(plan)["--ram"]).json
    assert (faster["traffic"]["disk_written_bytes"], faster["traffic"]["ssd_days"]) == (0, None)
    assert plan["traffic"]["ssd_days"] == pytest.approx(
        1200e12 / plan["traffic"]["disk_written_bytes_per_day"]
    )
    assert any("SSD" in line and "days" in line for line in plan["verdict"])
