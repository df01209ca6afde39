"""Clipping leaves offloaded gradients where they are, and nobody can tell."""

import copy
import io
import random
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils._python_dispatch import TorchDispatchMode

from offloadctl import AdaptiveOffload
from offloadctl.tensors.registry import managed_storage
from tests import simulated_gpu
from tests.long import long
from tests.training import ON_DISK, assert_identical, mlp_loss

GRADIENTS_IN_RAM = {"placement": {"cpu": 1.0}, "offload": ["optimizer", "gradients"]}
CLIPS = {
    "foreach": partial(clip_grad_norm_, max_norm=0.01, foreach=True),
    "plain": partial(clip_grad_norm_, max_norm=0.01, foreach=False),
    "largest": partial(clip_grad_norm_, max_norm=1e-4, norm_type="inf"),
    "value": partial(clip_grad_value_, clip_value=1e-4, foreach=True),
    "plain value": partial(clip_grad_value_, clip_value=1e-4, foreach=False),
}


def no_clip(_params):
    pass


class Run:
    """Its third weight is large enough to be copied in passing, and ends within an extent."""

    def __init__(self, device, policy=None, make=optim.AdamW, dtype=torch.float32):
        torch.manual_seed(0)
        layers = nn.Linear(33, 40), nn.Tanh(), nn.Linear(40, 601), nn.Tanh(), nn.Linear(601, 557)
        self.model = nn.Sequential(*layers).to(device, dtype)
        self.params = list(self.model.parameters())
        self.opt, self.passes = make(self.params), 0
        if policy:
            self.opt = AdaptiveOffload(self.opt, policy, self.model)

    @property
    def grad(self):
        return self.model[4].weight.grad

    def backward(self):
        self.passes += 1
        mlp_loss(self.model, self.passes).backward()

    def iterate(self, clip=CLIPS["foreach"], count=1, passes=1, keeps_gradients=False):
        norms = []
        for _ in range(count):
            self.opt.zero_grad(set_to_none=not keeps_gradients)
            for _ in range(passes):
                self.backward()
            norms.append(clip(self.params))
            self.opt.step()
        return norms

    def result(self):
        state = [self.opt.state[param] for param in self.params]
        return self.params, [param.grad for param in self.params], [dict(sorted(s.items())) for s in state]


def moved_bytes(run, *args, **kwargs):
    """Up and down, in one iteration once they all are alike."""
    run.iterate(*args, count=2, **kwargs)
    before = simulated_gpu.counters()
    run.iterate(*args, **kwargs)
    after = simulated_gpu.counters()
    return after.uploaded_bytes - before.uploaded_bytes, after.downloaded_bytes - before.downloaded_bytes


@pytest.fixture
def simulated(gpu):
    if gpu.type != "simgpu":
        pytest.skip("only the simulated GPU counts its bytes")
    return gpu


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
@pytest.mark.parametrize("update_on", ["compute", "cpu"])
def test_clipping_moves_no_byte(clip, update_on, simulated):
    make = partial(Run, simulated, GRADIENTS_IN_RAM | {"update_on": update_on})
    assert moved_bytes(make(), clip) == moved_bytes(make(), no_clip)


@pytest.mark.parametrize("options", [dict(passes=2), dict(keeps_gradients=True)], ids=["accumulated", "kept"])
def test_nor_does_it_for_gradients_that_are_added_to(options, simulated):
    make = partial(Run, simulated, GRADIENTS_IN_RAM)
    clipped, unclipped = moved_bytes(make(), **options), moved_bytes(make(), no_clip, **options)
    assert all(a <= b for a, b in zip(clipped, unclipped, strict=True))


def test_with_update_on_cpu_offloaded_gradients_go_down_once_and_in_backward(simulated):
    run = Run(simulated, GRADIENTS_IN_RAM | {"update_on": "cpu"})
    nbytes = sum(param.nbytes for param in run.params)
    assert moved_bytes(run) == (nbytes, 2 * nbytes)
    run.opt.zero_grad()
    before = simulated_gpu.counters().downloaded_bytes
    run.backward()
    assert simulated_gpu.counters().downloaded_bytes - before > run.grad.nbytes // 2  # Some are in flight.


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
@pytest.mark.parametrize(
    "make",
    [optim.AdamW, optim.Adafactor, partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True)],
    ids=["sliced", "whole", "writes its gradient"],
)
def test_results_are_the_unwrapped_ones(clip, make, device):
    tiers = {"cpu": 0.4, "nvme": 0.3, "gpu": 0.3} if device.type != "cpu" else {"cpu": 0.5, "nvme": 0.5}
    plain, paged = Run(device, None, make), Run(device, {"placement": tiers}, make)
    assert_identical(paged.iterate(clip, 3, passes=2), plain.iterate(clip, 3, passes=2))
    assert_identical(paged.result(), plain.result())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("make", [optim.AdamW, optim.RMSprop], ids=["native", "torch's"])
def test_placement_does_not_change_an_update_on_the_cpu(dtype, make, device):
    def by_a_wider_factor(params):
        torch._foreach_mul_([param.grad for param in params], torch.tensor(0.3, dtype=torch.float64))

    options = {"update_on": "cpu", "master_weights": True}
    tiers = {"cpu": 0.5, "nvme": 0.5}
    resident, paged = (Run(device, p | options, make, dtype) for p in ({}, {"placement": tiers}))
    for clip in (CLIPS["foreach"], CLIPS["foreach"], CLIPS["value"], by_a_wider_factor):
        assert_identical(paged.iterate(clip), resident.iterate(clip))
    assert_identical(paged.result(), resident.result())


def saved_and_loaded(run):
    torch.save(run.grad, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def moved_home(run):
    if isinstance(run.opt, AdaptiveOffload):
        run.opt.set_policy({"placement": "adaptive"})
        run.opt.set_policy(ON_DISK)


def through_a_view(run):
    run.grad[3].add_(1)


def by_a_factor_that_changes(run):
    factor = torch.tensor(0.7, device=run.grad.device)
    run.grad.mul_(factor)
    factor.fill_(5)


def through_numpy(run):
    if run.grad.is_cpu:
        run.grad.numpy()[0] += 1


def through_an_array_that_is_kept(run):
    array = run.grad.numpy(force=True)
    run.grad.mul_(0.5)
    return torch.tensor(array)


def in_inference_mode(run):
    with torch.inference_mode():
        return CLIPS["foreach"](run.params).clone()


def under_autocast(run):
    with torch.autocast(run.grad.device.type, torch.bfloat16):
        return CLIPS["plain"](run.params)


def slept(run):
    if isinstance(run.opt, AdaptiveOffload):
        run.opt.sleep()
        run.opt.wake()


USES = [
    *(lambda run, clip=clip: clip(run.params) for clip in CLIPS.values()),
    *(saved_and_loaded, moved_home, through_a_view, by_a_factor_that_changes, through_numpy),
    *(through_an_array_that_is_kept, in_inference_mode, under_autocast, slept, Run.backward),
    lambda run: run.grad.clone(),
    lambda run: copy.deepcopy(run.grad),
    lambda run: torch.empty(run.grad.shape, device=run.grad.device).copy_(run.grad),
    lambda run: run.grad.data.mul_(1.5).clone(),
    lambda run: run.grad.t().norm(),
    lambda run: run.grad[:7].norm(),
    lambda run: torch._foreach_norm([run.grad])[0].add_(1),
    lambda run: torch._foreach_mul_([run.grad] * 2, 0.9) if run.grad.device.type != "cuda" else None,
    lambda run: run.opt.step(),
    lambda run: run.opt.zero_grad(set_to_none=False),
]


@pytest.mark.parametrize("use", USES, ids=[f"{at} {use.__name__}" for at, use in enumerate(USES)])
def test_a_use_before_or_after_clipping_sees_and_leaves_the_right_bytes(use, device):
    def clip_between_uses(run, _params):
        return use(run), CLIPS["foreach"](run.params), use(run), torch._foreach_norm([run.grad])

    def clip_first(run, _params):
        return CLIPS["foreach"](run.params), use(run)

    plain, paged = Run(device), Run(device, ON_DISK)
    for clip in (clip_first, clip_first, clip_between_uses):
        assert_identical(*(run.iterate(partial(clip, run)) for run in (paged, plain)))
    assert_identical(paged.result(), plain.result())


@long
def test_uses_in_any_order(device):
    rng, plain, paged = random.Random(0), Run(device), Run(device, ON_DISK)
    for _ in range(12):
        uses = rng.choices(USES, k=8)
        both = (run.iterate(lambda _, r=run, u=uses: [use(r) for use in u]) for run in (paged, plain))
        assert_identical(*both)
    assert_identical(paged.result(), plain.result())


def test_with_a_scaler_that_skips_a_step(device):
    def train(run):
        scaler, norms = torch.amp.GradScaler(device.type, init_scale=1000.0), []
        for step in range(4):
            run.opt.zero_grad()
            scaler.scale(mlp_loss(run.model, step) * (torch.inf if step == 2 else 1)).backward()
            scaler.unscale_(run.opt)
            norms.append(CLIPS["foreach"](run.params).nan_to_num())
            scaler.step(run.opt)
            scaler.update()
        return norms, run.result()

    assert_identical(train(Run(device, ON_DISK)), train(Run(device)))


@pytest.fixture
def clipped(device):
    """Unwrapped, and with an edit that waits."""
    runs = Run(device), Run(device, ON_DISK)
    for run in runs:
        run.iterate(count=2)
        run.opt.zero_grad()
        run.backward()
        version = run.grad._version
        CLIPS["foreach"](run.params)
        assert run.grad._version > version
    assert managed_storage(runs[1].grad).waiting_edits
    return runs


def test_what_torch_refuses_is_refused_at_once(clipped):
    for run in clipped:
        with pytest.raises(RuntimeError, match="can't be cast"):
            run.grad.mul_(torch.tensor(1j))
        with pytest.raises(RuntimeError, match="At least one of"):
            run.grad.clamp_(None, None)
    assert_identical(clipped[1].result(), clipped[0].result())


def test_a_dispatch_mode_sees_the_operators(clipped):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    seen = []
    with Recorder():
        clipped[1].grad.mul_(2)
    assert seen == [torch.ops.aten.mul_.Tensor]


def test_a_gradient_that_becomes_state_takes_its_edits_along(clipped):
    for run in clipped:
        weight = run.model[4].weight
        run.opt.state[weight]["exp_avg"], weight.grad = weight.grad, torch.ones_like(weight)
        run.opt.step()
    assert_identical(clipped[1].result(), clipped[0].result())


def test_closing_leaves_clipped_gradients(clipped):
    clipped[1].opt.close()
    assert_identical(clipped[1].grad, clipped[0].grad)


def test_other_streams_wait_for_what_is_queued_for_them(gpu):
    def clip_on_another_stream(params):
        module = torch.get_device_module(gpu)
        (other := module.Stream(gpu)).wait_stream(module.current_stream(gpu))
        with module.stream(other):
            norm = CLIPS["foreach"](params)
        module.current_stream(gpu).wait_stream(other)
        # Two readers need no order between them, but the first one's stream makes the edit.
        copies = [params[4].grad.clone()]
        with module.stream(other):
            copies.append(params[4].grad.clone())
        module.synchronize(gpu)
        return norm, copies

    plain, paged = Run(gpu), Run(gpu, GRADIENTS_IN_RAM)
    assert_identical(paged.iterate(clip_on_another_stream, 3), plain.iterate(clip_on_another_stream, 3))
