"""Hooks that a model carries while its parameters are offloaded.

They are plain functions, so that a copy of the model takes nothing else along.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

from offloadctl.tensors.callers import Loan
from offloadctl.tensors.guarded_class import mark_for_export
from offloadctl.tensors.patches import patch_async_save
from offloadctl.tensors.registry import leased, managed_storages
from offloadctl.tensors.storage import ManagedStorage

_first_nodes: dict[int, int] = {}
"""By the id of each running module, the sequence number that autograd had reached at its call."""


def _mark_for_export(module: nn.Module, state_dict: dict[str, Any], prefix: str, _metadata: object) -> None:
    patch_async_save()
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(tensor := state_dict.get(prefix + name), Tensor) and tensor is not param:
            mark_for_export(tensor)


def _lend(storages: list[ManagedStorage], loan: Loan) -> None:
    with leased(storages):
        for storage in storages:
            storage.lend_address(loan)


def _own_storages(module: nn.Module) -> list[ManagedStorage]:
    return list(managed_storages(module._parameters.values()))


def _lend_for_forward(module: nn.Module, _inputs: object) -> None:
    if not torch.compiler.is_compiling():
        _first_nodes[id(module)] = torch._C._autograd._get_sequence_nr()
        _lend(_own_storages(module), Loan.MODULE)


def _lend_for_backward(module: nn.Module, _gradients: object) -> None:
    _lend([storage for storage in _own_storages(module) if storage.blocks], Loan.LAUNCH)


def _end_backward(module: nn.Module, *_gradients: object) -> None:
    # Frozen layers make no gradient, whose hook would end the loan.
    for storage in _own_storages(module):
        storage.end_loan(Loan.LAUNCH)


def _custom_nodes(output: object, first_number: int) -> Iterator[Any]:
    """Those that led to the output, back to this sequence number. Only they can do without operators."""
    waiting = [leaf.grad_fn for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    seen = {None}
    while waiting:
        node: Any = waiting.pop()
        if node not in seen and node._sequence_nr() >= first_number:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
            if isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction":
                yield node


def _after_forward(module: nn.Module, _inputs: object, output: object) -> None:
    if torch.compiler.is_compiling():
        return
    for storage in _own_storages(module):
        storage.end_loan(Loan.MODULE)
    if (first_number := _first_nodes.pop(id(module), None)) is not None:
        for node in _custom_nodes(output, first_number):
            node.register_prehook(partial(_lend_for_backward, module))
            node.register_hook(partial(_end_backward, module))


def add_hooks(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        has_weights = next(module.parameters(recurse=False), None) is not None
        if not has_weights or _mark_for_export in module._state_dict_hooks.values():
            continue
        # A scripted module refuses its own method.
        nn.Module.register_state_dict_post_hook(module, _mark_for_export)
        # A layer from outside torch may pass its weights straight to a C++ extension, past the guard.
        if not type(module).__module__.startswith("torch."):
            module.register_forward_pre_hook(_lend_for_forward)
            module.register_forward_hook(_after_forward, always_call=True)


@contextmanager
def hidden(modules: Iterable[nn.Module]) -> Iterator[None]:
    """From the compiler, which would compile again as they come and go."""
    ours = [
        (hooks, key, hook)
        for module in modules
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in hooks.items()
        if hook in (_lend_for_forward, _after_forward)
    ]
    try:
        for hooks, key, _ in ours:
            hooks.pop(key, None)
        yield
    finally:
        for hooks, key, hook in ours:
            hooks[key] = hook


def remove_hooks(modules: Iterable[nn.Module]) -> None:
    """Found by what they are, because they may date from `offloaded_init` or have come with a copy."""
    for module in modules:
        for hooks in (module._state_dict_hooks, module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if hook in (_mark_for_export, _lend_for_forward, _after_forward):
                    del hooks[key]
                    module._forward_hooks_always_called.pop(key, None)
