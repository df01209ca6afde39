import os
from collections import Counter

import pytest

from offloadctl.tiers.disk_io import DiskRead
from tests import simulated_gpu
from tests.faults.faulty_engine import FAULTS
from tests.faults.simulation import simulate
from tests.long import IS_LONG
from tests.paths import counting_paths

REPLAYED = os.environ.get("OFFLOADCTL_FAULT_SEED")
SEEDS = [int(REPLAYED)] if REPLAYED else range(2000 if IS_LONG else 50)
DEVICES = ("cpu", "simgpu:0")
pytestmark = pytest.mark.simulated_gpu


def test_every_seed_ends_identical(folders):
    endings, fired = Counter(), Counter()
    simulated_gpu.reset()
    with counting_paths() as paths:
        for seed in SEEDS:
            report = simulate(seed, folders, DEVICES)
            assert simulated_gpu.violations() == [], f"seed {seed}"
            endings[report.ending] += 1
            fired += report.fired
    print(f"\nidentical: {dict(endings)}\nfaults: {dict(fired)}\npaths: {dict(paths)}")
    if not REPLAYED:
        assert len(endings) == 3
        assert fired.keys() == {fault for faults in FAULTS.values() for fault in faults}


def test_so_does_every_one_whose_faults_come_under_the_next_pass(folders):
    simulated_gpu.reset()
    with counting_paths() as paths:
        for seed in SEEDS if IS_LONG or REPLAYED else range(96, 116):
            simulate(seed, folders, DEVICES, is_routine=True)
            assert simulated_gpu.violations() == [], f"seed {seed}"
    print(f"\npaths: {dict(paths)}")
    assert REPLAYED or paths.keys() >= {"unfinished steps", "late failures", "packs"}


def test_a_seed_replays_exactly(folders):
    first, second = ([simulate(seed, folders, DEVICES) for seed in range(5)] for _ in range(2))
    assert first == second
    assert any(report.fired for report in first)


def test_it_catches_reads_that_are_not_verified(folders, monkeypatch):
    verify = DiskRead.verify
    monkeypatch.setattr(DiskRead, "verify", lambda reading: reading.wait() or verify(reading))
    with pytest.raises(AssertionError, match=r"^value\["):
        [simulate(seed, folders, DEVICES) for seed in range(50)]
