"""DDP on real gloo ranks, against the same engine unwrapped. The wrapper is given the model."""

import pytest

from tests.compiling import blocks
from tests.integrations.launchers import long, torch_ranks
from tests.integrations.ranks import RankFailed

SAVERS = ["opt.save", "dcp.save"]
MODES = [{}, {"find_unused_parameters": True}, {"static_graph": True}]
BUCKET_VIEWS = {"gradient_as_bucket_view": True}
# With whether the optimizer is wrapped before the model is.
ORDERS = [*((options, False) for options in MODES), ({}, True)]


@pytest.fixture
def folder(swap_folder):
    return swap_folder.parent / "checkpoints"


@pytest.mark.parametrize("engine", [pytest.param("ddp", marks=long), "ddp with bucket views"])
def test_two_ranks_train_save_and_resume(engine, folder):
    job = {"engine": engine, "folder": folder, "savers": SAVERS[:1]}
    expected, _ = torch_ranks().run("train_and_save", 2, **job, dtypes=["float32", "bfloat16"])
    torch_ranks().run("resume", 2, **job, expected=expected, is_as_saved=True)


def test_two_ranks_checkpoint_loads_on_three_and_without_ddp(folder):
    job = {"folder": folder, "savers": SAVERS}
    expected, _ = torch_ranks().run("train_and_save", 2, engine="ddp", **job, dtypes=["float32"])
    torch_ranks().run("resume", 3, engine="ddp", **job, expected=expected)
    torch_ranks().run("resume", 1, engine="none", **job, expected=expected)


@pytest.mark.parametrize("engine", ["ddp", "ddp with bucket views"])
def test_everything_leaves_under_pressure(engine):
    kinds = torch_ranks().run("pressed_in_the_middle_of_passes", engine=engine)
    assert kinds == [{"OPTIMIZER", "GRADIENT", "PARAMETER"}] * 2


@pytest.mark.parametrize(("options", "wraps_first"), [*ORDERS, (BUCKET_VIEWS, False)], ids=str)
def test_weights_are_paged(options, wraps_first):
    assert torch_ranks().run("pages_weights", options=options, wraps_first=wraps_first) == [[True] * 4] * 2


@pytest.mark.parametrize(("options", "wraps_first"), ORDERS, ids=str)
def test_sleep_frees_the_weights_too(options, wraps_first):
    assert torch_ranks().run("sleeps", options=options, wraps_first=wraps_first) == [[0] * 4] * 2


@pytest.mark.parametrize(("options", "wraps_first"), [*ORDERS, (BUCKET_VIEWS, False)], ids=str)
def test_a_step_ends_under_the_next_pass_unless_its_gradients_are_a_buckets(options, wraps_first):
    for deferred in torch_ranks().run("defers_steps", options=options, wraps_first=wraps_first):
        assert deferred[2:] == [options != BUCKET_VIEWS] * 2


@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("options", MODES, ids=str)
def test_one_more_reference_than_the_reducers_holds_a_weight_in_place(options, steps):
    assert torch_ranks().run("exports_a_weight", options=options, steps=steps) == [[False] + [True] * 7] * 2


@pytest.mark.parametrize("options", MODES, ids=str)
def test_an_export_holds_its_weight_while_the_reducer_reorders_its_buckets(options):
    assert torch_ranks().run("keeps_an_export", options=options) == [(False, [True, False] + [True] * 6)] * 2


def test_weights_can_leave_once_the_first_backward_has_passed_them():
    for movable in torch_ranks().run("frees_weights_in_the_first_backward"):
        assert all(movable[2:])


def test_rank_0_may_save_alone(folder):
    torch_ranks().run("rank_0_saves_alone", folder=folder)


def test_one_ranks_error_ends_the_job():
    first, second = torch_ranks().attempt("one_rank_has_no_room", engine="ddp")
    assert "CapacityError" in str(second)
    assert isinstance(first, RankFailed)
    assert "RuntimeError" in str(first)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_activations_move(engine):
    assert all(torch_ranks().run("moves_activations", engine=engine))


@long
@pytest.mark.parametrize(
    ("backend", "compile_"), [("aot_eager", blocks.wrapped), ("inductor", blocks.in_place)]
)
def test_compiled_blocks_beside_a_managed_reference(backend, compile_):
    paged = torch_ranks().run("compiled_blocks_and_a_reference", backend=backend, compile_=compile_)
    assert paged == [[True, True]] * 2
