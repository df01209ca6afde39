"""A training job, with one method for each operation of a random program."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from offloadctl import AdaptiveOffload
from tests.exactness import setups
from tests.exactness.layouts import LAYOUTS, as_array, is_defined
from tests.exactness.outcomes import leaves, outcome_of, record
from tests.exactness.setups import FROZEN, PAIRS

VIEWS = {
    "itself": lambda tensor: tensor,
    "detach": lambda tensor: tensor.detach(),
    "data": lambda tensor: tensor.data,
    "slice": lambda tensor: tensor.detach()[1::2],
    "tracked": lambda tensor: tensor.t()[:150],
    "numpy": lambda tensor: tensor.detach().numpy(),
    "dlpack": lambda tensor: torch.from_dlpack(tensor.detach()),
    "capsule": lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor.detach())),
}
# None makes a second moment negative. The NaNs that followed would hide every later difference.
EDITS = {
    "scale": lambda tensor: tensor.mul_(0.75),
    "through data": lambda tensor: tensor.data.add_(0.01),
    "one row": lambda tensor: tensor.__setitem__(-1, 0.02),
    "overwrite": lambda tensor: tensor.copy_(torch.full(tensor.shape, 0.003)),
    "out": lambda tensor: torch.abs(tensor, out=tensor),
    "foreach": lambda tensor: torch._foreach_mul_([tensor], 0.5),
}


class NotApplicable(Exception):
    """The operation has nothing to work on, and has changed nothing."""


def _require(condition):
    if not condition:
        raise NotApplicable


def _round_trip(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


COPIES = {"none": lambda value: value, "deepcopy": copy.deepcopy, "torch.save": _round_trip}


class _Watcher(TorchDispatchMode):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.seen = weight, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(self.weight.detach().sum().item())
        return operator(*args, **(kwargs or {}))


class PlainJob:
    """What torch does without offloadctl. An operation returns what is to be compared."""

    def __init__(self, device, optimizer, has_model, is_tied):
        self.device, self.optimizer, self.has_model = device, optimizer, has_model
        self.model = setups.small_model(is_tied).to(device)
        self.opt = setups.OPTIMIZERS[optimizer](self.model.parameters())
        self.losses, self.held, self.state_dicts = [], [], []
        self.checkpoint = self._block = self._thread = None
        self._batches = torch.Generator().manual_seed(1)

    def perform(self, name, *args):
        operation = getattr(self, name)
        # A block must end on the thread that began it.
        if self._thread is None or name in ("switch_thread", "switch_autocast"):
            return outcome_of(operation, *args)
        return self._thread.submit(outcome_of, operation, *args).result()

    def release(self):
        if self._block:
            self.switch_autocast()
        if self._thread:
            self.switch_thread()

    def _state(self, name):
        state = self.opt.state.get(self.model.get_parameter(name))
        _require(state)
        return state

    def _key(self, kind, name):
        keys = sorted(self._state(name).keys() - {"step", "old"})
        return keys[0] if kind == "state" else keys[-1]

    def _get(self, kind, name):
        if kind in ("state", "other state"):
            return self._state(name)[self._key(kind, name)]
        param = self.model.get_parameter(name)
        _require(kind == "weight" or param.grad is not None)
        return param if kind == "weight" else param.grad

    def _set(self, kind, name, tensor):
        if kind == "weight":
            self.model.get_parameter(name).data = tensor
        elif kind == "grad":
            self.model.get_parameter(name).grad = tensor
        else:
            self._state(name)[self._key(kind, name)] = tensor

    def _loss(self):
        inputs = torch.randn(2, 7, generator=self._batches).to(self.device)
        return self.model(inputs).float().square().mean()

    # Training

    def forward(self):
        self.losses.append(self._loss())
        return self.losses[-1]

    def evaluate(self):
        with torch.no_grad():
            return self._loss()

    def backward(self, index, retains):
        """Of a graph that may be stale, or used up."""
        self.losses[index].backward(retain_graph=retains)

    def drop_loss(self, index):
        del self.losses[index]

    def accumulate(self):
        loss = self._loss()
        loss.backward()
        return loss

    def step(self):
        self.opt.step()

    def train(self, in_closure):
        self.opt.zero_grad()
        if in_closure:
            return self.opt.step(self.accumulate)
        loss = self.accumulate()
        self.opt.step()
        return loss

    def zero_grad(self, set_to_none):
        self.opt.zero_grad(set_to_none=set_to_none)

    def clip(self, by_norm, foreach):
        _require(any(param.grad is not None for param in self.model.parameters()))
        if by_norm:
            return torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.01, foreach=foreach)
        return torch.nn.utils.clip_grad_value_(self.model.parameters(), 1e-4, foreach=foreach)

    def switch_autocast(self):
        if self._block:
            self._block = self._block.close()
        else:
            self._block = ExitStack()
            self._block.enter_context(torch.autocast(self.device.type, torch.bfloat16))

    # Single tensors

    def edit(self, kind, name, how):
        with torch.no_grad():
            EDITS[how](self._get(kind, name))

    def view(self, kind, name, how, holds):
        _require(how != "numpy" or self.device.type == "cpu")
        _require(how != "dlpack" or self.device.type != "simgpu")  # `__dlpack_device__` does not know it.
        view = VIEWS[how](self._get(kind, name))
        if not holds:
            return view
        self.held.append(view)
        return None

    def use_held(self, index, how):
        held = self.held[index]
        if how == "read":
            return held
        if how == "drop":
            del self.held[index]
        elif isinstance(held, np.ndarray):
            held *= 0.5
        else:
            with torch.no_grad():
                held.mul_(0.5)
        return None

    # Shared memory. A parameter's weight, gradient and moments never overlap each other, since torch leaves
    # an operator undefined whose output partly overlaps an input.

    def rearrange(self, kind, pair, layout):
        _require(is_defined(layout, self.optimizer, self.device))
        old = [self._get(kind, name) for name in PAIRS[pair]]
        new = LAYOUTS[layout](*(tensor.data if kind == "weight" else tensor for tensor in old))
        for name, tensor in zip(PAIRS[pair], new, strict=True):
            self._set(kind, name, tensor)

    def share_all_state(self, pair):
        _require(is_defined("same", self.optimizer, self.device))
        first, second = map(self._state, PAIRS[pair])
        second.update(first)

    def from_numpy(self, kind, name):
        _require(self.device.type == "cpu")
        self.held.append(as_array(self._get(kind, name).detach()))
        self._set(kind, name, torch.from_numpy(self.held[-1]))

    def stash_weight(self, name, how):
        """SAM puts a clone of the weight into the state, and later makes that the weight."""
        param, state = self.model.get_parameter(name), self._state(name)
        if how == "swap" and "old" in state:
            param.data = state["old"]
        elif how == "swap":
            param.data = state["old"] = param.data.clone()
        else:
            state["old"] = param.data.clone() if how == "clone" else param.data

    # Copies and checkpoints

    def _state_dicts(self):
        return {"model": self.model.state_dict(), "opt": self.opt.state_dict()}

    def keep_state_dicts(self, how):
        self.state_dicts.append(COPIES[how](self._state_dicts()))

    def load_state_dicts(self, index, with_weights):
        kept = self.state_dicts[index]
        if with_weights:
            # A kept weight may by now overlap the one that it is copied to.
            self.model.load_state_dict({name: weight.clone() for name, weight in kept["model"].items()})
        self.opt.load_state_dict(kept["opt"])

    def copy_and_edit(self, how):
        """Bytes that the copies share are scaled more than once."""
        copies = COPIES[how]([self._state_dicts(), [param.grad for param in self.model.parameters()]])
        for _, leaf in leaves(copies):
            if isinstance(leaf, torch.Tensor):
                leaf.mul_(0.5)
        return copies

    def go_on_with_a_copy(self):
        # Where there is an accelerator, a copy of torch 2.16's Adafactor cannot step.
        _require("Adafactor" not in self.optimizer or torch.__version__ < "2.14")
        self.model, self.opt = copy.deepcopy((self.model, self.opt))

    def ties(self):
        """For each weight, the first that is the same memory."""
        places = [(weight.data_ptr(), weight.stride()) for weight in self.model.state_dict().values()]
        return [places.index(place) for place in places]

    def save(self):
        self.checkpoint = _round_trip(self._state_dicts())

    def load(self, with_weights):
        saved = _round_trip(self.checkpoint)
        if with_weights:
            self.model.load_state_dict(saved["model"])
        self.opt.load_state_dict(saved["opt"])

    # Onlookers. They read only what the work leaves alone: anything else depends on when they look.

    def watched(self, work, name):
        with _Watcher(self.model.get_parameter(FROZEN if work == "step" else name)) as watcher:
            result = getattr(self, work)()
        # Under a mode, torch's multi-tensor operators do not count their writes, so it misses stale graphs.
        if work == "step" and "foreach" in self.optimizer:
            self.losses.clear()
        return result, sorted(watcher.seen)

    def beside_a_reader(self, work):
        params = list(self.model.parameters())
        if work != "step":
            steady = [params, [dict(self.opt.state.get(param, {})) for param in params]]
        elif self.optimizer == "SGD nesterov foreach":  # It adds the momentum to the gradients in place.
            steady = [self.model.get_parameter(FROZEN)]
        else:
            steady = [self.model.get_parameter(FROZEN), [param.grad for param in params]]
        start = threading.Barrier(2)

        def read():
            start.wait()
            return [record(steady) for _ in range(2)]

        with ThreadPoolExecutor(1) as thread:
            readings = thread.submit(read)
            start.wait()
            return getattr(self, work)(), readings.result()

    def switch_thread(self):
        self._thread = self._thread.shutdown() if self._thread else ThreadPoolExecutor(1)

    # The wrapper's own operations

    def wrap(self, placement, offload):
        pass

    def set_policy(self, placement, offload):
        pass

    def close(self):
        return self._all_but_the_optimizer()

    # Comparing

    def _all_but_the_optimizer(self):
        params = dict(self.model.named_parameters())
        grads = {name: param.grad for name, param in params.items()}
        return {"weights": params, "grads": grads, "held": self.held, "kept": self.state_dicts}

    def read_everything(self):
        return self._all_but_the_optimizer() | {"opt": self.opt.state_dict()}


class WrappedJob(PlainJob):
    def __init__(self, folder, *setup):
        super().__init__(*setup)
        self.folder = folder
        self.stats = []

    def release(self):
        super().release()
        if isinstance(self.opt, AdaptiveOffload):
            self.opt.close(discard=True)

    def _close(self, opt):
        self.stats.append(opt.stats())
        opt.close()

    def go_on_with_a_copy(self):
        old = self.opt
        super().go_on_with_a_copy()
        self._close(old)

    def save(self):
        self.opt.save(self.folder)

    def load(self, with_weights):
        self.opt.load(self.folder, weights=with_weights)

    def wrap(self, placement, offload):
        policy = setups.policy(placement, offload, self.device, self.has_model)
        self.opt = AdaptiveOffload(self.opt, policy, self.model if self.has_model else None)

    def set_policy(self, placement, offload):
        self.opt.set_policy(setups.policy(placement, offload, self.device, self.has_model))

    def close(self):
        self._close(self.opt)
        return super().close()
