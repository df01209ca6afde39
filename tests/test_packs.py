"""Small parameters are stepped in packs, even those that were idle when the step was planned."""

import gc
import io
import weakref

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload
from offloadctl.collector import collector_paused
from offloadctl.tensors.registry import managed_storage
from offloadctl.update.calls import Calls
from offloadctl.update.packs import Packs
from tests.faults.faulty_engine import FaultyEngine
from tests.training import ON_DISK, Twins


@pytest.fixture
def packed(monkeypatch):
    """The ids of the parameters that were in a pack."""
    ids, step = set(), Packs._step
    monkeypatch.setattr(
        Packs, "_step", lambda self, pack: (ids.update(id(small.param) for small in pack), step(self, pack))
    )
    return ids


def test_states_that_are_views_of_one_tensor_lose_no_write(packed):
    def loss(model, step):
        return sum(param.sin().sum() for param in (model if step in (1, 6, 7) else model[:1]))

    twins = Twins(optim.AdamW, ON_DISK, nn.ParameterList(torch.randn(50) for _ in range(3)), loss).step()
    for model, opt in twins.runs:
        states = [opt.state[param] for param in model[1:]]
        for state, view in zip(states, torch.stack([s["exp_avg"] for s in states]), strict=True):
            state["exp_avg"] = view
        del view
    twins.step(4)
    assert twins.opt.stats().bytes["cpu"] == 0
    twins.step(2).assert_identical()
    assert id(twins.model[0]) in packed


def _saved(state):
    torch.save(state["exp_avg"], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _with_other_data(state):
    kept = state["exp_avg"].detach()
    state["exp_avg"].data = torch.ones(6, 6)
    return kept


def _made_anew(state):
    """The new tensors may well get the ids of the old, whose storages live on."""
    kept = {key: value.detach() for key, value in state.items()}
    for key in kept:
        state[key] = None
        state[key] = torch.ones_like(kept[key])
    return kept


def _replaced(state):
    kept, state["exp_avg"] = state["exp_avg"], torch.ones(6, 6)
    return kept


CHANGES = {
    "transposed": lambda state: state["exp_avg"].t_().clone(),
    "edited": lambda state: state["exp_avg"].mul_(2).clone(),
    "other data": _with_other_data,
    "made anew": _made_anew,
    "replaced": _replaced,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_pack_sees_what_was_done_to_its_state_between_steps(packed, change):
    weights = nn.ParameterList(torch.randn(6, 6) for _ in range(3))
    twins = Twins(optim.AdamW, ON_DISK, weights, lambda model, _: sum(p.sin().sum() for p in model))
    results = []
    for _ in range(2):
        twins.step(4)
        results.append([change(opt.state[model[1]]) for model, opt in twins.runs])
    twins.step(2).assert_identical()
    for plain, wrapped in results:
        torch.testing.assert_close(plain, wrapped, rtol=0, atol=0)
    assert packed == set(map(id, twins.model))


def test_a_snapshot_is_not_handed_out_again_after_a_packed_step(packed):
    weights = nn.ParameterList(torch.randn(6, 6) for _ in range(3))
    twins = Twins(optim.AdamW, ON_DISK, weights, lambda model, _: sum(p.sin().sum() for p in model)).step(4)
    plain, wrapped = (opt.state[model[1]] for model, opt in twins.runs)
    kept = wrapped["exp_avg"].__reduce_ex__(2)
    twins.step()
    assert torch.equal(_saved(wrapped), plain["exp_avg"])
    assert kept


def test_parameters_that_take_turns_with_one_tensor_both_see_it_change(packed):
    weights = nn.ParameterList(torch.randn(6, 6) for _ in range(2))
    twins = Twins(optim.AdamW, ON_DISK, weights, lambda model, step: model[step % 2].sin().sum()).step(2)
    for model, opt in twins.runs:
        opt.state[model[0]]["exp_avg"] = opt.state[model[1]]["exp_avg"]
    twins.step(6)
    for model, opt in twins.runs:
        opt.state[model[0]]["exp_avg"].t_()
    twins.step(2).assert_identical()
    assert packed == set(map(id, twins.model))


def test_what_is_known_of_state_does_not_keep_its_disk_space(packed):
    weights = nn.ParameterList(torch.randn(6, 6) for _ in range(3))
    twins = Twins(optim.AdamW, ON_DISK, weights, lambda model, _: sum(p.sin().sum() for p in model)).step(4)
    block = weakref.ref(managed_storage(twins.opt.state[twins.model[1]]["exp_avg"]).blocks[0])
    del twins.opt.state[twins.model[1]]
    twins.step().opt.flush()
    assert block() is None
    assert packed == set(map(id, twins.model))


def test_a_pack_follows_state_that_a_failed_write_has_moved(packed):
    weights = nn.ParameterList(torch.randn(6, 6) for _ in range(3))
    with FaultyEngine() as engine:
        twins = Twins(optim.AdamW, ON_DISK, weights, lambda model, _: sum(p.sin().sum() for p in model))
        twins.step(4).opt.flush()
        engine.inject("write error")
        twins.step().opt.flush()
        engine.heal()
        twins.step(2).assert_identical()
    assert engine.fired["write error"]
    assert packed == set(map(id, twins.model))


def test_untouched_state_is_looked_at_once(monkeypatch):
    looked, look_at = [], Packs._look_at
    monkeypatch.setattr(Packs, "_look_at", lambda *args: (looked.append(id(args[1])), look_at(*args))[1])
    weights = nn.ParameterList(torch.randn(6, 6) for _ in range(3))
    twins = Twins(optim.AdamW, ON_DISK, weights, lambda model, _: sum(p.sin().sum() for p in model)).step(4)
    looked.clear()
    twins.opt.state[twins.model[1]]["exp_avg"].sum()
    twins.step(3).assert_identical()
    assert looked == [id(twins.model[1])]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_sparse_gradient_reaches_the_elements_that_it_names(packed):
    def loss(model, step):
        rows = torch.tensor([[1, 3]])
        tables = model[1:] if step > 3 else []
        return model[0].sum() + sum(table.gather(0, rows, sparse_grad=True).sum() for table in tables)

    tables = nn.ParameterList(torch.randn(9, 4) for _ in range(3))
    twins = Twins(optim.Adagrad, ON_DISK, tables, loss).step(5)
    twins.assert_identical()
    assert packed == set(map(id, twins.model))


@pytest.mark.parametrize("collects", [True, False])
def test_a_step_needs_no_collector_and_leaves_it_as_it_was(monkeypatch, collects):
    params = [torch.ones(size, requires_grad=True) for size in (8, 8, 100_000)]
    opt, seen, step = AdaptiveOffload(optim.AdamW(params), ON_DISK), [], Packs._step
    monkeypatch.setattr(Packs, "_step", lambda *args: (seen.append(gc.isenabled()), step(*args)))
    sum(param.sum() for param in params).backward()
    for _ in range(3):
        opt.step()
    gc.collect()
    try:
        gc.enable() if collects else gc.disable()
        opt.step()
        opt.flush()
        assert gc.isenabled() is collects
        assert gc.collect(1) == 0  # Only the young: other tests' monitors may be ending meanwhile.
    finally:
        gc.enable()
    assert set(seen) == {False}


def test_pauses_that_overlap_on_two_threads_leave_the_collector_on(monkeypatch):
    first, is_enabled = collector_paused(), gc.isenabled

    def as_the_first_ends():
        answer = is_enabled()
        first.__exit__(None, None, None)
        return answer

    first.__enter__()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(gc, "isenabled", as_the_first_ends)
            with collector_paused():
                pass
        assert gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "make",
    [optim.AdamW, optim.Adadelta, optim.Adagrad, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_small_tensors_take_one_thread_and_get_the_same_bits(monkeypatch, make, dtype):
    counts, step, threads = [], Calls.step, torch.get_num_threads()
    monkeypatch.setattr(Calls, "step", lambda *args: (counts.append(torch.get_num_threads()), step(*args))[1])
    # Large enough for torch to share out a square root, in halves that end within a vector.
    weights = nn.ParameterList(torch.randn(5003, dtype=dtype) for _ in range(3))
    torch.set_num_threads(2)
    try:
        twins = Twins(make, ON_DISK, weights, lambda model, _: sum(p.sin().sum() for p in model)).step(8)
        assert (counts[-1], torch.get_num_threads()) == (1, 2)
    finally:
        torch.set_num_threads(threads)
    twins.assert_identical()
