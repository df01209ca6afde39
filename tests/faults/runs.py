"""Steps that a test can take apart, and what the kernel says about swap files."""

import copy
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from torch import optim

from offloadctl import StorageError
from offloadctl.tiers.pipeline import Transfer
from offloadctl.update import calls as update
from offloadctl.update.parts import step_part
from tests.faults.simulation import small_model
from tests.training import ON_DISK, Twins

ENDS_IN_THE_STEP = ON_DISK | {"offload": "optimizer"}
UNITS = {"slices": optim.AdamW, "whole parameters": optim.Adafactor}


class Undivided(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class Run(Twins):
    def __init__(self, make=optim.AdamW, policy=ON_DISK, pages=False, device="cpu"):
        super().__init__(make, policy, small_model(device), pages=pages)

    def backward(self):
        """Both runs are then ready for `step()`."""
        self.steps += 1
        for model, opt in self.runs:
            opt.zero_grad()
            self.loss(model, self.steps).backward()
        return self

    def finish_step(self):
        self.opt.step()
        self.plain.step()
        return self

    def without_spare_ram(self):
        return patch.object(self.opt._session.store.scheduler, "_ram_has_room", return_value=False)

    def with_writes_in_the_step(self):
        """As for all but the last few jobs of a larger model."""
        run = Transfer.run_in_order
        return patch.object(Transfer, "run_in_order", lambda self, slots, *_, **__: run(self, slots, False))

    def fail_halfway(self, engine):
        """A step whose results neither the disk nor RAM takes."""

        def break_disk(*args):
            engine.inject("write error")
            return step_part(*args)

        expected = pytest.raises(StorageError, match=r"Input/output error.*halfway, so load a checkpoint")
        with (
            patch.object(update, "step_part", break_disk),
            self.without_spare_ram(),
            self.with_writes_in_the_step(),
            expected,
        ):
            self.opt.step()
        engine.heal()

    def assert_refused(self):
        for call in (self.opt.step, self.opt.state_dict, self.inner.step, self.inner.state_dict):
            with pytest.raises(StorageError, match="load a checkpoint first"):
                call()

    def load(self):
        """The plain run serves as the checkpoint."""
        self.opt.load_state_dict(copy.deepcopy(self.plain.state_dict()))
        self.model.load_state_dict(self.plain_model.state_dict())
        return self


def swap_descriptors(folder, pid="self"):
    """One path under /proc for each swap file in the folder, or below it."""
    files = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().is_relative_to(Path(folder).resolve()):
                files.setdefault(link.stat().st_ino, link)
    return list(files.values())


def descriptor_count():
    return len(list(Path("/proc/self/fd").iterdir()))
