"""Trains through random pressure, policy changes, user accesses and disk faults, all drawn from one seed.

The user does what each error says: load a checkpoint, or else try again. The run must end with plain
torch's bits. A failure names its seed, which OFFLOADCTL_FAULT_SEED replays in test_simulation.py.
OFFLOADCTL_LONG_TESTS=1 runs many more.
"""

import copy
import gc
import io
import itertools
import random
import re
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload, CapacityError, StorageError
from offloadctl.control.watch import Watch
from offloadctl.policy.placement import PLACED
from offloadctl.tensors import saved
from offloadctl.tensors.registry import every_storage
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.pipeline import Transfer
from offloadctl.transfer.mover import bytes_in
from tests.faults.faulty_engine import FAULTS, FaultyEngine
from tests.faults.simulated_sensors import Machine
from tests.test_stand_ins import ByHand, backward
from tests.training import assert_identical

STEPS = 4
EVERY_KIND = ["optimizer", "gradients", "parameters", "activations"]
ERRORS_UNTIL_REPAIR = 4
"""After these the disks are healthy and memory is free, so that every run can be taken to its end."""
OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "fused amsgrad": partial(optim.Adam, amsgrad=True, fused=True),
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9),
    "Adagrad": optim.Adagrad,
    "Adafactor": optim.Adafactor,
    "LBFGS": partial(optim.LBFGS, lr=0.1, max_iter=2, history_size=1),
}
ELEMENTWISE = ["AdamW", "fused amsgrad", "SGD", "Adagrad"]


def small_model(device="cpu", dtype=torch.float32):
    """Its first weight spans two extents, and ends within the second."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(33, 601, bias=False), nn.Tanh(), nn.Linear(601, 7)).to(device, dtype)


def asks_for_a_checkpoint(error):
    return bool(re.search("[Ll]oad a checkpoint", str(error)))


def assert_ledger_is_right(session):
    """Against a count of the memory that the managed storages really have."""
    store = session.store
    # What only an unfinished step knows is still the program's own memory.
    strangers = {storage for storage in store.unfinished._awaited if not storage.reservations}
    storages = [s for s in every_storage() if s.store is store and s not in strangers]
    placed = (
        bytes_in(block for s in storages for block in s.blocks) + session.controller.gradients.idle_bytes()
    )
    fetched = Counter()
    for storage in storages:
        (fetched if storage.blocks else placed)[storage.device] += storage.storage.nbytes()
    for device in store.headroom.devices:
        assert store.ledger.held_bytes(device, PLACED) == placed[device]
        assert store.ledger.held_bytes(device, ["fetched"]) == fetched[device]


@dataclass
class Report:
    setup: str
    ending: str
    fired: Counter
    history: list
    """Every transfer and every error, in order."""


class _Reference:
    """Plain torch. With masters, mixed precision written out by hand."""

    def __init__(self, model, make, masters, update_on):
        self.model = model
        self._by_hand = ByHand(model, make, update_on=update_on) if masters or update_on == "cpu" else None
        self.opt = self._by_hand.opt if self._by_hand else make(model.parameters())

    def step(self, seed):
        self._by_hand.step(seed) if self._by_hand else self.opt.step(partial(backward, self.model, seed))


def _state(opt, index):
    param = opt.param_groups[0]["params"][index]
    return {key: value for key, value in opt.state.get(param, {}).items() if key != "master_weight"}


def _edit(run, index):
    tensors = [t for t in _state(run.opt, index).values() if isinstance(t, torch.Tensor) and t.dim()]
    for tensor in tensors[:1]:
        tensor.mul_(0.5)


class _Simulation:
    def __init__(self, seed, folders, devices, is_routine):
        self.rng = rng = random.Random(seed)
        self.folders, self.device = folders, rng.choice(devices)
        name, self.masters, self.pages = rng.choice(list(OPTIMIZERS)), rng.random() < 0.3, rng.random() < 0.5
        if is_routine:
            name, self.pages = rng.choice(ELEMENTWISE), False
        self.most_intrusions = 1 if is_routine else 3
        self.setup = f"{name} on {self.device}{', masters' * self.masters}{', model=' * self.pages}"
        update_on = rng.choice(["compute"] * 3 + ["cpu"])
        self.arithmetic = {"master_weights": self.masters, "update_on": update_on}
        self.setup += f", update_on: {update_on}"
        self.make, self.is_undivided = OPTIMIZERS[name], name == "LBFGS"
        self.model = small_model(self.device, torch.bfloat16 if self.masters else torch.float32)
        self.reference = _Reference(copy.deepcopy(self.model), self.make, self.masters, update_on)
        kinds = [fault for faults in FAULTS.values() for fault in faults]
        self.rates = {fault: rng.choice((0.005, 0.02, 0.1)) for fault in rng.sample(kinds, rng.randint(1, 3))}
        if "release error" in self.rates:
            self.rates["release error"] = 0.5  # Space goes back in few calls.
        self.outages = {}
        self.endings = set()
        self.errors = 0

    def choose_fault(self, operation, folder):
        if self.errors >= ERRORS_UNTIL_REPAIR:
            return None
        if self.outages.get((operation, folder)):
            return self.outages[operation, folder].pop()
        for fault in FAULTS[operation]:
            if self.rng.random() < self.rates.get(fault, 0):
                if fault in ("read error", "write error", "disk full", "no descriptors"):
                    self.outages[operation, folder] = [fault] * self.rng.choice((0, 0, 1, 5, 30))
                return fault
        return None

    def random_policy(self):
        uses_gpu = self.device != "cpu" and (self.pages or self.arithmetic["update_on"] != "cpu")
        rng, tiers = self.rng, ["cpu", "nvme", *["gpu"] * uses_gpu]
        quarters = Counter([*rng.choices(tiers, k=3), "nvme"])
        placement = rng.choice(
            ["adaptive", "adaptive", {"nvme": 1.0}, {t: n / 4 for t, n in quarters.items()}]
        )
        folders = rng.sample(self.folders, rng.randint(1, 2))
        kinds = {"offload": EVERY_KIND} if self.pages and rng.random() < 0.5 else {}
        return {"placement": placement, "nvme": {"path": folders}} | kinds | self.arithmetic

    def disturb(self, *_):
        """Between and within passes. The monitor's thread is off, and its work is done here."""
        if self.errors < ERRORS_UNTIL_REPAIR and self.rng.random() < 0.2:
            self.machine.shift_pressure(self.rng)
            with suppress(CapacityError, StorageError):  # as the thread does
                self.opt._session._pressure.monitor()

    def script(self):
        """Runs the reference, and returns the wrapped run's actions. Each can be repeated if it fails."""
        actions = []
        for seed in range(STEPS):
            self.reference.step(seed)
            if self.is_undivided or self.rng.random() < 0.3:
                actions.append(lambda seed=seed: self.opt.step(partial(backward, self.model, seed)))
            else:
                actions += [partial(backward, self.model, seed), lambda: self.opt.step()]
            for kind in self.rng.sample(
                ["policy", "edit", "read", "save"], self.rng.randint(0, self.most_intrusions)
            ):
                index = self.rng.randrange(3)
                if kind == "policy":
                    actions.append(partial(lambda policy: self.opt.set_policy(policy), self.random_policy()))
                elif kind == "edit":
                    _edit(self.reference, index)
                    actions.append(partial(_edit, self, index))
                elif kind == "save":
                    actions.append(self.rng.choice((self.save_state_dicts, self.save_folder)))
                else:
                    actions.append(self.comparison([index]))
        return [*actions, self.comparison(range(3))]

    def comparison(self, indices):
        def view(run):
            return [(list(run.model.parameters())[i].detach(), _state(run.opt, i)) for i in indices]

        expected = copy.deepcopy(view(self.reference))
        return lambda: assert_identical(view(self), expected)

    def save_state_dicts(self):
        buffer = io.BytesIO()
        torch.save((self.model.state_dict(), self.opt.state_dict()), buffer)

        def restore():
            saved = torch.load(io.BytesIO(buffer.getvalue()))
            for target, state_dict in self.rng.sample([(self.model, saved[0]), (self.opt, saved[1])], 2):
                target.load_state_dict(state_dict)

        self.checkpoint = self.position, restore

    def save_folder(self):
        folder = self.folders[0].with_name("checkpoint")
        weights = None if self.pages else copy.deepcopy(self.model.state_dict())
        self.opt.save(folder)

        def restore():
            self.opt.load(folder)
            if weights:
                self.model.load_state_dict(weights)

        self.checkpoint = self.position, restore

    def load(self):
        self.position, restore = self.checkpoint
        restore()

    def attempt(self, action):
        """Returns what the user has to do next, if anything."""
        try:
            action()
        except (CapacityError, StorageError, RuntimeError) as error:
            # Torch's `Module.load_state_dict` wraps what a copy raises.
            if not isinstance(error, CapacityError | StorageError) and "While copying" not in str(error):
                raise
            self.errors += 1
            self.engine.history.append(re.split(r"\d", str(error))[0])
            assert self.errors < 30, "the run cannot be taken to its end"
            if self.errors >= ERRORS_UNTIL_REPAIR:
                self.machine.relax()
            if not asks_for_a_checkpoint(error):
                return "retry"
            if action != self.load:
                if isinstance(error, CapacityError):
                    raise AssertionError("a CapacityError must leave the call ready to repeat") from error
                for refused in (self.opt.step, self.opt.state_dict):
                    with pytest.raises(StorageError, match="load a checkpoint first"):
                        refused()
            return "load"
        return None

    def run(self, engine, machine):
        self.engine, self.machine, self.position = engine, machine, 0
        actions, inner, policy = self.script(), self.make(self.model.parameters()), self.random_policy()
        self.opt = inner
        self.save_state_dicts()
        self.opt = AdaptiveOffload(inner, self.arithmetic, self.model if self.pages else None)
        machine.fit(self.opt, self.model)
        self.opt.set_policy(policy)
        self.model[1].register_forward_hook(self.disturb)
        try:
            while self.position < len(actions):
                self.disturb()
                remedy = self.attempt(actions[self.position])
                self.endings.add(remedy)
                if remedy is None:  # A traceback may keep blocks that no storage has.
                    assert_ledger_is_right(self.opt._session)
                self.position += remedy is None
                while remedy == "load" and self.attempt(self.load):
                    pass
        finally:
            self.opt.close(discard=True)


def simulate(seed, folders, devices=("cpu",), is_routine=False):
    """Raises unless the run ends bit-identical to plain torch. A routine one leaves most steps unfinished."""
    simulation, serials = _Simulation(seed, folders, devices, is_routine), itertools.count()
    numbers, create = {}, ManagedStorage.__init__

    def numbered(storage, *args):
        numbers[id(storage)] = next(serials)
        create(storage, *args)

    with ExitStack() as stack:
        if is_routine:
            stack.enter_context(patch.object(Transfer, "would_wait", True))
        engine = stack.enter_context(FaultyEngine(seed, simulation.choose_fault))
        machine = stack.enter_context(Machine())
        stack.enter_context(patch.object(Watch, "_run", lambda _: None))
        stack.enter_context(patch.object(saved, "_LEAST_BYTES", 0))
        # Neither addresses nor the collector's timing may decide the order of anything.
        stack.enter_context(patch.object(ManagedStorage, "__init__", numbered))
        stack.enter_context(patch.object(ManagedStorage, "__hash__", lambda s: numbers.get(id(s), 0)))
        stack.callback(gc.enable)
        gc.disable()
        try:
            simulation.run(engine, machine)
        except BaseException as error:
            error.add_note(f"{simulation.setup}: replay with OFFLOADCTL_FAULT_SEED={seed}")
            raise
    ending = next(
        (f"after a {remedy}" for remedy in ("load", "retry") if remedy in simulation.endings), "unbroken"
    )
    return Report(simulation.setup, ending, engine.fired, engine.history)
