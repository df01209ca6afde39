"""An offloaded model is never seen wrong."""

import copy
import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from offloadctl import AdaptiveOffload, CapacityError, StorageError, offloaded_init
from offloadctl.tensors import aliases
from tests.training import ON_DISK, Twins, assert_identical, mlp, mlp_loss


@pytest.fixture
def twins(device):
    return Twins(model=mlp(device), pages=True).step(2)


@torch.no_grad()
def through_numpy(model):
    if model[2].weight.is_cpu:
        model[2].weight.detach().numpy()[3] = 0.5
    else:
        model[2].weight[3] = 0.5


EDITS = {
    "data": lambda model: model[2].weight.data.mul_(0.5),
    "init": lambda model: nn.init.eye_(model[2].weight),
    "state_dict": lambda model: model.state_dict()["2.weight"][5:9].zero_(),
    "load_state_dict": lambda model: model.load_state_dict(mlp().state_dict()),
    "new_data": lambda model: setattr(model[2].weight, "data", model[2].weight.data * 2),
    "numpy": through_numpy,
    "vector": lambda m: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(m.parameters()) * 2, m.parameters()
    ),
    "to": lambda model: model.to(model[0].weight.device),
    "round_trip": lambda model: model.double().float(),
    "addresses": lambda model: [(param.data_ptr(), param.is_shared()) for param in model.parameters()],
    "freeze": lambda model: model[2].requires_grad_(False),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits(edit, twins):
    for model, _ in twins.runs:
        edit(model)
    assert twins.step(2).opt.stats().offload_fraction == 1
    twins.assert_identical()
    twins.opt.close()
    assert {type(param) for param in twins.model.parameters()} == {nn.Parameter}


def test_moving_to_its_own_device_reads_nothing(twins, device):
    before = twins.opt.stats().disk_read_bytes
    twins.model.to(device).state_dict()
    assert twins.opt.stats().disk_read_bytes == before


def test_an_averaged_copy(twins):
    averages = [AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)) for model, _ in twins.runs]
    for _ in range(3):
        twins.step()
        for average, (model, _) in zip(averages, twins.runs, strict=True):
            average.update_parameters(model)
    assert {type(param) for param in averages[1].parameters()} == {nn.Parameter}
    assert_identical(*(average.state_dict() for average in averages))


def test_saving_fetches_nothing_and_sees_later_changes(twins, device):
    held = twins.model.state_dict()
    for _ in range(2):
        twins.step()
        file = io.BytesIO()
        torch.save((held, twins.model), file)
        assert twins.opt.stats().offload_fraction == 1
        state_dict, model = torch.load(io.BytesIO(file.getvalue()), device, weights_only=False)
        for saved in (state_dict, model.state_dict()):
            assert_identical(saved, twins.plain_model.state_dict())


class RawKernel(torch.autograd.Function):
    """Stands for a C++ extension, which the guard cannot see."""

    @staticmethod
    def forward(context, inputs, weight):
        context.save_for_backward(inputs, weight)
        return inputs @ RawKernel.raw(weight)

    @staticmethod
    def backward(context, grad):
        inputs, weight = context.saved_tensors
        return grad @ RawKernel.raw(weight).t(), inputs.t() @ grad

    @staticmethod
    def raw(weight):
        assert aliases.storage_of(weight).nbytes() == weight.nbytes
        return aliases.plain_alias(weight, aliases.storage_of(weight))


class RawLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(400, 400) / 20)

    def forward(self, inputs):
        return RawKernel.apply(inputs, self.weight)


def test_a_layer_with_its_own_kernel_finds_its_weights():
    model = nn.Sequential(nn.Linear(33, 400), *(RawLayer() for _ in range(12)))
    Twins(model=model, pages=True).step(3).assert_identical()


def test_weights_that_a_cast_has_made_resident_can_be_compiled():
    torch.compiler.reset()
    with offloaded_init(ON_DISK):
        model = mlp()
    assert any(map(aliases.has_guard_key, model.parameters()))
    compiled = torch.compile(model.double(), backend="eager")
    assert_identical(mlp_loss(compiled, 0), mlp_loss(mlp().double(), 0))


def test_close_leaves_an_ordinary_model(twins):
    held = twins.model.state_dict()
    twins.opt.close()
    for param, expected in zip(twins.model.parameters(), twins.plain_model.parameters(), strict=True):
        assert (type(param), type(param.grad), aliases.has_guard_key(param)) == (
            nn.Parameter,
            torch.Tensor,
            False,
        )
        assert_identical((param, param.grad), (expected, expected.grad))
    assert_identical(held, twins.plain_model.state_dict())
    assert not any(module._state_dict_hooks or module._forward_pre_hooks for module in twins.model.modules())


def test_close_keeps_weights_that_do_not_fit_unless_told_to_discard():
    twins = Twins(pages=True).step(2)
    tight = {**ON_DISK, "cpu": {"limit": "10MiB"}}
    twins.opt.set_policy(tight)
    with pytest.raises(CapacityError, match="Nothing was released"):
        twins.opt.close()
    twins.opt.set_policy(ON_DISK)
    twins.step().assert_identical()
    twins.opt.set_policy(tight)
    twins.opt.close(discard=True)
    with pytest.raises(StorageError, match="discarded"):
        twins.model[2].weight.sum()


def encoder():
    torch.manual_seed(0)
    layers = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(33, 3, 900, dropout=0), 3, enable_nested_tensor=False
    )
    return nn.Sequential(layers, nn.Linear(33, 700)).apply(
        lambda m: isinstance(m, nn.Linear) and nn.init.normal_(m.weight, std=0.1) is None
    )


def test_a_model_built_into_the_tiers_equals_one_built_whole(device):
    with device:
        twins = Twins(policy=None, model=encoder())
        with offloaded_init(ON_DISK, device):
            twins.model = encoder()
    assert sum(aliases.storage_of(param).nbytes() for param in twins.model.parameters()) == 0
    twins.opt = AdaptiveOffload(optim.AdamW(twins.model.parameters()), ON_DISK, twins.model)
    assert twins.opt.stats().bytes["nvme"] == sum(param.nbytes for param in twins.model.parameters())
    twins.step(2).assert_identical()


def test_building_with_room_leaves_an_ordinary_model(device, swap_folder):
    with offloaded_init(device=device):
        model = mlp(device)
    assert {(type(param), param.device) for param in model.parameters()} == {(nn.Parameter, device)}
    assert not swap_folder.exists()


def test_a_model_from_two_blocks_with_reparametrised_and_copied_layers():
    def build(block):
        torch.manual_seed(0)
        with block():
            first = nn.utils.parametrizations.weight_norm(
                nn.Sequential(nn.Linear(33, 300), nn.Linear(300, 300))[0]
            )
        with block():
            second = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
            return nn.Sequential(first, second, copy.deepcopy(second))

    twins = Twins(policy=None, model=build(nullcontext))
    twins.model = build(partial(offloaded_init, ON_DISK))
    twins.opt = AdaptiveOffload(optim.AdamW(twins.model.parameters()), ON_DISK, twins.model)
    assert twins.opt.stats().bytes["nvme"] == sum(param.nbytes for param in twins.model.parameters())
    twins.step(2).assert_identical()
    twins.opt.close()
    assert {type(param) for param in twins.model.parameters()} == {nn.Parameter}


def test_a_built_model_saves_without_fetching_before_it_is_wrapped(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    with offloaded_init(ON_DISK):
        model = mlp()
    safetensors.save_file(model.state_dict(), tmp_path / "model")
    assert sum(aliases.storage_of(param).nbytes() for param in model.parameters()) == 0
    assert_identical(
        dict(sorted(safetensors.load_file(tmp_path / "model").items())),
        dict(sorted(mlp().state_dict().items())),
    )
