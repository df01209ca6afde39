"""A step that ends under the next forward pass, which nobody may be able to tell from one that has ended."""

import copy
import gc
import io
import os
import signal
import threading
import weakref
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

from offloadctl import AdaptiveOffload, IncompleteStepError, StorageError
from offloadctl.update import calls
from tests import simulated_gpu
from tests.faults.faulty_engine import FaultyEngine
from tests.long import long
from tests.tensors.test_raw_memory import REFUSAL, kernel, needs_torchscript  # noqa: F401 - a fixture
from tests.training import HALF_ON_DISK, ON_DISK, Twins, assert_identical

WIDTH = 136
"""A weight spans two extents."""


class Layers(nn.Sequential):
    def last_output(self, hidden):
        return self[-2](hidden)


def layers(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    modules = (module for _ in range(6) for module in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    return Layers(*modules).to(device, dtype)


def inputs(model, seed=0):
    weight = model[0].weight
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(seed)).to(
        weight.device, weight.dtype
    )


def loss_of(model, seed):
    return model(inputs(model, seed)).float().square().mean()


def is_unfinished(opt):
    return opt._session.store.unfinished.has_work


@pytest.fixture(autouse=True)
def slow_transfers(monkeypatch):
    """With a disk that is never ahead, as much as possible is left for later."""
    monkeypatch.setattr("offloadctl.tiers.pipeline.Transfer.would_wait", True)


def stepped(device="cpu", make=torch.optim.AdamW, policy=None, **options):
    policy = policy or (ON_DISK if torch.device(device).type == "cpu" else {"placement": {"cpu": 1.0}})
    twins = Twins(make, policy, layers(device), loss_of, **options).step(2)
    assert is_unfinished(twins.opt)
    return twins


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.Adam, {"foreach": True, "amsgrad": True}),
        (torch.optim.NAdam, {}),
        pytest.param(torch.optim.ASGD, {"t0": 1}, marks=long),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
    ],
)
def test_the_bits_are_those_of_a_step_that_has_ended(device, make, options):
    twins = stepped(device, lambda params: make(params, **options)).step(2)
    assert_identical(
        [p.grad for p in twins.model.parameters()], [p.grad for p in twins.plain_model.parameters()]
    )
    twins.assert_identical()


def test_resident_state_is_stepped_at_once():
    stepped(policy=HALF_ON_DISK).step(2).assert_identical()


@pytest.mark.parametrize("policy", [{"master_weights": True}, {"master_weights": True, "update_on": "cpu"}])
def test_masters_and_the_native_kernel_give_the_bits_of_a_step_that_is_not_deferred(device, policy):
    def train(more):
        model = layers(device, torch.bfloat16)
        opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), ON_DISK | policy | more)
        for seed in range(4):
            opt.zero_grad()
            loss_of(model, seed).backward()
            opt.step()
        assert is_unfinished(opt) == (not more)
        return list(model.parameters()), opt.state_dict()

    assert_identical(train({}), train({"offload": "optimizer"}))


def test_each_weight_is_stepped_only_when_the_pass_comes_to_it(device):
    twins, seen = stepped(device), []
    twins.model[0].register_forward_hook(lambda *_: seen.append(is_unfinished(twins.opt)))
    loss_of(twins.model, 0).backward()
    assert seen == [True]
    assert not is_unfinished(twins.opt)
    twins.opt.flush()
    assert {type(tensor) for p in twins.model.parameters() for tensor in (p, p.grad)} == {
        nn.Parameter,
        torch.Tensor,
    }


@pytest.mark.parametrize(("lr", "set_to_none"), [(1e-3, False), (torch.tensor(1e-3), True)])
def test_a_schedule_clipping_accumulation_and_zero_grad_do_not_disturb_it(device, lr, set_to_none):
    twins = stepped(device, lambda params: torch.optim.AdamW(params, copy.deepcopy(lr), foreach=False))
    for model, opt in twins.runs:
        schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        for step in range(3):
            opt.zero_grad(set_to_none)
            for seed in range(2):
                with torch.autocast(device.type, torch.bfloat16):
                    loss = loss_of(model, 2 * step + seed)
                loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e-4)
            opt.step()
            schedule.step()
    twins.assert_identical()


def test_counters_and_versions_have_advanced_when_step_returns():
    twins = stepped()
    assert {int(state["step"]) for state in twins.inner.state.values()} == {2}
    versions = [param._version for param in twins.model.parameters()]
    assert is_unfinished(twins.opt)
    twins.opt.flush()
    assert versions == [param._version for param in twins.model.parameters()]


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def on_a_thread(function):
    results = []
    (thread := threading.Thread(target=lambda: results.append(function()))).start()
    thread.join()
    return results[0]


READERS = {
    "operator": lambda model, opt: model[-2].weight + 0,
    "functional": lambda model, opt: nn.functional.linear(inputs(model), model[-2].weight),
    "data": lambda model, opt: model[-2].weight.data.clone(),
    "list": lambda model, opt: model[-2].weight.tolist(),
    "numpy": lambda model, opt: torch.tensor(model[-2].weight.detach().cpu().numpy()),
    "deepcopy": lambda model, opt: list(copy.deepcopy(model).parameters()),
    "torch.save": lambda model, opt: saved_and_loaded(model.state_dict()),
    "state": lambda model, opt: opt.state[model[-2].weight]["exp_avg"] + 0,
    "saved state": lambda model, opt: saved_and_loaded(opt.state_dict()),
    "thread": lambda model, opt: on_a_thread(lambda: model[-2].weight + 0),
    "edit": lambda model, opt: model[-2].weight.data.mul_(0.5),
    "edited gradient": lambda model, opt: model[-2].weight.grad.fill_(1),
    "new weight": lambda model, opt: setattr(model[-2].weight, "data", torch.ones_like(model[-2].weight)),
    "compiled function": lambda model, opt: torch.compile(lambda x: model(x), backend="eager")(inputs(model)),
    "compiled method": lambda model, opt: torch.compile(model.last_output, backend="eager")(inputs(model)),
    "compiled module": lambda model, opt: torch.compile(model, backend="eager")(inputs(model)),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_any_reader_sees_the_step_as_ended(device, read):
    twins = stepped(device)
    assert_identical(read(twins.model, twins.opt), read(twins.plain_model, twins.plain))
    twins.step().assert_identical()


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_has_no_part_of_the_step():
    twins = stepped()
    traced = torch.jit.trace(twins.model, inputs(twins.model), check_trace=False)
    for _ in range(2):
        assert_identical(traced(inputs(twins.model)), twins.plain_model(inputs(twins.model)))
    twins.assert_identical()


def test_a_view_that_was_made_meanwhile_keeps_no_weight_from_the_compiler():
    twins = stepped(pages=True, policy=HALF_ON_DISK)
    views = twins.model.state_dict()
    read = READERS["compiled function"]
    assert_identical(read(twins.model, None), read(twins.plain_model, None))
    assert_identical(views, twins.plain_model.state_dict())


def test_an_extension_gets_its_layers_weight_and_is_refused_a_later_one(kernel):  # noqa: F811
    twins, seen = stepped(), []
    with pytest.raises(RuntimeError, match=REFUSAL):
        kernel("last", twins.model[-2].weight)
    twins.model[-2].register_forward_pre_hook(lambda layer, _: seen.append(kernel("last", layer.weight)))
    loss_of(twins.model, 0)
    assert seen == [twins.plain_model[-2].weight[-1, -1].item()]


def signal_in_next_update(number, monkeypatch):
    step_part = calls.step_part

    def signalled(*args):
        monkeypatch.setattr(calls, "step_part", step_part)
        signal.raise_signal(number)
        return step_part(*args)

    monkeypatch.setattr(calls, "step_part", signalled)


def test_a_checkpoint_that_a_signal_asks_for_has_the_whole_step(monkeypatch, tmp_path):
    twins = stepped()
    signal_in_next_update(signal.SIGUSR1, monkeypatch)
    handler = signal.signal(signal.SIGUSR1, lambda *_: twins.opt.save(tmp_path / "saved"))
    try:
        loss_of(twins.model, 0)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    twins.opt.load(tmp_path / "saved")
    twins.assert_identical()


def test_ctrl_c_in_the_next_pass_leaves_the_step_whole(monkeypatch):
    twins = stepped()
    signal_in_next_update(signal.SIGINT, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        loss_of(twins.model, 0)
    twins.step().assert_identical()


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("gpu", ["simgpu:0"], indirect=True)
def test_gradients_are_not_reused_before_the_steps_own_stream_is_through_with_them(gpu):
    twins, module = stepped(gpu), torch.get_device_module(gpu)
    main, side = module.current_stream(gpu), module.Stream(gpu)
    loss_of(twins.model, 0).backward()
    side.wait_stream(main)
    with module.stream(side):
        twins.opt.step()
    main.wait_stream(side)
    twins.opt.zero_grad()
    twins.opt._session.store.cancel_transfers()
    stats = module.memory_stats_as_nested_dict(gpu)
    active_bytes, used_bytes = (stats[key]["all"]["current"] for key in ("active_bytes", "allocated_bytes"))
    assert active_bytes - used_bytes >= 4 * WIDTH * WIDTH


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda twins: None,
        lambda twins: loss_of(twins.model, 0),
        lambda twins: loss_of(twins.model, 0).backward(),
    ],
    ids=["at once", "after forward", "after backward"],
)
def test_a_reader_on_another_stream_waits_too(gpu, meanwhile):
    twins, module = stepped(gpu), torch.get_device_module(gpu)
    side = module.Stream(gpu)
    side.wait_stream(module.current_stream(gpu))
    meanwhile(twins)
    with module.stream(side):
        read = twins.model[-2].weight.detach().clone()
    module.synchronize(gpu)
    assert_identical(read, twins.plain_model[-2].weight)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("gpu", ["simgpu:0"], indirect=True)
def test_no_step_is_deferred_while_a_graph_lives(gpu):
    twins, module = stepped(gpu), torch.get_device_module(gpu)
    with module.graph(graph := module.CUDAGraph()):
        assert not is_unfinished(twins.opt)
    assert not is_unfinished(twins.step(2).opt)
    del graph
    assert is_unfinished(twins.step(2).opt)


@pytest.mark.parametrize("is_on_the_monitor", [False, True])
def test_a_forked_child_has_the_new_weights(is_on_the_monitor, monkeypatch):
    twins, step_part, has_begun = stepped(), calls.step_part, threading.Event()
    if is_on_the_monitor:
        monkeypatch.setattr(calls, "step_part", lambda *args: (has_begun.set(), step_part(*args))[1])
        threading.Thread(target=twins.opt._session.store.cancel_transfers).start()
        has_begun.wait()
    if not (pid := os.fork()):
        is_right = False
        with suppress(BaseException):
            torch.set_num_threads(1)
            weight = twins.model[-2].weight
            is_right = type(weight) is nn.Parameter and torch.equal(weight, twins.plain_model[-2].weight)
        os._exit(int(not is_right))
    assert os.waitpid(pid, 0)[1] == 0


def with_a_scaler(model, opt):
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    for step in range(4):
        opt.zero_grad()
        scaler.scale(loss_of(model, step) * (torch.inf if step == 1 else 1)).backward()
        scaler.step(opt)
        scaler.update()


def with_an_average(model, opt):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    getattr(opt, "manage", id)(average)
    for step in range(3):
        opt.zero_grad()
        loss_of(model, step).backward()
        opt.step()
        average.update_parameters(model)
    return list(average.parameters())


def with_sleep(model, opt):
    getattr(opt, "sleep", int)()
    return loss_of(model, 0)


def with_a_second_optimizer(model, opt):
    second = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if isinstance(opt, AdaptiveOffload):
        second = AdaptiveOffload(second, opt.policy)
    for step in range(3):
        opt.zero_grad()
        loss_of(model, step).backward()
        for each in (opt, second)[:: step % 2 or -1]:
            each.step()


def with_another_dtype(model, opt):
    return loss_of(model.double(), 0), model.float() and None


@pytest.mark.parametrize(
    "go_on", [with_a_scaler, with_an_average, with_sleep, with_a_second_optimizer, with_another_dtype]
)
def test_a_program_goes_on_as_after_a_step_that_has_ended(go_on):
    twins = stepped(policy=HALF_ON_DISK)
    assert_identical(*(go_on(model, opt) for model, opt in reversed(twins.runs)))
    twins.step().assert_identical()


def test_a_checkpoint_has_the_whole_step(tmp_path):
    twins = stepped()
    twins.opt.save(tmp_path / "saved")
    expected = copy.deepcopy(twins.plain.state_dict())
    twins.step().opt.load(tmp_path / "saved")
    assert_identical(twins.opt.state_dict()["state"], expected["state"])


def test_a_weight_that_something_else_can_reach_is_stepped_at_once():
    twins = Twins(torch.optim.AdamW, ON_DISK, layers(), loss_of)
    array = twins.model[-2].weight.detach().numpy()
    assert is_unfinished(twins.step(3).opt)
    assert (array == twins.plain_model[-2].weight.detach().numpy()).all()


def test_dropping_the_wrapper_ends_the_step_and_frees_all():
    twins = stepped()
    model, expected, store = twins.model, twins.plain_model, weakref.ref(twins.opt._session.store)
    del twins
    gc.collect()
    assert not store().unfinished.has_work
    assert_identical(list(model.parameters()), list(expected.parameters()))
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    gc.collect()
    assert store() is None


def test_a_disk_that_fails_under_the_next_pass_says_so_and_a_checkpoint_repairs_it():
    with FaultyEngine() as engine:
        twins = stepped()
        engine.inject("read error")
        with pytest.raises(IncompleteStepError, match=r"after it had returned.*Input/output error"):
            loss_of(twins.model, 0)
        engine.heal()
        twins.opt.load_state_dict(copy.deepcopy(twins.plain.state_dict()))
        twins.model.load_state_dict(twins.plain_model.state_dict())
        twins.step(2).assert_identical()


def test_closing_reports_a_failure_and_still_releases_all():
    with FaultyEngine() as engine:
        twins = stepped()
        engine.inject("read error")
        with pytest.raises(IncompleteStepError):
            twins.opt.close(discard=True)
        assert not twins.inner.state
        assert twins.opt._session.store.tiers.disk.engine_in_use is None


@pytest.mark.parametrize("is_on_the_monitor", [False, True])
def test_a_failure_is_raised_to_the_first_reader_and_refuses_the_next_step(is_on_the_monitor, monkeypatch):
    twins = stepped()

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("simulated")

    monkeypatch.setattr("offloadctl.update.calls.step_part", out_of_memory)
    if is_on_the_monitor:
        twins.opt._session.controller.spill()
    with pytest.raises(IncompleteStepError, match=r"after it had returned.*load a checkpoint"):
        loss_of(twins.model, 0) if is_on_the_monitor else twins.opt.run(loss_of, twins.model, 0)
    with pytest.raises(StorageError, match="damaged"):
        twins.opt.step()


def test_a_failure_that_a_module_without_weights_meets_is_raised_too(monkeypatch):
    with FaultyEngine() as engine:
        twins = stepped()
        engine.inject("read error")
        monkeypatch.setattr(twins.opt._session.controller, "_short_of", lambda _: {torch.device("cpu"): 1})
        with pytest.raises(IncompleteStepError):
            loss_of(twins.model, 0)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("gpu", ["simgpu:0"], indirect=True)
def test_a_pass_that_leaves_the_update_no_room_can_be_repeated(gpu):
    twins, module = stepped(gpu), torch.get_device_module(gpu)
    module.empty_cache()
    simulated_gpu.set_capacity(module.memory_reserved(gpu))
    with pytest.raises(torch.OutOfMemoryError):
        twins.model[-2].weight.sum()
    simulated_gpu.set_capacity(1 << 30)
    twins.step().assert_identical()
