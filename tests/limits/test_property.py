"""For any model, limit and growth of other memory, the peak stays under `cpu.limit`, refused or not.

OFFLOADCTL_LIMITS_SEED=17 runs that seed alone.
"""

import functools
import os
import random
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError, offloaded_init
from tests.children import MiB
from tests.limits.processes import ballast, peak_bytes, resident_bytes_when_warm
from tests.long import IS_LONG

DEFAULT_SEEDS = (0, 1, 2, 4, 7, 8, 9, 10, 11, 23, 93)
REPLAYED = os.environ.get("OFFLOADCTL_LIMITS_SEED")
SEEDS = [int(REPLAYED)] if REPLAYED else range(150) if IS_LONG else DEFAULT_SEEDS
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "SGD": functools.partial(torch.optim.SGD, lr=0.01),
    "SGD with momentum": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9),
}
# For the wrapper's own code and threads, which no placement can avoid.
START_BYTES = 24 * MiB


@dataclass(frozen=True)
class Case:
    vocabulary: int
    widths: tuple
    """From the embedding to the head, so the first and the last are equal."""
    is_tied: bool
    optimizer: str
    passes: int
    builds_offloaded: bool
    room_bytes: int
    """The limit, above what the process uses before there is a model."""
    growth: tuple
    """After each step, as a share of the reserve."""

    @property
    def embedding_bytes(self):
        return 4 * self.vocabulary * self.widths[0]

    def build(self):
        embedding = nn.Embedding(self.vocabulary, self.widths[0])
        layers = [part for sizes in pairwise(self.widths) for part in (nn.Linear(*sizes), nn.Tanh())]
        head = nn.Linear(self.widths[-1], 1 if self.is_tied else self.vocabulary, bias=False)
        if self.is_tied:
            head.weight = embedding.weight
        return nn.Sequential(embedding, *layers, head)


def random_case(seed):
    rng = random.Random(seed)
    width = rng.choice([256, 384, 512])
    widths = (width, *(rng.randrange(128, 1024) for _ in range(rng.randint(1, 12))), width)
    # The default reserve is 30 to 60 MiB under these limits.
    embedding_bytes = rng.randint(*rng.choice([(1, 30), (48, 80), (48, 80)])) * MiB
    is_tied, builds_offloaded = rng.random() < 0.7, rng.random() < 0.5
    layers = [4 * (inputs + 1) * outputs for inputs, outputs in pairwise(widths)]
    weight_bytes, largest_bytes = sum(layers) + embedding_bytes * (2 - is_tied), max(embedding_bytes, *layers)
    built_bytes = largest_bytes if builds_offloaded else weight_bytes
    # A pass needs the largest weight and its gradient, and a second gradient if the weight is tied.
    too_little = rng.uniform(1, 2) * largest_bytes
    nearly_enough = rng.uniform(3, 5) * largest_bytes + rng.uniform(0, 40) * MiB
    plenty = rng.uniform(3, 6) * weight_bytes + 40 * MiB
    [room_bytes] = rng.choices([too_little, nearly_enough, plenty], [1, 4, 1])
    return Case(
        vocabulary=embedding_bytes // (4 * width),
        widths=widths,
        is_tied=is_tied,
        optimizer=rng.choice(["AdamW", *OPTIMIZERS]),
        passes=rng.randint(1, 2),
        builds_offloaded=builds_offloaded,
        room_bytes=int(max(room_bytes, built_bytes)) + START_BYTES,
        growth=tuple(round(rng.triangular(0, 0.25, 0.25), 3) for _ in range(30 if IS_LONG else 12)),
    )


def train(case):
    limit = resident_bytes_when_warm() + case.room_bytes
    policy, other = {"cpu": {"limit": limit}}, []
    outcome = {"limit": limit, "refusal": None, "steps": 0, "paged_a_tied_weight": False, "crossed": None}

    @contextmanager
    def stage(name):
        try:
            yield
        finally:
            if not outcome["crossed"] and peak_bytes() > limit:
                outcome["crossed"] = f"{name}, after {outcome['steps']} steps"

    try:
        with stage("building"), offloaded_init(policy) if case.builds_offloaded else nullcontext():
            model = case.build()
        with stage("wrapping"):
            opt = AdaptiveOffload(OPTIMIZERS[case.optimizer](model.parameters()), policy, model=model)
        for share in case.growth:
            for _ in range(case.passes):
                with stage("a pass"):
                    model(torch.arange(8)).square().mean().backward()
            with stage("the step"):
                opt.step()
            opt.zero_grad()
            outcome["steps"] += 1
            outcome["paged_a_tied_weight"] |= case.is_tied and opt.stats().bytes["cpu"] < case.embedding_bytes
            with stage("the growth of other memory"):
                other.append(ballast(share * limit / 10))
    except CapacityError as error:
        outcome["refusal"] = str(error)
    return outcome | {"peak": peak_bytes()}


def assert_held(case, outcome):
    excess = (outcome["peak"] - outcome["limit"]) / MiB
    assert excess <= 0, f"{excess:.1f} MiB over the limit, first in {outcome['crossed']}\n{case}\n{outcome}"


@pytest.fixture(scope="module")
def outcome_of(run_forked):
    return functools.cache(lambda seed: run_forked(train, case=random_case(seed)))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_peak_stays_under_the_limit(outcome_of, seed):
    assert_held(random_case(seed), outcome_of(seed))


@pytest.mark.skipif(bool(REPLAYED), reason="one seed is replayed")
def test_the_seeds_reach_what_matters(outcome_of):
    """Refusing everything would keep every limit too."""
    runs = [outcome_of(seed) for seed in SEEDS]
    assert any(run["refusal"] and not run["steps"] for run in runs), "none is refused at once"
    assert any(run["refusal"] and run["steps"] for run in runs), "none grows until it is refused"
    assert any(not run["refusal"] for run in runs), "none finishes"
    assert any(run["paged_a_tied_weight"] for run in runs), "none pages a tied weight"


@pytest.mark.skipif(bool(REPLAYED), reason="one seed is replayed")
def test_the_default_reserve_covers_a_tied_weight_that_is_larger(run_forked):
    case = Case(
        vocabulary=40_000,
        widths=(512,) * 9,
        is_tied=True,
        optimizer="AdamW",
        passes=2,
        builds_offloaded=True,
        room_bytes=380 * MiB,
        growth=(0.25,) * 12,
    )
    outcome = run_forked(train, case=case)
    assert_held(case, outcome)
    assert case.embedding_bytes > outcome["limit"] / 10
    assert outcome["paged_a_tied_weight"]
    assert outcome["steps"] >= 2, outcome["refusal"]
