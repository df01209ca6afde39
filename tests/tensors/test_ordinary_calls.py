"""Calls that no sweep makes, and code that torch runs with the guard's own key off."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.tensors.sweeps import Marked, described, inside_a_mode
from tests.training import Twins, mlp

INPUTS = torch.linspace(-1, 1, 66).view(2, 33)


class MarkedParameter(nn.Parameter):
    pass


class Scaled(torch.Tensor):
    """A wrapper whose operators read a tensor that is no operand."""

    @staticmethod
    def __new__(cls, scale):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, scale.shape)
        wrapper.scale = scale
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return operator(*pytree.tree_map_only(cls, lambda wrapper: wrapper.scale * 2, args), **(kwargs or {}))


def in_a_pack_hook(model):
    seen = []

    def pack(tensor):
        seen.append(model[2].weight.detach().sum())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model[0](INPUTS)
    return seen


def a_new_operator_under_a_mode(model):
    @torch.library.custom_op("offloadctl_tests::defined_again", mutates_args=())
    def double(tensor: torch.Tensor) -> torch.Tensor:
        return tensor * 2

    with FlopCounterMode(display=False):
        return double(model[2].weight.detach())


def exported_and_loaded(model):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (INPUTS,)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()(INPUTS)


def functional_gradient(model):
    def loss(params):
        return torch.func.functional_call(model, params, (INPUTS,)).square().sum()

    return torch.func.grad(loss)(dict(model.named_parameters()))


def copy_with_a_wide_gradient(model):
    bias = model[4].bias
    bias.grad_dtype, bias.grad = None, bias.grad.double()
    copied = copy.deepcopy(bias)
    bias.grad, bias.grad_dtype = None, bias.dtype
    return copied


def tied_copies(model):
    weight = model[2].weight.detach()
    whole, row = copy.deepcopy([weight, weight[3]])
    row.zero_()
    return whole


CALLS = {
    "read in a mode": lambda m: inside_a_mode(lambda: m[2].weight.detach().sum()),
    "write in a mode": lambda m: inside_a_mode(lambda: m[2].weight.detach()[3].mul_(2)),
    "subclass": lambda m: Scaled(m[2].weight.detach()).sin(),
    "pack hook": in_a_pack_hook,
    "checkpoint": lambda m: torch.autograd.grad(
        checkpoint(m, INPUTS, use_reentrant=False).sum(), m[2].weight
    ),
    "new operator": a_new_operator_under_a_mode,
    "vmap": lambda m: torch.vmap(lambda row: row @ m[0].weight)(m[2].weight),
    "func.grad": functional_gradient,
    "functionalize": lambda m: torch.func.functionalize(lambda w: w.add_(m[2].bias[:, None]))(
        m[2].weight.data
    ),
    "make_fx": lambda m: [(graph := make_fx(m)(INPUTS)).code, graph(INPUTS)],
    "make_fx on fakes": lambda m: make_fx(m, tracing_mode="fake", _allow_non_fake_inputs=True)(INPUTS)(
        INPUTS
    ),
    "export": exported_and_loaded,
    "new_tensor": lambda m: m[2].weight.new_tensor([1.0, 2.0]),
    "format": lambda m: f"{m[2].bias[0]:.3f} {m[2].bias[:3]} {m[2].weight[:2, :9]!r} {m[2].weight}",
    "_make_subclass": lambda m: [
        torch.Tensor._make_subclass(c, m[2].weight) + 1 for c in (Marked, nn.Parameter)
    ],
    "constructors": lambda m: [cls(m[2].weight.data) + 1 for cls in (torch.Tensor, Marked, MarkedParameter)],
    "as_subclass": lambda m: torch.autograd.grad(m[2].weight.as_subclass(Marked).square().sum(), m[2].weight),
    "unbound": lambda m: [torch.Tensor.tolist(m[2].bias), float(torch.Tensor.numpy(m[2].weight.data).sum())],
    "set_": lambda m: torch.empty(0).set_(m[2].weight.data, 7, (5,), (1,)),
    "deepcopy": tied_copies,
    "deepcopy with grad_dtype": copy_with_a_wide_gradient,
    "quantise": lambda m: torch.ao.quantization.quantize_dynamic(m, {nn.Linear})(INPUTS),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_it_gives_what_it_gives_unwrapped(call):
    twins = Twins(pages=True).step(2)
    results = [pytree.tree_leaves(call(model)) for model, _ in twins.runs]
    twins.step().assert_identical()
    expected, actual = (list(map(described, leaves)) for leaves in results)
    assert actual == expected != []


def test_a_sparse_operator_in_a_mode_is_refused_and_not_wrong():
    weight = Twins(pages=True).step(2).model[2].weight.detach()
    sparse = torch.eye(257).to_sparse_csr()
    with pytest.raises(RuntimeError, match="offloadctl has offloaded this tensor"):
        inside_a_mode(lambda: torch.sparse.mm(sparse, weight, "sum"))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has dropped it")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_submodule_trains():
    twins = Twins(policy=None, model=mlp())
    for model, _ in twins.runs:
        model[2] = torch.jit.script(model[2])
    twins.opt.close()
    twins.opt = type(twins.opt)(
        torch.optim.AdamW(twins.model.parameters()), {"placement": {"nvme": 1}}, twins.model
    )
    assert twins.step(2).opt.stats().offload_fraction > 0.5
    twins.assert_identical()
