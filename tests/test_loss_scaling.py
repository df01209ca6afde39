"""fp16 parameters with masters under `GradScaler`, against masters that are kept by hand."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload
from offloadctl.tensors.shards import local
from tests.children import MiB, cap_data, run_child
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, assert_identical, mlp, mlp_loss

MASTERS = {"master_weights": True}
STEPS, OVERFLOWING_STEP = 5, 2


class Undivided(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def mixed_model(device="cpu"):
    model = mlp(device, torch.float16)
    model[4].gain = nn.Parameter(torch.ones((), device=device))
    return model


def backward(model, scaler, step):
    """Unscaled, most of these gradients are below the range of fp16."""
    weight = torch.inf if step == OVERFLOWING_STEP else 1e-6
    for micro_batch in range(2):
        scaler.scale(mlp_loss(model, 2 * step + micro_batch) * model[4].gain * weight).backward()


def new_scaler(device):
    # No power of two, so that dividing and multiplying by the reciprocal differ.
    return torch.amp.GradScaler(device.type, init_scale=3e8, growth_interval=2)


def finish(opt, params, scaler, clips):
    norm = None
    if clips:
        scaler.unscale_(opt)
        norm = nn.utils.clip_grad_norm_(params, 1e-7, foreach=True).item()
    scaler.step(opt)
    scaler.update()
    return repr(norm), scaler.get_scale()


def by_hand(make, device, clips):
    model, scaler, history = mixed_model(device), new_scaler(device), []
    masters = [param.detach().float().clone().requires_grad_() for param in model.parameters()]
    opt = make(masters)
    for step in range(STEPS):
        backward(model, scaler, step)
        for master, param in zip(masters, model.parameters(), strict=True):
            master.grad, param.grad = param.grad.float(), None
        history.append(finish(opt, masters, scaler, clips))
        for master, param in zip(masters, model.parameters(), strict=True):
            param.detach().copy_(master)
    return list(model.parameters()), [master.detach() for master in masters], history


def wrapped(make, device, clips, policy, pages=False, set_to_none=True):
    model, scaler, history = mixed_model(device), new_scaler(device), []
    params = list(model.parameters())
    opt = AdaptiveOffload(make(params), policy | MASTERS, model if pages else None)
    for step in range(STEPS):
        backward(model, scaler, step)
        assert [param.grad.dtype for param in params] == [param.dtype for param in params]
        history.append(finish(opt, params, scaler, clips))
        model.zero_grad(set_to_none)
    assert opt.stats().steps == STEPS - 1
    return params, [opt.state[param].get("master_weight", param.detach()) for param in params], history


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize(
    "make", [optim.AdamW, partial(optim.SGD, lr=1e4, momentum=0.9), optim.Adafactor, Undivided]
)
def test_results_are_those_of_masters_kept_by_hand(make, clips, device):
    expected = by_hand(make, device, clips)
    for setup in [(ADAPTIVE,), (ON_DISK,), (HALF_ON_DISK, True), (ON_DISK, True, False)]:
        assert_identical(wrapped(make, device, clips, *setup), expected, str(setup))


@pytest.mark.parametrize("clips", [False, True])
def test_the_native_kernel_is_independent_of_placement(clips, device):
    on_cpu = {"update_on": "cpu"}
    resident = wrapped(optim.AdamW, device, clips, ADAPTIVE | on_cpu)
    assert_identical(wrapped(optim.AdamW, device, clips, ON_DISK | on_cpu, pages=True), resident)
    for actual, expected in zip(resident[1], by_hand(optim.AdamW, device, clips)[1], strict=True):
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_gradient_below_the_range_of_fp16_is_not_lost(sparse):
    table = nn.Embedding.from_pretrained(torch.zeros(3, 4).half(), freeze=False, sparse=sparse)
    opt = AdaptiveOffload(optim.SGD(table.parameters(), lr=2.0**30), MASTERS)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    scaler.scale(table(torch.tensor([1])).float().sum() * 2.0**-30).backward()
    scaler.step(opt)
    assert table.weight.tolist() == [[0] * 4, [-1] * 4, [0] * 4]


def test_without_masters_the_scaler_refuses_as_it_does_unwrapped():
    model, scaler = mixed_model(), torch.amp.GradScaler("cpu")
    opt = AdaptiveOffload(optim.AdamW(model.parameters()))
    backward(model, scaler, 0)
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        scaler.step(opt)


def test_div_scale_leaves_a_widened_gradient_alone():
    param, scaler = nn.Parameter(torch.zeros(4).half()), torch.amp.GradScaler("cpu", init_scale=8.0)
    opt = AdaptiveOffload(optim.SGD([param], lr=1), MASTERS)
    scaler.scale(param.float().sum()).backward()
    scaler.step(opt, div_scale=4)
    assert (param.tolist(), param.grad.tolist()) == ([-0.25] * 4, [1] * 4)


def train_under_a_limit(policy):
    """The gradients take 128 MiB in fp16, and more than the limit once they are widened."""
    model = nn.ParameterList(torch.zeros(MiB, dtype=torch.float16) for _ in range(64))
    warm_up = nn.Parameter(torch.ones(MiB))
    warm_up.sum().backward()
    optim.SGD([warm_up]).step()
    cap_data(100 * MiB)
    opt, scaler = (
        AdaptiveOffload(optim.SGD(model, lr=1), policy | MASTERS, model),
        torch.amp.GradScaler("cpu", 8.0),
    )
    for _ in range(3):
        for param in model:
            scaler.scale(param.sum().float()).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    return [param[-1].item() for param in model]


@pytest.mark.parametrize("policy", [ADAPTIVE, ON_DISK], ids=["adaptive", "fixed"])
def test_widened_gradients_stay_within_a_limit(policy):
    assert run_child(train_under_a_limit, policy=policy) == [-3] * 64


def train_distributed(rendezvous):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=0, world_size=1)
    mesh, results = torch.distributed.init_device_mesh("cpu", (1,)), []
    engines = (
        partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True),
        partial(fully_shard, mesh=mesh),
    )
    for engine in engines:
        layer, scaler = nn.Linear(4, 1, bias=False).half(), torch.amp.GradScaler("cpu", init_scale=2.0**24)
        nn.init.zeros_(layer.weight)
        model = engine(layer)
        opt = AdaptiveOffload(optim.SGD(model.parameters(), lr=2.0**30), ON_DISK | MASTERS)
        for set_to_none in (True, False, True):
            scaler.scale(model(torch.ones(4).half()).float().sum() * 2.0**-30).backward()
            scaler.step(opt)
            scaler.update()
            opt.zero_grad(set_to_none)
        results.append(local(layer.weight)[0].tolist())
    torch.distributed.destroy_process_group()
    return results


def test_under_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert run_child(train_distributed, rendezvous=tmp_path / "rendezvous") == [[-3] * 4] * 2
