"""Trainer, accelerate and `from_pretrained` under `offloadctl run` and `enable`."""

import json
import os
import subprocess
import sys

import pytest

from tests.children import MiB
from tests.integrations.frameworks import LARGE_STATE_BYTES
from tests.integrations.launchers import framework_ranks, long
from tests.integrations.ranks import ROOT, RankFailed


def _model(tmp_path_factory, **sizes):
    folder = tmp_path_factory.mktemp("model")
    framework_ranks().run("create_model", 1, folder=folder, **sizes)
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return _model(tmp_path_factory)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return _model(tmp_path_factory, width=384, layers=16)


def size_of(model):
    return (model / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("way", "engine", "bf16"),
    [
        ("prefix", None, True),
        ("prefix", "ddp", False),
        ("prefix", "fsdp2", False),
        ("OffloadTrainer", "fsdp2 sharded", True),
        pytest.param("prefix", "fsdp2 sharded", False, marks=long),
        pytest.param("OffloadTrainer", "fsdp2", True, marks=long),
    ],
)
def test_a_stock_script_gives_the_same_results_and_resumes_both_ways(small, tmp_path, way, engine, bf16):
    def runs(way, folders):
        arguments = dict(way=way, runs=folders, model=small, engine=engine, bf16=bf16)
        return framework_ranks().run("stock_runs", 2 if engine else 1, **arguments)[0]

    bare, offloaded = tmp_path / "bare", tmp_path / "offloaded"
    [(expected, _)], _ = runs("bare", {bare: None})
    outcomes, said = runs(way, {offloaded: None, tmp_path / "resumed": bare})
    [(after_leaving, _)], _ = runs("bare", {tmp_path / "left": offloaded})
    assert len(set(expected["losses"])) == 4
    assert [results for results, _ in outcomes] == [expected] * 2 == [after_leaving] * 2
    assert min(disk_bytes for _, disk_bytes in outcomes) > 0.9 * size_of(small) * (1 if engine else 3)
    assert files_in(offloaded) == files_in(bare)
    if way == "prefix":
        where = f"Trainer under {engine.split()[0].upper()}" if engine else "Trainer"
        assert sum(f"wrapped AdamW in {where}" in line for line in said) == 2


@pytest.mark.parametrize("stages", [[3], pytest.param([1, 2], marks=long)])
def test_offload_trainer_under_zero_gives_the_same_results_and_resumes_both_ways(small, tmp_path, stages):
    outcomes = framework_ranks().run("under_zero", 2, model=small, folder=tmp_path, stages=stages)[0]
    for bare, offloaded, left, resumed in map(outcomes.get, stages):
        assert len(set(bare[0]["losses"])) == 4
        assert offloaded[0] == left[0] == resumed[0] == bare[0]
        assert min(offloaded[1], resumed[1]) > 0.9 * size_of(small)


@long
def test_under_zero_only_a_forward_pass_is_repeated(small, tmp_path):
    framework_ranks().run("out_of_memory_under_zero", 2, model=small, folder=tmp_path)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


@long
@pytest.mark.parametrize("engine", [None, "ddp", "fsdp2"])
def test_the_command_itself_under_python_and_torchrun(small, tmp_path, engine):
    def outcome(name, *prefix):
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
        arguments = json.dumps({"model": str(small), "output": str(tmp_path / name), "engine": engine})
        command = [
            sys.executable,
            *launcher * bool(engine),
            "-m",
            "tests.integrations.stock_script",
            arguments,
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        subprocess.run([*prefix, *command], cwd=ROOT, env=environment, check=True, timeout=600)
        return json.loads((tmp_path / name / "outcome.json").read_text())

    prefix = [sys.executable, "-m", "offloadctl", "run", "--policy", "configs/all-nvme.yaml", "--"]
    (expected, _), (results, disk_bytes) = outcome("bare"), outcome("offloaded", *prefix)
    assert results == expected
    assert disk_bytes > 0.9 * size_of(small)


@pytest.mark.parametrize(
    "engine", ["fsdp2", pytest.param("fsdp2 sharded", marks=long), pytest.param("ddp", marks=long)]
)
def test_checkpoints_of_two_ranks_take_bounded_memory(large, tmp_path, engine):
    for saving, loading, disk_bytes in framework_ranks().run(
        "checkpoint_memory", 2, model=large, folder=tmp_path, engine=engine
    ):
        print(saving, loading, size_of(large))
        assert max(saving, loading) < 2 * size_of(large) / 3
        assert disk_bytes > 0.9 * size_of(large)


@long
def test_a_script_whose_weights_alone_fill_the_limit_on_ram_stays_within_it(large, tmp_path):
    run, bare = framework_ranks().run, tmp_path / "bare"
    [([(expected, _)], _)] = run("stock_runs", 1, way="bare", runs={bare: None}, model=large)
    for resume in (None, bare):
        [(results, excess_bytes)] = run(
            "under_a_limit_on_ram", 1, model=large, folder=tmp_path, room_bytes=size_of(large), resume=resume
        )
        assert results == expected
        assert excess_bytes < 0


@long
def test_a_script_that_dies_under_a_data_limit_trains_and_resumes_with_no_policy(large, tmp_path):
    def attempt(way, extra_bytes, resume=None):
        arguments = dict(model=large, folder=tmp_path, extra_bytes=extra_bytes, way=way, resume=resume)
        return framework_ranks().attempt("under_a_data_limit", 1, **arguments)[0]

    room_bytes = size_of(large)
    assert "allocate memory" in str(attempt("bare", room_bytes))
    expected, _ = attempt("bare", None)
    for resume in (None, tmp_path / "bare"):
        assert not isinstance(outcome := attempt("prefix", room_bytes, resume), RankFailed), outcome
        assert outcome[0] == expected


@pytest.mark.parametrize(
    "engine", ["scaled", "fsdp2 scaled", *(pytest.param(each, marks=long) for each in ("fsdp2", "ddp"))]
)
def test_a_plain_accelerate_loop_gives_the_same_weights_and_resumes_both_ways(tmp_path, engine):
    def runs(way, folders):
        return framework_ranks().run(
            "plain_loops", 1 if engine == "scaled" else 2, way=way, runs=folders, engine=engine
        )[0]

    bare, offloaded = tmp_path / "bare", tmp_path / "offloaded"
    expected = runs("bare", {bare: None})
    outcomes = runs("prefix", {offloaded: None, tmp_path / "resumed": bare})
    after_leaving = runs("bare", {tmp_path / "left": offloaded})
    assert {weights for weights, _ in outcomes + after_leaving} == {expected[0][0]}
    assert all(disk_bytes for _, disk_bytes in outcomes)


def test_accelerates_checkpoints_take_bounded_memory(tmp_path):
    [(saving, loading, disk_bytes)] = framework_ranks().run(
        "plain_loop_checkpoint_memory", 1, folder=tmp_path
    )
    assert max(saving, loading) < 2 * LARGE_STATE_BYTES / 3
    assert disk_bytes > 1.4 * LARGE_STATE_BYTES


def test_what_is_wrapped_already_or_cannot_be_is_left_alone(tmp_path):
    [(layerwise, fsdp1)] = framework_ranks().run("what_is_left_alone", 1, folder=tmp_path)
    assert "LayerWiseDummyOptimizer in Trainer is NOT offloaded" in layerwise
    assert "AdamW in accelerate is NOT offloaded: offloadctl cannot offload under FSDP1" in fsdp1


def test_weights_stay_in_place_for_compiled_code_and_data_parallel(tmp_path):
    [kinds] = framework_ranks().run("with_weights_that_are_read_unseen", 1, folder=tmp_path)
    assert kinds == [{"optimizer", "gradients"}] * 5


def test_a_model_with_a_distributed_config_trains_unwrapped_or_is_refused(tmp_path):
    framework_ranks().run("create_shardable_model", 1, folder=tmp_path)
    expected, outcome, said, refusal = framework_ranks().run(
        "with_a_distributed_config", 2, model=tmp_path, folder=tmp_path
    )[0]
    assert outcome == expected
    assert "cannot offload under a model's distributed_config" in refusal
    assert f"AdamW in Trainer is NOT offloaded: {refusal}" in said


def test_accelerates_tensor_parallelism_is_left_alone():
    [said] = framework_ranks().run("under_accelerates_tensor_parallelism", 1)
    assert "NOT offloaded: offloadctl cannot offload under tensor parallelism" in said


@pytest.mark.parametrize("way", ["prefix", pytest.param("OffloadTrainer", marks=long)])
def test_a_save_that_fails_over_an_earlier_one_leaves_nothing_to_resume_from(small, tmp_path, way):
    framework_ranks().run("with_a_save_that_finds_the_disk_full", 1, model=small, folder=tmp_path, way=way)


@pytest.mark.simulated_gpu
def test_a_script_may_move_weights_that_were_loaded_offloaded_to_the_gpu(small):
    expected, logits = (
        framework_ranks().run("moved_by_the_script", 1, model=small, room=room) for room in (True, False)
    )
    assert logits == expected


def test_a_pass_that_runs_out_of_memory_is_repeated_where_that_changes_nothing(small, tmp_path):
    framework_ranks().run("out_of_memory_in_passes", 1, model=small, folder=tmp_path)


@pytest.mark.parametrize("options", [pytest.param({}, marks=long), {"dtype": "bfloat16"}])
def test_from_pretrained_stays_within_the_limit_and_moves_nothing_that_fits(large, small, options):
    def load(room_bytes):
        return framework_ranks().run(
            "loading", 1, model=large, small=small, room_bytes=room_bytes, **options
        )[0]

    tight_bytes = 60 * MiB
    (rise, _, expected), tight, ample = load(None), load(tight_bytes), load(1024 * MiB)
    assert tight[0] < 0 < rise - tight_bytes
    assert tight[1:] == (True, expected)
    assert ample[1:] == (False, expected)


def test_from_pretrained_leaves_alone_what_others_place(small, tmp_path):
    [offloaded] = framework_ranks().run("loading_what_others_place", 1, model=small, folder=tmp_path)
    assert offloaded == {"plain": True, "device_map": False, "8-bit": False}


def test_from_pretrained_leaves_weights_in_their_file_unless_a_limit_counts_it(small):
    assert framework_ranks().run("loading_with_the_machine_full", 1, model=small) == [[False, True]]


@long
@pytest.mark.parametrize("engine", ["fsdp2", "fsdp2 from rank 0", "ddp", None])
def test_an_engine_takes_weights_that_were_loaded_offloaded(small, tmp_path, engine):
    run, ranks = framework_ranks().run, 2 if engine else 1
    [(expected, _)], _ = run(
        "stock_runs", ranks, way="bare", runs={tmp_path: None}, model=small, engine=engine
    )[0]
    results, _ = run(
        "with_weights_that_were_loaded_offloaded", ranks, model=small, output=tmp_path, engine=engine
    )[0]
    assert results == expected


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    "program", ["Trainer, paged", *(pytest.param(p, marks=long) for p in ("Trainer", "accelerate"))]
)
def test_weights_that_exceed_the_gpu_train_with_no_policy(tmp_path, program):
    def attempt(way, capacity_bytes):
        arguments = dict(folder=tmp_path, capacity_bytes=capacity_bytes, way=way, program=program)
        return framework_ranks().attempt("on_a_small_gpu", 1, **arguments)[0]

    assert "OutOfMemoryError" in str(attempt("bare", 44 * MiB))
    assert not isinstance(outcome := attempt("prefix", 44 * MiB), RankFailed), str(outcome)
    assert outcome == attempt("bare", None)


@long
@pytest.mark.parametrize("way", ["prefix", "OffloadTrainer"])
def test_a_trainer_may_search_for_its_batch_size_train_twice_or_make_its_model(small, tmp_path, way):
    expected, outcomes = (
        framework_ranks().run("trainers_other_ways", 1, model=small, folder=tmp_path, way=each)[0]
        for each in ("bare", way)
    )
    assert [results for results, _ in outcomes] == [results for results, _ in expected]
    assert all(disk_bytes for _, disk_bytes in outcomes)


def test_a_trainer_that_differs_from_the_tested_one_is_still_offloaded(small, tmp_path):
    [(said, disk_bytes)] = framework_ranks().run("with_a_moved_seam", 1, model=small, folder=tmp_path)
    assert "Trainer has no _load_best_model()" in said
    assert disk_bytes > size_of(small)
