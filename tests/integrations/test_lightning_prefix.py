import os
import subprocess
import sys
from functools import partial

import pytest

from tests.children import MiB
from tests.integrations import lightning_program
from tests.integrations.launchers import framework_ranks, long
from tests.integrations.ranks import RankFailed
from tests.training import ON_DISK

LIGHTNING, OLDER_NAME = lightning_program.PACKAGES


@pytest.mark.parametrize(
    ("engine", "world_size", "package", "where"),
    [
        ("auto", 1, OLDER_NAME, "in Lightning"),
        ("fsdp2", 2, LIGHTNING, "in Lightning under FSDP2, on each of 2 ranks"),
        pytest.param("auto", 1, LIGHTNING, "in Lightning", marks=long),
        pytest.param("ddp", 2, LIGHTNING, "in Lightning under DDP, on each of 2 ranks", marks=long),
        pytest.param("fsdp2-one-file", 2, LIGHTNING, "under FSDP2, on each of 2 ranks", marks=long),
        *(
            pytest.param(f"zero{stage}", 2, LIGHTNING, "on each of 2 ranks", marks=long)
            for stage in (1, 2, 3)
        ),
    ],
)
def test_a_stock_program_trains_alike_and_resumes_both_ways(tmp_path, engine, world_size, package, where):
    run = partial(
        framework_ranks().run, "lightning_runs", world_size, folder=tmp_path, engine=engine, package=package
    )
    run(name="bare")
    offloaded = run(name="offloaded", policy=ON_DISK, resume="bare")
    bare = run(name="again", resume="offloaded")
    for rank, ((outcomes, disk_bytes, said), expected) in enumerate(zip(offloaded, bare, strict=True)):
        assert (outcomes, [0, 0], []) == expected
        whole, resumed = outcomes
        assert whole[0] == resumed[0]
        assert len(whole[1]) == 2 * len(resumed[1])
        assert min(disk_bytes) > 0
        assert [line.endswith(where) for line in said] == [True] * (rank == 0)


def test_manual_steps_scalers_schedulers_monitors_and_second_fits_are_as_without_it(tmp_path):
    framework_ranks().run("lightning_programs", 1, folder=tmp_path)


def test_what_is_wrapped_is_left_alone_and_what_cannot_be_is_reported(tmp_path):
    [(wrapped, direct, uncovered)] = framework_ranks().run("lightning_leaves_alone", 1, folder=tmp_path)
    assert wrapped == []
    assert sum("the program steps it directly" in line for line in direct) == 2
    assert any("ZeroRedundancyOptimizer in Lightning is NOT offloaded" in line for line in uncovered)
    assert any("It is no torch.optim.Optimizer" in line for line in uncovered)
    assert any("cannot offload under _OwnStrategy" in line for line in uncovered)


def test_a_checkpoint_is_unpickled_as_the_release_would(tmp_path):
    framework_ranks().run("lightning_loads_with_its_own_options", 1, folder=tmp_path)


@pytest.mark.parametrize("engine", ["auto", pytest.param("zero2", marks=long)])
def test_a_pass_that_runs_out_of_memory_is_repeated_and_counted_once(tmp_path, engine):
    framework_ranks().run("lightning_out_of_memory", 1, folder=tmp_path, engine=engine)


@pytest.mark.parametrize(
    ("engine", "world_size", "layers", "most_to_save"),
    [
        ("auto", 1, 48, 48 * MiB),
        pytest.param("fsdp2", 2, 144, 72 * MiB, marks=long),
        # Holes in rank 0's heap alone would take 40 MiB.
        pytest.param("fsdp2-one-file", 2, 144, 24 * MiB, marks=long),
    ],
)
def test_checkpoints_take_bounded_memory(tmp_path, engine, world_size, layers, most_to_save):
    options = dict(folder=tmp_path, engine=engine, layers=layers)
    own_bytes = layers * 2 * MiB / world_size
    for *rises, disk_bytes in framework_ranks().run("lightning_checkpoint_memory", world_size, **options):
        print(f"save and resume: {[rise // MiB for rise in rises]} MiB, on disk: {disk_bytes // MiB} MiB")
        assert disk_bytes >= own_bytes
        assert rises[0] < most_to_save
        assert rises[1] < own_bytes / 2


@long
def test_a_job_that_dies_of_memory_trains_saves_and_resumes_with_no_policy(tmp_path):
    run = partial(framework_ranks().run, "lightning_under_a_data_limit", 1, folder=tmp_path)
    expected = run(), run(resume=tmp_path / "False-False.ckpt")
    with pytest.raises(RankFailed, match=r"allocate|MemoryError"):
        run(extra_bytes=100 * MiB)
    limited = partial(run, extra_bytes=100 * MiB, is_enabled=True)
    assert (limited(), limited(resume=tmp_path / "True-False.ckpt")) == expected


@pytest.mark.simulated_gpu
def test_a_model_that_the_gpu_cannot_hold_trains_and_one_that_it_can_is_torn_down_as_usual(tmp_path):
    [said] = framework_ranks().run("lightning_on_a_small_gpu", 1, folder=tmp_path)
    assert "AdamW took 4 steps; offloaded up to" in said[-1]
    assert "in RAM" in said[-1]


@long
@pytest.mark.parametrize(
    ("package", "strategy"), [(OLDER_NAME, "ddp"), (LIGHTNING, "ddp_spawn"), (LIGHTNING, "ddp_fork")]
)
def test_the_prefix_reaches_the_ranks_that_lightning_starts(tmp_path, package, strategy):
    line = [sys.executable, lightning_program.__file__, package, strategy, tmp_path]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run = partial(subprocess.run, env=variables, capture_output=True, text=True, check=True, timeout=600)
    prefixed = run([sys.executable, "-m", "offloadctl", "run", "--policy", "configs/all-nvme.yaml", *line])
    assert prefixed.stdout.splitlines()[-1] == run(line).stdout.splitlines()[-1]
    opening, closing = (line for line in prefixed.stderr.splitlines() if line.startswith("offloadctl: "))
    assert opening.endswith("wrapped AdamW in Lightning under DDP, on each of 2 ranks")
    assert "AdamW on rank 0 took 4 steps; offloaded up to" in closing
