"""With every activation sent to disk, autograd gives the same bits and the same errors."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from offloadctl import AdaptiveOffload, PolicyError, StorageError, load_policy
from offloadctl.tensors.saved import SavedStorage
from tests.faults.faulty_engine import FaultyEngine
from tests.training import assert_identical

ROWS, WIDTH, DEPTH = 256, 96, 6
ACTIVATION_BYTES = 4 * ROWS * WIDTH
ON_DISK = {"placement": {"nvme": 1.0}, "offload": "activations"}


class Block(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.linear, self.then = nn.Linear(WIDTH, WIDTH), then

    def forward(self, hidden):
        return self.then(self.linear(hidden))


def stack(device, then=torch.tanh):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(then) for _ in range(DEPTH))).to(device)


def batch(device):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(1)).to(device)


def backward(model, inputs):
    model(inputs).float().square().mean().backward()


def wrap(model, policy=ON_DISK):
    return AdaptiveOffload(torch.optim.SGD(model.parameters(), lr=0.1), policy, model)


def compare(model, inputs, run=backward, policy=ON_DISK):
    """Returns the most that was offloaded in an iteration."""
    results, most_bytes = [], 0
    for each in (copy.deepcopy(model), model):
        opt = wrap(each, policy) if each is model else torch.optim.SGD(each.parameters(), lr=0.1)
        torch.manual_seed(2)
        outcomes = []
        for _ in range(2):
            opt.zero_grad()
            outcomes.append(run(each, inputs))
            opt.step()
        if each is model:
            most_bytes = sum(opt.stats().activation_bytes.values())
            opt.close()
        results.append([outcomes, [param.detach() for param in each.parameters()]])
    assert_identical(*results)
    return most_bytes


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(values, None, values * values)
        return values**3

    @staticmethod
    def backward(ctx, grad):
        _, _, squares = ctx.saved_tensors
        return 3 * grad * squares


class ReadOnce(Cube):
    clear_saved_tensors_on_access = True


class Named(Cube):
    @staticmethod
    def forward(ctx, values):
        ctx.name = "cube"
        return Cube.forward(ctx, values)


def in_halves(hidden):
    first, second = hidden.chunk(2, dim=1)
    return torch.cat([first * second, second.t().sin().t()], dim=1)


@pytest.mark.parametrize(
    "then",
    [
        torch.tanh,
        torch.relu_,
        Cube.apply,
        ReadOnce.apply,
        Named.apply,
        in_halves,
        lambda hidden: hidden[:1].expand_as(hidden) * hidden.view(torch.int32).clamp(-1, 1),
        lambda hidden: nn.functional.dropout(hidden, 0.3),
        lambda hidden: torch.view_as_complex(hidden.view(ROWS, -1, 2)).conj().exp().abs().repeat(1, 2),
    ],
    ids=[
        *("an output", "in place", "a function", "one that is read once", "one with a name"),
        *("views", "strides and dtypes", "a mask", "conjugates"),
    ],
)
def test_what_operators_save_comes_back_as_it_was(then):
    assert compare(stack("cpu", then), batch("cpu")) >= (DEPTH - 2) * ACTIVATION_BYTES


@pytest.mark.parametrize(
    "shares", [{"nvme": 1.0}, {"cpu": 1.0}, {"gpu": 0.3, "cpu": 0.3, "nvme": 0.4}], ids=str
)
def test_they_leave_a_gpu_for_either_tier(gpu, shares):
    assert (
        compare(stack(gpu, in_halves), batch(gpu), policy=ON_DISK | {"placement": shares}) >= ACTIVATION_BYTES
    )


def test_channels_last_stays_so():
    layers = [
        layer for _ in range(4) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU())
    ]
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    assert compare(model, torch.randn(4, 8, 16, 16).to(memory_format=torch.channels_last))


def test_blocks_may_hand_on_a_dict():
    class OnADict(nn.Linear):
        def forward(self, features):
            return {"hidden": super().forward(features["hidden"]).tanh()}

    def run(model, inputs):
        model({"hidden": inputs})["hidden"].square().mean().backward()

    model = nn.Sequential(*(OnADict(WIDTH, WIDTH) for _ in range(DEPTH)))
    assert compare(model, batch("cpu"), run) >= (DEPTH - 3) * ACTIVATION_BYTES


def twice(model, inputs):
    loss = model(inputs).square().mean()
    loss.backward(retain_graph=True)
    model(inputs)  # Its hooks send the first graph's away again.
    loss.backward()


def with_a_penalty(model, inputs):
    inputs = inputs.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    (slope.square().mean() + model(inputs).mean()).backward()


def two_graphs(model, inputs):
    first, second = model(inputs).mean(), model(-inputs).square().mean()
    first.backward()
    second.backward()


def under_autocast(model, inputs):
    with torch.autocast(inputs.device.type, torch.bfloat16):
        outputs = model(inputs)
    outputs.float().square().mean().backward()


def nested_checkpoints(model, inputs):
    def pair(hidden, first, second):
        return checkpoint(second, checkpoint(first, hidden, use_reentrant=False), use_reentrant=False)

    hidden = checkpoint(pair, model[0](inputs), model[1], model[2], use_reentrant=False)
    model[5](checkpoint(pair, hidden, model[3], model[4], use_reentrant=False)).square().mean().backward()


def checkpointed(is_reentrant, **options):
    def run(model, inputs):
        hidden = model[0](inputs)
        for block in model[1:]:
            hidden = checkpoint(block, hidden, use_reentrant=is_reentrant, **options)
        hidden.square().mean().backward()

    return run


def beside_torch_func(model, inputs):
    hidden = model(inputs)
    slope = torch.func.grad(lambda values: model(values).square().sum())(inputs)
    rows = torch.func.vmap(model)(inputs.view(4, -1, WIDTH))
    (hidden * slope + rows.flatten(0, 1)).mean().backward()


def partly_under_own_hooks(model, inputs):
    packed = []
    hidden = model[:-2](inputs)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: packed.append(t.shape) or t.half(), torch.Tensor.float
    ):
        hidden = model[-2](hidden)
    model[-1](hidden).square().mean().backward()
    return len(packed)


def with_compiled_autograd(model, inputs):
    loss = model(inputs).square().mean()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()


def with_compiled_blocks(model, inputs):
    hidden = inputs
    for block in model:
        hidden = compiled(block.linear(hidden))
    hidden.square().mean().backward()


compiled = torch.compile(lambda hidden: hidden.sin() * hidden.sigmoid(), backend="aot_eager")
LOOPS = {
    "retain_graph": twice,
    "double backward": with_a_penalty,
    "two graphs": two_graphs,
    "autocast": under_autocast,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "nested checkpoints": nested_checkpoints,
    "selective checkpoint": checkpointed(
        False, context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    ),
    "own hooks": partly_under_own_hooks,
}


@pytest.mark.parametrize("run", LOOPS.values(), ids=LOOPS)
def test_loops(device, run):
    assert compare(stack(device), batch(device), run) >= ACTIVATION_BYTES


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("run", [beside_torch_func, with_compiled_blocks, with_compiled_autograd])
def test_transforms(run):
    assert compare(stack("cpu"), batch("cpu"), run) >= ACTIVATION_BYTES


@pytest.mark.parametrize("run", [backward, under_autocast, checkpointed(False)])
def test_beside_paged_weights_and_gradients(device, run):
    policy = ON_DISK | {"offload": ["parameters", "gradients", "activations"]}
    assert compare(stack(device), batch(device), run, policy) >= ACTIVATION_BYTES


@pytest.mark.parametrize("edited_after", [1, 4], ids=["before it is taken over", "afterwards"])
def test_an_edit_in_place_raises_as_in_torch(edited_after):
    model, kept = stack("cpu"), []
    _opt = wrap(model)
    model[1].register_forward_hook(lambda _module, _inputs, output: kept.append(output))
    model[edited_after].register_forward_hook(lambda *_: (kept.pop().detach().mul_(2), None)[1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward(model, batch("cpu"))


def test_what_the_program_holds_stays_and_shows_its_edits():
    def run(model, inputs):
        kept = []
        hooks = [block.register_forward_hook(lambda _m, _i, output: kept.append(output)) for block in model]
        loss = model(inputs).square().mean()
        kept[1].data.mul_(0.5)
        kept[2].data = torch.ones_like(kept[2])
        loss.backward()
        for hook in hooks:
            hook.remove()
        return [tensor.detach() for tensor in kept]

    assert compare(stack("cpu"), batch("cpu"), run) == 0


def test_a_saved_tensor_keeps_the_attributes_that_it_was_given():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            copied = values.clone()
            copied.scale = 2
            ctx.save_for_backward(copied)
            return values.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos() * ctx.saved_tensors[0].scale

    assert compare(stack("cpu", Scaled.apply), batch("cpu"))


def test_a_graph_that_is_dropped_frees_its_memory_and_its_disk_space(gpu):
    model, inputs = stack(gpu), batch(gpu)
    opt, module = wrap(model), torch.get_device_module(gpu)
    disk, before_bytes = opt._session.store.tiers.disk, module.memory_allocated(gpu)
    gc.disable()
    try:
        loss = model(inputs).sum()
        opt.flush()
        assert sum(disk.bytes_by_folder().values()) >= (DEPTH - 2) * ACTIVATION_BYTES
        assert module.memory_allocated(gpu) - before_bytes < 3 * ACTIVATION_BYTES
        del loss
        assert not disk.bytes_by_folder()
        assert module.memory_allocated(gpu) == before_bytes
    finally:
        gc.enable()


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_a_graph_outlives_the_wrapper(closes):
    model, inputs = stack("cpu"), batch("cpu")
    plain, opt = copy.deepcopy(model), wrap(model)
    loss = model(inputs).square().mean()
    opt.flush()
    session = weakref.ref(opt._session)
    if closes:
        opt.close()
    del opt
    gc.collect()
    assert session() is None
    loss.backward()
    backward(plain, inputs)
    assert_identical(*([param.grad for param in each.parameters()] for each in (model, plain)))


def test_one_that_is_still_being_written_is_served_from_memory():
    with FaultyEngine() as engine:
        engine.advance = lambda: None
        model = stack("cpu")[:3]
        opt = wrap(model)
        backward(model, batch("cpu"))
        assert opt.stats().disk_written_bytes > 0 == opt.stats().disk_read_bytes


def test_one_that_does_not_read_back_fails_the_pass_and_not_the_optimizer():
    faults = {}
    with FaultyEngine(0, lambda operation, _folder: faults.get(operation)):
        model, inputs = stack("cpu"), batch("cpu")
        opt = wrap(model)
        loss = model(inputs).mean()
        opt.flush()
        faults["read"] = "read error"
        with pytest.raises(StorageError, match="repeat the pass"):
            loss.backward()
        faults.clear()
        opt.zero_grad()
        backward(model, inputs)
        opt.step()


@pytest.mark.parametrize("fault", [("write", "write error"), ("reserve", "disk full")], ids=lambda f: f[1])
def test_they_stay_if_the_disk_takes_none(fault):
    with FaultyEngine(0, lambda operation, _folder: fault[1] if operation == fault[0] else None):
        compare(stack("cpu"), batch("cpu"))


def test_the_disks_limit_holds():
    limit_bytes = 2 * ACTIVATION_BYTES
    most_bytes = compare(stack("cpu"), batch("cpu"), policy=ON_DISK | {"nvme": {"limit": f"{limit_bytes}B"}})
    assert 0 < most_bytes <= limit_bytes


@pytest.mark.parametrize(
    "policy", [None, {"placement": {"nvme": 1.0}, "offload": "all"}], ids=["fits", "shares"]
)
def test_none_moves_unless_it_has_to_or_is_named(policy):
    assert compare(stack("cpu"), batch("cpu"), policy=policy) == 0


def test_they_need_the_model():
    assert "activations" in load_policy({"offload": "all"}).offload
    with pytest.raises(PolicyError, match="activations can move only if the wrapper is given their model"):
        AdaptiveOffload(torch.optim.SGD(stack("cpu").parameters()), ON_DISK)


def test_a_program_may_free_a_saved_storage_that_backward_will_not_read():
    class Shaped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            ctx.save_for_backward(freed := values.clone())
            unread.append(freed.untyped_storage())
            return values.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * len(ctx.saved_tensors[0])

    def then(hidden):
        while unread:
            unread.pop().resize_(0)
        return Shaped.apply(hidden)

    unread = []
    assert compare(stack("cpu", then), batch("cpu"))


def test_a_loop_that_keeps_its_outputs_does_not_take_quadratic_time(monkeypatch):
    looks, look = [], SavedStorage.is_autograds_alone
    monkeypatch.setattr(SavedStorage, "is_autograds_alone", lambda self: looks.append(1) or look(self))
    cell, outputs, steps = Block(torch.tanh), [batch("cpu")], 600
    _opt = wrap(cell)
    for _ in range(steps):
        outputs.append(cell(outputs[-1]))
    assert steps < len(looks) < 150 * steps


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")
def test_blocks_may_run_on_streams_of_their_own(gpu, monkeypatch):
    module, recorded, record = torch.get_device_module(gpu), [], torch.Tensor.record_stream
    streams = [module.Stream(gpu) for _ in range(2)]

    def noting(tensor, stream):
        recorded.append(stream)
        record(tensor, stream)

    def run(model, inputs):
        main = module.current_stream(gpu)
        for stream in streams:
            stream.wait_stream(main)
        outputs = []
        for stream, blocks in zip(streams, (model[:3], model[3:]), strict=True):
            with module.stream(stream):
                hidden = blocks[0](inputs)
                outputs.append(blocks[1:](hidden).sin().mean())
                del hidden  # So it is on the next stream that it is found free to leave.
        for stream in streams:
            main.wait_stream(stream)
        model[0](sum(outputs) * inputs).mean().backward()
        module.synchronize(gpu)

    monkeypatch.setattr(torch.Tensor, "record_stream", noting)
    assert compare(stack(gpu), batch(gpu), run, ON_DISK | {"placement": {"cpu": 1.0}})
    assert recorded
