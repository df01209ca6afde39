"""Placement never changes results."""

import inspect
import random
from functools import partial

import pytest
import torch
from torch import nn, optim

from offloadctl.tiers import tiers
from offloadctl.update.fused_sgd import is_broken
from tests.long import long
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, Twins, mlp

SETTINGS = {
    optim.Adadelta: dict(lr=0.7, rho=0.8, eps=1e-5, weight_decay=0.01),
    optim.Adafactor: dict(lr=0.03, beta2_decay=-0.7, d=1.5, weight_decay=0.01),
    optim.Adagrad: dict(lr=0.03, lr_decay=0.01, initial_accumulator_value=0.1, weight_decay=0.01),
    optim.Adam: dict(lr=0.01, betas=(0.4, 0.95), eps=1e-6, weight_decay=0.01, amsgrad=True),
    optim.Adamax: dict(lr=0.01, betas=(0.8, 0.95), weight_decay=0.01, maximize=True),
    optim.AdamW: dict(lr=0.01, betas=(0.8, 0.95), weight_decay=0.1, maximize=True),
    optim.ASGD: dict(lr=0.03, lambd=1e-3, alpha=0.6, t0=1, weight_decay=0.01),
    optim.LBFGS: dict(lr=0.1, max_iter=2, history_size=3),
    optim.Muon: dict(lr=0.01, momentum=0.8, weight_decay=0.01, ns_steps=1),
    optim.NAdam: dict(lr=0.01, momentum_decay=0.01, weight_decay=0.01, decoupled_weight_decay=True),
    optim.RAdam: dict(lr=0.01, betas=(0.8, 0.9), weight_decay=0.01),
    optim.RMSprop: dict(lr=0.01, alpha=0.9, momentum=0.7, centered=True, weight_decay=0.01),
    optim.Rprop: dict(lr=0.02, etas=(0.4, 1.3), step_sizes=(1e-4, 10)),
    optim.SGD: dict(lr=0.03, momentum=0.8, nesterov=True, weight_decay=0.01),
    optim.SparseAdam: dict(lr=0.01, betas=(0.8, 0.95), eps=1e-6),
}
VARIANTS = [
    pytest.param(cls, {form: True} if form else {}, id=f"{cls.__name__}-{form or 'default'}")
    for cls in SETTINGS
    for form in (None, "foreach", "fused")
    if form is None or form in inspect.signature(cls).parameters
]


class Weights(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)


def pull_to_noise(model, seed, sparse=False):
    generator, loss = torch.Generator().manual_seed(seed), 0
    for weight in model.weights:
        if sparse:
            rows = torch.randint(len(weight), (len(weight),), generator=generator).to(weight.device)
            weight = nn.functional.embedding(rows, weight, sparse=True)
        noise = torch.randn(weight.shape[-1], generator=generator).to(weight.device)
        loss = loss + (weight.float() - noise).square().sum() / 8
    return loss


def random_policy(rng, tiers):
    shares = [rng.random() * rng.choice((0, 1, 1)) for _ in tiers]
    if not any(shares):
        return ADAPTIVE
    return {"placement": {tier: share / sum(shares) for tier, share in zip(tiers, shares, strict=True)}}


def run_with_random_moves(cls, form, dtype, device, shapes, seed):
    if cls in (optim.Muon, optim.SparseAdam):
        shapes = [shape for shape in shapes if len(shape) == 2]
    if cls is optim.SGD and "fused" in form and "cuda" not in str(device) and is_broken(dtype):
        if device == "cpu":
            pytest.skip("this torch's kernel is broken, so wrapping is refused")
        # The simulated device runs the CPU's kernel. Tensors this small take its scalar loop, which works.
        shapes = [(7,), (2, 3), (1,), (5,)]
    rng, tiers = random.Random(seed), ("cpu", "nvme") if device == "cpu" else ("gpu", "cpu", "nvme")
    twins = Twins(
        partial(cls, **SETTINGS[cls], **form),
        rng.choice((ON_DISK, HALF_ON_DISK, ADAPTIVE)),
        Weights(shapes).to(device, dtype),
        partial(pull_to_noise, sparse=cls is optim.SparseAdam),
    )
    policies = [ON_DISK, *(random_policy(rng, tiers) for _ in range(5))]
    rng.shuffle(policies)
    with twins.opt as opt:
        twins.step()
        for policy in policies:
            opt.set_policy(policy)
            twins.step()
            if policy is ON_DISK:
                assert opt.stats().bytes["nvme"] == sum(opt.stats().bytes.values()) > 0
        twins.assert_identical()


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


def test_every_optimizer_in_torch_is_covered():
    classes = {
        cls for cls in vars(optim).values() if isinstance(cls, type) and issubclass(cls, optim.Optimizer)
    }
    assert classes - {optim.Optimizer} == set(SETTINGS)


@pytest.mark.parametrize("threads", [1, 3, pytest.param(7, marks=long)], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("cls", "form"), VARIANTS)
def test_identical_on_the_cpu(cls, form, dtype, threads, monkeypatch, request):
    # Slices long enough that torch splits them among threads, at other points than the whole tensor.
    monkeypatch.setattr(tiers, "SMALLEST_EXTENT_BYTES", 512 * 1024)
    shapes = [(61, 4999), (17, 33), (1031,), (1,), (3, 5, 7)]
    run_with_random_moves(cls, form, dtype, "cpu", shapes, request.node.name)


# With more threads, the simulated device rounds 16 bits by an element's position, which CUDA does not.
@pytest.mark.parametrize("threads", [1], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("cls", "form"), VARIANTS)
def test_identical_on_a_gpu(cls, form, dtype, threads, gpu, request):
    if gpu.type == "cuda" and cls is optim.Adagrad and "fused" in form and torch.__version__ < "2.13":
        pytest.skip("this torch has no fused Adagrad for CUDA")
    run_with_random_moves(cls, form, dtype, gpu, [(61, 1699), (17, 33), (1031,), (1,)], request.node.name)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.complex64])
def test_other_dtypes(dtype):
    model = Weights([(61, 999), (7,)])
    for weight in model.weights:
        weight.data = weight.data.to(dtype)
    twins = Twins(
        partial(optim.Adam, eps=1e-3), ON_DISK, model, lambda m, _: sum(w.abs().sum() for w in m.weights)
    )
    twins.step(3).assert_identical()


@pytest.mark.parametrize("engine", ["auto", "threads", "aiofiles"])
def test_every_engine_and_striping(engine, swap_folder):
    nvme = {"engine": engine, "path": [swap_folder / "a", swap_folder / "b"]}
    twins = Twins(policy={**ON_DISK, "nvme": nvme}, model=mlp()).step(3)
    assert twins.opt.stats().engine in (("io_uring", "threads") if engine == "auto" else (engine,))
    twins.assert_identical()
