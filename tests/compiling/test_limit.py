"""Inductor's kernels, on a model whose weights alone exceed the limit."""

import hashlib
from pathlib import Path

import torch

from offloadctl import AdaptiveOffload, CapacityError, offloaded_init
from tests.children import MiB, run_child, status_bytes
from tests.compiling import blocks
from tests.compiling.blocks import Stack
from tests.limits.processes import peak_bytes
from tests.long import long
from tests.training import bits, mlp_loss

SHAPE = {"width": 256, "inner": 1024}
ROOM_BYTES = 90 * MiB


def train(model, opt):
    for seed in range(2):
        mlp_loss(model, seed).backward()
        opt.step()
        opt.zero_grad()
    digest = hashlib.sha256()
    for param in model.parameters():
        digest.update(bits(param).clone().numpy())
    return digest.hexdigest()


def limit_when_compiled():
    """Above what the compiler itself takes, which makes its graphs from a plain model of one block."""
    model = Stack(blocks=1, **SHAPE)
    blocks.in_place(model, fullgraph=True)
    train(model, torch.optim.AdamW(model.parameters()))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    return status_bytes("VmRSS") + ROOM_BYTES


def offloaded(limit):
    policy = {"cpu": {"limit": limit, "reserve": "24MiB"}}
    with offloaded_init(policy):
        model = Stack(blocks=48, **SHAPE)
    return model, AdaptiveOffload(torch.optim.AdamW(model.parameters()), policy, model)


def with_and_without():
    limit, outcomes = limit_when_compiled(), []
    torch.compiler.set_stance("fail_on_recompile")
    for is_offloaded in (True, False):
        if is_offloaded:
            model, opt = offloaded(limit)
        else:
            opt.close(discard=True)
            model = Stack(blocks=48, **SHAPE)
            opt = torch.optim.AdamW(model.parameters())
        assert sum(param.nbytes for param in model.parameters()) > ROOM_BYTES
        blocks.in_place(model, fullgraph=True)
        outcomes.append((train(model, opt), peak_bytes() - limit))
    return outcomes


@long
def test_compiled_blocks_train_within_the_limit_from_the_plain_runs_graphs():
    (digest, over_bytes), (plain_digest, plain_over_bytes) = run_child(with_and_without)
    assert digest == plain_digest
    assert over_bytes <= 0 < plain_over_bytes


def compiled_as_a_whole():
    model, opt = offloaded(limit := limit_when_compiled())
    try:
        train(torch.compile(model), opt)
    except CapacityError as error:
        return str(error), peak_bytes() - limit


@long
def test_a_model_that_is_compiled_as_a_whole_and_does_not_fit_is_told_what_to_do():
    message, over_bytes = run_child(compiled_as_a_whole)
    assert "block.compile()" in message
    assert over_bytes <= 0
