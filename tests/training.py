"""A wrapped and an unwrapped run, side by side."""

import copy

import torch
from torch import nn

from offloadctl import AdaptiveOffload
from offloadctl.tensors import saved

ON_DISK = {"placement": {"nvme": 1.0}}
HALF_ON_DISK = {"placement": {"cpu": 0.5, "nvme": 0.5}}
ADAPTIVE = {"placement": "adaptive"}


def mlp(device="cpu", dtype=torch.float32):
    """Its largest weight spans several extents and ends within one. The others are small or odd."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(33, 301), nn.Tanh(), nn.Linear(301, 257), nn.Tanh(), nn.Linear(257, 5)).to(
        device, dtype
    )


def mlp_loss(model, seed):
    weight = next(model.parameters())
    inputs = torch.randn(4, 33, generator=torch.Generator().manual_seed(seed))
    return model(inputs.to(weight.device, weight.dtype)).float().square().mean()


def bits(tensor):
    dense = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    return dense.cpu().contiguous().reshape(-1).view(torch.uint8)


def assert_identical(actual, expected, where="value"):
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape, actual.device) == (
            expected.dtype,
            expected.shape,
            expected.device,
        ), where
        assert torch.equal(bits(actual), bits(expected)), where
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_identical(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_identical(*pair, f"{where}[{index}]")
    else:
        assert actual == expected, where


class Twins:
    def __init__(self, make=torch.optim.AdamW, policy=ON_DISK, model=None, loss=mlp_loss, pages=False):
        self.plain_model = mlp() if model is None else model
        self.model = copy.deepcopy(self.plain_model)
        self.initial = [param.detach().cpu().clone() for param in self.model.parameters()]
        self.plain = make(self.plain_model.parameters())
        self.inner = make(self.model.parameters())
        self.opt = AdaptiveOffload(self.inner, policy, self.model if pages else None)
        self.loss = loss
        self.steps = 0

    @property
    def runs(self):
        return (self.plain_model, self.plain), (self.model, self.opt)

    def step(self, count=1):
        for _ in range(count):
            self.steps += 1
            for model, opt in self.runs:

                def closure(model=model, opt=opt):
                    opt.zero_grad()
                    loss = self.loss(model, self.steps)
                    loss.backward()
                    return loss

                opt.step(closure)
        return self

    def assert_identical(self):
        weights = list(self.model.parameters())
        assert_identical(weights, list(self.plain_model.parameters()), "weights")
        assert any(not torch.equal(new.cpu(), old) for new, old in zip(weights, self.initial, strict=False))
        actual, expected = self.opt.state_dict(), self.plain.state_dict()
        for state_dict in (actual, expected):
            state_dict["state"] = dict(sorted(state_dict["state"].items()))
        assert_identical(actual, expected, "state_dict")


ACTIVATIONS_TOO = ON_DISK | {"offload": ["optimizer", "activations"]}


def move_small_activations_too():
    """For the rest of a child process, whose model is too small to have any that are worth moving."""
    saved._LEAST_BYTES = 0
