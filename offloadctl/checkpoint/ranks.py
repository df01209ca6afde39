"""Which ranks' parts of a folder make up its checkpoint.

Note [Atomic over all ranks]
    Each rank saves to a subfolder of its own, and keeps its part of the last complete save as the previous
    one. A save is complete once every rank has a part of it, and only then is what came before retired.
    So a complete save is always there, and no rank waits for another. With a disk for each node, a rank
    learns what is complete from its peers: at once in a collective save, and else by its next save or load.
"""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path

from offloadctl.checkpoint import job, progress
from offloadctl.checkpoint.manifest import Manifest, Stamp
from offloadctl.checkpoint.publishing import retire, sync_folder
from offloadctl.checkpoint.reading import MANIFEST, PREVIOUS, read_manifest, read_stamp
from offloadctl.errors import CheckpointError

_logger = logging.getLogger("offloadctl")
_saved_to: set[Path] = set()
"""By this process, without waiting for the other ranks."""
_known_complete: dict[Path, str] = {}
"""By folder, the id of this rank's part of the last save that the others are known to have too."""


@dataclass(frozen=True)
class Part:
    folder: Path
    name: str
    id: str
    stamp: Stamp = field(compare=False)

    def belongs_with(self, other: "Part") -> bool:
        return self.stamp.belongs_with(other.stamp)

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


def _own_parts(folder: Path) -> list[Part]:
    with suppress(CheckpointError, OSError):
        return _parts_in(own_folder(folder))
    return []


def held_by_all(folder: Path, peers: job.Peers) -> Part | None:
    """This rank's part of the latest save of which every peer has its own. None without word from any."""
    own = _own_parts(folder)
    held = peers.gathered([part.stamp.as_plain() for part in own])
    for theirs in held.values():
        own = [part for part in own if any(part.stamp.belongs_with(Stamp(**stamp)) for stamp in theirs)]
    return own[0] if own and len(held) > 1 else None


def _retire(folder: Path, older: list[Part], of_other_sizes: list[_Saves]) -> None:
    """Whatever cannot be removed is left to the next save."""
    others = [part for saves in of_other_sizes for parts in saves.by_rank.values() for part in parts]
    replaced = [part for part in others if not part.folder.is_symlink()]
    for part in (*older, *replaced):
        with suppress(OSError, CheckpointError):
            retire(part.folder, part.name, part.id)
            if part in replaced and part.folder != folder:
                part.folder.rmdir()


def _part_to_keep(folder: Path) -> Part | None:
    """For a rank that saves without asking the others."""
    if not (own := _own_parts(folder)):
        return None
    found = _survey(folder, skips_damaged=True)
    seen = next((saves.last_complete() for saves in found if saves.size == job.size()), None)
    if seen and seen[job.rank()] == own[0]:
        return own[0]
    if progress.has_ended_everywhere(own[0].stamp):
        _known_complete[folder.resolve()] = own[0].id
        # This is what `end_save` could not see to, and it makes room for the coming save.
        _retire(folder, own[1:], list(dropwhile(lambda saves: saves.size != job.size(), found))[1:])
    complete = {_known_complete.get(folder.resolve()), seen[job.rank()].id if seen else None}
    likeliest = None if progress.was_saved_alone(own[0].stamp) else own[0]
    return next((part for part in own if part.id in complete), likeliest)


def begin_save(folder: Path, peers: job.Peers) -> str | None:
    """The id of the part that this rank must keep. See Note [Atomic over all ranks]."""
    if job.size() == 1:
        return None
    if not peers.are_all_here:
        _saved_to.add(folder.resolve())
    kept = held_by_all(folder, peers) if peers.are_all_here else _part_to_keep(folder)
    return kept.id if kept else None


def end_save(folder: Path, is_joint: bool) -> None:
    """If all ranks are seen to have saved, retire what came before."""
    with suppress(OSError, CheckpointError):
        found = _survey(folder, skips_damaged=True)
        own = next((saves for saves in found if saves.size == job.size()), None)
        if own is None or not (is_joint or own.last_complete() == own.latest):
            return
        # Ranks that act jointly all get here. Of others, perhaps only the last does.
        for_own = [own.by_rank.get(job.rank(), [])] if is_joint else own.by_rank.values()
        older = [part for parts in for_own for part in parts[1:]]
        others = [saves for saves in found if saves is not own]
        for part in own.latest if (older or others) and not is_joint else ():
            sync_folder(part.folder)
        _retire(folder, older, others)


def _are_one_save(ours: Stamp, theirs: Stamp) -> bool:
    # Single processes name no job, so only the contents tell two of their saves from copies of one.
    are_of_no_job = ours.job is None and theirs.job is None
    return ours.belongs_with(theirs) and not (are_of_no_job and ours.fingerprint != theirs.fingerprint)


@dataclass(frozen=True)
class Choice:
    parts: list[Part]
    """Of one save."""
    own: Part | None
    """This rank's, if the job that saved had as many ranks as this one."""
    passed_over: str | None = field(default=None, compare=False)

    def require_unanimous(self, folder: Path, peers: job.Peers) -> None:
        ours = self.parts[0].stamp
        chosen = peers.gathered(ours.as_plain())
        for rank, theirs in chosen.items():
            if not _are_one_save(ours, Stamp(**theirs)):
                raise CheckpointError(
                    f"This rank found a save after step {ours.steps}, and rank {rank} another after step "
                    f"{theirs['steps']}. Their folders differ, or a save has just replaced it. Load a save "
                    "that every node has."
                )
        if self.own and len(chosen) > 1:
            _known_complete[folder.resolve()] = self.own.id

    def warn(self, folder: Path) -> None:
        if self.passed_over:
            _logger.warning(
                "The latest save in %s did not end on all ranks (%s), so the one after step %d is used.",
                *(folder, self.passed_over, self.parts[0].stamp.steps),
            )


def choose(folder: Path, held: Part | None) -> Choice:
    """The latest complete save. `held` is from `held_by_all`."""
    if not (found := _survey(folder, skips_damaged=False)):
        raise CheckpointError(f"{MANIFEST} is missing.")
    newest, latest = found[0], found[0].latest
    own_parts = newest.by_rank.get(job.rank(), []) if newest.size == job.size() else []
    if held is not None and held in own_parts:
        seen = newest.parts_with(held)
        return Choice(seen, held, None if seen == latest else newest.describe())
    # Ranks that do not act jointly may have saved to disks of their own, beside an old copy.
    for saves in found if latest[0].stamp.is_joint else found[:1]:
        parts = saves.last_complete()
        # After this process's own save the others may be busy with theirs, and would then choose that.
        if parts and (parts == latest or folder.resolve() not in _saved_to):
            own = parts[job.rank()] if saves.size == job.size() else None
            return Choice(parts, own, None if parts == latest else newest.describe())
    # The other ranks' parts may be on disks that this one does not see. `require_unanimous` will tell.
    if own_parts and all(map(latest[0].belongs_with, latest)):
        return Choice(latest, own_parts[0])
    raise CheckpointError(
        f"It has no complete save of its {newest.size} ranks, only {newest.describe()}. A save was "
        "interrupted, or has not ended yet. If every rank holds the same state, as under DDP, load one of "
        "those subfolders."
    )
