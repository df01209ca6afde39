"""Real memory, measured and capped in child processes."""

import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload, CapacityError
from tests.children import MiB, cap_data, status_bytes
from tests.long import IS_LONG, long
from tests.training import ON_DISK, Twins, mlp

WEIGHTS = 128 * MiB
STATE = 2 * WEIGHTS


def stack():
    """Warmed up, so that torch's lazy imports are not taken for the run's own memory."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    tiny = nn.Linear(1024, 1024)
    iterate(tiny, optim.AdamW(tiny.parameters()), 0)
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(32)))
    for layer in model:
        layer.weight.data.normal_(std=1 / 32)
    return model


def iterate(model, opt, step):
    opt.zero_grad()
    inputs = torch.randn(4, 1024, generator=torch.Generator().manual_seed(step))
    loss = (model(inputs) - 1).square().mean()
    loss.backward()
    opt.step()
    return loss.item()


def train(policy, extra_bytes=None, save=False):
    model = stack()
    opt = optim.AdamW(model.parameters(), lr=1e-5)
    if extra_bytes:
        cap_data(extra_bytes)
    try:
        if policy != "plain":
            opt = AdaptiveOffload(opt, policy)
        losses = [iterate(model, opt, step) for step in range(4)]
    except (RuntimeError, CapacityError) as error:
        return {"error": f"{type(error).__name__}: {error}"}
    result = {"losses": losses, "peak": status_bytes("VmHWM")}
    if policy != "plain":
        result["fraction"] = opt.stats().offload_fraction
    if save:
        with tempfile.NamedTemporaryFile() as file:
            torch.save(opt.state_dict(), file.name)
            result["saved"] = Path(file.name).stat().st_size
        result["losses"].append(iterate(model, opt, 4))
    return result


@pytest.fixture(scope="module")
def plain(run_forked):
    return run_forked(train, policy="plain", save=True)


def test_state_on_disk_lowers_the_peak_by_most_of_its_size(plain, run_forked):
    wrapped = run_forked(train, policy=ON_DISK)
    assert plain["peak"] - wrapped["peak"] > 0.85 * STATE
    assert wrapped["losses"] == plain["losses"][:4]
    assert len(set(plain["losses"])) == 5


def test_no_policy_trains_and_saves_under_a_limit_that_kills_plain_torch(plain, run_forked):
    limit = WEIGHTS + 3 * STATE // 4
    assert "can't allocate memory" in run_forked(train, policy="plain", extra_bytes=limit)["error"]
    wrapped = run_forked(train, policy=None, extra_bytes=limit, save=True)
    assert wrapped["losses"] == plain["losses"]
    assert 0 < wrapped["fraction"] < 1
    assert wrapped["saved"] > STATE


def test_gradients_that_cannot_fit_are_refused_before_training(run_forked):
    error = run_forked(train, policy=None, extra_bytes=WEIGHTS // 2)["error"]
    assert error.startswith("CapacityError: cpu: training needs")
    for part in ("parameters 128 MiB", "adds 128 MiB of gradients", "raise RLIMIT_DATA by at least"):
        assert part in error


def breathe(limit_kind):
    """Other data grows in small pieces, which malloc keeps in its heap, and is then freed."""
    model, extra_bytes = stack(), WEIGHTS + STATE + 192 * MiB
    limit = status_bytes("VmRSS") + extra_bytes
    if limit_kind == "RLIMIT_DATA":
        cap_data(extra_bytes + 64 * MiB)
    policy = {"cpu": {"limit": limit, "reserve": "96MiB"}} if limit_kind == "cpu.limit" else None
    opt, other, fractions = (
        AdaptiveOffload(optim.AdamW(model.parameters(), lr=1e-5, fused=True), policy),
        [],
        [],
    )
    for step in range(26):
        if 3 <= step < 10:
            other += [torch.ones(MiB // 4) for _ in range(40)]
        elif step == 12:
            other.clear()
        iterate(model, opt, step)
        fractions.append(opt.stats().offload_fraction)
    return {"fractions": fractions, "limit": limit, "peak": status_bytes("VmHWM")}


@pytest.mark.parametrize("limit_kind", ["cpu.limit", "RLIMIT_DATA"])
def test_the_fraction_follows_other_data_up_and_back_to_zero(limit_kind, run_forked):
    run = run_forked(breathe, limit_kind=limit_kind)
    fractions = run["fractions"]
    assert fractions[:3] == [0, 0, 0]
    assert fractions[:10] == sorted(fractions[:10])
    assert len(set(fractions[:10])) > 3
    assert 0.5 < fractions[11] < 1
    assert fractions[-1] == 0
    assert run["peak"] < run["limit"]


def under_constant_pressure(fused):
    model = stack()
    limit = status_bytes("VmRSS") + WEIGHTS + STATE // 2 + 64 * MiB
    opt = AdaptiveOffload(
        optim.AdamW(model.parameters(), lr=1e-5, fused=fused), {"cpu": {"limit": limit, "reserve": "64MiB"}}
    )
    history = []
    for step in range(60 if IS_LONG else 16):
        iterate(model, opt, step)
        history.append(opt.stats())
    return history


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=long)])
def test_state_does_not_move_back_and_forth_under_constant_pressure(fused, run_forked):
    history = run_forked(under_constant_pressure, fused=fused)[3:]
    assert all(0.3 < stats.offload_fraction < 0.9 for stats in history)
    # Some more may leave for good, to spare malloc's heap its trims.
    first, last = history[0], history[-1]
    for_good_bytes = last.bytes["nvme"] - first.bytes["nvme"]
    # One surge in the noise may send a tensor or two away, and bring them back.
    assert last.moved_bytes - first.moved_bytes - for_good_bytes <= STATE // 8


def swell(phase, mib_per_layer, log):
    """One late iteration takes far more memory, a layer at a time."""
    model, kept = stack(), []
    limit = status_bytes("VmRSS") + WEIGHTS + STATE + 160 * MiB
    opt = AdaptiveOffload(
        optim.AdamW(model.parameters(), fused=True), {"cpu": {"limit": limit, "reserve": "96MiB"}, "log": log}
    )
    for step in range(3):
        iterate(model, opt, step)
    assert opt.stats().offload_fraction == 0

    def take(*_):
        kept.append(torch.ones(mib_per_layer * MiB // 4))

    for layer in model:
        layer.register_forward_hook(take) if phase == "forward" else layer.weight.register_hook(take)
    try:
        iterate(model, opt, 3)
    except CapacityError as error:
        return {"error": str(error), "steps": opt.stats().steps}
    return {"limit": limit, "peak": status_bytes("VmHWM")}


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_state_leaves_in_the_middle_of_a_pass(phase, tmp_path, run_forked):
    run = run_forked(swell, phase=phase, mib_per_layer=10, log=tmp_path / "log")
    assert run["peak"] < run["limit"]
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert f"in {phase}" in {record["decision"] for record in records if record["event"] == "pressure"}


def test_activations_that_cannot_fit_are_named(tmp_path, run_forked):
    run = run_forked(swell, phase="forward", mib_per_layer=30, log=tmp_path / "log")
    assert run["steps"] == 3
    for part in ("cpu.limit allows", "activations", "Offloading optimizer state cannot", "smaller batch"):
        assert part in run["error"]


def read_everything():
    model = stack()
    opt = AdaptiveOffload(optim.AdamW(model.parameters()), ON_DISK)
    iterate(model, opt, 0)
    before = status_bytes("VmHWM")
    total = sum(tensor.abs().sum().item() for state in opt.state.values() for tensor in state.values())
    return {"total": total, "growth": status_bytes("VmHWM") - before}


def test_reading_all_the_state_does_not_bring_it_all_in(run_forked):
    run = run_forked(read_everything)
    assert run["total"] > 32
    assert run["growth"] < STATE // 4


def crowd_out_extents():
    """One tensor, partly in RAM. Other data arrives while no hook runs."""
    stack()
    weight = nn.Parameter(torch.ones(WEIGHTS // 4))
    weight.grad = torch.ones_like(weight)
    limit = status_bytes("VmRSS") + 200 * MiB
    opt = AdaptiveOffload(optim.SGD([weight], momentum=0.9), {"cpu": {"limit": limit, "reserve": "100MiB"}})
    opt.step()
    before, other = opt.stats().bytes["cpu"], torch.ones(80 * MiB // 4)
    for _ in range(600):
        if opt.stats().bytes["cpu"] < before - 20 * MiB:
            break
        time.sleep(0.05)
    del other
    return {
        "before": before,
        "after": opt.stats().bytes["cpu"],
        "largest": opt.state[weight]["momentum_buffer"].max().item(),
    }


def test_the_monitor_demotes_extents_between_steps(run_forked):
    run = run_forked(crowd_out_extents)
    assert run["after"] < run["before"] - 20 * MiB
    assert run["largest"] == 1


@pytest.mark.parametrize(
    ("policy", "parts"),
    [
        ({**ON_DISK, "nvme": {"limit": "100KiB"}}, ("nvme:", "only 100 KiB is free", "raise nvme.limit")),
        ({**ON_DISK, "nvme": {"reserve": "99.9999999%"}}, ("nvme:", "lower nvme.reserve")),
        ({"cpu": {"limit": "10MiB"}}, ("cpu:", "cpu.limit allows 10 MiB", "In use: parameters")),
    ],
)
def test_what_cannot_fit_is_refused_when_wrapping(policy, parts):
    with pytest.raises(CapacityError) as refusal:
        AdaptiveOffload(optim.AdamW(mlp().parameters()), policy)
    assert all(part in str(refusal.value) for part in parts), refusal.value


def test_a_refused_step_is_not_begun_and_can_be_retried():
    twins = Twins().step(2)
    twins.opt.set_policy({"cpu": {"limit": "10MiB"}})
    with pytest.raises(CapacityError):
        twins.opt.step()
    twins.opt.set_policy(None)
    twins.step().assert_identical()


def first_step(count, dtype, room_mib):
    stack()
    weights = [
        nn.Parameter(torch.ones(WEIGHTS // 4 // count, dtype=getattr(torch, dtype))) for _ in range(count)
    ]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    limit = status_bytes("VmRSS") + room_mib * MiB
    with suppress(CapacityError):
        AdaptiveOffload(optim.AdamW(weights, lr=0.1), {"cpu": {"limit": limit, "reserve": "16MiB"}}).step()
    return {"moved": weights[0][0].item() != 1, "over_limit": status_bytes("VmHWM") - limit}


def test_the_temporaries_of_many_slices_do_not_pile_up(run_forked):
    run = run_forked(first_step, count=256, dtype="float32", room_mib=64)
    assert run["moved"]
    assert run["over_limit"] < 0


def test_a_whole_parameter_whose_temporaries_cannot_fit_is_refused_in_time(run_forked):
    run = run_forked(first_step, count=1, dtype="bfloat16", room_mib=200)
    assert not run["moved"]
    assert run["over_limit"] < 0


def gather_a_guarded_view():
    torch.distributed.init_process_group("gloo")
    twins = Twins().step()
    view = twins.opt.state[twins.model[2].weight]["exp_avg"][3:]
    twins.opt.set_policy(None)
    twins.step()
    assert type(view) is not torch.Tensor
    before = status_bytes("VmRSS")
    for _ in range(300):
        torch.distributed.all_gather([torch.empty(view.shape)], view)
    return status_bytes("VmRSS") - before


def test_collectives_that_have_ended_keep_no_memory_while_nothing_moves(run_forked):
    assert run_forked(gather_a_guarded_view) < 16 * MiB
