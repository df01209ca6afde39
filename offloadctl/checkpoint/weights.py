"""What a checkpoint covers of a model, and how it gets back in."""

from collections import ChainMap
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from offloadctl.checkpoint import quantised, values
from offloadctl.checkpoint.manifest import Layout, TensorRecord
from offloadctl.control.session import Session
from offloadctl.errors import CheckpointError
from offloadctl.tensors.aliases import storage_id
from offloadctl.tensors.shards import is_sharded, local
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


def entries_to_cover(session: Session, with_weights: bool) -> dict[str, Any] | None:
    """Call it before `Store.exclusive`, which evicts nothing: a layer may replace its weight when asked."""
    return entries(session.model, session.inventory) if with_weights and session.model is not None else None


def _without_compilers_names(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def _under_own_keys(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`torch.compile(module)` adds to the keys, and only one of the two programs may have called it yet."""
    own_keys = {_without_compilers_names(key): key for key in own}
    return {own_keys.get(_without_compilers_names(key), key): value for key, value in saved.items()}


def _owner(model: nn.Module, key: str) -> tuple[nn.Module, str] | None:
    """The module that torch's loader gives an entry to, and its name there. None under a custom loader."""
    if type(model).load_state_dict is not nn.Module.load_state_dict:
        return None
    module, name = model, key
    while True:
        is_torchs = type(module)._load_from_state_dict is nn.Module._load_from_state_dict
        if module._load_state_dict_pre_hooks or not is_torchs:
            return None
        first, _, rest = name.partition(".")
        if (child := module._modules.get(first)) is None:
            return module, name
        module, name = child, rest


def _is_ignored(model: nn.Module, key: str) -> bool:
    """Whether the model saves an entry that its loader is sure to pass over."""
    if (owner := _owner(model, key)) is None:
        return False
    module, name = owner
    return name not in (*module._parameters, *module._buffers, "_extra_state")


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one.cpu().to_dense(), other.cpu().to_dense())


class Weights:
    """Matches saved entries with a model's, or raises. Only `load_rest` changes anything."""

    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        own: dict[str, Any],
        saved: dict[str, Any],
        records: dict[str, TensorRecord],
    ) -> None:
        self.in_place: dict[str, Tensor] = {}
        """By the name of the saved tensor."""
        self.read_first: dict[str, TensorRecord] = {}
        """By key: tensors that neither have memory in the model to go to, nor are taken by its loader."""
        self.others: dict[str, Any] = {}
        """Still encoded: extra state and whatever else only the model's own loader can take."""
        self._model = bare(model)
        self._own = own
        self._again = cache(partial(entries, model, inventory))
        self._scales = quantised.four_bit_scales(own)
        self._names: dict[Hashable, str] = {}
        self._read: dict[str, Tensor] = {}
        saved = _matched(saved, own)
        shards = map(local, (*inventory.all_params(), *model.buffers()))
        live = {storage_id(tensor) for tensor in shards if values.is_plain(tensor)}
        scale_keys = quantised.keys_of_eight_bit_scales(own).union(*(each.keys for each in self._scales))
        for key, value in own.items():
            if isinstance(value, Tensor) and value.is_meta:
                raise CheckpointError(
                    f"This model's {key} is on the meta device, so nothing can be put in it."
                )
            if values.is_plain(local(value)) and storage_id(local(value)) in live:
                self._load_in_place(key, _record(key, saved, records))
            elif values.is_plain(value) and (key in scale_keys or _is_ignored(self._model, key)):
                if self._can_write(key, record := _record(key, saved, records)):
                    self._load_in_place(key, record)
                else:
                    self.read_first[key] = record
            else:
                self.others[key] = saved[key]

    def _can_write(self, key: str, saved: Layout | Tensor) -> bool:
        """Not if the entry is made anew for each state dict."""
        return self._own[key] is self._again()[key] and _spelled(saved) == _spelled(self._own[key])

    def _load_in_place(self, key: str, record: TensorRecord) -> None:
        require_alike(key, record, value := self._own[key])
        target = self.in_place.setdefault(record.name, value)
        name = self._names.setdefault(identity(value), record.name)
        if name != record.name or identity(target) != identity(value):
            raise _wrong_model(f"{key} is tied to another weight in only one of them")

    def check_others(self, like: Callable[[str], Tensor]) -> None:
        """For what torch's loader would refuse only once the weights are overwritten."""
        for key, encoded in self.others.items():
            saved, own, owner = values.decode(encoded, like), self._own[key], _owner(self._model, key)
            if owner is None or owner[1] == "_extra_state" or not isinstance(own, Tensor) or is_lazy(own):
                continue
            if not (isinstance(saved, Tensor) and (is_sharded(own) or saved.shape == own.shape)):
                raise _wrong_model(f"{key} is not a tensor of shape {list(own.shape)} in the checkpoint")

    def check_read_first(self, tensors: dict[str, Tensor]) -> None:
        """`tensors` are by name, as the checkpoint has them."""
        self._read = {key: tensors[record.name] for key, record in self.read_first.items()}
        for scales in self._scales:
            scales.require_loadable(ChainMap(self._read, self._own))
        for key in sorted(self._read.keys() - {key for scales in self._scales for key in scales.keys}):
            if not _are_equal(self._read[key], self._own[key]):
                raise _wrong_model(f"its {key} differs from this model's, which cannot load that entry")

    def load_rest(self, tensors: dict[str, Tensor]) -> None:
        """After `in_place` is filled."""
        for scales in self._scales:
            scales.load(ChainMap(self._read, self._own))
        if not self.others:
            return
        others = {key: values.decode(value, tensors.__getitem__) for key, value in self.others.items()}
        for key in self._model.load_state_dict(others, strict=False).unexpected_keys:
            saved, own = others.get(key), self._own.get(key)
            if not (isinstance(saved, Tensor) and isinstance(own, Tensor)):
                continue
            if self._can_write(key, saved):
                with torch.no_grad():
                    own.copy_(saved)
            elif not _are_equal(saved, own):
                raise CheckpointError(f"The model's own loader has passed over {key}, which differs.")


def _matched(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The saved entries, under the model's keys."""
    if own.keys() == (unprefixed := {k.removeprefix("module."): v for k, v in saved.items()}).keys():
        saved = unprefixed  # Version 1 kept DDP's prefix.
    saved = _under_own_keys(saved, own)
    if differing := [key for key in (*own, *saved) if key not in own or key not in saved]:
        side = "the checkpoint" if differing[0] in own else "this model"
        raise _wrong_model(f"{side} has no {differing[0]:.200}")
    return saved


def _record(key: str, saved: dict[str, Any], records: dict[str, TensorRecord]) -> TensorRecord:
    name = saved[key].get("tensor") if isinstance(saved[key], dict) else None
    if not (isinstance(name, str) and name in records):
        raise _wrong_model(f"{key} is not a dense tensor in the checkpoint")
    return records[name]


def _wrong_model(cause: str) -> CheckpointError:
    return CheckpointError(f"It was saved for another model: {cause}.")


def _spelled(tensor: Layout | Tensor) -> str:
    if isinstance(tensor, Tensor):
        return f"{Layout.of(tensor).dtype} {list(tensor.shape)}"
    return f"{tensor.dtype} {tensor.global_shape if isinstance(tensor, TensorRecord) else tensor.shape}"


def require_alike(label: str, saved: Layout, tensor: Tensor) -> None:
    if (theirs := _spelled(saved)) != (own := _spelled(tensor)):
        raise _wrong_model(f"{label} is {theirs} in the checkpoint, and {own} here")
