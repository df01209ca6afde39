"""A step that ends under the next forward pass, which nobody may be able to tell from one that has ended."""

import copy
import gc
import io
import os
import threading
import weakref

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, IncompleteStepError, StorageError
from tests.training import HALF_ON_DISK, ON_DISK, Twins, assert_identical

WIDTH = 256


def layers(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    modules = (module for _ in range(8) for module in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    return nn.Sequential(*modules).to(device, dtype)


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
        (torch.optim.ASGD, {"t0": 1}),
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
    twins.model[6].register_forward_hook(lambda *_: seen.append(is_unfinished(twins.opt)))
    loss_of(twins.model, 0).backward()
    assert seen == [True]
    assert not is_unfinished(twins.opt)
    twins.opt.flush()
    assert {type(tensor) for p in twins.model.parameters() for tensor in (p, p.grad)} == {
        nn.Parameter,
        torch.Tensor,
    }


@pytest.mark.parametrize("lr", [1e-3, torch.tensor(1e-3)])
@pytest.mark.parametrize("set_to_none", [True, False])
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
    "compiled module": lambda model, opt: torch.compile(model, backend="eager")(inputs(model)),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_any_reader_sees_the_step_as_ended(device, read):
    twins = stepped(device)
    assert_identical(read(twins.model, twins.opt), read(twins.plain_model, twins.plain))
    twins.step(2).assert_identical()


@pytest.mark.parametrize("after_forward", [False, True])
def test_a_reader_on_another_stream_waits_too(gpu, after_forward):
    twins, module = stepped(gpu), torch.get_device_module(gpu)
    side = module.Stream(gpu)
    side.wait_stream(module.current_stream(gpu))
    if after_forward:
        loss_of(twins.model, 0)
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


def test_a_forked_child_has_the_new_weights():
    twins = stepped()
    if not (pid := os.fork()):
        torch.set_num_threads(1)
        os._exit(int(not torch.equal(twins.model[-2].weight, twins.plain_model[-2].weight)))
    assert os.waitpid(pid, 0)[1] == 0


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
    del model
    gc.collect()
    assert store() is None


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
