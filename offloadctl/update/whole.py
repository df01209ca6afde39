"""Steps whole parameters, on copies where the policy asks for masters or for the CPU."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from offloadctl.errors import PolicyError
from offloadctl.tensors.aliases import storage_id
from offloadctl.update.config import MASTER, UpdateConfig, give_gradient, proxy, refresh_master, standing_for
from offloadctl.update.inner import Group, State, own_step, replace_contents, replaced
from offloadctl.update.inventory import Inventory
from offloadctl.update.ties import find_ties


class ProxyParam:
    """What the optimizer steps in place of a whole parameter."""

    def __init__(self, param: Tensor, state: State, config: UpdateConfig) -> None:
        self.param = param
        self.state = {key: value for key, value in state.items() if key != MASTER}
        self._extra = {}
        values = param.detach().to(config.device(param))
        if config.has_master(param):
            if MASTER in state:
                refresh_master(state[MASTER], values)
            values = self._extra[MASTER] = state[MASTER] if MASTER in state else values.float()
        self._divisor = config.divisor(param)
        self.leaf = standing_for(param, proxy(values, param.grad, self._divisor))
        self._version = self.leaf._version

    def write_weight(self) -> None:
        # Rounding first keeps a GPU from allocating for the cast.
        self.param.data.copy_(self.leaf.detach().to(self.param.dtype))
        # A graph that saved the weight is stale only if the optimizer's own edit would have made it so.
        if self.leaf._version != self._version:
            self._version = self.leaf._version
            torch.autograd.graph.increment_version(self.param)

    def read_gradient(self) -> None:
        give_gradient(self.leaf, self.param.grad, self._divisor)

    def final_state(self, state: State) -> State:
        # Bitsandbytes gives a weight that is not row-major new memory.
        if MASTER in self._extra and storage_id(self._extra[MASTER]) != storage_id(self.leaf):
            return state | {MASTER: self.leaf.detach()}
        return state | self._extra


def switch_mode(inventory: Inventory, method: Callable[[Any], None], is_training: bool) -> None:
    """A schedule-free `train` or `eval`. It moves each weight, so a master has to move too."""
    optimizer, config = inventory.optimizer, inventory.config
    if not config.master_weights:
        return method(optimizer)
    for group in optimizer.param_groups:
        for param in group["params"] if group["train_mode"] != is_training else ():
            state = optimizer.state[param]
            master = ProxyParam(param, state, config) if MASTER in state else None
            leaf = master.leaf if master else param
            part, states = group | {"params": [leaf]}, defaultdict(dict, {leaf: state})
            with replaced(optimizer, param_groups=[part], state=states):
                method(optimizer)
            if master:
                master.write_weight()
        group["train_mode"] = is_training
    return None


def _with_proxies(inventory: Inventory) -> list[tuple[Group, Tensor]]:
    pairs = {id(param): (group, param) for group, param in inventory.params()}.values()
    needs_proxy = inventory.config.needs_proxy
    return [(group, p) for group, p in pairs if needs_proxy(p) and (p.requires_grad or p.grad is not None)]


def require_untied_proxies(inventory: Inventory) -> None:
    """For `step_everything`, where the last proxy to be written back would undo the others' updates."""
    if find_ties(_with_proxies(inventory), {}, lambda *_: False):
        raise PolicyError(
            f"master_weights and update_on: cpu have {type(inventory.optimizer).__name__} step copies of all "
            "weights at once, but some parameters share memory. Tie them as one Parameter; or, if it treats "
            "parameters independently, declare that with offloadctl.register_optimizer."
        )


def step_everything(
    inventory: Inventory,
    closure: Callable[[], Any] | None,
    kwargs: dict[str, Any],
    around: AbstractContextManager[object],
) -> Any:
    """One call of the optimizer's own step, inside `around`, on proxies where the policy asks for them."""
    optimizer, config = inventory.optimizer, inventory.config
    proxies = {
        id(param): ProxyParam(param, optimizer.state.get(param, {}), config)
        for _, param in _with_proxies(inventory)
    }

    @torch.enable_grad()
    def evaluate() -> Any:
        assert closure is not None
        with _swapped(inventory, {id(s.leaf): s.param for s in proxies.values()}):
            for each in proxies.values():
                each.write_weight()
            loss = closure()
        for each in proxies.values():
            each.read_gradient()
        return loss

    args = () if closure is None else (evaluate if proxies else closure,)
    for each in proxies.values():
        optimizer.state[each.leaf] = each.state
    try:
        with _swapped(inventory, {key: each.leaf for key, each in proxies.items()}), around:
            return own_step(optimizer, *args, **kwargs)
    finally:
        for each in proxies.values():
            replace_contents(optimizer.state[each.param], each.final_state(optimizer.state.pop(each.leaf)))
            each.write_weight()


@contextmanager
def _swapped(inventory: Inventory, replacements: dict[int, Tensor]) -> Iterator[None]:
    # In place, because LBFGS keeps a reference to its group's list.
    lists = [
        (group["params"], list(group["params"])) for group in inventory.optimizer.param_groups if replacements
    ]

    def restore() -> None:
        for params, originals in lists:
            params[:] = originals

    # Not `finally`, where an interrupt would leave the optimizer with proxies for good.
    try:
        for params, originals in lists:
            params[:] = [replacements.get(id(param), param) for param in originals]
        yield
        restore()
    except BaseException:
        restore()
        raise
