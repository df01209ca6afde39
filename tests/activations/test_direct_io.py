"""The disk reads and writes a large activation in its own memory."""

import signal
from mmap import PAGESIZE

import pytest
import torch
from torch import nn

from offloadctl import StorageError
from offloadctl.tensors.storage import OWN_MAPPING_BYTES, State
from offloadctl.tiers.pipeline import Transfer
from offloadctl.transfer import direct_io
from tests.activations.test_exactness import ACTIVATION_BYTES, ON_DISK, backward, batch, compare, stack, wrap
from tests.faults.faulty_engine import FaultyEngine
from tests.training import assert_identical


def noting_direct_io(monkeypatch):
    """The size of each run of a tensor's pages that the disk is given from now on."""
    sizes, as_slab = [], direct_io._as_slab

    def noted(block):
        if pages := as_slab(block):
            sizes.append(pages.nbytes)
        return pages

    monkeypatch.setattr(direct_io, "_as_slab", noted)
    return sizes


@pytest.fixture
def small(monkeypatch):
    """Small ones go that way too. They come back at any offset in a page, and then need a slot."""
    monkeypatch.setattr(direct_io, "OWN_MAPPING_BYTES", 0)
    direct = noting_direct_io(monkeypatch)
    yield
    assert direct


@pytest.fixture
def engine():
    with FaultyEngine() as engine:
        yield engine


def move_a_large_one(name):
    direct = noting_direct_io(pytest.MonkeyPatch())
    inputs = torch.randn(OWN_MAPPING_BYTES // 12 + 1, 3, generator=torch.Generator().manual_seed(0))

    class Sines(nn.Linear):
        def forward(self, hidden):
            return (hidden * self.bias).sin_().mean(0)

    def run(model, inputs):
        loss = model(inputs).sum()
        if opts:
            opts[0].flush()
        loss.backward()
        return [param.grad for param in model.parameters() if param.grad is not None]

    model, opts = nn.Sequential(Sines(3, 3), nn.Linear(3, 3)), []
    expected = run(model, inputs)
    model.zero_grad()
    opts.append(wrap(model, ON_DISK | {"nvme": {"engine": name}}))
    assert_identical(run(model, inputs), expected)
    assert 2 * (inputs.nbytes - 2 * PAGESIZE) < sum(direct) <= 2 * inputs.nbytes


@pytest.mark.parametrize("name", ["threads", "aiofiles"])
def test_all_but_the_ends_of_a_large_one_go_without_a_copy(name, run_forked):
    """In a fresh heap: in a large hole of an old one, it would come back at another offset."""
    run_forked(move_a_large_one, name=name)


def test_the_bits_are_the_same_wherever_in_a_page_they_come_back(small):
    assert compare(stack("cpu"), batch("cpu")) >= 4 * ACTIVATION_BYTES


@pytest.mark.parametrize(
    ("fault", "times"),
    [
        ("read error", 2),
        ("flip in transit", 2),
        ("write error", 1),
        ("write error", None),
        ("no descriptors", 1),
    ],
)
@pytest.mark.parametrize("skip", [0, 4])
def test_a_fault_that_loses_nothing_changes_no_bit(fault, times, skip, small, engine):
    engine.inject(fault, times, skip)
    compare(stack("cpu"), batch("cpu"))
    assert engine.fired[fault]


@pytest.mark.parametrize("fault", ["flip on disk", "lost write"])
def test_bytes_that_the_disk_spoils_fail_only_that_pass(fault, small, engine):
    model, plain = stack("cpu"), stack("cpu")
    opt = wrap(model)
    engine.inject(fault)
    loss = model(batch("cpu")).sum()
    opt.flush()
    with pytest.raises(StorageError, match="It held activations"):
        loss.backward()
    engine.heal()
    opt.zero_grad()
    for each in (model, plain):
        backward(each, batch("cpu"))
    assert_identical(*([param.grad for param in each.parameters()] for each in (model, plain)))


def test_a_cancelled_write_has_ended_before_its_memory_is_freed(small, engine, monkeypatch):
    """The disk does nothing until it is waited for, so backward finds the writes still running."""
    monkeypatch.setattr(engine, "advance", lambda: None)
    cancelled, cancel = [], Transfer.cancel

    def checked(transfer):
        requests = [run.writing._transfer for run in transfer._running if run.writing]
        cancel(transfer)
        cancelled.extend(request.done() for request in requests if request)

    monkeypatch.setattr(Transfer, "cancel", checked)
    compare(stack("cpu"), batch("cpu"))
    assert cancelled
    assert all(cancelled)


def test_ctrl_c_in_a_cancellation_cannot_make_half_a_write_pass_for_a_whole(small, engine, monkeypatch):
    monkeypatch.setattr(engine, "advance", lambda: None)
    model, plain, cancel = stack("cpu"), stack("cpu"), Transfer.cancel
    backward(plain, batch("cpu"))
    opt = wrap(model)
    loss = model(batch("cpu")).square().mean()
    assert opt._session.store.scheduler.queued(State.LEAVING)

    def interrupted(transfer):
        monkeypatch.setattr(Transfer, "cancel", cancel)
        cancel(transfer)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Transfer, "cancel", interrupted)
    with pytest.raises(KeyboardInterrupt):
        loss.backward(retain_graph=True)
    opt.flush()
    opt.zero_grad()
    loss.backward()
    assert_identical(*([param.grad for param in each.parameters()] for each in (model, plain)))
