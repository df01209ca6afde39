"""The real DeepSpeed on two gloo ranks, with offloadctl and without."""

from itertools import product

import pytest

from tests.long import IS_LONG, long
from tests.training import ON_DISK

ENGINES = list(product((1, 2, 3), ("fp32", "bf16")))
CASES = [("initialize", *engine) for engine in ENGINES]
if IS_LONG:
    CASES += [(way, *engine) for way in ("client", "client with model") for engine in ENGINES]
else:
    CASES += [("client", 1, "fp32"), ("client with model", 2, "bf16"), ("client with model", 3, "bf16")]
PARAMETERS = 3 * (301 * 301 + 301)
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))


@pytest.fixture(scope="module")
def trained(deepspeed_ranks, module_folder):
    return deepspeed_ranks.run(
        "train_and_save", cases=[*(("stock", *e) for e in ENGINES), *CASES], folder=module_folder
    )


@pytest.fixture(scope="module")
def resumed(deepspeed_ranks, module_folder, trained):
    return deepspeed_ranks.run("resume", cases=CASES, folder=module_folder)


def movable_bytes(way, stage, precision):
    """Of one rank: two moments, and with initialize the masters, gradients and 16-bit partitions."""
    each = 8 if way != "initialize" else 14 if stage < 3 and precision == "bf16" else 16
    return pytest.approx(each * PARAMETERS / 2, rel=0.01)


@each_case
def test_results_equal_deepspeeds_own(trained, case):
    for of_rank in trained:
        ours, stock = of_rank[case], of_rank["stock", *case[1:]]
        assert ours["trained"] == stock["trained"]
        assert not set(ours["trained"]["weights"]) & set(ours["initial"])
        assert ours["norm"] == stock["norm"] > 0.01, "clipping must have had an effect"


@each_case
def test_each_rank_follows_its_own_policy(trained, case):
    first, second = (of_rank[case]["tiers"] for of_rank in trained)
    assert second[0]["nvme"] == first[2]["nvme"] == 0
    assert min(first[1]["nvme"], first[1]["cpu"]) > 0
    for tiers in (first[0], first[3], second[3]):
        assert tiers["nvme"] == movable_bytes(*case)


@each_case
def test_a_resume_in_new_processes_is_exact(trained, resumed, case):
    for of_rank, uninterrupted in zip(resumed, trained, strict=True):
        assert of_rank[case]["trained"] == uninterrupted["stock", *case[1:]]["trained"]
        assert of_rank[case]["tiers"]["nvme"] == movable_bytes(*case)


@each_case
def test_zero_to_fp32_finds_the_masters(trained, case):
    assert trained[0][case]["consolidated"] == trained[0]["stock", *case[1:]]["saved masters"]


@pytest.mark.parametrize("world_size", [1, 2])
def test_zero_init_and_edited_partitions(deepspeed_ranks, module_folder, world_size):
    for stock, ours in deepspeed_ranks.run(
        "load_weights_alone", world_size, folder=f"{module_folder}/alone-{world_size}"
    ):
        assert ours == stock


@long
def test_the_weights_of_a_universal_checkpoint_load_alone(deepspeed_ranks, module_folder):
    ((saved, loaded),) = deepspeed_ranks.run(
        "loads_universal_weights", 1, folder=f"{module_folder}/universal"
    )
    assert loaded == saved


def test_with_a_disk_for_each_node_all_ranks_load_one_save_or_all_raise(deepspeed_ranks, module_folder):
    assert deepspeed_ranks.run("resumes_with_a_disk_each", folder=f"{module_folder}/nodes") == [2, 2]


def test_what_a_program_keeps_of_a_checkpoint_does_not_lie_in_its_files(deepspeed_ranks, module_folder):
    values = list(range(5000))
    assert deepspeed_ranks.run("keeps_what_it_loads", 1, folder=f"{module_folder}/kept") == [
        (values, 7, values)
    ]


def test_a_wrapped_adagrad_keeps_no_state_for_the_whole_model(deepspeed_ranks, module_folder):
    (on_disk,) = deepspeed_ranks.run("saves_a_wrapped_adagrad", 1, folder=f"{module_folder}/adagrad")
    assert on_disk == pytest.approx(4 * PARAMETERS, rel=0.01)


def test_other_ways_to_set_deepspeed_up(deepspeed_ranks, module_folder):
    for name, (stock, ours, tiers) in deepspeed_ranks.run("other_set_ups", 1, folder=module_folder)[
        0
    ].items():
        assert ours == stock, name
        assert ours["weights"][-1] != ours["initial"][-1], name
        assert tiers["nvme"] > 2 * PARAMETERS, name
        assert tiers["cpu"] == pytest.approx(tiers["nvme"] * name.startswith("half"), rel=0.2), name
    assert (module_folder / "named").is_dir()


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("world_size", "stage", "precision"),
    [(1, 3, "bf16"), *(pytest.param(2, *engine, marks=long) for engine in ENGINES)],
)
def test_a_gpu_changes_no_result_and_no_stream_races_a_move(deepspeed_ranks, world_size, stage, precision):
    for stock, ours, used, races in deepspeed_ranks.run(
        "tours_from_a_gpu", world_size, stage=stage, precision=precision
    ):
        assert races == []
        assert ours == stock
        assert used == [{"nvme"}, {"gpu", "cpu", "nvme"}, {"cpu"}, {"gpu"}, {"gpu"}]


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("stage", [pytest.param(1, marks=long), pytest.param(2, marks=long), 3])
def test_offload_states_empties_the_gpu_and_reload_states_fills_it_again(deepspeed_ranks, stage):
    ((stock, ours, on_gpu, share, races),) = deepspeed_ranks.run("offloads_states", 1, stage=stage)
    at_first, without_state, asleep, awake = on_gpu
    assert (ours, races) == (stock, [])
    assert 0 < without_state == pytest.approx(at_first - 12 * PARAMETERS, abs=100)  # ZeRO pads.
    assert (asleep, awake) == (0, at_first)
    assert share >= 0.9


@pytest.mark.simulated_gpu
def test_masters_leave_a_gpu_when_the_first_pass_needs_their_room(deepspeed_ranks):
    ((at_first, after_a_step),) = deepspeed_ranks.run("starts_on_a_full_gpu", 1, stage=3)
    assert at_first["cpu"] == 0 < after_a_step["cpu"]


@long
@pytest.mark.parametrize("stage", [2, 3])
def test_fused_adam_is_exact_in_slices(deepspeed_ranks, stage):
    ((stock, ours, tiers),) = deepspeed_ranks.run("fused_adam", 1, stage=stage)
    assert ours == stock
    assert ours["weights"][-1] != ours["initial"][-1]
    assert tiers["nvme"] > tiers["cpu"] == 0


def test_the_example_trains_and_resumes(deepspeed_ranks, module_folder):
    options = ["--checkpoint", f"{module_folder}/example", "--steps"]
    (first,), (second,) = (
        deepspeed_ranks.run("run_example", 1, options=[*options, steps])[0] for steps in "12"
    )
    assert (first[:7], second[:7]) == ("step 1:", "step 2:")
    assert second.endswith("cpu 0 B, nvme 28 MiB")


def test_refusals_name_their_cause(deepspeed_ranks):
    (messages,) = deepspeed_ranks.run("refusals", 1)
    for name, words in {
        "seam": "it has no deepspeed.runtime.zero.stage3.defragment. Install deepspeed==",
        "no optimizer": "needs an optimizer",
        "two configs": "needs one ds_config",
        "Muon": "MuonWithAuxAdam",
        "no room": "nvme.limit",
    }.items():
        assert words in messages[name]


@pytest.fixture(scope="module")
def memory(deepspeed_ranks, module_folder):
    """Rank 0's, in bytes a parameter."""
    figures = {
        "stock": deepspeed_ranks.run("measure", policy=None, folder=f"{module_folder}/stock")[0],
        "state": deepspeed_ranks.run("measure", policy=ON_DISK | {"offload": "optimizer"})[0],
        "all": deepspeed_ranks.run("measure", policy=ON_DISK, folder=f"{module_folder}/large")[0],
    }
    print(figures)
    return figures


@pytest.mark.parametrize(("moved", "least_fall"), [("state", 10), ("all", 14)])
def test_resident_memory_falls_between_steps(memory, moved, least_fall):
    assert memory["stock"]["between steps"] - memory[moved]["between steps"] >= least_fall


def test_set_up_never_holds_the_masters_4_bytes_a_parameter(memory):
    assert memory["state"]["set-up"] < 4 < memory["stock"]["set-up"]


def test_saving_and_loading_hold_under_half_of_the_12_bytes_a_parameter(memory):
    assert memory["all"]["save"] < 6
    assert memory["all"]["load"] < 6 < memory["stock"]["load"]


@long
def test_stage_2_loads_neither_its_weights_nor_a_padded_master_whole(deepspeed_ranks, module_folder):
    arguments = {
        "policy": ON_DISK,
        "module_folder": f"{module_folder}/padded",
        "stage": 2,
        "width": 1023,
        "depth": 19,
    }
    for figures in deepspeed_ranks.run("measure", **arguments):
        assert max(figures["save"], figures["load"]) < 6


def test_activations_move(deepspeed_ranks):
    assert all(all(by_stage.values()) for by_stage in deepspeed_ranks.run("moves_activations"))


@pytest.mark.simulated_gpu
def test_a_batch_that_zero_3_alone_has_no_room_for_trains(deepspeed_ranks):
    ((is_same, offloaded_bytes, races),) = deepspeed_ranks.run(
        "trains_a_batch_whose_activations_exceed_the_gpu", 1
    )
    assert is_same
    assert offloaded_bytes > 0
    assert races == []
