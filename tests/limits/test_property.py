"""For any model, limit and growth of other memory, the peak stays under `cpu.limit`, refused or not.

OFFLOADCTL_LIMITS_SEED=17 runs that seed alone. From 1000 on, a long batch comes at some step.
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
from offloadctl.units import GiB
from tests.children import MiB
from tests.limits.losses import LOSSES
from tests.limits.processes import ballast, limit_above_warm, peak_bytes
from tests.long import IS_LONG

FIRST_LONG_BATCH = 1000
DEFAULT_SEEDS = (0, 1, 2, 4, 7, 8, 9, 10, 11, 23, 93, 1000, 1001, 1002, 1004, 1011, 1032)
LONG_SEEDS = (*range(150), *range(FIRST_LONG_BATCH, FIRST_LONG_BATCH + 60))
REPLAYED = os.environ.get("OFFLOADCTL_LIMITS_SEED")
SEEDS = [int(REPLAYED)] if REPLAYED else LONG_SEEDS if IS_LONG else DEFAULT_SEEDS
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
    long_batch: tuple = (0, 8)
    """Its step, and its tokens. Other batches have 8."""
    loss: str = "squares"
    autocasts: bool = False

    @property
    def embedding_bytes(self):
        return 4 * self.vocabulary * self.widths[0]

    def build(self):
        embedding = nn.Embedding(self.vocabulary, self.widths[0])
        layers = [part for sizes in pairwise(self.widths) for part in (nn.Linear(*sizes), nn.Tanh())]
        head = nn.Linear(self.widths[-1], 1 if self.is_tied else self.vocabulary, bias=False)
        if self.is_tied:
            head.weight, head.out_features = embedding.weight, self.vocabulary
        return nn.Sequential(embedding, *layers, head)


def case_with_a_long_batch(rng):
    """Far from the limit the logits alone are too large, and near it only the loss's copies may be."""
    vocabulary, is_far = rng.randrange(8_000, 40_000), rng.random() < 0.2
    logit_bytes = rng.uniform(7, 9) * GiB if is_far else rng.uniform(40, 100) * MiB
    return Case(
        vocabulary=vocabulary,
        widths=(rng.choice([8, 32]),) * rng.randint(2, 4),
        is_tied=rng.random() < 0.5,
        optimizer=rng.choice(list(OPTIMIZERS)),
        passes=rng.randint(1, 2),
        builds_offloaded=False,
        room_bytes=3 * GiB if is_far else int(rng.uniform(0.5, 6) * logit_bytes) + 2 * START_BYTES,
        growth=(0,) * 4,
        long_batch=(rng.randrange(4), int(logit_bytes) // (4 * vocabulary)),
        loss=rng.choice(list(LOSSES)),
        autocasts=rng.random() < 0.3,
    )


def random_case(seed):
    rng = random.Random(seed)
    if seed >= FIRST_LONG_BATCH:
        return case_with_a_long_batch(rng)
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
    limit = limit_above_warm(case.room_bytes)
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
        for step, share in enumerate(case.growth):
            tokens = torch.arange(dict([case.long_batch]).get(step, 8)) % case.vocabulary
            for _ in range(case.passes):
                with stage("a pass"):
                    with torch.autocast("cpu", torch.bfloat16, enabled=case.autocasts):
                        loss = LOSSES[case.loss](model(tokens), tokens)
                    loss.backward()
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
    with_long_batches = [outcome_of(seed) for seed in SEEDS if seed >= FIRST_LONG_BATCH]
    assert {bool(run["refusal"]) for run in with_long_batches} == {False, True}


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
