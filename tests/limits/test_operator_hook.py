"""Its kernels stay for good, so they must change nothing. Each scenario has a process of its own."""

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from offloadctl.tensors import operator_hook
from tests.limits.losses import LOSSES
from tests.training import assert_identical


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        return function(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(str(operator))
        return operator(*args, **(kwargs or {}))


def compute_in_every_way():
    torch.manual_seed(0)
    head, inputs, labels = nn.Linear(8, 4096), torch.randn(128, 8), torch.arange(128)

    def losses(inputs):
        return sum(loss(head(inputs), labels) for loss in LOSSES.values()) / 3

    def gradients(function=losses):
        return torch.autograd.grad(function(inputs), head.weight)

    results = [gradients(), gradients(torch.compile(losses, backend="aot_eager", dynamic=True))]
    results.append(gradients(lambda inputs: checkpoint(losses, inputs, use_reentrant=False)))
    results += [torch.func.jvp(losses, (inputs,), (inputs,)), torch.func.vmap(losses)(inputs[None])]
    results.append(torch.func.functionalize(losses)(inputs))
    for context in (torch.autocast("cpu", torch.bfloat16), torch.inference_mode()):
        with context:
            results.append(losses(inputs))
    for mode in (Functions(), Operators()):
        with mode:
            results += [gradients(), mode.seen]
    results += [labels * 0.1, labels.byte() + 3, inputs.half() / 3, 1 - inputs, (inputs * 1j).conj() * 2]
    results += [(inputs.to_sparse() * 2).to_dense(), inputs.to("meta").mul(2).shape]
    return results


def compare_with_and_without():
    expected, told = compute_in_every_way(), set()
    torch._dynamo.reset()
    operator_hook.add(lambda *news: told.add(news))
    assert_identical(compute_in_every_way(), expected)
    return told


def test_results_are_the_same_and_sizes_are_told(run_forked):
    told, logit_bytes = run_forked(compare_with_and_without), 128 * 4096 * 4
    assert {("addmm", logit_bytes), ("addmm", logit_bytes // 2), ("nll_loss_backward", logit_bytes)} <= told
