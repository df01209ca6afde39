import itertools
import multiprocessing
import threading
import time
from pathlib import Path

import pytest
import torch

from offloadctl._native import ADAM_KERNELS, FloatFormat, adam_update, copy_with_checksums
from offloadctl.sensors.procfs import read_file
from offloadctl.tiers.compute_threads import stop_threads
from offloadctl.update.config import refresh_master
from offloadctl.update.native_adam import Slice, takes, update
from offloadctl.update.units import register_optimizer
from tests.native.system import releases_the_gil

HALVES = [torch.bfloat16, torch.float16]
DTYPES = [torch.float32, *HALVES]
TENSORS = Slice._fields[:6]
SETTINGS = {
    "plain": {},
    "l2": dict(weight_decay=0.1),
    "adamw": dict(weight_decay=0.1, decoupled_weight_decay=True),
    "amsgrad": dict(amsgrad=True, betas=(0.3, 0.6), eps=1e-3),
    "all": dict(amsgrad=True, maximize=True, weight_decay=0.3, lr=torch.tensor(0.25)),
}
EDGES = [
    0.0,
    -0.0,
    1e-45,
    -1e-39,
    1e-20,
    6e-8,
    1.0,
    -65504.0,
    65520.0,
    3e38,
    torch.inf,
    -torch.inf,
    torch.nan,
]
SEVERAL_TASKS = 100_003

every_kernel = pytest.mark.parametrize("kernel", ADAM_KERNELS)


@pytest.fixture(autouse=True)
def _seeded_and_without_threads():
    torch.manual_seed(0)
    stop_threads()
    yield
    stop_threads()


def group_of(**settings):
    return {**torch.optim.Adam([torch.zeros(1)], lr=0.01).defaults, **settings}


def slice_of(values, grad, dtype=torch.float32, amsgrad=False):
    """At its third step, with moments of about the gradient's size."""
    length = len(values)
    master = None if dtype == torch.float32 else values.clone()
    maximum = torch.rand(length) if amsgrad else None
    return Slice(
        values.to(dtype, copy=True), grad, master, torch.randn(length), torch.rand(length), maximum, 3
    )


def random_slice(length, dtype=torch.float32, amsgrad=False):
    return slice_of(torch.randn(length), torch.randn(length).to(dtype), dtype, amsgrad)


def mapped(piece, function):
    tensors = {name: getattr(piece, name) for name in TENSORS}
    return piece._replace(**{name: function(t) for name, t in tensors.items() if t is not None})


def updated(group, piece, *args, **kwargs):
    piece = mapped(piece, torch.clone)
    update(group, [piece], *args, **kwargs)
    return piece


def differing(a, b):
    pairs = {name: (getattr(a, name), getattr(b, name)) for name in TENSORS if getattr(a, name) is not None}
    return [name for name, (x, y) in pairs.items() if not x.view(torch.uint8).equal(y.view(torch.uint8))]


def values_of(piece):
    return piece.weight if piece.master is None else piece.master


def moments_of(piece):
    return {name: getattr(piece, name) for name in TENSORS[3:] if getattr(piece, name) is not None}


def by_torch(group, piece, divisor=1.0, dtype=torch.float64):
    param = values_of(piece).to(dtype, copy=True)
    param.grad = piece.grad.to(dtype) / divisor
    state = {name: moment.to(dtype, copy=True) for name, moment in moments_of(piece).items()}
    optimizer = torch.optim.Adam([{**group, "params": [param]}])
    optimizer.state[param] = {**state, "step": torch.tensor(piece.step - 1.0)}
    optimizer.step()
    return param, state


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_step_is_within_rounding_of_torch_in_float64(settings):
    group = group_of(**settings)
    for dtype, grad_dtype, step in itertools.product(DTYPES, DTYPES, (1, 7, 100_000)):
        piece = slice_of(torch.randn(1003), (96 * torch.randn(1003)).to(grad_dtype), dtype, group["amsgrad"])
        piece = piece._replace(step=step)
        values, moments = by_torch(group, piece, 96.0)
        result = updated(group, piece, 96.0)
        torch.testing.assert_close(values_of(result).double(), values, rtol=3e-7, atol=3e-7)
        torch.testing.assert_close(moments_of(result), moments, rtol=3e-7, atol=3e-7, check_dtype=False)
        assert result.weight.equal(values_of(result).to(dtype))
        assert result.grad.equal(piece.grad)


@every_kernel
def test_a_gradient_factor_gives_the_bits_of_multiplying_first(kernel):
    for dtype, grad_dtype, factor in itertools.product(DTYPES, DTYPES, (0.3, 3e-5, 900.0, 0.0, torch.nan)):
        grad = torch.cat([torch.tensor(EDGES), torch.randn(1003)]).to(grad_dtype)
        piece, operand = slice_of(torch.randn(len(grad)), grad, dtype), torch.tensor(factor, dtype=grad_dtype)
        expected = updated(group_of(), piece._replace(grad=grad * operand), 3.0, kernel=kernel)
        result = updated(group_of(), piece._replace(gradient_factor=operand.item()), 3.0, kernel=kernel)
        assert differing(result, expected._replace(grad=grad)) == []


def test_a_long_run_drifts_from_float64_no_more_than_torchs_own():
    piece = random_slice(512)._replace(moments_are_new=True)
    exact, rounded = piece.weight.double(), piece.weight.clone()
    optimizer = torch.optim.AdamW([exact, rounded], lr=0.01)
    for step in range(1, 301):
        rounded.grad = torch.randn(512) * torch.logspace(-9, 3, 512)
        exact.grad = rounded.grad.double()
        optimizer.step()
        update(optimizer.defaults, [piece._replace(grad=rounded.grad, step=step, moments_are_new=step == 1)])
    assert (piece.weight - exact).norm() < 1.2 * (rounded - exact).norm()


@every_kernel
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_denormals_infinities_and_nan_come_out_as_in_float64(kernel, settings):
    group = group_of(**settings)
    # Finite values that overflow only in fp32 have no counterpart in float64.
    edges = torch.tensor([edge for edge in EDGES if edge != 3e38])
    piece = slice_of(*torch.cartesian_prod(edges, edges).T.contiguous(), amsgrad=group["amsgrad"])
    for moment in moments_of(piece).values():
        moment.fill_(1e-41)
    values, moments = by_torch(group, piece)
    result = updated(group, piece, kernel=kernel)
    # torch's lerp makes NaN of an infinite gradient when beta1 is small. The weight is NaN either way.
    moments["exp_avg"] = torch.where(result.exp_avg.isinf(), result.exp_avg, moments["exp_avg"])
    close = dict(rtol=1e-6, equal_nan=True, check_dtype=False)
    torch.testing.assert_close(moments_of(result), moments, atol=3e-45, **close)
    # A denormal moment's last bit is divided by eps.
    torch.testing.assert_close(result.weight, values, atol=3e-45 / group["eps"], **close)


def hostile_slice(length, dtype, grad_dtype, amsgrad):
    """Ordinary values, mixed in every tensor with edge cases and with any bits at all."""

    def spoiled(tensor):
        edges = torch.tensor(EDGES)[torch.randint(len(EDGES), (length,))].to(tensor.dtype)
        noise = torch.randint(256, (tensor.nbytes,), dtype=torch.uint8).view(tensor.dtype)
        choice = torch.rand(length)
        return torch.where(choice < 0.1, edges, torch.where(choice < 0.2, noise, tensor))

    return mapped(slice_of(torch.randn(length), torch.randn(length).to(grad_dtype), dtype, amsgrad), spoiled)


@pytest.mark.parametrize("settings", ["adamw", "all"])
@pytest.mark.parametrize(("dtype", "grad_dtype"), list(itertools.product(DTYPES, DTYPES)), ids=str)
def test_bits_do_not_depend_on_kernel_threads_length_or_alignment(settings, dtype, grad_dtype):
    group = group_of(**SETTINGS[settings])
    piece = hostile_slice(SEVERAL_TASKS, dtype, grad_dtype, group["amsgrad"])
    expected = updated(group, piece, 3.0, kernel="portable", threads=1)
    assert "weight" in differing(expected, piece)
    ragged = [*itertools.accumulate(range(40)), 50_001, SEVERAL_TASKS]
    for kernel, (threads, cuts) in itertools.product(
        ADAM_KERNELS, [(1, ragged), (2, [0, None]), (5, ragged)]
    ):
        result = mapped(piece, torch.clone)
        slices = [mapped(result, lambda t, at=slice(*cut): t[at]) for cut in itertools.pairwise([0, *cuts])]
        update(group, slices, 3.0, kernel=kernel, threads=threads)
        assert differing(result, expected) == [], (kernel, threads)


def test_bits_do_not_depend_on_the_callers_denormal_mode_which_is_kept():
    piece = hostile_slice(10 * SEVERAL_TASKS, torch.float32, torch.float32, False)
    expected = updated(group_of(), piece, threads=1)
    torch.set_flush_denormal(True)
    try:
        stop_threads()
        # A copy starts the same threads.
        source, target = torch.zeros(2, 4 << 20, dtype=torch.uint8)
        copy_with_checksums([(target.data_ptr(), source.data_ptr(), len(source))] + [(0, 0, 0)] * 3, 4)
        result = updated(group_of(), piece, threads=4)
        assert (torch.tensor(1e-30) * 1e-10).view(torch.int32) == 0
    finally:
        torch.set_flush_denormal(False)
    assert differing(result, expected) == []


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@every_kernel
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_reads_every_16_bit_gradient_exactly(kernel, dtype):
    grad = every_value(dtype)
    result = updated(group_of(betas=(0.0, 0.5)), slice_of(torch.zeros(2**16), grad), kernel=kernel)
    torch.testing.assert_close(result.exp_avg, grad.float(), rtol=0, atol=0, equal_nan=True)


@every_kernel
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounds_like_torch_at_and_beside_every_tie(kernel, dtype):
    exact = every_value(dtype).double()
    ties = torch.cat([(exact[1:] + exact[:-1]) / 2, torch.tensor([65520.0, 2.0**128 - 2.0**119])]).float()
    beside = [ties.nextafter(torch.tensor(limit)) for limit in (torch.inf, -torch.inf)]
    widest_nans = torch.tensor([2**31 - 1, -1], dtype=torch.int32).view(torch.float32)
    values = torch.cat([widest_nans, exact.float(), ties, *beside])
    result = updated(group_of(lr=0.0), slice_of(values, torch.ones_like(values), dtype), kernel=kernel)
    torch.testing.assert_close(result.master, values, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(result.weight, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@every_kernel
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_master_takes_over_only_what_the_user_changed(kernel, dtype):
    piece = random_slice(1003, dtype)
    piece.weight[::3] = 0.5
    piece.master[:2], piece.weight[:3] = torch.nan, torch.tensor([-0.0, 2.0, torch.nan])
    refreshed = mapped(piece, torch.clone)
    refresh_master(refreshed.master, refreshed.weight)
    expected = updated(group_of(), refreshed._replace(weight=refreshed.master, grad=piece.grad, master=None))
    result = updated(group_of(), piece, kernel=kernel)
    assert result.master.view(torch.int32).equal(expected.weight.view(torch.int32))
    assert result.master.isnan().nonzero().tolist() == [[2]]


@every_kernel
def test_new_state_is_not_read(kernel):
    group, piece = group_of(amsgrad=True), random_slice(1003, torch.bfloat16, amsgrad=True)
    zeros = {name: torch.zeros(1003) for name in moments_of(piece)}
    expected = updated(group, piece._replace(master=piece.weight.float(), **zeros))
    piece = piece._replace(moments_are_new=True, master_is_new=True)
    assert differing(updated(group, piece, kernel=kernel), expected) == []


def test_each_slice_has_its_own_step_flags_and_types():
    pieces = [
        random_slice(50, dtype)._replace(step=n + 1, moments_are_new=n == 0) for n, dtype in enumerate(DTYPES)
    ]
    expected = [updated(group_of(), piece) for piece in pieces]
    update(group_of(), iter([*pieces, random_slice(0)]))
    assert list(map(differing, pieces, expected)) == [[], [], []]


def without_memory():
    tensor = torch.zeros(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(grad=torch.zeros(7)), "expected 8 contiguous"),
        (dict(exp_avg=torch.zeros(16)[::2]), "contiguous"),
        (dict(exp_avg_sq=torch.zeros(8, dtype=torch.bfloat16)), r"of \[torch.float32\]"),
        (dict(weight=torch.zeros(8, dtype=torch.float64)), "torch.float32, torch.bfloat16, torch.float16"),
        (dict(grad=torch.zeros(8, device="meta")), "on the CPU"),
        (dict(weight=torch.zeros(8, dtype=torch.float16)), "needs a master"),
        (dict(master=torch.zeros(8)), "takes none"),
        (dict(max_exp_avg_sq=torch.zeros(8)), "amsgrad"),
        (dict(exp_avg=None), "no memory"),
        (dict(exp_avg=without_memory()), "no memory"),
        (dict(step=0), "first step"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_malformed_slice_changes_nothing(change, message):
    good = random_slice(8)
    before = mapped(good, torch.clone)
    with pytest.raises(ValueError, match=message):
        update(group_of(), [good, random_slice(8)._replace(**change)])
    assert differing(good, before) == []


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match="no Adam kernel named 'mmx'"):
        update(group_of(), [], kernel="mmx")


def compute_threads():
    names = [task / "comm" for task in Path("/proc/self/task").iterdir()]
    return {name.parent.name for name in names if read_file(name) == b"offload-compute\n"}


def await_thread_count(count):
    """A thread takes its name a moment after it starts, and leaves /proc a moment after it is joined."""
    for _ in range(3000):
        if len(found := compute_threads()) == count:
            return found
        time.sleep(0.01)
    raise AssertionError(f"{len(found)} threads, not {count}")


def test_threads_start_when_useful_persist_and_stop(monkeypatch):
    monkeypatch.setattr("offloadctl.tiers.compute_threads.usable_cores", lambda: 3)
    update(group_of(), [random_slice(100)])
    await_thread_count(0)
    update(group_of(), [random_slice(SEVERAL_TASKS)])
    started = await_thread_count(2)
    update(group_of(), [random_slice(SEVERAL_TASKS)])
    assert compute_threads() == started
    stop_threads()
    await_thread_count(0)


def test_a_child_forked_during_updates_starts_its_own_threads():
    group, piece, done = group_of(), random_slice(SEVERAL_TASKS), threading.Event()
    expected, busy = updated(group, piece).weight.numpy().tobytes(), random_slice(10 * SEVERAL_TASKS)

    def keep_updating():
        while not done.is_set():
            update(group, [busy], threads=3)

    # torch's own threads do not survive a fork, so the child calls none of its kernels.
    def in_child():
        update(group, [piece], threads=3)
        await_thread_count(2)
        assert piece.weight.numpy().tobytes() == expected

    other = threading.Thread(target=keep_updating)
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    other.start()
    try:
        await_thread_count(2)
        child.start()
    finally:
        done.set()
        other.join()
    child.join(60)
    assert child.exitcode == 0


def test_releases_the_gil():
    piece = random_slice(SEVERAL_TASKS)
    # Not through `update`: some of torch's accessors release the GIL themselves.
    weight, grad, mean, square = (t.data_ptr() for t in (*piece[:2], *piece[3:5]))
    record = (
        SEVERAL_TASKS,
        weight,
        FloatFormat.FLOAT32,
        grad,
        FloatFormat.FLOAT32,
        0,
        mean,
        square,
        0,
        1,
        False,
        False,
        1.0,
    )
    settings = dict(lr=0.1, beta1=0.9, beta2=0.9, eps=1.0, weight_decay=0.0, decoupled=False, maximize=False)
    assert releases_the_gil(
        lambda: adam_update([record], gradient_divisor=1.0, threads=1, kernel="portable", **settings)
    )


class Renamed(torch.optim.AdamW):
    pass


class OwnStep(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class OwnSlicedStep(OwnStep):
    pass


class OwnState(torch.optim.Adam):
    def _init_group(self, *args):
        return super()._init_group(*args)


def is_taken(cls, dtype=torch.float32, has_master=False, **settings):
    param = torch.zeros(4, dtype=dtype)
    optimizer = cls([{"params": [param], **settings}])
    return takes(optimizer, optimizer.param_groups[0], param, has_master)


def test_takes_only_torchs_own_adam_on_fp32_values():
    register_optimizer(OwnSlicedStep, "slice")
    assert all(is_taken(cls) for cls in (torch.optim.AdamW, torch.optim.Adam, Renamed))
    assert not any(is_taken(cls) for cls in (torch.optim.NAdam, OwnStep, OwnSlicedStep, OwnState))
    assert all(is_taken(Renamed, dtype, has_master=True, fused=True, amsgrad=True) for dtype in HALVES)
    assert not any(is_taken(Renamed, dtype) for dtype in (*HALVES, torch.float64, torch.complex64))
    assert not any(is_taken(Renamed, **{name: True}) for name in ("capturable", "differentiable"))
