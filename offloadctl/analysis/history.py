"""Folds a log's records into runs. Totals are exact, and detail is thinned so that memory stays bounded."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from offloadctl.analysis.log_file import Record
from offloadctl.policy.placement import TIERS, Tier

PHASES = {
    "program": "forward, backward and the rest",
    "computing": "computing the update",
    "waiting": "waiting for the disk",
    "moving": "moving between tiers",
    "planning": "planning",
}
# About a picture's width in points. Many ranks get fewer each.
_MOST_SAMPLES, _MOST_SAMPLES_IN_ALL, _FEWEST_SAMPLES = 512, 32_768, 4
_MOST_EPISODES = 256
# A program may catch the error and try again at every step.
_MOST_REFUSALS = 16
_EPISODE_GAP_STEPS = 2
_DEVICE_NAME = re.compile(r" \(\w+:\d+\)")


class Headroom(NamedTuple):
    free_bytes: int
    reserve_bytes: int
    limit_bytes: int
    source: str

    @property
    def spare_bytes(self) -> int:
        return self.free_bytes - self.reserve_bytes


@dataclass(slots=True)
class Sample:
    """Some records together: their least headroom, their most offloaded placement, and all their time."""

    bytes: dict[Tier, int] = field(default_factory=dict)
    offload_fraction: float = 0.0
    headroom: dict[Tier, Headroom] = field(default_factory=dict)
    other_bytes: dict[Tier, int] = field(default_factory=dict)
    """The most that the process used of a tier besides the managed bytes."""
    activation_bytes: Counter[Tier] = field(default_factory=Counter)
    """The most that each tier held of offloaded activations."""
    seconds: dict[str, float] = field(default_factory=dict)
    timed_steps: int = 0

    @classmethod
    def of(cls, record: Record) -> "Sample":
        sample = cls({tier: record.bytes.get(tier, 0) for tier in TIERS}, record.offload_fraction)
        for device, limit in record.limits.items():
            least = limit.least_free_bytes
            free_bytes = limit.limit_bytes - limit.used_bytes if least is None else least
            room = Headroom(free_bytes, limit.reserve_bytes, limit.limit_bytes, limit.source)
            tier: Tier = "cpu" if device == "cpu" else "gpu"
            sample._note(tier, room)
            sample.other_bytes[tier] = sample.other_bytes.get(tier, -sample.bytes[tier]) + limit.used_bytes
        if record.event == "step":  # Any other has the activations of the step before its own.
            sample.activation_bytes = +Counter(record.activation_bytes)
        if record.event == "step" and record.step_phases:
            between = record.between_steps
            sample.seconds = {name: record.step_phases.get(name, 0) + between.get(name, 0) for name in PHASES}
            sample.seconds["program"], sample.timed_steps = between.get("other", 0), 1
        return sample

    def _note(self, tier: Tier, room: Headroom) -> None:
        if tier not in self.headroom or room.spare_bytes < self.headroom[tier].spare_bytes:
            self.headroom[tier] = room

    def absorb(self, other: "Sample") -> None:
        if (other.offload_fraction, other.bytes["nvme"]) >= (
            self.offload_fraction,
            self.bytes.get("nvme", 0),
        ):
            self.bytes, self.offload_fraction = other.bytes, other.offload_fraction
        for tier, room in other.headroom.items():
            self._note(tier, room)
        for tier, nbytes in other.other_bytes.items():
            self.other_bytes[tier] = max(self.other_bytes.get(tier, 0), nbytes)
        self.activation_bytes |= other.activation_bytes
        for name, seconds in other.seconds.items():
            self.seconds[name] = self.seconds.get(name, 0) + seconds
        self.timed_steps += other.timed_steps


def _together(samples: Iterable[Sample]) -> Sample:
    total = Sample()
    for sample in samples:
        total.absorb(sample)
    return total


def _thinned(samples: dict[int, Sample], factor: int) -> dict[int, Sample]:
    thinned: defaultdict[int, Sample] = defaultdict(Sample)
    for index, sample in samples.items():
        thinned[index // factor].absorb(sample)
    return thinned


@dataclass(slots=True)
class Episode:
    """Moves between the same tiers for the same reason, in neighbouring steps."""

    first_step: int
    last_step: int
    source: Tier
    target: Tier
    bytes: int
    reason: str
    when: list[str]
    ranks: list[int]


class _Episodes:
    def __init__(self) -> None:
        self.kept: list[Episode] = []
        self.dropped = 0
        self._open: dict[tuple[Tier, Tier, str], Episode] = {}

    def add(self, new: Episode) -> None:
        old = self._open.get((new.source, new.target, new.reason))
        if old is not None and new.first_step <= old.last_step + _EPISODE_GAP_STEPS:
            old.last_step, old.bytes = max(old.last_step, new.last_step), old.bytes + new.bytes
            old.when = list(dict.fromkeys(old.when + new.when))
            old.ranks = sorted({*old.ranks, *new.ranks})
            return
        if len(self.kept) >= 2 * _MOST_EPISODES:
            self._drop_small_ones()
        self.kept.append(new)
        self._open[new.source, new.target, new.reason] = new

    def _drop_small_ones(self) -> None:
        """The latest stay whatever their size, for whoever follows the job."""
        older, latest = self.kept[: -_MOST_EPISODES // 8], self.kept[-_MOST_EPISODES // 8 :]
        self.dropped += len(older) - _MOST_EPISODES
        self.kept = largest(older, _MOST_EPISODES) + latest
        self._open = {(e.source, e.target, e.reason): e for e in latest}


def largest(episodes: Iterable[Episode], count: int) -> list[Episode]:
    """In order of time."""
    return sorted(sorted(episodes, key=lambda e: -e.bytes)[:count], key=lambda e: e.first_step)


@dataclass(frozen=True, slots=True)
class Refusal:
    """The errors with one message. The time and the steps are those of the latest."""

    message: str
    time: float
    steps: int
    """Those taken before it."""
    ranks: list[int]
    count: int = 1


def _merged(refusals: Iterable[Refusal]) -> list[Refusal]:
    """The latest messages, oldest first."""
    by_message: dict[str, Refusal] = {}
    for new in sorted(refusals, key=lambda refusal: refusal.time):
        if old := by_message.pop(new.message, None):
            new = replace(new, ranks=sorted({*old.ranks, *new.ranks}), count=old.count + new.count)
        by_message[new.message] = new
    return list(by_message.values())[-_MOST_REFUSALS:]


class Stream:
    """The records of one wrapped optimizer."""

    def __init__(self, first: Record) -> None:
        self.started = first.time - first.step_seconds if first.started is None else first.started
        self.first_step = first.step
        self.latest = first
        self.stride = 1
        """The steps in a sample: a power of two."""
        self.samples: dict[int, Sample] = {}
        self.episodes = _Episodes()
        self.moved_bytes = 0
        self.refusals: list[Refusal] = []
        self.error_count = 0
        self._timed: tuple[int, dict[str, float]] = (0, {})

    def add(self, record: Record, most_samples: int) -> None:
        self.latest, sample, index = record, Sample.of(record), (record.step - 1) // self.stride
        if sample.timed_steps:
            (step, counted), self._timed = self._timed, (record.step, sample.seconds.copy())
            if step == record.step:
                # An engine's calls of `step()` in one iteration each have a record, with the time so far.
                sample.seconds = {name: max(sample.seconds[name] - counted[name], 0) for name in PHASES}
                sample.timed_steps = 0
        if index in self.samples:
            self.samples[index].absorb(sample)
        else:
            self.samples[index] = sample
        while len(self.samples) > most_samples:
            self.samples, self.stride = _thinned(self.samples, 2), self.stride * 2
        for move in record.moves:
            self.moved_bytes += move.bytes
            what = move.source, move.target, move.bytes, move.reason
            self.episodes.add(Episode(record.step, record.step, *what, [move.when], [record.rank]))
        if record.event == "error":
            self.error_count += 1
            refusal = Refusal(record.decision, record.time, record.steps, [record.rank])
            self.refusals = _merged([*self.refusals, refusal])

    def total(self) -> Sample:
        return _together(self.samples.values())


@dataclass
class Run:
    """Streams that were alive at the same time: a job's ranks, or a program's optimizers."""

    streams: list[Stream]

    @property
    def started(self) -> float:
        return min(stream.started for stream in self.streams)

    @property
    def ended(self) -> float:
        return max(stream.latest.time for stream in self.streams)

    @property
    def steps(self) -> int:
        return max(stream.latest.steps for stream in self.streams)

    @property
    def ranks(self) -> list[int]:
        return sorted({stream.latest.rank for stream in self.streams})

    @property
    def stride(self) -> int:
        return max(stream.stride for stream in self.streams)

    @property
    def error_count(self) -> int:
        return sum(stream.error_count for stream in self.streams)

    def refusals(self) -> list[Refusal]:
        return _merged(refusal for stream in self.streams for refusal in stream.refusals)

    def total(self) -> Sample:
        return _together(stream.total() for stream in self.streams)

    def episodes(self) -> tuple[list[Episode], int]:
        """Those of all ranks together, and how many small ones were forgotten."""
        merged = _Episodes()
        of_streams = (episode for stream in self.streams for episode in stream.episodes.kept)
        for episode in sorted(of_streams, key=lambda episode: episode.first_step):
            # Each rank names its own GPU, and still has the same reason as the others.
            reason = _DEVICE_NAME.sub("", episode.reason) if len(self.streams) > 1 else episode.reason
            merged.add(replace(episode, reason=reason))
        return merged.kept, merged.dropped + max(stream.episodes.dropped for stream in self.streams)

    def timeline(self) -> dict[int, Sample]:
        """By first step. Bytes are the mean of the streams, and headroom is the least."""
        stride, columns = self.stride, defaultdict(list)
        for stream in self.streams:
            for index, sample in _thinned(stream.samples, stride // stream.stride).items():
                columns[index * stride + 1].append(sample)
        return {step: _mean(columns[step]) for step in sorted(columns)}


def _mean(samples: list[Sample]) -> Sample:
    mean, totals = _together(samples), [sum(sample.bytes.values()) for sample in samples]
    mean.bytes = {tier: sum(sample.bytes[tier] for sample in samples) // len(samples) for tier in TIERS}
    mean.activation_bytes = +Counter(
        {tier: sum(sample.activation_bytes[tier] for sample in samples) // len(samples) for tier in TIERS}
    )
    offloaded = sum(sample.offload_fraction * total for sample, total in zip(samples, totals, strict=True))
    mean.offload_fraction = offloaded / max(sum(totals), 1)
    return mean


class History:
    def __init__(self) -> None:
        self._streams: list[Stream] = []
        self._open: dict[tuple[str, int, float | None], Stream] = {}

    def add(self, record: Record) -> None:
        key = record.host, record.pid, record.started
        stream = self._open.get(key)
        if stream is not None and record.time <= stream.latest.time and record.steps <= stream.latest.steps:
            return  # Seen already, as when a rotated log and its copy are both read.
        if stream is None or record.steps < stream.latest.steps:
            stream = self._open[key] = Stream(record)
            self._streams.append(stream)
        share = _MOST_SAMPLES_IN_ALL // len(self._streams)
        stream.add(record, max(min(share, _MOST_SAMPLES), _FEWEST_SAMPLES))

    def runs(self) -> list[Run]:
        """Oldest first."""
        runs: list[Run] = []
        ended = -1.0
        for stream in sorted(self._streams, key=lambda stream: stream.started):
            if stream.started > ended:
                runs.append(Run([]))
            runs[-1].streams.append(stream)
            ended = max(ended, stream.latest.time)
        for run in runs:
            run.streams.sort(key=lambda stream: stream.latest.rank)
        return runs
