"""Keeps an engine's own set-up, which runs before there is a wrapper, within the policy's limit on RAM."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

from torch import nn

from offloadctl.control.refusals import code_bytes
from offloadctl.control.shortfall import raise_the_limit
from offloadctl.errors import CapacityError
from offloadctl.memory.headroom import Headroom
from offloadctl.memory.ledger import Ledger, in_use
from offloadctl.policy.schema import Policy
from offloadctl.tensors.allocations import Allocations
from offloadctl.tiers.tiers import HOST
from offloadctl.units import format_bytes
from offloadctl.update.inventory import bytes_by_device

# More than any set-up takes: a flat copy, masters, their gradients, state, and a step's temporaries.
_MOST_BYTES_PER_WEIGHT = 40


@contextmanager
def kept_within(policy: Policy, model: nn.Module | None, engine: str, remedy: str = "") -> Iterator[None]:
    """Refuse any operator in this block that would cross the limit, after trimming malloc's heap."""
    params = [] if model is None else list(model.parameters())
    weights = sum(vars(param).get("ds_numel", param.numel()) for param in params)

    def require_room(nbytes: int) -> None:
        if missing_bytes := ledger.missing_bytes(HOST, nbytes + code_bytes(headroom.latest[HOST])):
            gauge = headroom.latest[HOST]
            shards = (vars(param).get("ds_tensor", param) for param in params)
            held_bytes = bytes_by_device(shards, resident_only=True)[HOST]
            contents = {
                "parameters": held_bytes,
                f"{engine}'s tensors, data and libraries": gauge.binding.used_bytes - held_bytes,
            }
            raise CapacityError(
                f"cpu: {engine}'s set-up needs {format_bytes(nbytes)} more at once, but "
                f"{gauge.binding.source} allows {format_bytes(gauge.binding.limit_bytes)}, of which "
                f"{format_bytes(max(gauge.hard_bytes, 0))} is free. {in_use(contents)} To fit: "
                f"{raise_the_limit(gauge)} by at least {format_bytes(missing_bytes)} (a lower bound, since "
                f"what is yet to be allocated is not known){remedy and '; or '}{remedy}."
            )

    with closing(Headroom(policy)) as headroom:
        ledger = Ledger(headroom)
        is_near = headroom.has_own_ram_limit and (
            headroom.read(HOST).spare_bytes < _MOST_BYTES_PER_WEIGHT * weights
        )
        with Allocations(require_room) if is_near else nullcontext():
            yield
