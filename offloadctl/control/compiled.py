"""Fetches the weights of compiled code outside it, and shows the compiler nothing of offloadctl.

Note [The guard is hidden, not removed]
    The compiler checks each tensor's class and dispatch keys, and would compile again as weights come and go.
    For the call they get their plain class back, and the guard's keys are switched off on this thread, which
    the check allows for. The tensors keep the keys, so a view that the graph saves is born guarded. Kernels
    take bare addresses, so the storages are lent as well as leased, which notices writes.
"""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from offloadctl.errors import CapacityError, OffloadError
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import Kind
from offloadctl.tensors import aliases, guarded_class, module_hooks, operator_hook
from offloadctl.tensors.callers import Loan
from offloadctl.tensors.compiler import surround_compiled_code
from offloadctl.tensors.global_hook import global_hook
from offloadctl.tensors.names import names_used
from offloadctl.tensors.operators import tensors_in_inputs
from offloadctl.tensors.registry import leased, managed_storages
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.transfer.store import Store
from offloadctl.transfer.unfinished import finish_all

_MODULE_CALLS = ("_wrapped_call_impl", "_call_impl", "forward")


class _ThisThread(threading.local):
    hidden_guards = 0


_thread = _ThisThread()


def install() -> None:
    surround_compiled_code(_around_call, _around_backward)


def require_guard() -> None:
    if _thread.hidden_guards:
        raise OffloadError(
            "The optimizer cannot be used inside compiled code whose weights are offloaded. Compile the "
            "model's blocks, and not the whole training step."
        )


def _reach(function: Any, arguments: Sequence[object]) -> tuple[list[nn.Module], list[Tensor | None]]:
    """The module that is compiled. For another function, the parts of its arguments that it names."""
    # Torch puts a function of its own around what it would not trace.
    function = inspect.unwrap(
        function, stop=lambda each: inspect.ismethod(each) or isinstance(each, nn.Module)
    )
    if isinstance(function, nn.Module):
        return [function], []
    given = [
        each for each in (getattr(function, "__self__", None), *arguments) if isinstance(each, nn.Module)
    ]
    if not given or getattr(function, "__name__", None) in _MODULE_CALLS:
        return given, []
    names = names_used(function, given)
    return (
        [child for module in given for name, child in module.named_children() if name in names],
        [weight for module in given for name, weight in module._parameters.items() if name in names],
    )


def _is_a_module_call(function: Any) -> bool:
    is_method = isinstance(getattr(function, "__self__", None), nn.Module)
    return isinstance(function, nn.Module) or (is_method and function.__name__ in _MODULE_CALLS)


@contextmanager
def _around_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Iterator[None]:
    roots, weights = _reach(function, arguments)
    modules = [module for root in roots for module in root.modules()]
    weights += [weight for module in modules for weight in module._parameters.values()]
    if not _is_a_module_call(function):
        finish_all()  # It may reach any weight.
    if roots:
        global_hook.announce(roots[0], arguments, weights)
    with (
        global_hook.hidden(),
        module_hooks.hidden(modules),
        operator_hook.hidden(),
        _lent(_guarded((*weights, *arguments))),
    ):
        yield


def _around_backward(arguments: Sequence[Any]) -> AbstractContextManager[None]:
    return _lent(_guarded(arguments), makes_gradients=True)


def _guarded(values: Iterable[object]) -> list[Tensor]:
    return list(filter(aliases.has_guard_key, tensors_in_inputs(values)))


@contextmanager
def _lent(tensors: list[Tensor], makes_gradients: bool = False) -> Iterator[None]:
    """See Note [The guard is hidden, not removed]."""
    if not tensors:
        yield
        return
    storages = list(dict.fromkeys(managed_storages(tensors)))
    with ExitStack() as exits:
        try:
            exits.enter_context(leased(storages))
            if makes_gradients:
                _make_room_for_gradients(storages)
        except CapacityError as error:
            error.args = (
                f"{error} Compiled code needs all of its weights at once, and then their gradients: compile "
                "smaller parts, as in `for block in blocks: block.compile()`.",
            )
            raise
        for storage in storages:
            if storage.loan < Loan.MODULE:
                exits.callback(storage.end_loan, Loan.MODULE)
                storage.lend_address(Loan.MODULE)
        for tensor in filter(guarded_class.is_guarded, tensors):
            exits.callback(_restore_class, tensor)
            guarded_class.clear_guard_class(tensor)
        exits.enter_context(aliases.unguarded())
        _thread.hidden_guards += 1
        try:
            yield
        finally:
            _thread.hidden_guards -= 1


def _restore_class(tensor: Tensor) -> None:
    if aliases.has_guard_key(tensor):
        guarded_class.set_guard_class(tensor)


def _make_room_for_gradients(storages: Sequence[ManagedStorage]) -> None:
    """One graph makes them all before any hook runs."""
    needs: dict[Store, Bytes] = {}
    for storage in storages:
        is_trained = storage.kind == Kind.PARAMETER and any(t.requires_grad for t in storage.owners())
        if is_trained and storage.blocks and isinstance(storage.store, Store):
            needs.setdefault(storage.store, Counter())[storage.device] += storage.nbytes
    for store, needed in needs.items():
        with store.logging_errors(), store.paging():
            store.make_room(needed)
