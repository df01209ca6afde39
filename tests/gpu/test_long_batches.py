"""Batches whose activations are larger than the GPU, at full size on the hollow machine."""

import gc
from contextlib import contextmanager
from dataclasses import replace
from statistics import mean
from unittest.mock import patch

import pytest
import torch

from offloadctl import AdaptiveOffload
from offloadctl.analysis.decoder import Decoder, Shape, Style
from offloadctl.sensors import host
from offloadctl.sensors.process import read_process_memory
from offloadctl.tiers.pinning import Pinning
from offloadctl.units import GiB
from tests import simulated_gpu
from tests.simulated_gpu import hollow_host, rates

pytestmark = pytest.mark.simulated_gpu
MACHINE = hollow_host.Machine(replace(rates.H100, python_factor=0), 20 * GiB)


class Ram:
    """As on a real machine, a slab is resident only once a copy has pinned it."""

    def __init__(self, monkeypatch):
        self.program_bytes, self.most_bytes, before_copy = GiB, 0, Pinning.before_copy

        def note_peak(pinning, slab):
            before_copy(pinning, slab)
            self.most_bytes = max(self.most_bytes, self.nbytes)

        monkeypatch.setattr(Pinning, "before_copy", note_peak)

    @property
    def nbytes(self):
        return self.program_bytes + simulated_gpu.counters().pinned_bytes

    def read(self, folder):
        return read_process_memory(folder)._replace(resident_bytes=self.nbytes, resident_peak_bytes=0)


@contextmanager
def training(ram, machine=MACHINE):
    """Gives the optimizer, and a function that makes an iteration on sequences of a length."""
    gc.collect()
    with hollow_host.running(machine), patch.object(host, "read_process_memory", ram.read):
        with torch.device("meta"):
            model = Decoder(Shape(2048, 8, 16, 8192, 32_000), Style(key_heads=8)).bfloat16()
        model.to_empty(device="simgpu")
        opt = AdaptiveOffload(
            torch.optim.AdamW(model.parameters(), fused=True), {"master_weights": True}, model
        )

        def iterate(length=4096):
            model(torch.zeros(4, length + 1, dtype=torch.long, device="simgpu")).backward()
            opt.step()
            opt.zero_grad()
            return opt.stats()

        try:
            yield opt, iterate
        finally:
            opt.close(discard=True)


def test_later_iterations_send_no_more_than_the_first_and_pin_little(monkeypatch):
    ram = Ram(monkeypatch)
    with training(ram) as (opt, iterate):
        first_bytes = iterate().activation_bytes["cpu"]
        assert first_bytes > 4 * GiB
        iterate()
        pins = simulated_gpu.counters().registrations
        sent = [iterate().activation_bytes["cpu"] for _ in range(5)]
        assert mean(sent) < 1.15 * first_bytes
        assert not opt._session.controller.plan.paging
        assert simulated_gpu.counters().registrations < 2 * pins


def test_batches_of_other_lengths_use_the_blocks_that_are_pinned(monkeypatch):
    with training(Ram(monkeypatch)) as (_, iterate):
        iterate(4096)
        iterate(4096)
        pins = simulated_gpu.counters().registrations
        iterate(64)
        assert all(iterate(length).activation_bytes["cpu"] for length in (3900, 3700))
        assert simulated_gpu.counters().registrations < 1.3 * pins


def test_blocks_that_are_yet_to_be_filled_or_of_other_sizes_do_not_overfill_ram(monkeypatch):
    ram = Ram(monkeypatch)
    with training(ram, replace(MACHINE, ram_bytes=8 * GiB)) as (_, iterate):
        assert all(iterate().activation_bytes.values())
        for length in (3700, 3900):
            assert iterate(length).activation_bytes["cpu"]
    assert ram.most_bytes < 8 * GiB


def test_idle_blocks_give_way_to_the_program_before_state_does_and_end_at_close(monkeypatch):
    ram = Ram(monkeypatch)
    with training(ram) as (opt, iterate):
        idle_bytes = iterate().activation_bytes["cpu"]
        with opt._session.store.lock:
            ram.program_bytes += (growth_bytes := int(0.9 * MACHINE.ram_bytes) - ram.nbytes + GiB)
            before_bytes = ram.nbytes
            opt._session.controller.spill()
        assert ram.nbytes < before_bytes - idle_bytes / 2
        assert opt.stats().bytes["nvme"] == 0
        ram.program_bytes -= growth_bytes
        iterate()
        opt.close(discard=True)
        assert ram.nbytes == ram.program_bytes


def test_idle_blocks_are_shown_and_give_way_to_a_sleep(monkeypatch):
    ram = Ram(monkeypatch)
    with training(ram) as (opt, iterate):
        stats = iterate()
        assert stats.staging_bytes >= stats.activation_bytes["cpu"] > 4 * GiB
        ram.program_bytes += int(0.9 * MACHINE.ram_bytes) - ram.nbytes - stats.bytes["gpu"] + GiB
        opt.sleep()
        assert opt.stats().bytes["gpu"] == opt.stats().bytes["nvme"] == 0
