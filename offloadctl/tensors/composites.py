"""Values that keep tensors in their attributes: wrapper subclasses, and plain objects such as projectors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from offloadctl.tensors.shards import local

_WAYS_TO_PICKLE = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__")
_HIDDEN_PARTS = ("__slots__", "__setstate__", "__del__")


def is_record_class(cls: type) -> bool:
    """Whether its objects consist of their `__dict__` alone."""
    if not cls.__dictoffset__ or any(hasattr(cls, name) for name in _HIDDEN_PARTS):
        return False
    return all(getattr(cls, name) is getattr(object, name) for name in _WAYS_TO_PICKLE)


def is_composite(value: object) -> bool:
    """A DTensor is one only if its shard is."""
    if isinstance(value, Tensor):
        return is_traceable_wrapper_subclass(local(value))
    return is_record_class(type(value))


def taken_apart(composite: Any) -> tuple[dict[str, Any], Any]:
    """Its attributes, and what else a tensor subclass needs to be put together again."""
    if not isinstance(composite, Tensor):
        return vars(composite), None
    names, context = composite.__tensor_flatten__()  # type: ignore[attr-defined]
    attributes = {name: getattr(composite, name) for name in names}
    return attributes, (context, composite.shape, composite.stride())


def put_together(cls: Any, attributes: dict[str, Any], rest: Any) -> Any:
    if issubclass(cls, Tensor):
        return cls.__tensor_unflatten__(attributes, *rest)
    record = object.__new__(cls)
    vars(record).update(attributes)
    return record


def members(value: object) -> list[Tensor]:
    """The tensors that hold a composite's bytes. It follows no object to another, which may be the model."""
    within = tree_leaves(taken_apart(value)[0]) if is_composite(value) else []
    return [each for leaf in within if isinstance(leaf, Tensor) for each in members(leaf) or [leaf]]


def tensors_among(values: Any) -> list[Tensor]:
    """In containers and composites."""
    found = (members(leaf) or [leaf] for leaf in tree_leaves(values))
    return [each for some in found for each in some if isinstance(each, Tensor)]


def with_tensors_replaced(values: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """Those that `tensors_among` finds. A composite is made anew only if one of its members changes."""

    def replaced(value: Any) -> Any:
        if not (old := members(value)):
            return replace(value) if isinstance(value, Tensor) else value
        attributes, rest = taken_apart(value)
        new = put_together(type(value), tree_map_only(Tensor, replaced, attributes), rest)
        return value if list(map(id, members(new))) == list(map(id, old)) else new

    return tree_map(replaced, values)
