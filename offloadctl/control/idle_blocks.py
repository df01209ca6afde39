"""Decides how long the empty blocks that held activations are kept for the next ones."""

from offloadctl.control.planner import Plan
from offloadctl.policy.placement import PLACED, TIERS
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.block_pool import BlockPool
from offloadctl.transfer.store import Store

# Pinning takes longer than both copies, so RAM waits this long for the next long batch.
_IDLE_ITERATIONS = 64


class IdleBlocks:
    """Frees the idle blocks of a `BlockPool` when their room is needed. Its methods need `Store.lock`."""

    def __init__(self, store: Store, pool: BlockPool) -> None:
        self._store = store
        self._pool = pool

    @property
    def ram_bytes(self) -> int:
        return self._pool.idle_bytes("cpu")

    def give_up_ram(self, nbytes: int) -> bool:
        """Free the idle blocks in RAM, unless these bytes fit beside them. Returns whether it freed them."""
        if is_due := self.ram_bytes > 0 and self._store.headroom.read(HOST).spare_bytes < nbytes:
            self._pool.free("cpu")
        return is_due

    def make_way(self, ram_bytes: int) -> None:
        """Free what is in the way of moves that may take this much RAM, and any amount of the disk."""
        self._pool.free("nvme")
        self.give_up_ram(ram_bytes)

    def make_way_for_sleep(self) -> None:
        gpus = set(self._store.headroom.devices) - {HOST}
        self.make_way(sum(self._store.ledger.held_bytes(gpu, PLACED) for gpu in gpus))

    def end_iteration(self, plan: Plan) -> None:
        self._pool.free("nvme", idle_for=1)
        # Where RAM is short, it does more good holding state.
        self._pool.free("cpu", idle_for=1 if plan.disk_bytes else _IDLE_ITERATIONS)
        self._pool.end_iteration()

    def close(self) -> None:
        for tier in TIERS:
            self._pool.free(tier)
