"""Runs the user's optimizer, and swaps its attributes meanwhile."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from offloadctl.update.units import has_patched_step, without_hooks

Group = dict[str, Any]
State = dict[Any, Any]


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Give the owner these attributes for the duration."""
    originals = {name: getattr(owner, name) for name in attributes}
    of_class = {name for name in attributes if name not in vars(owner)}

    def restore() -> None:
        for name, value in originals.items():
            delattr(owner, name) if name in of_class and name in vars(owner) else setattr(owner, name, value)

    # Not `finally`, where an interrupt would leave the optimizer with a part for its whole.
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
        restore()
    except BaseException:
        restore()
        raise


def replace_contents(state: State, contents: State) -> None:
    """In place, because a state dict shares the dict."""
    for key in state.keys() - contents.keys():
        del state[key]
    state.update(contents)


def own_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """The optimizer's step without its hooks, which the wrapper runs once however the step is divided."""
    # Blanked as well as skipped, because `super().step()` would run them again.
    with replaced(
        optimizer, _optimizer_step_pre_hooks=OrderedDict(), _optimizer_step_post_hooks=OrderedDict()
    ):
        if has_patched_step(optimizer):
            return optimizer.step(*args, **kwargs)
        return without_hooks(type(optimizer).step)(optimizer, *args, **kwargs)  # type: ignore[operator]
