"""What a checkpoint covers of a model, and how it gets back in."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from offloadctl.checkpoint import values
from offloadctl.checkpoint.manifest import Layout, TensorRecord
from offloadctl.errors import CheckpointError
from offloadctl.tensors.aliases import storage_id
from offloadctl.tensors.shards import local
from offloadctl.update.inventory import Inventory


def identity(tensor: Tensor) -> Hashable:
    """The same for tied tensors. Asking for an address would fetch an offloaded one."""
    tensor = local(tensor)
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def bare(model: nn.Module) -> nn.Module:
    """Its keys lack DDP's prefix, so that a single process loads them too."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def entries(model: nn.Module, inventory: Inventory) -> dict[str, Any]:
    """The model's state dict, with the optimizer's parameters that lie outside the model."""
    # First: after a forward pass, FSDP2 leaves gathered parameters in the model until it is asked for this.
    state_dict = bare(model).state_dict(keep_vars=True)
    inside = set(map(id, model.parameters()))
    outside = {f"(parameter {at})": p for at, (_, p) in enumerate(inventory.params()) if id(p) not in inside}
    return state_dict | outside


def _without_compilers_names(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def _under_own_keys(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`torch.compile(module)` adds to the keys, and only one of the two programs may have called it yet."""
    own_keys = {_without_compilers_names(key): key for key in own}
    return {own_keys.get(_without_compilers_names(key), key): value for key, value in saved.items()}


class Weights:
    """Matches saved entries with a model's, or raises."""

    def __init__(
        self, model: nn.Module, inventory: Inventory, saved: dict[str, Any], records: dict[str, TensorRecord]
    ) -> None:
        self.in_place: dict[str, Tensor] = {}
        """By the name of the saved tensor."""
        self.others: dict[str, Any] = {}
        """Still encoded: extra state and whatever else only the model's own loader can take."""
        self._model, self._inventory = bare(model), inventory
        own = entries(model, inventory)
        if own.keys() == (unprefixed := {k.removeprefix("module."): v for k, v in saved.items()}).keys():
            saved = unprefixed  # Version 1 kept DDP's prefix.
        saved = _under_own_keys(saved, own)
        if differing := [key for key in (*own, *saved) if key not in own or key not in saved]:
            side = "the checkpoint" if differing[0] in own else "this model"
            raise _wrong_model(f"{side} has no {differing[0]:.200}")
        shards = map(local, (*inventory.all_params(), *model.buffers()))
        live = {storage_id(tensor) for tensor in shards if values.is_plain(tensor)}
        names: dict[Hashable, str] = {}
        for key, value in own.items():
            name = saved[key].get("tensor") if isinstance(saved[key], dict) else None
            record = records.get(name) if isinstance(name, str) else None
            if isinstance(value, Tensor) and value.is_meta:
                raise CheckpointError(
                    f"This model's {key} is on the meta device, so nothing can be put in it."
                )
            if not (values.is_plain(local(value)) and storage_id(local(value)) in live):
                self.others[key] = saved[key]
                continue
            if record is None:
                raise _wrong_model(f"{key} is not a dense tensor in the checkpoint")
            require_alike(key, record, value)
            target = self.in_place.setdefault(record.name, value)
            if names.setdefault(identity(value), record.name) != record.name or identity(target) != identity(
                value
            ):
                raise _wrong_model(f"{key} is tied to another weight in only one of them")

    def load_others(self, tensors: dict[str, Tensor]) -> None:
        if self.others:
            others = {key: values.decode(value, tensors.__getitem__) for key, value in self.others.items()}
            ignored = self._model.load_state_dict(others, strict=False).unexpected_keys
            self._load_ignored({key: others[key] for key in ignored if isinstance(others.get(key), Tensor)})

    def _load_ignored(self, saved: dict[str, Tensor]) -> None:
        """A 4-bit layer saves its scales and loads none, though the weight means nothing without them."""
        if not saved:
            return
        own, again = entries(self._model, self._inventory), entries(self._model, self._inventory)
        # An entry that is made anew for each state dict cannot be written.
        kept = {key: own[key] for key in saved if own[key] is again[key]}
        for key, tensor in saved.items():
            is_alike = (own[key].shape, own[key].dtype) == (tensor.shape, tensor.dtype)
            if not (is_alike and (key in kept or torch.equal(own[key].cpu(), tensor.cpu()))):
                raise CheckpointError(
                    f"Its {key} differs from this model's, which cannot load that entry. The weights are "
                    "partly overwritten: build the model anew, from the base that the saved one had."
                )
        with torch.no_grad():
            for key, tensor in kept.items():
                tensor.copy_(saved[key])


def _wrong_model(cause: str) -> CheckpointError:
    return CheckpointError(f"It was saved for another model: {cause}.")


def require_alike(label: str, saved: Layout, tensor: Tensor) -> None:
    shape = saved.global_shape if isinstance(saved, TensorRecord) else saved.shape
    theirs, own = f"{saved.dtype} {shape}", f"{Layout.of(tensor).dtype} {list(tensor.shape)}"
    if theirs != own:
        raise _wrong_model(f"{label} is {theirs} in the checkpoint, and {own} here")
