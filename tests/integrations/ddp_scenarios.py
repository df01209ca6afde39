"""What each rank does in the tests of weights that DDP's reducer refers to."""

import contextlib

import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils import dlpack

from offloadctl import AdaptiveOffload
from offloadctl.tensors.registry import managed_storage
from offloadctl.tiers.pipeline import Transfer
from offloadctl.update.inventory import is_paged
from tests.integrations.torch_runs import join
from tests.training import ADAPTIVE, ON_DISK, assert_identical

WIDTH = 136


def _layers():
    torch.manual_seed(0)
    return nn.Sequential(*(module for _ in range(4) for module in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def _backward(model, step):
    # A static graph cannot begin with a pass that does not communicate.
    for part, syncing in enumerate(
        (model.no_sync if step else contextlib.nullcontext, contextlib.nullcontext)
    ):
        generator = torch.Generator().manual_seed(100 * step + 10 * part + join()[0])
        with syncing():
            model(torch.randn(4, WIDTH, generator=generator)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def _observed_beside_plain(options, wrap, observe, wraps_first=False):
    """What `observe` says after each of four steps, which leave the bits of the unwrapped run."""
    join()
    outcomes, seen = [], []
    for is_wrapped in (False, True):
        opt = optim.AdamW((bare := _layers()).parameters())
        opt = wrap(opt, bare) if is_wrapped and wraps_first else opt
        model = DistributedDataParallel(bare, **options)
        opt = wrap(opt, bare) if is_wrapped and not wraps_first else opt
        for step in range(4):
            _backward(model, step)
            opt.step()
            seen += [observe(opt, bare)] if is_wrapped else []
            opt.zero_grad(set_to_none=step % 2 == 0)
        outcomes.append([list(bare.parameters()), opt.state_dict()])
    assert_identical(*outcomes)
    return seen


def pages_weights(options, wraps_first):
    def observe(_, bare):
        return all(map(is_paged, bare.parameters()))

    return _observed_beside_plain(options, lambda o, m: AdaptiveOffload(o, ON_DISK, m), observe, wraps_first)


def sleeps(options, wraps_first):
    def observe(opt, _):
        opt.sleep()
        resident_bytes = opt.stats().bytes["cpu"]
        opt.wake()
        return resident_bytes

    return _observed_beside_plain(options, lambda o, m: AdaptiveOffload(o, ADAPTIVE, m), observe, wraps_first)


def defers_steps(options, wraps_first):
    def observe(opt, _):
        return opt._session.store.unfinished.has_work

    Transfer.would_wait = True  # As much as possible is left for later.
    return _observed_beside_plain(options, lambda o, _: AdaptiveOffload(o, ON_DISK), observe, wraps_first)


def exports_a_weight(options, steps):
    """Which weights are paged, once the first was exported after these steps."""
    join()
    model = DistributedDataParallel(_layers(), **options)
    opt = AdaptiveOffload(optim.AdamW(model.parameters()), ADAPTIVE, model)
    for step in range(steps):
        _backward(model, step)
        opt.step()
    exported = dlpack.from_dlpack(dlpack.to_dlpack(model.module[0].weight))
    opt.sleep()
    paged = list(map(is_paged, model.parameters()))
    assert paged[0] or torch.equal(exported, model.module[0].weight)
    return paged


def _movable(bare):
    return [managed_storage(weight).can_move() for weight in bare.parameters()]


def keeps_an_export(options):
    """Whether the exported bias could have left at any module or gradient, and which can at the end."""
    join()
    model = DistributedDataParallel(bare := _layers(), **options)
    opt = AdaptiveOffload(optim.AdamW(model.parameters()), ADAPTIVE, model)
    exported, seen = dlpack.to_dlpack(bare[0].bias), []
    for module in bare:
        module.register_forward_pre_hook(lambda *_: seen.append(_movable(bare)[1]))
    for weight in bare.parameters():
        weight.register_hook(lambda _: seen.append(_movable(bare)[1]))
    for step in range(4):
        _backward(model, step)
        opt.step()
    at_the_end = _movable(bare)
    del exported
    return any(seen), at_the_end


def frees_weights_in_the_first_backward():
    """Which weights can leave when it has come to the first layer."""
    join()
    model = DistributedDataParallel(bare := _layers())
    seen = []
    with contextlib.closing(AdaptiveOffload(optim.AdamW(model.parameters()), ADAPTIVE, model)):
        bare[0].weight.register_hook(lambda _: seen.extend(_movable(bare)))
        model(torch.ones(4, WIDTH)).sum().backward()
    return seen
