"""TRL's trainers, with the prefix and without."""

import pytest

from tests.integrations.ranks import Launcher
from tests.long import long


@pytest.fixture(scope="module")
def run():
    with Launcher("tests.integrations.trl_scenarios") as launcher:
        yield lambda name, **arguments: launcher.run(name, 1, **arguments)[0]


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    run("create_model", folder=(folder := tmp_path_factory.mktemp("model")))
    return folder


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_the_results_are_the_same_and_resume_both_ways(run, model, tmp_path, kind):
    def runs(is_enabled, folders):
        return run("runs", kind=kind, model=model, folders=folders, is_enabled=is_enabled)

    bare, offloaded = tmp_path / "bare", tmp_path / "offloaded"
    (whole, _), (resumed, _) = runs(False, {bare: None, tmp_path / "bare-resumed": bare})
    outcomes = runs(True, {offloaded: None, tmp_path / "resumed": bare})
    [(after_leaving, _)] = runs(False, {tmp_path / "left": offloaded})
    assert len(set(whole["losses"])) > 2
    assert [results for results, _ in outcomes] == [whole, resumed]
    assert after_leaving == resumed
    assert min(disk_bytes for _, disk_bytes in outcomes) > 2 * (model / "model.safetensors").stat().st_size


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_the_reference_model_is_managed(run, model, tmp_path, kind):
    managed_bytes, weight_bytes = run("with_a_reference", kind=kind, model=model, output=tmp_path)
    assert managed_bytes == 3 * weight_bytes


@long
def test_a_default_reference_that_has_no_room_stays_within_the_limit(run, model, tmp_path):
    run("create_model", folder=(large := tmp_path / "large"), width=256, layers=64)
    weight_bytes = (large / "model.safetensors").stat().st_size
    arguments = {"tiny": model, "model": large, "output": tmp_path, "room_bytes": weight_bytes * 9 // 10}
    expected, _, over_bytes = run("with_the_default_reference", way="bare", **arguments)
    assert over_bytes > 0
    for way in ("mixin", "run"):
        results, managed_bytes, over_bytes = run("with_the_default_reference", way=way, **arguments)
        assert results == expected
        assert managed_bytes > 3.9 * weight_bytes
        assert over_bytes <= 0


@pytest.mark.parametrize("kind", [pytest.param("sft", marks=long), pytest.param("dpo", marks=long), "grpo"])
def test_a_repeated_pass_leaves_no_trace_in_the_metrics(run, model, tmp_path, kind):
    undisturbed, repeated = run("with_a_failure_in_backward", kind=kind, model=model, output=tmp_path)
    assert repeated == undisturbed


@long
@pytest.mark.parametrize("stage", [2, 3])
def test_the_reference_model_is_paged_under_deepspeed(run, model, tmp_path, stage):
    def outcome(way):
        return run(
            "with_a_reference_under_deepspeed", model=model, output=tmp_path / way, stage=stage, way=way
        )

    expected, _ = outcome("bare")
    assert [outcome("run"), outcome("mixin")] == [(expected, True)] * 2
