"""ZeRO's gradients move like the rest, and its flat copy of them needs no room on the device."""

from itertools import product

import pytest

from tests.long import IS_LONG, long

PARAMETERS = 3 * (614 * 614 + 614)
VARIANTS = ["plain", "fp32", "fp16", "no clipping", "no buckets", "overlapped", "no reduce-scatter"]
VARIANTS += ["round robin", "aligned", "fp32 accumulation"]
CASES = list(product((1, 2, 3), VARIANTS)) if IS_LONG else [(1, "no buckets"), (2, "fp16"), (3, "fp16")]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))


@pytest.fixture(scope="module")
def trained(deepspeed_ranks):
    return deepspeed_ranks.run("trains_with_moving_gradients", cases=CASES)


@each_case
def test_results_equal_deepspeeds_own(trained, case):
    for of_rank in trained:
        stock, ours, _ = of_rank[case]
        assert ours == stock
        assert 0 < stock["skipped"] < 5 if case[1] == "fp16" else stock["skipped"] == 0


@each_case
def test_gradients_and_their_flat_copy_are_on_disk_only_while_the_policy_says_so(trained, case):
    stage, variant = case
    each = 20 if variant == "fp32" or stage == 3 else 18
    if variant == "fp32 accumulation":
        each = 22 if stage == 3 else 12
    for of_rank in trained:
        *_, when_adaptive, _, at_last = of_rank[case][2]
        assert when_adaptive == 0
        assert at_last == pytest.approx(each * PARAMETERS / 2, rel=0.01)


ODD_CASES = [(0, "outside"), (2, "experts"), (2, "recomputed"), (3, "kept in fp32")]
if IS_LONG:
    ODD_CASES += [(0, "experts"), (1, "experts"), (1, "recomputed"), (3, "recomputed")]
    ODD_CASES += [(3, "tied and frozen"), *product((1, 2), ("tied and frozen", "empty"))]


def test_odd_models_train_and_resume_as_under_deepspeed_alone(deepspeed_ranks, tmp_path):
    for of_rank in deepspeed_ranks.run("trains_odd_models", cases=ODD_CASES, folder=tmp_path):
        assert [case for case, (stock, ours) in of_rank.items() if ours != stock] == []


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("world_size", "way"),
    [(1, "adaptive"), *(pytest.param(*case, marks=long) for case in [(1, "fixed"), (2, "adaptive")])],
)
@pytest.mark.parametrize("stage", [2, 3])
def test_the_devices_peak_can_be_as_low_as_with_offload_optimizer(deepspeed_ranks, stage, world_size, way):
    def run(way, **arguments):
        return deepspeed_ranks.run("gpu_peak", world_size, stage=stage, way=way, **arguments)

    theirs = max(peak for peak, *_ in run("offload_optimizer"))
    for stock, (peak, outcome, races) in zip(run("stock"), run(way, limit_bytes=theirs), strict=True):
        print(
            f"ZeRO-{stage}: {stock[0]} bytes alone, {theirs} with offload_optimizer, {peak} with offloadctl"
        )
        assert peak <= theirs < stock[0] / 3
        assert (outcome, races) == (stock[1], [])
