"""Tensors share memory after a load as they do after `torch.save`, `torch.load` and `load_state_dict`."""

from itertools import combinations

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload, CheckpointError
from offloadctl.checkpoint.values import tensors_within
from offloadctl.integrations.trainers import load_mapped_state
from offloadctl.tensors.aliases import storage_id
from tests.checkpoint.folders import edit_manifest
from tests.children import MiB, cap_data, run_child
from tests.integrations.launchers import torch_ranks
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, assert_identical

SIDE = 200


def one_tensor(square, _params):
    return [{"a": square, "b": square}, {"a": square}]


def twin_objects(square, _params):
    return [{"a": square}, {"a": square.detach()}]


def views(square, _params):
    flat = square.view(-1)
    return [
        {"a": square.t(), "b": flat[5:30_000], "nested": [flat[29_000:], {"column": square[:, 3]}]},
        {"a": square[::2, 1::3], "wide": flat[:SIDE].expand(3, SIDE), "one": flat[7:8], "scalar": flat[9]},
    ]


def halves(square, _params):
    return [{"a": half} for half in square.chunk(2)]


def one_step(square, _params):
    step = torch.tensor(3.0)
    return [{"step": step, "a": square}, {"step": step}]


def steps_in_a_row(square, _params):
    return [{"step": step, "a": square.clone()} for step in torch.arange(2.0)]


def of_a_weight(_square, params):
    return [{"a": params[0].data, "b": params[0].data[3:]}, {"a": params[1].data}]


CASES = [one_tensor, twin_objects, views, halves, one_step, steps_in_a_row, of_a_weight]


def build(case, policy, device="cpu", seed=0, dtype=torch.float32):
    """SGD without momentum leaves the state alone, and a step places it."""
    torch.manual_seed(seed)
    model = nn.ParameterList(torch.rand(SIDE, SIDE).to(device, dtype) for _ in range(2))
    opt = optim.SGD(model.parameters())
    if case:
        opt.state.update(zip(model, case(torch.rand(SIDE, SIDE).to(device, dtype), model), strict=True))
    if policy:
        opt = AdaptiveOffload(opt, policy, model)
    opt.step()
    return model, opt


def sharing(tensors):
    """For each two on one storage: whether they are one object, and how each lies in it."""
    return {
        (i, j): (a is b, [(t.storage_offset(), t.stride()) for t in (a, b)])
        for (i, a), (j, b) in combinations(enumerate(tensors), 2)
        if storage_id(a) == storage_id(b)
    }


def assert_alike(run, plain):
    actual, expected = (
        [*model.state_dict(keep_vars=True).values(), *tensors_within([opt.state[p] for p in model])]
        for model, opt in (run, plain)
    )
    assert sharing(actual) == sharing(expected)
    assert_identical(actual, expected)
    # A write must reach every view, wherever the bytes are.
    for tensors in (actual, expected):
        for index, tensor in enumerate(tensors):
            tensor.detach()[(0,) * tensor.dim()] = index
    run[1].step()
    assert_identical(actual, expected)


def by_torch(saver, loader, path, mmap=False):
    torch.save([each.state_dict() for each in saver], path)
    for each, state_dict in zip(loader, torch.load(path, mmap=mmap), strict=True):
        each.load_state_dict(state_dict)


def by_folder(saver, loader, path):
    saver[1].save(path)
    loader[1].load(path)


def by_mapped_file(saver, loader, path):
    by_torch(saver, loader, path, mmap=True)


def as_the_trainers_do(saver, loader, path):
    torch.save(saver[1].state_dict(), path)
    loader[0].load_state_dict(saver[0].state_dict())
    load_mapped_state(loader[1], torch.load(path, mmap=True))


def from_the_other_optimizer(saver, loader, _path):
    for source, target in zip(saver, loader, strict=True):
        target.load_state_dict(source.state_dict())


def unwrapped(case, path, device="cpu"):
    by_torch(build(case, None, device), plain := build(None, None, device, seed=1), path)
    return plain


@pytest.mark.parametrize("policy", [ADAPTIVE, HALF_ON_DISK, ON_DISK], ids=["RAM", "half", "disk"])
@pytest.mark.parametrize(
    "route", [by_folder, by_torch, by_mapped_file, as_the_trainers_do, from_the_other_optimizer]
)
@pytest.mark.parametrize("case", CASES)
def test_state_that_shares_memory(case, route, policy, folder, tmp_path):
    run = build(None, policy, seed=1)
    route(build(case, policy), run, folder)
    assert_alike(run, unwrapped(case, tmp_path / "plain.pt"))


@pytest.mark.parametrize("case", [one_tensor, views, halves])
def test_shared_state_loads_into_its_tier_and_is_saved_from_there(case, device, folder, tmp_path):
    run = build(case, ON_DISK, device)
    for seed in (1, 2):
        by_folder(run, run := build(None, ON_DISK | {"offload": ["optimizer"]}, device, seed), folder)
        assert run[1].stats().bytes["nvme"] == SIDE * SIDE * 4
    assert_alike(run, unwrapped(case, tmp_path / "plain.pt", device))


@pytest.mark.parametrize("route", [by_folder, by_torch])
@pytest.mark.parametrize("case", [one_tensor, halves])
def test_state_that_is_widened_for_masters_stays_tied(case, route, folder):
    model, opt = build(None, ON_DISK | {"master_weights": True}, seed=1, dtype=torch.bfloat16)
    route(saver := build(case, ON_DISK, dtype=torch.bfloat16), (model, opt), folder)
    actual, narrow = (list(tensors_within([o.state[p] for p in m])) for m, o in ((model, opt), saver))
    assert sharing(actual) == sharing(narrow)
    assert_identical(actual, [tensor.float() for tensor in narrow])


def test_state_that_torch_casts_comes_apart(tmp_path):
    runs = [build(None, policy, seed=1, dtype=torch.bfloat16) for policy in (ON_DISK, None)]
    for run in runs:
        by_torch(build(halves, None), run, tmp_path / "wide.pt")
    assert_alike(*runs)


@pytest.mark.parametrize("case", CASES)
def test_an_optimizers_own_state_dict_changes_no_tie(case):
    runs = build(case, ON_DISK), build(case, None)
    for _, opt in runs:
        opt.load_state_dict(opt.state_dict())
    assert_alike(*runs)


def test_views_of_several_dtypes(folder):
    def case(square, _params):
        return [{"a": square, "bits": square.view(torch.int16)[1:]}, {"a": square.view(torch.uint8)[:, 3]}]

    by_folder(build(case, ON_DISK), run := build(None, HALF_ON_DISK, seed=1), folder)
    assert_alike(run, build(case, None))


class Noting(nn.Linear):
    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_a_models_extra_state(folder):
    models = Noting(2, 2), Noting(2, 2)
    models[0].note, models[1].note = [row := torch.arange(6.0), row[2:]], None
    by_folder(
        *[(model, AdaptiveOffload(optim.SGD(model.parameters()), model=model)) for model in models], folder
    )
    assert sharing(models[1].note) == sharing(models[0].note)
    assert_identical(models[1].note, models[0].note)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("offset", SIDE**2),
        ("strides", [1 << 40, 1]),
        ("strides", [1]),
        ("dtype", "load"),
        ("storage", "absent"),
    ],
)
def test_a_view_outside_its_storage_is_refused(key, value, folder):
    (run := build(halves, ON_DISK))[1].save(folder)
    edit_manifest(folder, ("views", "optimizer.state.0.a", key), value)
    with pytest.raises(CheckpointError, match="no view of a stored tensor"):
        run[1].load(folder)
    assert_alike(run, build(halves, None))


def test_dtensors_are_never_untied_in_silence(folder):
    torch_ranks().run("tied_dtensors", folder=folder)


def columns_under_a_cap(folder):
    """128 MiB of state, as the columns of one matrix."""
    model = nn.ParameterList(torch.zeros(1) for _ in range(4))
    opt, matrix = optim.SGD(model.parameters()), torch.arange(4.0).repeat(8 * MiB, 1)
    opt.state.update({param: {"a": matrix[:, at]} for at, param in enumerate(model)})
    del matrix
    (opt := AdaptiveOffload(opt, ON_DISK)).step()
    cap_data(64 * MiB)
    opt.save(f"{folder}/first")
    opt.load(f"{folder}/first")
    opt.save(f"{folder}/second")
    return opt.stats().bytes["nvme"]


def test_a_shared_storage_is_streamed(folder):
    assert run_child(columns_under_a_cap, folder=folder) == 128 * MiB
    model = nn.ParameterList(torch.zeros(1) for _ in range(4))
    (opt := AdaptiveOffload(optim.SGD(model.parameters()))).load(folder / "second")
    assert all(opt.state[param]["a"].eq(at).all() for at, param in enumerate(model))


def overlapping_weights(policy, seed):
    torch.manual_seed(seed)
    square, other = torch.rand(SIDE, SIDE), torch.rand(SIDE, SIDE)
    parts = [square, square.data, square.view(-1), square.t(), square[50:150], square[:, ::2], other[:120]]
    model = nn.ParameterList(part.data for part in (*parts, other[80:]))
    model.append(model[0])
    model.register_buffer("row", square[7].data)
    opt = optim.SGD(model.parameters())
    del square, other, parts
    if policy:
        opt = AdaptiveOffload(opt, policy, model)
    opt.step()
    return model, opt


@pytest.mark.parametrize("policy", [ADAPTIVE, HALF_ON_DISK, ON_DISK], ids=["RAM", "half", "disk"])
@pytest.mark.parametrize("route", [by_folder, by_torch])
def test_weights_that_share_memory(route, policy, folder):
    route(overlapping_weights(policy, 0), run := overlapping_weights(policy, 1), folder)
    assert (run[1].stats().bytes["nvme"] > 0) == (policy != ADAPTIVE)
    assert_alike(run, overlapping_weights(None, 0))
