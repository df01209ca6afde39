"""Runs torch's databases of operators and modules, and every method of Tensor, on offloaded operands.

Importing the databases changes torch's global settings, so these are for a child process. Each returns how
many calls it compared, and the differences that it found.
"""

import contextlib
import copy
import faulthandler
import functools
import itertools
import sys
import warnings
from pathlib import Path

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from offloadctl.policy.placement import Split
from offloadctl.tensors import aliases
from offloadctl.tensors.eviction import manage
from offloadctl.tensors.predicates import is_in_plain_memory, plain_class
from tests.tensors.evictor import Evictor
from tests.training import bits

CPU = torch.device("cpu")


class InsideAMode(TorchDispatchMode):
    """Calls a function where torch has switched off every dispatch key above Python's."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.result = self.function()
        return operator(*args, **(kwargs or {}))


def inside_a_mode(function):
    with InsideAMode(function) as mode:
        torch.empty(0)
    return mode.result


def under_autocast(function):
    with torch.autocast("cpu"):
        return function()


def in_inference_mode(function):
    with torch.inference_mode():
        return function()


def with_saved_tensor_hooks(function):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        return function()


SETTINGS = [lambda f: f(), inside_a_mode, under_autocast, in_inference_mode, with_saved_tensor_hooks]


def is_movable(value):
    return isinstance(value, torch.Tensor) and is_in_plain_memory(value) and value.numel() > 0


def own_copy(value):
    """With the same layout, on a storage that nothing else has."""
    if not is_movable(value):
        return value
    storage = value.untyped_storage().clone()
    leaf = value.detach().new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
    return leaf.requires_grad_(value.requires_grad)


def described(value):
    if not isinstance(value, torch.Tensor):
        return repr(value) if isinstance(value, int | float | complex | str | torch.dtype) else type(value)
    kind = plain_class(type(value)), value.dtype, value.layout, value.requires_grad
    if value.is_nested or value.is_meta:
        return kind
    with torch.inference_mode(value.is_inference()):
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
    dense = dense.clone(memory_format=torch.contiguous_format).resolve_conj().resolve_neg()
    # NaN has many bit patterns, and which one a kernel gives can depend on alignment.
    dense = dense.nan_to_num(7.0) if dense.dtype in (torch.float32, torch.bfloat16) else dense
    strides = value.stride() if value.layout == torch.strided else None
    return *kind, value.shape, strides, bits(dense).numpy().tobytes() if dense.numel() else b""


class Comparison:
    def __init__(self, folder):
        faulthandler.enable()
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        self.store = Evictor(Path(folder), CPU).store
        self.calls = self.evictions = 0
        self.differences = []

    def evict(self, tensors):
        self.store.end_loans()
        storages = [manage(tensor, self.store) for tensor in tensors if is_movable(tensor)]
        leaving = [s for s in storages if s.nbytes and not s.blocks and s.can_move()]
        self.store.mover.demote({storage: Split(0, 0, storage.nbytes) for storage in leaving})
        self.evictions += sum(aliases.storage_of(t).nbytes() == 0 for t in tensors if is_movable(t))

    def _outcome(self, prepare, setting, evict):
        """Evicting after each stage loses any write that the guard has missed."""
        function, operands = prepare()
        evict(operands)
        torch.default_generator.manual_seed(0)
        try:
            results = pytree.tree_leaves(setting(function))
            evict(operands)
            tracked = [r for r in results if isinstance(r, torch.Tensor) and r.grad_fn is not None]
            if tracked := [r for r in tracked if r.layout == torch.strided and not r.is_nested]:
                torch.autograd.backward(tracked, [torch.ones_like(result) for result in tracked])
                evict(operands)
        except Exception as error:
            return [type(error), "offloadctl" in str(error) and str(error)[:50]]
        gradients = [t.grad for t in operands if isinstance(t, torch.Tensor) and t.is_leaf]
        return list(map(described, (*results, *operands, *gradients)))

    def check(self, name, prepare, setting=SETTINGS[0]):
        """`prepare` returns a call and its operands, both new."""
        print(name, file=sys.stderr)
        expected = self._outcome(prepare, setting, lambda _: None)
        actual = self._outcome(prepare, setting, self.evict)
        self.calls += 1
        # Some kernels leave parts of their results unwritten.
        if actual != expected and all(
            self._outcome(prepare, setting, lambda _: None) == expected for _ in range(5)
        ):
            pairs = itertools.zip_longest(actual, expected)
            first = next((repr(a)[:150], repr(b)[:150]) for a, b in pairs if a != b)
            self.differences.append(f"{name} {setting.__name__}: {first}")

    def check_call(self, name, function, args, kwargs, setting=SETTINGS[0]):
        def prepare():
            new_args, new_kwargs = pytree.tree_map(own_copy, (args, kwargs))
            leaves = pytree.tree_leaves((new_args, new_kwargs))
            return lambda: function(*new_args, **new_kwargs), [t for t in leaves if torch.is_tensor(t)]

        self.check(name, prepare, setting)

    def summary(self):
        return {"calls": self.calls, "evictions": self.evictions, "differences": self.differences}


def _with_settings(samples, most, turn):
    """Every sample in every setting, or a few samples that take turns at the settings."""
    if most is None:
        return itertools.product(samples, SETTINGS)
    return zip(itertools.islice(samples, most), turn, strict=False)


def operators(folder, most_samples, part, parts):
    from torch.testing._internal import common_methods_invocations as databases

    comparison, turn = Comparison(folder), itertools.cycle(SETTINGS)
    for op in databases.op_db[part::parts]:
        supported = op.supported_dtypes("cpu")
        dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if d in supported), None)
        if dtype is None or getattr(op, "has_nondeterministic_output", False) or "empty" in op.name:
            continue
        torch.default_generator.manual_seed(0)
        has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = (s for s in op.sample_inputs("cpu", dtype, has_gradient) if _has_bytes(s))
        for sample, setting in _with_settings(samples, most_samples, turn):
            if op.name == "linalg.lstsq" and sample.kwargs.get("driver") in (None, "gelsy"):
                continue  # That driver's bits vary from call to call.
            if setting is inside_a_mode and _has_sparse(sample):
                continue  # Sparse kernels outrank the backstop. test_ordinary_calls.py has what happens.
            name, args = f"{op.name}.{op.variant_test_name}", (sample.input, *sample.args)
            comparison.check_call(name, op, args, sample.kwargs, setting)
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, sample.kwargs))
            if op.inplace_variant and not sample.broadcasts_input and "resize" not in op.name:
                comparison.check_call(f"{name} in place", op.inplace_variant, args, kwargs, setting)
            if op.supports_out and "out" not in kwargs:
                with contextlib.suppress(RuntimeError, TypeError):
                    out = op(*copy.deepcopy(args), **copy.deepcopy(kwargs))
                    out = pytree.tree_map_only(torch.Tensor, torch.zeros_like, out)
                    out = tuple(out) if isinstance(out, tuple) else out
                    comparison.check_call(f"{name} out", op, args, kwargs | {"out": out}, setting)
    return comparison.summary()


def _has_bytes(sample):
    leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    return any(is_movable(leaf) and leaf.numel() > 1 for leaf in leaves)


def _has_sparse(sample):
    leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    return any(torch.is_tensor(leaf) and leaf.layout != torch.strided for leaf in leaves)


def modules(folder, most_samples, part, parts):
    from torch.testing._internal.common_modules import module_db

    comparison, turn = Comparison(folder), itertools.cycle(SETTINGS)
    for info, is_training in itertools.product(module_db[part::parts], (True, False)):
        torch.default_generator.manual_seed(0)
        options = dict(device="cpu", dtype=torch.float32, requires_grad=True, training=is_training)
        samples = (s for s in info.module_inputs_func(info, **options) if s.forward_input is not None)
        for sample, setting in _with_settings(samples, most_samples, turn):

            def prepare(info=info, sample=sample, is_training=is_training):
                torch.default_generator.manual_seed(0)
                made_with, given = sample.constructor_input, sample.forward_input
                module = info.module_cls(*copy.deepcopy(made_with.args), **copy.deepcopy(made_with.kwargs))
                args, kwargs = pytree.tree_map(own_copy, (given.args, given.kwargs))
                inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
                own = [t for t in (*module.parameters(), *module.buffers()) if is_movable(t)]
                return lambda: module.train(is_training)(*args, **kwargs), [*own, *inputs]

            comparison.check(info.name, prepare, setting)
    return comparison.summary()


class Marked(torch.Tensor):
    pass


# Their results are addresses, or memory that nobody has written.
_UNREPEATABLE = ("data_ptr", "const_data_ptr", "__hash__", "new_empty", "new_empty_strided", "new")
_UNREPEATABLE += ("resize", "resize_", "resize_as", "resize_as_")
# Naming dimensions is refused for a guarded tensor, and newer torch no longer has it.
_NAMING = ("refine_names", "rename", "rename_")
_OF_ANY_OBJECT = {*dir(type("Empty", (), {})), "__torch_function__", "__torch_dispatch__", "__annotations__"}


@functools.cache
def _argument_lists():
    torch.default_generator.manual_seed(0)
    same, vector, index = torch.rand(4, 4), torch.rand(4), torch.tensor([2, 0, 3, 1])
    singles = (same, vector, index, same > 0.5, 1, 0.5, (4, 4), [1.0, 2.0], torch.float64, "cpu", ".3f", {})
    return [
        (),
        *((value,) for value in (*singles, Marked, lambda x: x + 1, "torch.DoubleTensor", torch.FloatTensor)),
        *((same, same), (0, 1), (0, index), (0, 1, 2), (0, index, same), (same > 0.5, 1.0), (index, vector)),
        *((same, lambda x, y: x + y), (same, same, lambda x, y, z: x + y * z), ((2, 2), (1, 2)), ((2,), 1.0)),
    ]


def _use(tensor, name, args):
    member = getattr(tensor, name)
    result = member(*args) if callable(member) and not torch.is_tensor(member) else member
    if isinstance(result, torch.UntypedStorage | torch.TypedStorage) or hasattr(
        result, "__array_interface__"
    ):
        return result.tolist()
    return list(result) if hasattr(result, "__next__") else result


def methods(folder, most_samples, part, parts):
    """Each public member, with every list of arguments that a resident tensor takes."""
    comparison = Comparison(folder)
    public = (n for n in dir(torch.Tensor) if n.startswith("__") or not n.startswith("_"))
    names = {*public} - _OF_ANY_OBJECT - {*_UNREPEATABLE, *_NAMING} | {
        "__repr__",
        "__str__",
        "__format__",
        "__eq__",
    }
    receivers = [torch.rand(4, 4), torch.rand(4, 4).requires_grad_(), torch.rand(1), torch.randint(3, (4, 4))]
    for name, receiver in itertools.product(sorted(names)[part::parts], receivers):
        taken = (args for args in _argument_lists() if _is_taken(receiver, name, args))
        for args in itertools.islice(taken, most_samples):
            comparison.check_call(name, lambda t, *a, name=name: _use(t, name, a), (receiver, *args), {})
    return comparison.summary()


def _is_taken(receiver, name, args):
    try:
        _use(own_copy(receiver), name, pytree.tree_map(own_copy, args))
    except Exception:
        return False
    return True
