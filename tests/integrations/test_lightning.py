from pathlib import Path

import pytest

from tests.integrations.frameworks import LARGE_STATE_BYTES
from tests.integrations.launchers import framework_ranks, long


@pytest.mark.parametrize(
    ("world_size", "precision"), [(1, "scaled"), pytest.param(2, "bf16-mixed", marks=long)]
)
def test_training_and_resuming_match_the_unwrapped_optimizer(tmp_path, world_size, precision):
    framework_ranks().run("lightning_parity", world_size, folder=tmp_path, precision=precision)


def test_with_the_callback_all_ranks_resume_from_one_save_or_all_raise(tmp_path):
    framework_ranks().run("lightning_with_a_disk_each", 2, folder=tmp_path)


def test_the_callback_saves_and_resumes_in_bounded_memory_and_logs(tmp_path):
    [(stock_save_bytes, save_bytes, resume_bytes, placed, logs)] = framework_ranks().run(
        "lightning_memory", 1, folder=tmp_path
    )
    assert max(save_bytes, resume_bytes) < LARGE_STATE_BYTES / 2 < stock_save_bytes
    assert placed["nvme"] == sum(placed.values()) > LARGE_STATE_BYTES
    assert "offload/bytes/nvme" in Path(logs, "metrics.csv").read_text()


@pytest.mark.simulated_gpu
def test_with_the_callback_resuming_and_tearing_down_move_nothing(tmp_path):
    [placed] = framework_ranks().run("lightning_on_a_gpu", 1, folder=tmp_path)
    for name, tier in {"state": "nvme", "model": "nvme", "cpu": "cpu"}.items():
        for tiers in placed[name]:
            assert tiers[tier] == sum(tiers.values()) > 0, name


@pytest.mark.simulated_gpu
def test_without_the_callback_a_resume_is_exact_and_teardown_does_not_overfill_ram(tmp_path):
    [placed] = framework_ranks().run("lightning_alone_on_a_gpu", 1, folder=tmp_path)
    for tier, tiers in placed.items():
        assert tiers[tier] == sum(tiers.values()) > 0


def test_fp16_weights_with_masters_are_unscaled_and_clipped_in_fp32(tmp_path):
    assert framework_ranks().run("lightning_with_fp16_masters", 1, folder=tmp_path) == [[-0.5] * 4]
