"""Which ranks' parts of a folder make up its checkpoint.

Note [Atomic over all ranks]
    Each rank saves to a subfolder of its own, and keeps its part of the last complete save as the previous
    one. A save is complete once every rank has a part of it, and only then is what came before retired.
    So a complete save is always there, and no rank waits for another. Ranks that act jointly ask each
    other what they have, so for them that also holds with a disk for each node.
"""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from offloadctl.checkpoint import job
from offloadctl.checkpoint.manifest import Manifest, Stamp
from offloadctl.checkpoint.publishing import retire, sync_folder
from offloadctl.checkpoint.reading import MANIFEST, PREVIOUS, read_manifest, read_stamp
from offloadctl.errors import CheckpointError

_logger = logging.getLogger("offloadctl")
_saved_to: set[Path] = set()
"""By this process, without waiting for the other ranks."""


@dataclass(frozen=True)
class Part:
    folder: Path
    name: str
    id: str
    stamp: Stamp = field(compare=False)

    def belongs_with(self, other: "Part") -> bool:
        ours, theirs = self.stamp, other.stamp
        if ours.is_joint or theirs.is_joint:
            return ours.job == theirs.job
        may_share_a_job = ours.job == theirs.job or None in (ours.job, theirs.job)
        return may_share_a_job and (ours.version, ours.steps) == (theirs.version, theirs.steps)

    def read(self) -> Manifest:
        if (manifest := read_manifest(self.folder, self.name)).id != self.id:
            raise CheckpointError("A save has just replaced it.")
        return manifest


@dataclass
class _Saves:
    """What the jobs of one size have left."""

    size: int
    by_rank: dict[int, list[Part]] = field(default_factory=dict)
    """The latest first."""

    @property
    def latest(self) -> list[Part]:
        return [parts[0] for _, parts in sorted(self.by_rank.items())]

    def parts_with(self, other: Part) -> list[Part]:
        matches = (filter(other.belongs_with, parts) for _, parts in sorted(self.by_rank.items()))
        return [part for each in matches if (part := next(each, None))]

    def last_complete(self) -> list[Part] | None:
        saves = map(self.parts_with, self.by_rank.get(0, []))
        return next((parts for parts in saves if len(parts) == self.size), None)

    def describe(self) -> str:
        parts = ", ".join(f"{part.folder.name} after step {part.stamp.steps}" for part in self.latest[:4])
        return parts + ", …" * (len(self.by_rank) > 4)


def _parts_in(folder: Path) -> list[Part]:
    parts = []
    for name in (MANIFEST, PREVIOUS):
        try:
            stamp = read_stamp(folder, name)
        except CheckpointError as error:
            if (folder / name).exists():
                raise CheckpointError(f"{error} The file is {folder / name}.") from None
        else:
            parts.append(Part(folder, name, stamp.id, stamp))
    return parts


def _survey(folder: Path, skips_damaged: bool) -> list[_Saves]:
    """The latest first."""
    places = {folder: (0, 1)}
    for path in folder.glob("rank-*-of-*"):
        if (match := re.fullmatch(r"rank-(\d+)-of-(\d+)", path.name)) and int(match[1]) < int(match[2]) > 1:
            places[path] = int(match[1]), int(match[2])
    found: dict[int, _Saves] = {}
    for path, (rank, size) in places.items():
        with suppress(*[CheckpointError, OSError] * skips_damaged):
            if parts := _parts_in(path):
                found.setdefault(size, _Saves(size)).by_rank[rank] = parts
    return sorted(found.values(), key=lambda saves: -max(part.stamp.microseconds for part in saves.latest))


def own_folder(folder: Path) -> Path:
    return folder / f"rank-{job.rank()}-of-{job.size()}" if job.size() > 1 else folder


def held_by_all(folder: Path) -> Part | None:
    """Collective. This rank's part of the latest save of which every rank has its own."""
    own = []
    with suppress(CheckpointError, OSError):
        own = _parts_in(own_folder(folder))
    for theirs in job.gathered(own):
        own = [part for part in own if any(map(part.belongs_with, theirs))]
    return next(iter(own), None)


def begin_save(folder: Path, is_joint: bool) -> str | None:
    """The id of the part that this rank must keep. See Note [Atomic over all ranks]."""
    if job.size() == 1:
        return None
    if is_joint:
        return part.id if (part := held_by_all(folder)) else None
    _saved_to.add(folder.resolve())
    complete = (saves.last_complete() for saves in _survey(folder, True) if saves.size == job.size())
    return next((parts[job.rank()].id for parts in complete if parts), None)


def end_save(folder: Path, is_joint: bool) -> None:
    """If all ranks have saved, retire what came before. Whatever stays is left to the next save."""
    with suppress(OSError, CheckpointError):
        found = _survey(folder, True)
        own = next((saves for saves in found if saves.size == job.size()), None)
        if own is None or not (is_joint or own.last_complete() == own.latest):
            return
        # Ranks that act jointly all get here. Of others, perhaps only the last does.
        for_own = [own.by_rank.get(job.rank(), [])] if is_joint else own.by_rank.values()
        older = [part for parts in for_own for part in parts[1:]]
        others = [parts for saves in found if saves is not own for parts in saves.by_rank.values()]
        replaced = [part for parts in others for part in parts if not part.folder.is_symlink()]
        for part in own.latest if (older or replaced) and not is_joint else ():
            sync_folder(part.folder)
        for part in (*older, *replaced):
            with suppress(OSError):
                retire(part.folder, part.name, part.id)
                if part in replaced and part.folder != folder:
                    part.folder.rmdir()


@dataclass(frozen=True)
class Choice:
    parts: list[Part]
    """Of one save."""
    own: Part | None
    """This rank's, if the job that saved had as many ranks as this one."""
    passed_over: str | None = field(default=None, compare=False)

    def require_unanimous(self) -> None:
        """Collective."""
        for rank, theirs in enumerate(job.gathered(self.parts[0])):
            if not theirs.belongs_with(self.parts[0]):
                raise CheckpointError(
                    f"This rank found a save after step {self.parts[0].stamp.steps}, and rank {rank} another "
                    f"after step {theirs.stamp.steps}. Their folders differ, or a save has just replaced it."
                )

    def warn(self, folder: Path) -> None:
        if self.passed_over:
            _logger.warning(
                "The latest save in %s did not end on all ranks (%s), so the one after step %d is used.",
                *(folder, self.passed_over, self.parts[0].stamp.steps),
            )


def choose(folder: Path, held: Part | None) -> Choice:
    """The latest complete save. `held` is from `held_by_all`, if the ranks act jointly."""
    if not (found := _survey(folder, skips_damaged=False)):
        raise CheckpointError(f"{MANIFEST} is missing.")
    newest, latest = found[0], found[0].latest
    # Ranks that do not act jointly may have saved to disks of their own, beside an old copy.
    for saves in found if latest[0].stamp.is_joint else found[:1]:
        parts = saves.last_complete()
        # After this process's own save the others may be busy with theirs, and would then choose that.
        if parts and (parts == latest or folder.resolve() not in _saved_to):
            own = parts[job.rank()] if saves.size == job.size() else None
            return Choice(parts, own, None if parts == latest else newest.describe())
    # The other ranks' parts may be on disks that this one does not see.
    own_parts = newest.by_rank.get(job.rank(), []) if newest.size == job.size() else []
    if held is not None and held in own_parts:
        parts = newest.parts_with(held)
        return Choice(parts, held, None if parts == latest else newest.describe())
    if own_parts and all(map(latest[0].belongs_with, latest)):
        return Choice(latest, own_parts[0])
    raise CheckpointError(
        f"It has no complete save of its {newest.size} ranks, only {newest.describe()}. A save was "
        "interrupted, or has not ended yet. If every rank holds the same state, as under DDP, load one of "
        "those subfolders."
    )
