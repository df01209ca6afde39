"""A language model under an engine and a `cpu.limit`, on one rank. Each engine's scenarios call `train`."""

import torch
from torch import nn
from torch.nn import functional

from offloadctl import CapacityError
from tests.children import MiB
from tests.limits.processes import limit_above_warm, peak_bytes

VOCABULARY = 1 << 14


class TiedModel(nn.Module):
    """In fp32, 32 MiB of its 48 are the tied weight, and 16 tokens have a MiB of logits."""

    def __init__(self, width=512, vocabulary=VOCABULARY):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(16)))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return functional.cross_entropy(self.head(self.layers(self.embedding(tokens))).float(), tokens)


def train(start, room_bytes, lengths, width=512, **cpu):
    """Returns the iterations that ended, the refusal if any, and what was left under the limit at the peak.

    `start` takes a model and a policy, and returns a function that makes an iteration on tokens.
    """
    start(TiedModel(8, 64), {})(torch.arange(8))  # The engine's code is loaded by its first use.
    limit, done = limit_above_warm(room_bytes), 0
    try:
        iterate = start(TiedModel(width), {"cpu": {"limit": limit, **cpu}})
        for length in lengths:
            iterate(torch.arange(length) % VOCABULARY)
            done += 1
    except CapacityError as error:
        return done, str(error), limit - peak_bytes()
    return done, None, limit - peak_bytes()


SUDDEN_BATCH = {"room_bytes": 300 * MiB, "lengths": [16, 16, 2048], "width": 16}
"""Its logits take 128 MiB."""


def assert_refused_in_time(outcome, iterations):
    done, refusal, spare_bytes = outcome
    assert done == iterations
    assert "training needs at least" in refusal
    assert spare_bytes > 0
