"""Sensors for a machine whose memory holds nothing but offloadctl's bytes and a neighbour's."""

from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

from offloadctl.memory import headroom
from offloadctl.policy.readings import Reading
from offloadctl.sensors import disk
from offloadctl.tiers.tiers import HOST
from offloadctl.units import GiB, MiB

LIMIT_BYTES = 32 * MiB
_ROOM_BYTES = int(LIMIT_BYTES * 0.9)


class Machine(ExitStack):
    """Stands in for every sensor while it is entered."""

    def __init__(self):
        super().__init__()
        self._neighbour_bytes = Counter()
        self._count_held = lambda device: 0
        machine = self

        class Sensor:
            unified = False

            def __init__(self, device=HOST):
                self._device = device

            def read(self):
                used_bytes = machine._count_held(self._device) + machine._neighbour_bytes[self._device]
                return [Reading("simulated memory", LIMIT_BYTES, used_bytes)]

            def capacity_bytes(self):
                return LIMIT_BYTES

        class GpuSensor(Sensor):
            others_bytes = outside_allocator_bytes = close = staticmethod(lambda: 0)

        self.enter_context(patch.object(headroom, "HostSensor", Sensor))
        self.enter_context(patch.object(headroom, "GpuSensor", GpuSensor))
        self.enter_context(patch.object(disk, "free_bytes", lambda _: GiB))

    def fit(self, opt, model):
        store = opt._session.store
        self._count_held, self._devices = store.ledger.held_bytes, store.headroom.devices
        self._ring_bytes = store.tiers.geometry.ring_bytes
        self._state_bytes = 16 * sum(param.numel() for param in model.parameters())

    def leave_room(self, device, nbytes):
        """Beyond the reserve, for all that offloadctl holds."""
        self._neighbour_bytes[device] = _ROOM_BYTES - nbytes

    def shift_pressure(self, rng):
        for device in self._devices:
            spare_bytes = rng.choice(
                (-2 * MiB, 0, 0, self._ring_bytes(device), self._ring_bytes(device), 8 * MiB)
            )
            self.leave_room(device, spare_bytes + rng.randrange(2 * self._state_bytes))

    def relax(self):
        self._neighbour_bytes.clear()
