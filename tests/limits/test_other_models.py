"""`cpu.limit` holds for convolutional, recurrent and attention layers, in evaluation and after unfreezing."""

from functools import partial

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, OffloadError, _native
from offloadctl.control.layer_outputs import output_bytes
from tests.children import MiB, status_bytes
from tests.limits.processes import ballast, limit_above_warm, peak_bytes


def wrap(model, limit, optimizer=torch.optim.AdamW):
    return AdaptiveOffload(optimizer(model.parameters()), {"cpu": {"limit": limit}}, model=model)


def iterate(opt, output):
    output.square().mean().backward()
    opt.step()
    opt.zero_grad()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(4, 12), (3, 5, 4)),
        (nn.Conv1d(4, 12, 3, padding=1), (4, 8)),
        (nn.Conv2d(4, 12, 3, stride=2, padding=1, groups=2), (3, 4, 8, 8)),
        (nn.ConvTranspose2d(4, 12, 2, stride=2), (3, 4, 8, 8)),
    ],
)
def test_an_output_is_predicted_from_the_input(layer, shape):
    assert output_bytes(layer, torch.ones(shape)) == layer(torch.ones(shape)).nbytes


def test_an_embeddings_output_is_predicted_from_the_indices():
    layer, indices = nn.Embedding(4, 12), torch.ones(3, 5, dtype=torch.int64)
    assert output_bytes(layer, indices) == layer(indices).nbytes


@pytest.mark.parametrize("layer", [nn.LazyLinear(4), nn.LazyConv1d(4, 1), nn.ReLU()])
def test_nothing_is_predicted_of_other_modules_in_training(layer):
    assert output_bytes(layer, torch.ones(2, 4, 4)) == 0


def evaluate_a_large_batch_of_images():
    limit = limit_above_warm(270 * MiB)
    convolutions = (nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1))
    model = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(1024, 8192))
    opt = wrap(model, limit)
    for _ in range(2):
        iterate(opt, model(torch.ones(2, 3, 32, 32)))
    assert opt.stats().offload_fraction == 0
    with torch.inference_mode():
        model(torch.ones(64, 3, 128, 128))
    return limit - peak_bytes()


class Polynomial(nn.Module):
    def forward(self, values):
        return (values * 2 + values.square() * values.sin()).sum()


def evaluate_a_function_of_a_large_input():
    limit = limit_above_warm(320 * MiB)
    opt = wrap(model := nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(14))), limit)
    for _ in range(2):
        iterate(opt, model(torch.ones(4, 1024)))
    assert opt.stats().offload_fraction == 0
    with torch.no_grad():
        Polynomial()(torch.ones(36 * MiB // 4))
    return limit - peak_bytes()


def train_on_a_longer_sequence():
    limit = limit_above_warm(260 * MiB)
    opt = wrap(model := nn.LSTM(512, 512, num_layers=4), limit)
    for length in (2, 2, 48):
        iterate(opt, model(torch.ones(length, 32, 512))[0])
    return limit - peak_bytes()


def attend_with_little_to_spare():
    """The scores take 32 MiB, and the first pass fits only because its operators are watched."""
    limit = limit_above_warm(165 * MiB)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 8, 512, batch_first=True), num_layers=3)
    opt, batch = wrap(model, limit), torch.randn(4, 512, 128)
    for _ in range(3):
        iterate(opt, model(batch))
    return limit - peak_bytes()


def unfreeze_between_steps():
    limit = limit_above_warm(230 * MiB)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
    model[:-1].requires_grad_(False)
    opt = wrap(model, limit, torch.optim.SGD)
    for step in range(3):
        model[:-1].requires_grad_(step == 2)
        iterate(opt, model(torch.ones(16, 1024)))
    return limit - peak_bytes()


@pytest.mark.parametrize(
    "job",
    [
        evaluate_a_large_batch_of_images,
        evaluate_a_function_of_a_large_input,
        train_on_a_longer_sequence,
        attend_with_little_to_spare,
        unfreeze_between_steps,
    ],
)
def test_the_job_runs_within_the_limit(run_forked, job):
    assert run_forked(job) > 0


def refusal_in_a_closure():
    limit = limit_above_warm(200 * MiB)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3)))
    opt, batch, others = wrap(model, limit, partial(torch.optim.LBFGS, max_iter=1)), torch.ones(4, 1024), []

    def closure():
        if opt.stats().steps:
            _native.trim_heap()
            others.append(ballast(limit - status_bytes("VmRSS") + 4 * MiB))
        opt.zero_grad()
        (loss := model(batch).square().sum()).backward()
        return loss

    opt.step(closure)
    with pytest.raises(OffloadError) as refusal:
        opt.step(closure)
    return str(refusal.value)


def test_a_refusal_in_an_undivided_step_does_not_ask_for_more_disk(run_forked):
    message = run_forked(refusal_in_a_closure)
    assert "must stay during a step that cannot be divided" in message
    assert "give nvme more space" not in message
