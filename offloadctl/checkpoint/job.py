"""The ranks that take part in a save or a load, and how they tell each other things."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import distributed

from offloadctl.errors import CheckpointError
from offloadctl.tensors.aliases import has_process_group
from offloadctl.tensors.shards import is_sharded
from offloadctl.update.inventory import Inventory


def size() -> int:
    return distributed.get_world_size() if has_process_group() else 1


def rank() -> int:
    return distributed.get_rank() if size() > 1 else 0


def has_dtensors(inventory: Inventory) -> bool:
    """Only then must every rank call. Any other optimizer may be saved or loaded on some ranks alone."""
    return any(map(is_sharded, inventory.all_params()))


def no_answer(cause: object) -> CheckpointError:
    return CheckpointError(f"Another rank has ended, or does not answer: {cause}")


class Peers:
    """The ranks in one call, which must all use these methods in the same order. This class has no others."""

    are_all_here = False

    def gathered(self, value: Any) -> dict[int, Any]:
        """By rank. The value is of JSON's own kinds."""
        return {rank(): value}

    def _report_failure(self, cause: str) -> None:
        self.gathered(cause)

    @contextmanager
    def together(self) -> Iterator[None]:
        """The block raises on all if it does on one."""
        try:
            yield
        except Exception as error:
            with suppress(CheckpointError):
                self._report_failure(f"{type(error).__name__}: {error}")
            raise
        for other, failure in self.gathered("").items():
            if failure:
                raise CheckpointError(f"Rank {other} failed with {failure}")

    def require_same(self, found: str) -> None:
        """`found` describes what this rank is about to resume from, as in "checkpoint-10"."""
        for other, theirs in self.gathered(found).items():
            if theirs != found:
                raise CheckpointError(
                    f"The ranks would resume from different saves: this one found {found}, and rank {other} "
                    f"{theirs}. Name a save that every node has, or copy one to all."
                )


class _Collective(Peers):
    are_all_here = True

    def gathered(self, value: Any) -> dict[int, Any]:
        values: list[Any] = [None] * size()
        try:
            distributed.all_gather_object(values, value)
        except RuntimeError as error:
            raise no_answer(error) from error
        return dict(enumerate(values))


def all_ranks() -> Peers:
    """For a call that every rank is bound to make."""
    return _Collective() if size() > 1 else Peers()
