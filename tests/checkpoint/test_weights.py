"""With `model=`, a checkpoint covers the model too."""

import logging

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

from offloadctl import AdaptiveOffload, CheckpointError
from tests.checkpoint.folders import shards_of
from tests.training import ADAPTIVE, ON_DISK, assert_identical, bits


class Tied(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.frozen = (nn.Linear(200, 200) for _ in range(3))
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm, self.note = nn.BatchNorm1d(200), {"seed": (seed, torch.rand(2))}
        self.register_buffer("links", torch.rand(3, 3).to_sparse())
        # Views of one storage, which share an extent.
        self.views = nn.ParameterList(view.data for view in torch.rand(50_000).split(17_001))

    def forward(self, inputs):
        return self.norm(self.frozen(self.second(self.first(inputs))))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def tied_run(seed, policy, pages=True):
    model, scale = Tied(seed), nn.Parameter(torch.rand(()))
    inner = optim.Adam([scale, *(param for param in model.parameters() if param.requires_grad)])
    opt = AdaptiveOffload(inner, policy, model if pages else None)
    (model(torch.rand(4, 200)) * scale).square().sum().backward()
    opt.step()
    return model, scale, opt


@pytest.mark.parametrize("policy", [ADAPTIVE, ON_DISK])
def test_the_whole_model_is_covered_and_loaded_in_place(policy, folder):
    (saved, saved_scale, saver), (model, scale, loader) = tied_run(0, policy), tied_run(1, policy)
    saver.save(folder)
    weight, placed = model.first.weight, loader.stats().bytes
    loader.load(folder)
    assert loader.stats().bytes == placed
    assert model.first.weight is weight is model.second.weight
    assert_identical([model.state_dict(), scale], [saved.state_dict(), saved_scale])
    stock = {name: tensor for path in shards_of(folder) for name, tensor in load_file(path).items()}
    assert "model.second.weight" not in stock
    assert torch.equal(stock["model.first.weight"], saved.first.weight)


@pytest.mark.parametrize("compiled", [0, 1], ids=["saver", "loader"])
def test_a_model_loads_whether_or_not_its_blocks_are_compiled(compiled, folder):
    (saved, _, saver), (model, _, loader) = tied_run(0, ON_DISK), tied_run(1, ON_DISK)
    wrapped = (saved, model)[compiled]
    wrapped.second, wrapped.norm = (torch.compile(m, backend="eager") for m in (wrapped.second, wrapped.norm))
    saver.save(folder)
    loader.load(folder)
    assert_identical(*(list(each.state_dict().values()) for each in (model, saved)))


def test_weights_are_left_out_only_on_request(folder, caplog):
    (_, _, with_model), (model, _, without) = tied_run(0, ON_DISK), tied_run(1, ON_DISK, pages=False)
    with_model.save(folder)
    with pytest.raises(CheckpointError, match="weights=False"):
        without.load(folder)
    before = bits(model.first.weight).clone()
    without.load(folder, weights=False)
    assert_identical(without.state_dict(), with_model.state_dict())
    assert torch.equal(bits(model.first.weight), before)
    without.save(folder)
    with caplog.at_level(logging.WARNING, "offloadctl"):
        with_model.load(folder, weights=False)
        assert "has no weights" not in caplog.text
        with_model.load(folder)
        assert "has no weights" in caplog.text


class Quantised(nn.Linear):
    """As a 4-bit layer does, it saves its scales and a summary of its format, and loads neither."""

    def __init__(self, offset=0.0):
        super().__init__(8, 8)
        self.scales, self.offset = torch.rand(8), offset

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight.scales"] = self.scales if keep_vars else self.scales.detach()
        destination[prefix + "weight.format"] = torch.tensor([self.offset])


def test_entries_that_the_models_loader_ignores_are_loaded_or_refused(folder):
    saved, alike, unlike = models = Quantised(), Quantised(), Quantised(offset=1.0)
    saver, *loaders = (AdaptiveOffload(optim.SGD(model.parameters()), ON_DISK, model) for model in models)
    saver.save(folder)
    loaders[0].load(folder)
    assert_identical(alike.state_dict(), saved.state_dict())
    with pytest.raises(CheckpointError, match=r"weight\.format differs"):
        loaders[1].load(folder)
    assert not torch.equal(unlike.scales, saved.scales)
