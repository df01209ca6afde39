"""Every part of a divided group takes the kernels that the whole group would."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload
from tests.training import ON_DISK, assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


def are_regular(*lists):
    """CUDA's rule for its multi-tensor kernels."""
    rows = list(zip(*lists, strict=True))
    is_dense = torch.ops.aten.is_non_overlapping_and_dense
    return all(is_dense(tensor) and tensor.stride() == row[0].stride() for row in rows for tensor in row)


@pytest.fixture(autouse=True)
def _kernels_that_round_differently(gpu):
    def addcdiv_(targets, numerators, denominators, factors):
        is_fast = are_regular(targets, numerators, denominators)
        for target, a, b, factor in zip(targets, numerators, denominators, factors, strict=True):
            target.add_(a * factor / b if is_fast else a / b * factor)

    def norm(tensors, order=2, dtype=None):
        return [t.square().sum().sqrt() * (1 if are_regular(tensors) else 1 + 2**-20) for t in tensors]

    is_simulated = gpu.type == "simgpu"
    with torch.library._scoped_library("aten", "IMPL") if is_simulated else nullcontext() as library:
        if is_simulated:
            library.impl("_foreach_addcdiv_.ScalarList", addcdiv_, "PrivateUse1")
            library.impl("_foreach_norm.Scalar", norm, "PrivateUse1")
        yield


def with_gaps(tensor):
    return tensor.new_zeros(*tensor.shape, 2)[..., 0].copy_(tensor)


def by_columns(tensor):
    return tensor.t().contiguous().t()


def train(gpu, wrap, weight_layout=torch.clone, gradient_layout=torch.clone):
    torch.manual_seed(0)
    params = nn.ParameterList(torch.randn(300, 301).to(gpu) for _ in range(4))
    params[2].data = weight_layout(params[2].data)
    opt = wrap(torch.optim.AdamW(params.parameters(), lr=0.1), model=params)
    for _ in range(3):
        for index, param in enumerate(params):
            param.grad = (gradient_layout if index == 2 else torch.clone)(torch.randn(300, 301).to(gpu))
        opt.step()
    return [param.detach().cpu() for param in params], torch._foreach_norm([param.grad for param in params])


@pytest.mark.parametrize(
    "layouts",
    [dict(weight_layout=with_gaps), dict(gradient_layout=with_gaps), dict(gradient_layout=by_columns)],
    ids=["weight with gaps", "gradient with gaps", "transposed gradient"],
)
def test_one_irregular_tensor_decides_for_its_group(layouts, gpu):
    expected = train(gpu, lambda opt, model: opt, **layouts)
    if gpu.type == "simgpu" and "weight_layout" in layouts:
        assert not torch.equal(train(gpu, lambda opt, model: opt)[0][0], expected[0][0])
    assert_identical(train(gpu, partial(AdaptiveOffload, policy=ON_DISK), **layouts), expected)
