"""bitsandbytes, torchao, schedule-free and the others that Trainer's `optim` names, with nothing declared."""

import pytest
import torch

from tests.children import MiB
from tests.integrations.ranks import Launcher
from tests.long import long


@pytest.fixture(scope="module")
def launcher():
    with Launcher("tests.optimizers.scenarios") as launcher:
        yield launcher


@pytest.fixture
def run(launcher):
    return lambda scenario, **arguments: launcher.run(scenario, 1, **arguments)[0]


def cases(usual, others):
    return [*usual, *(pytest.param(each, marks=long) for each in others)]


@pytest.mark.parametrize(
    "name",
    cases(
        ["bnb AdamW8bit", "GaLore AdamW"],
        [
            *("schedule-free AdamW", "StableAdamW", "GrokAdamW", "APOLLO"),
            *("bnb PagedAdamW32bit", "bnb Lion8bit", "bnb AdEMAMix8bit", "bnb RMSprop"),
            *("torchao AdamW8bit", "torchao AdamW4bit", "torchao AdamWFp8"),
            *("schedule-free RAdam", "schedule-free SGD", "Adafactor", "GaLore Adafactor", "APOLLO svd"),
        ],
    ),
)
def test_it_streams_saves_and_resumes_with_the_same_bits(run, name, tmp_path):
    run("one_line", name=name, folder=tmp_path)


@pytest.mark.parametrize("backend", cases([None], ["aot_eager", "inductor"]))
def test_torchao_rounds_with_the_same_random_numbers_and_compiles_no_more_graphs(run, backend, tmp_path):
    shape = dict(widths=[192] * 5, bias=False, dtype=torch.bfloat16)
    graphs = run("one_line", name="torchao stochastic", folder=tmp_path, backend=backend, **shape)
    assert graphs == (int(backend is not None), 0)


@pytest.mark.parametrize(
    "name", cases(["bnb Lion8bit"], ["bnb AdamW8bit", "torchao AdamW8bit", "schedule-free AdamW"])
)
def test_it_trains_saves_and_resumes_under_a_limit_that_the_plain_run_exceeds(run, name, tmp_path):
    room_bytes, common = 96 * MiB, dict(name=name, folder=tmp_path)
    plain_bytes, expected = run("under_a_limit", first=0, stop=3, **common)
    first_bytes, _ = run("under_a_limit", first=0, stop=2, room_bytes=room_bytes, **common)
    second_bytes, actual = run("under_a_limit", first=2, stop=3, room_bytes=room_bytes, **common)
    assert actual == expected
    assert max(first_bytes, second_bytes) < room_bytes < plain_bytes


@pytest.mark.parametrize(
    "case",
    cases(
        [("torchao AdamW8bit", "off after wrapping"), ("bnb AdamW8bit", None), ("GaLore AdamW", None)],
        [
            *(
                ("torchao AdamW4bit", "disabled by the environment"),
                ("torchao AdamWFp8", "off after wrapping"),
            ),
            *(("torchao stochastic", "aot_eager"), ("torchao stochastic", "inductor")),
            *(("bnb AdEMAMix8bit", None), ("GaLore Adafactor", None), ("APOLLO", None), ("APOLLO svd", None)),
        ],
    ),
    ids=str,
)
def test_the_room_planned_for_temporaries_is_enough_and_no_waste(run, case):
    taken_bytes, planned_bytes = run("temporaries", name=case[0], compiler=case[1])
    assert taken_bytes <= planned_bytes < 3 * taken_bytes


@long
@pytest.mark.parametrize("name", ["bnb AdamW8bit", "torchao AdamW8bit"])
def test_quantised_state_is_never_resident_at_once(run, name, tmp_path):
    rises, state_bytes = run("state_in_bounded_memory", name=name, folder=tmp_path)
    assert 64 * MiB < state_bytes < 66 * MiB
    assert max(rises) < state_bytes * 2 / 3, rises


@long
def test_under_fsdp2_each_ranks_quantised_state_is_parked(launcher):
    for placed in launcher.run("torchao_under_fsdp2", 2):
        assert placed["nvme"] == sum(placed.values()) > 2 * 128 * 128


def test_bitsandbytes_keeps_the_options_of_single_parameters(run):
    run("overrides_of_single_parameters")


def test_bitsandbytes_may_replace_the_memory_of_a_paged_weight(run):
    run("weights_that_bitsandbytes_lays_out_anew")


def test_schedule_free_train_and_eval_work_on_offloaded_state_and_masters(run):
    run("schedule_free_modes")


@pytest.mark.parametrize(
    ("optim", "is_launched"),
    [
        ("adamw_torch_8bit", True),
        *(
            pytest.param(optim, index % 2 == 0, marks=long)
            for index, optim in enumerate(
                [
                    *("adamw_8bit", "paged_adamw_8bit"),
                    *("adamw_torch_4bit", "schedule_free_adamw", "schedule_free_radam"),
                    *("schedule_free_sgd", "adafactor", "lion_8bit", "ademamix", "rmsprop_bnb"),
                    *("stable_adamw", "grokadamw", "galore_adamw", "galore_adafactor", "apollo_adamw"),
                ]
            )
        ),
    ],
)
def test_under_trainer_it_matches_the_stock_run_and_resumes_from_either(run, optim, is_launched, tmp_path):
    run("under_trainer", optim=optim, folder=tmp_path, is_launched=is_launched)
