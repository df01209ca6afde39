"""Its kernels must change nothing, and only a thread that listens may meet them."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from offloadctl import AdaptiveOffload
from offloadctl.control import compiled
from offloadctl.tensors import operator_hook
from tests.limits.losses import LOSSES
from tests.training import ON_DISK, assert_identical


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
    results.append(torch.cat([inputs, inputs.half(), torch.empty(0)]))
    results += [(inputs.to_sparse() * 2).to_dense(), inputs.to("meta").mul(2).shape]
    with forward_ad.dual_level():
        masked = forward_ad.make_dual(torch.tensor([1.0, -torch.inf]), torch.ones(2))
        results.append(forward_ad.unpack_dual(masked.mul_(2).div_(3)).tangent)
    results.append(torch.func.grad(lambda each: (each * 2).add_(1).sum())(inputs))
    layers = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.Upsample(scale_factor=2))
    layers.extend([nn.Dropout(), nn.Flatten(2), nn.LayerNorm(16), nn.GELU(), nn.LSTM(16, 4)])
    images = nn.functional.embedding(labels.view(4, 2, 4, 4)[..., 0], inputs[:, :4]) + torch.zeros(4)
    results.append(torch.autograd.grad(layers(images)[0].abs().sqrt().sum(), list(layers.parameters())))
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


def meets_a_kernel(work=lambda: torch.ones(3).exp()):
    functions = []
    sys.setprofile(lambda frame, *_: functions.append(frame.f_code))
    work()
    sys.setprofile(None)
    return operator_hook._kernel.__code__ in functions


def who_meets_kernels():
    with ThreadPoolExecutor(1) as other:
        operator_hook.add(print)
        met = {"listener": meets_a_kernel(), "other thread": other.submit(meets_a_kernel).result()}
        operator_hook.remove(print)
        met["after removal"] = meets_a_kernel()
        operator_hook.add(print)
        other.submit(operator_hook.remove, print).result()
        meets_a_kernel()
        met["after removal by another"] = meets_a_kernel()
    return [name for name, has_met in met.items() if has_met]


@pytest.mark.skipif(not operator_hook._HAS_OWN_KEY, reason="this torch has no dispatch key to spare")
def test_only_a_thread_that_listens_meets_the_kernels(run_forked):
    assert run_forked(who_meets_kernels) == ["listener"]


def pass_and_step_meet_kernels():
    model = nn.Linear(8, 8)
    opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), ON_DISK)
    operator_hook.add(print)
    return meets_a_kernel(lambda: model(torch.ones(2, 8)).sum().backward()), meets_a_kernel(opt.step)


@pytest.mark.skipif(not operator_hook._HAS_OWN_KEY, reason="this torch has no dispatch key to spare")
def test_a_step_does_not_pay_for_them(run_forked):
    assert run_forked(pass_and_step_meet_kernels) == (True, False)


def count_compilations():
    compiled.install()
    function = torch.compile(lambda inputs: inputs.exp() * 2, backend=(counter := CompileCounter()))
    function(torch.ones(3))
    operator_hook.add(print)
    function(torch.ones(3))
    return counter.frame_count


def test_listening_compiles_nothing_again(run_forked):
    assert run_forked(count_compilations) == 1


def close_beside_a_thread_in_a_kernel():
    opt = AdaptiveOffload(torch.optim.AdamW(nn.Linear(2, 2).parameters()))
    is_inside, is_closed = threading.Event(), threading.Event()

    def wait_inside(*_):
        operator_hook.remove(wait_inside)
        is_inside.set()
        is_closed.wait()

    def compute():
        operator_hook.add(wait_inside)
        return torch.zeros(1 << 20).exp().sum().item()

    with ThreadPoolExecutor(1) as other:
        total = other.submit(compute)
        is_inside.wait()
        opt.close()
        is_closed.set()
        return total.result(), meets_a_kernel()


def test_no_kernel_is_met_after_close_and_a_call_inside_one_ends_well(run_forked):
    assert run_forked(close_beside_a_thread_in_a_kernel) == (1 << 20, False)
