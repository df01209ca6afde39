"""With `model=`, a checkpoint covers the model too."""

import copy
import logging
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

from offloadctl import AdaptiveOffload, CheckpointError, offloaded_init
from tests.checkpoint.folders import shards_of
from tests.children import MiB
from tests.limits.processes import limit_above_warm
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


def after_a_step(model):
    opt = AdaptiveOffload(optim.Adam(p for p in model.parameters() if p.requires_grad), ON_DISK, model)
    take_a_step(model, opt)
    return opt


def take_a_step(model, opt):
    model(torch.linspace(-1, 1, 2 * model.in_features).view(2, -1)).square().sum().backward()
    opt.step()
    opt.zero_grad()


def contents(model, opt):
    return copy.deepcopy([dict(model.state_dict()), opt.state_dict()])


@pytest.mark.parametrize("has_hook", [False, True], ids=["torch's loader", "a custom one"])
def test_entries_that_the_models_loader_ignores_are_loaded(has_hook, folder):
    saved, model = Quantised(), Quantised()
    if has_hook:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    after_a_step(saved).save(folder)
    after_a_step(model).load(folder)
    assert_identical(model.state_dict(), saved.state_dict())


def with_links(count):
    model = nn.Linear(8, 8)
    model.register_buffer("links", torch.rand(count, 3).to_sparse())
    return model


def with_scales(count):
    model = Quantised()
    model.scales = torch.rand(count)
    return model


def quantised(width, seed, shape=(128, 256), dtype=torch.float32, **options):
    """A frozen bitsandbytes layer, and a trained one after it."""
    bnb = pytest.importorskip("bitsandbytes")
    torch.manual_seed(seed)
    base = bnb.nn.Linear4bit if width == 4 else partial(bnb.nn.Linear8bitLt, has_fp16_weights=False)
    layer = base(*shape, bias=False, **options)
    layer.weight.data = layer.weight.data.to(dtype)
    model = nn.Sequential(layer.to("cpu"), nn.AdaptiveAvgPool1d(8), nn.Linear(8, 8))
    model.in_features = shape[0]
    return model


@pytest.mark.parametrize(
    ("make_saved", "make", "cause"),
    [
        (Quantised, partial(Quantised, offset=1.0), r"weight\.format differs"),
        (Quantised, partial(with_scales, 4), r"weight\.scales differs"),
        (partial(with_links, 3), partial(with_links, 4), r"links is not a tensor of shape \[4, 3\]"),
        (partial(quantised, 4, 0), partial(quantised, 4, 1, (256, 128)), r"0\.weight is \[256, 128\] in the"),
    ],
    ids=["an entry that cannot be written", "ignored scales", "a sparse buffer", "a 4-bit weight's shape"],
)
def test_what_the_model_cannot_take_is_refused_before_anything_changes(make_saved, make, cause, folder):
    after_a_step(make_saved()).save(folder)
    opt = after_a_step(model := make())
    before = contents(model, opt)
    with pytest.raises(CheckpointError, match=cause):
        opt.load(folder)
    assert_identical(contents(model, opt), before)
    take_a_step(model, opt)


def test_an_entry_that_a_custom_loader_passes_over_is_not_lost_silently(folder):
    saved, model = Quantised(), Quantised(offset=1.0)
    model.register_load_state_dict_pre_hook(lambda *_: None)
    after_a_step(saved).save(folder)
    with pytest.raises(CheckpointError, match=r"passed over weight\.format"):
        after_a_step(model).load(folder)


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize(
    ("width", "options"),
    [(4, dict(compress_statistics=False)), (4, {}), (4, dict(quant_type="nf4")), (8, {})],
    ids=["single", "double", "nf4", "8 bits"],
)
def test_a_base_that_was_quantised_anew_gets_the_saved_scales(width, options, folder):
    saved, model = quantised(width, 0, **options), quantised(width, 1, dtype=torch.bfloat16, **options)
    saver, opt = after_a_step(saved), after_a_step(model)
    saver.save(folder)
    opt.load(folder)
    take_a_step(saved, saver)
    take_a_step(model, opt)
    assert_identical(contents(model, opt), contents(saved, saver))


class Repacked(nn.Linear):
    """As a 4-bit layer that has run on the CPU in eval mode does, it lays its weight out anew to save it."""

    is_packed = True

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        if self.is_packed:
            self.weight.data, self.is_packed = self.weight.data.flip(0), False
        super()._save_to_state_dict(destination, prefix, keep_vars)


def save_and_load_repacked_layers(folder):
    policy = {"cpu": {"limit": limit_above_warm(40 * MiB), "reserve": "12MiB"}}
    with offloaded_init(policy):
        model = nn.Sequential(*(Repacked(512, 512) for _ in range(48))).requires_grad_(False)
    opt = AdaptiveOffload(optim.SGD(model.parameters()), policy, model)
    expected = [layer.weight[-1, 0].item() for layer in model]
    opt.save(folder)
    for layer in model:
        layer.is_packed = True
    opt.load(folder)
    return [layer.weight[0, 0].item() for layer in model] == expected


def test_a_model_that_does_not_fit_may_replace_its_weights_for_its_state_dict(folder, run_forked):
    assert run_forked(save_and_load_repacked_layers, folder=folder)
