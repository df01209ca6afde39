"""Random programs give the same bits with and without the wrapper.

OFFLOADCTL_TEST_PROGRAMS sets how many run on each device. Processes with different values of
OFFLOADCTL_TEST_SEED run different ones. After a crash, the program is in `program.txt` under `tmp_path`.
"""

import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.internal.conjecture.engine import ConjectureRunner
from hypothesis.stateful import run_state_machine_as_test

from offloadctl.control.gradients import Gradients
from offloadctl.control.visit import StateVisit
from offloadctl.units import GiB
from tests.exactness import outcomes
from tests.exactness.programs import (
    Programs,
    ProgramsAfterSteps,
    ProgramsThatAccumulate,
    ProgramsThatUpdateOnTheCpu,
    Tally,
)
from tests.long import IS_LONG, long
from tests.paths import counting_paths

PROGRAMS = int(os.environ.get("OFFLOADCTL_TEST_PROGRAMS", 2000 if IS_LONG else 100))
SEED = int(os.environ.get("OFFLOADCTL_TEST_SEED", 0))
SETTINGS = settings(
    stateful_step_count=14,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def _independent_programs(monkeypatch):
    """Otherwise most programs are near copies of the one before. No setting turns that off."""
    monkeypatch.setattr(ConjectureRunner, "generate_mutations_from", lambda *_: None, raising=False)


@pytest.fixture(autouse=True)
def _small_activations_move_too(monkeypatch):
    monkeypatch.setattr("offloadctl.tensors.saved._LEAST_BYTES", 0)


@pytest.fixture(autouse=True)
def _little_overhead(caplog):
    """Threads only slow such small tensors."""
    caplog.set_level(logging.ERROR, "offloadctl")  # Every program would log its first spill.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def search(device, tmp_path, capsys):
    def run(programs, count):
        tally = Tally()
        machine = seed(f"{SEED} on {device}")(lambda: programs(tmp_path, device, tally))
        with counting_paths() as paths:
            try:
                run_state_machine_as_test(machine, settings=settings(SETTINGS, max_examples=count))
            finally:
                with capsys.disabled():
                    print(f"\n{device}, seed {SEED}: {tally}, {dict(paths)}")
        assert tally.programs >= count
        return tally, paths

    return run


def test_random_programs_match_an_unwrapped_twin(search):
    tally, _ = search(Programs, PROGRAMS)
    assert tally.offloading > PROGRAMS / 2
    assert tally.moving_activations > PROGRAMS / 20
    assert tally.disk_read_bytes > PROGRAMS * (256 << 10)


@pytest.mark.parametrize("has_slow_disk", [True, pytest.param(False, marks=long)])
def test_so_do_those_that_come_upon_unfinished_steps(search, has_slow_disk, monkeypatch):
    if has_slow_disk:
        monkeypatch.setattr("offloadctl.tiers.pipeline.Transfer.would_wait", True)
    tally, paths = search(ProgramsAfterSteps, max(PROGRAMS // 10, 5))
    assert paths["unfinished steps"] > tally.programs
    assert paths["packs"] > tally.programs / 8


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("device", ["simgpu:0"], indirect=True)
class TestBetweenTheLastPassAndTheStep:
    COUNT = max(PROGRAMS // 40, 5)

    def test_state_visits_the_gpu(self, search, monkeypatch):
        """Fixed shares stand for a full GPU, which would refuse many programs."""
        held, end_step = StateVisit.held, Gradients.end_step
        monkeypatch.setattr(StateVisit, "held", lambda self, _: held(self, True))
        monkeypatch.setattr(StateVisit, "_room_on", lambda *_: GiB)
        monkeypatch.setattr(
            Gradients, "end_step", lambda self, _: end_step(self, self._store.controller().plan)
        )
        tally, paths = search(ProgramsThatAccumulate, self.COUNT)
        assert paths["visits"] > tally.programs

    def test_gradients_have_left_early(self, search, monkeypatch):
        # The twin has its state on the GPU.
        record = outcomes._record
        monkeypatch.setattr(
            outcomes, "_record", lambda x: record(x.detach().cpu() if torch.is_tensor(x) else x)
        )
        tally, paths = search(ProgramsThatUpdateOnTheCpu, self.COUNT)
        assert paths["gradients sent"] > tally.programs
