"""`sleep()` hands the compute device to somebody else, and changes no result."""

import json

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError, OffloadError, StorageError
from offloadctl._native import set_malloc_thresholds
from offloadctl.tiers.disk_io import DiskWrite
from tests.children import MiB, status_bytes
from tests.faults.faulty_engine import FaultyEngine
from tests.limits.processes import ballast, peak_bytes, resident_bytes_when_warm, with_default_reserve
from tests.test_unfinished_step import inputs, is_unfinished, layers, loss_of
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, Twins, assert_identical, mlp, mlp_loss


def at_work_bytes(opt, device):
    return opt.stats().bytes["cpu" if device.type == "cpu" else "gpu"]


def managed_bytes(opt):
    return sum(opt.stats().bytes.values())


@pytest.fixture
def twins(device):
    return Twins(policy=ADAPTIVE, model=mlp(device), pages=True).step(2)


@pytest.mark.parametrize("wake", [AdaptiveOffload.wake, lambda _: None], ids=["wake", "the next step"])
def test_everything_leaves_and_stays_away_until(twins, device, wake):
    total = managed_bytes(twins.opt)
    assert twins.opt.sleep() == total
    with torch.no_grad():
        assert_identical(mlp_loss(twins.model, 0), mlp_loss(twins.plain_model, 0))
    twins.assert_identical()
    twins.opt.set_policy(ADAPTIVE)
    assert at_work_bytes(twins.opt, device) == 0
    wake(twins.opt)
    assert at_work_bytes(twins.opt, device) == total * (wake is AdaptiveOffload.wake)
    twins.step()
    assert at_work_bytes(twins.opt, device) == total
    twins.step().assert_identical()


def test_between_backward_and_the_step_and_between_passes(twins):
    for seed in range(3):
        for model, _ in twins.runs:
            mlp_loss(model, seed).backward()
        twins.opt.sleep()
    for _, opt in twins.runs:
        opt.step()
    twins.assert_identical()


@pytest.mark.parametrize("moment", ["register_forward_hook", "register_full_backward_hook"])
def test_in_the_middle_of_a_pass(twins, moment):
    freed = []
    getattr(twins.model[2], moment)(lambda *_: freed.append(twins.opt.sleep()))
    twins.step(3).assert_identical()
    assert min(freed) > sum(param.nbytes for param in twins.model.parameters())


@pytest.mark.parametrize("layers_run", [0, 5])
def test_while_the_last_step_is_unfinished(device, monkeypatch, layers_run):
    monkeypatch.setattr("offloadctl.tiers.pipeline.Transfer.would_wait", True)
    state_below = ON_DISK if device.type == "cpu" else {"placement": {"cpu": 1.0}}
    twins = Twins(torch.optim.AdamW, state_below, layers(device), loss_of)
    batch = inputs(twins.model)
    for _ in range(2):
        twins.step(3).opt.zero_grad()
        twins.model[:layers_run](batch)
        assert is_unfinished(twins.opt)
        twins.opt.sleep()
        assert not is_unfinished(twins.opt)
        assert at_work_bytes(twins.opt, device) == 0
        twins.assert_identical()


def test_free_takes_only_that_much_and_state_first(twins, device):
    total, extent_bytes = managed_bytes(twins.opt), twins.opt._session.store.tiers.geometry.extent_bytes
    freed = twins.opt.sleep(free="200KiB")
    assert 200 << 10 <= freed < (200 << 10) + extent_bytes
    assert at_work_bytes(twins.opt, device) == total - freed
    assert all(type(param) is nn.Parameter for param in twins.model.parameters())
    assert twins.opt.sleep(free=0) == 0
    assert twins.opt.sleep(free="1TiB") == total - freed
    twins.step().assert_identical()


def test_what_is_below_already_is_not_written_again(device):
    twins = Twins(policy=HALF_ON_DISK, model=mlp(device), pages=True).step(2)
    twins.opt.flush()
    before = twins.opt.stats()
    freed = twins.opt.sleep()
    with torch.no_grad():
        mlp_loss(twins.model, 0)
    assert twins.opt.sleep() == 0
    after = twins.opt.stats()
    assert after.moved_bytes - before.moved_bytes == freed == before.bytes["cpu"] * (device.type == "cpu")
    assert after.disk_written_bytes - before.disk_written_bytes <= freed * 1.1
    twins.opt.wake()
    assert twins.opt.stats().bytes == before.bytes
    twins.step().assert_identical()


def test_only_the_kinds_that_may_move_leave(device):
    twins = Twins(policy=ADAPTIVE, model=mlp(device)).step()
    assert twins.opt.sleep() == 2 * sum(param.nbytes for param in twins.model.parameters())
    twins.step().assert_identical()


def test_a_held_state_dict_does_not_keep_the_weights(twins, device):
    weights = twins.model.state_dict()
    twins.opt.sleep()
    assert at_work_bytes(twins.opt, device) == 0
    assert_identical(dict(weights), dict(twins.plain_model.state_dict()))


def test_checkpoints_leave_it_asleep(twins, device, tmp_path):
    twins.opt.sleep()
    twins.opt.save(tmp_path / "saved")
    twins.opt.load(tmp_path / "saved")
    assert at_work_bytes(twins.opt, device) == 0
    twins.step().assert_identical()


def test_an_optimizer_that_steps_whole_and_the_inner_one_wake_too():
    twins = Twins(lambda params: torch.optim.LBFGS(params, max_iter=2), ADAPTIVE, pages=True).step()
    twins.opt.sleep()
    twins.step().assert_identical()
    twins = Twins(policy=ADAPTIVE, pages=True).step()
    twins.opt.sleep()
    twins.inner.step()
    twins.plain.step()
    twins.step().assert_identical()
    assert twins.opt.stats().offload_fraction == 0


def test_with_no_room_below_it_refuses_and_moves_nothing():
    twins = Twins(policy={"nvme": {"limit": "300KiB"}}, pages=True).step()
    with pytest.raises(CapacityError, match=r"sleeping would put .* raise nvme\.limit; or .*sleep\(free="):
        twins.opt.sleep()
    assert twins.opt.stats().moved_bytes == 0
    assert twins.opt.sleep(free="100KiB") >= 100 << 10
    twins.step().assert_identical()


@pytest.mark.parametrize("good_writes", [0, 2, 9, 25])
def test_a_disk_that_fails_halfway_loses_nothing(good_writes):
    model = nn.ParameterList(torch.randn(size) for size in (60_000, 100, 50_000, 70_000))
    twins = Twins(torch.optim.AdamW, ADAPTIVE, model, lambda m, _: sum(p.sin().sum() for p in m), pages=True)
    twins.step()
    with FaultyEngine() as engine:
        engine.inject("write error", skip=good_writes)
        with pytest.raises(StorageError, match="no folder can take"):
            twins.opt.sleep()
        engine.heal()
        twins.assert_identical()
        twins.opt.sleep()
        twins.step(2).assert_identical()


@pytest.mark.parametrize(
    ("free", "error", "words"),
    [
        (-1, ValueError, "negative"),
        ("20", ValueError, "20GiB"),
        ("50%", ValueError, "unit"),
        (0.5, TypeError, "float"),
    ],
)
def test_a_bad_size_is_named(free, error, words):
    with pytest.raises(error, match=words):
        Twins().opt.sleep(free)


def test_a_closed_wrapper_neither_sleeps_nor_wakes():
    twins = Twins(policy=ADAPTIVE, pages=True).step()
    twins.opt.sleep()
    twins.opt.close()
    assert_identical(list(twins.model.parameters()), list(twins.plain_model.parameters()))
    for call in (twins.opt.sleep, twins.opt.wake):
        with pytest.raises(OffloadError, match="closed"):
            call()


def test_the_log_gives_the_reason(tmp_path):
    twins = Twins(policy={"log": tmp_path / "log"}, pages=True).step()
    freed = twins.opt.sleep()
    twins.opt.wake()
    twins.step()
    moves = json.loads((tmp_path / "log").read_text().splitlines()[-1])["moves"]
    assert [(move["bytes"], move["reason"].split()[-1]) for move in moves] == [
        (freed, "sleep()"),
        (freed, "wake()"),
    ]


def resident_bytes_at_each_write():
    """Of 96 MiB of weights, in tensors that are small enough to lie in malloc's heap."""
    set_malloc_thresholds(32 * MiB, 1 << 30)
    model = nn.ParameterList(torch.full((3 * MiB + index,), float(index)) for index in range(8))
    opt, sizes, write = (
        AdaptiveOffload(torch.optim.SGD(model.parameters()), model=model),
        [],
        DiskWrite.__init__,
    )

    def noting(*args):
        sizes.append(status_bytes("VmRSS"))
        write(*args)

    DiskWrite.__init__ = noting
    opt.sleep()
    DiskWrite.__init__ = write
    assert all(param.eq(index).all() for index, param in enumerate(model))
    return sizes


def test_pages_go_back_while_the_disk_works(run_forked):
    sizes = run_forked(resident_bytes_at_each_write)
    assert sizes[0] - min(sizes) >= 64 * MiB


def rounds_with_a_generator(sleeps):
    """Training takes 128 MiB, and the generator 120 of the 170 that there are."""
    limit = with_default_reserve(resident_bytes_when_warm() + 170 * MiB)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(33, 512), *(nn.Linear(512, 512) for _ in range(32)))
    opt, losses, shares, fractions = torch.optim.AdamW(model.parameters()), [], [], []
    if sleeps:
        opt = AdaptiveOffload(opt, {"cpu": {"limit": limit}}, model)
    for seed in range(3):
        opt.zero_grad()
        mlp_loss(model, seed).backward()
        opt.step()
        if sleeps:
            fractions.append(opt.stats().offload_fraction)
            held, before = opt.stats().bytes["cpu"], status_bytes("VmRSS")
            opt.sleep()
            shares.append((before - status_bytes("VmRSS")) / held)
        cache = ballast(120 * MiB)
        with torch.no_grad():
            losses.append(mlp_loss(model, 0).item())
        del cache
        if sleeps:
            opt.wake()
    return {"losses": losses, "shares": shares, "fractions": fractions, "over": peak_bytes() - limit}


def test_ram_goes_back_to_the_system_and_the_generator_is_not_held_against_training(run_forked):
    plain, slept = (run_forked(rounds_with_a_generator, sleeps=sleeps) for sleeps in (False, True))
    assert slept["losses"] == plain["losses"]
    assert slept["over"] <= 0 < plain["over"]
    assert min(slept["shares"]) >= 0.9
    assert slept["fractions"] == [0, 0, 0]
