"""State inside tensor subclasses and plain objects moves, is counted, and is saved."""

import ctypes
from pathlib import Path

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CheckpointError, register_optimizer
from offloadctl.tensors.composites import tensors_among
from tests.optimizers.own import Coarse, Columns, Quantising
from tests.training import ON_DISK, Twins, assert_identical, mlp

STORED = Path(__file__).parent.parent / "checkpoint" / "version_4"


@pytest.fixture
def _trusted():
    with torch.serialization.safe_globals([Coarse, Columns]):
        yield


def assert_same_run(twins):
    plain, wrapped = ([[p, opt.state[p]] for p in model.parameters()] for model, opt in twins.runs)
    assert_identical(tensors_among(wrapped), tensors_among(plain))
    assert [t.stride() for t in tensors_among(wrapped)] == [t.stride() for t in tensors_among(plain)]


@pytest.mark.usefixtures("_trusted")
@pytest.mark.parametrize("unit", ["parameter", "everything"])
def test_it_moves_is_counted_and_resumes(unit, device, tmp_path):
    register_optimizer(cls := type("Mine", (Quantising,), {}), unit)
    twins = Twins(cls, model=mlp(device)).step(2)
    # For each element a code and a gradient, and for each parameter a scale.
    state_bytes = sum(5 * param.numel() + 4 for param in twins.model.parameters())
    assert twins.opt.stats().bytes == {"gpu": 0, "cpu": 0, "nvme": state_bytes}
    twins.opt.save(tmp_path / "saved")
    twins.opt.load(tmp_path / "saved")
    assert twins.opt.stats().bytes["nvme"] == state_bytes
    assert_same_run(twins.step())
    torch.save(twins.opt.state_dict(), tmp_path / "state.pt")
    twins.opt.load_state_dict(torch.load(tmp_path / "state.pt", "cpu", mmap=True))
    assert twins.opt.stats().bytes["nvme"] == state_bytes
    assert_same_run(twins.step())


def stored_run():
    model = nn.Linear(4, 2, bias=False)
    return model, AdaptiveOffload(Quantising(model.parameters()), ON_DISK, model)


@pytest.mark.usefixtures("_trusted")
def test_the_stored_objects_load():
    """One step from weights of 0. Never write the checkpoint anew."""
    model, opt = stored_run()
    opt.load(STORED)
    gradient, (last, first) = torch.arange(1.0, 9).view(2, 4), opt.state[model.weight].values()
    assert (type(last), type(first), first.uses, first.every_other.stride()) == (Coarse, Columns, 1, (4, 2))
    assert_identical(
        [model.weight, last.codes, last.scale, first.every_other],
        [-gradient / 2, gradient.to(torch.int8), torch.ones(1), gradient[:, ::2]],
    )


def test_a_load_makes_no_object_of_a_class_that_is_not_trusted():
    model, opt = stored_run()
    before = model.weight.clone()
    with pytest.raises(CheckpointError, match=r"holds a tests\.optimizers\.own\.Coarse.*add_safe_globals"):
        opt.load(STORED)
    assert_identical(model.weight, before)


def test_state_that_only_pickle_takes_is_named_once_as_training_starts(caplog):
    twins = Twins(Quantising).step(2)
    assert caplog.text.count("Only torch.save can save") == 1
    assert "state.0.last cannot be stored: it is a Coarse" in caplog.text
    assert_same_run(twins.step(2))
    assert caplog.text.count("Only torch.save can save") == 1


@pytest.mark.parametrize("value", [lambda: None, ctypes.pointer(ctypes.c_int())], ids=["lambda", "pointer"])
def test_state_that_nothing_can_save_is_refused_as_training_starts(value):
    class Unsaveable(torch.optim.SGD):
        def step(self, closure=None):
            self.state[self.param_groups[0]["params"][0]]["schedule"] = value
            return super().step(closure)

    twins = Twins(Unsaveable).step()
    with pytest.raises(CheckpointError, match=r"state\.0\.schedule cannot be stored.*torch.save would fail"):
        twins.opt.step()
    assert_identical(list(twins.model.parameters()), list(twins.plain_model.parameters()))
    twins.opt.register_state_dict_post_hook(lambda _, state_dict: state_dict | {"state": {}})
    assert twins.step().opt.stats().steps == 2
