"""One mechanism evicts, and intercepts, every kind of tensor on every device."""

import copy
import io
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from offloadctl import OffloadError
from offloadctl.policy.placement import Kind, Split
from offloadctl.tensors import aliases, guarded_class
from offloadctl.tensors.eviction import manage, stop_guarding


def assigned_as_data(tensor):
    other = torch.zeros_like(tensor)
    other.data = tensor
    return other


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.view(64, 48) + 0


def under_a_dispatch_mode(tensor):
    with FlopCounterMode(display=False):
        return tensor * 1


@torch.library.custom_op("offloadctl_tests::add_hidden", mutates_args=())
def add_hidden(tensor: torch.Tensor) -> torch.Tensor:
    return tensor + HIDDEN.pop()


HIDDEN = []


def under_autocast(tensor):
    with torch.autocast(tensor.device.type):
        return tensor * 1


def as_tangent(tensor):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(tensor.detach(), tensor)
        return forward_ad.unpack_dual(dual.clone()).tangent


READS = {
    "new": lambda t: t.new(64, 48).copy_(t),
    "autocast": under_autocast,
    "tangent": as_tangent,
    "saved_negated_view": lambda t: -saved_and_loaded(t._neg_view()),
    "arithmetic": lambda t: 1.0 * t,
    "clone": torch.clone,
    "cpu": lambda t: t.cpu(),
    "cast": lambda t: t.double().float(),
    "view": lambda t: t.t().t()[...],
    "data": lambda t: t.data,
    "detach": lambda t: t.detach(),
    "cat": lambda t: torch.cat([t]),
    "foreach": lambda t: torch._foreach_mul([t], 1)[0],
    "keyword": lambda t: torch.add(torch.zeros_like(t), other=t),
    "as_tensor": lambda t: torch.as_tensor(t, dtype=torch.float64).float(),
    "parameter": nn.Parameter,
    "as_subclass": lambda t: t.as_subclass(torch.Tensor),
    "set_": lambda t: t.new_empty(0).set_(t),
    "storage": lambda t: t.new_empty(0).set_(t.untyped_storage()).view(64, 48),
    "storage_of_a_view": lambda t: t.new_empty(0).set_(t.detach().untyped_storage()).view(64, 48),
    "tolist": lambda t: torch.tensor(t.tolist()),
    "numpy": lambda t: torch.from_numpy(np.array(t.cpu().numpy())),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "save": saved_and_loaded,
    "save_detached": lambda t: saved_and_loaded(t.data),
    "assigned": assigned_as_data,
    "assigned_and_saved": lambda t: saved_and_loaded(assigned_as_data(t)),
    "inference": in_inference_mode,
    "dispatch_mode": under_a_dispatch_mode,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_way_of_reading_sees_the_values(read, evict, values):
    assert torch.equal(read(evict(values.clone())).cpu(), values.cpu())


@pytest.mark.parametrize("write", [
    lambda t: t.mul_(2),
    lambda t: t.data.mul_(2),
    lambda t: t[:].mul_(2),
    lambda t: torch._foreach_mul_([t], 2),
    lambda t: torch.add(t, t, out=t),
    lambda t: t.__setitem__(..., t * 2),
])  # fmt: skip
def test_writes_survive_the_next_eviction(write, evict, values):
    tensor = evict(values.clone())
    write(tensor)
    assert torch.equal(evict(tensor), values * 2)


def test_a_custom_operator_reaches_a_tensor_that_is_no_argument(evict, values):
    HIDDEN.append(evict(values.clone()))
    assert torch.equal(add_hidden(evict(values.clone())), 2 * values)


def test_a_parameter_made_of_an_offloaded_one(evict, values):
    for source in (evict(values.clone()), evict(nn.Parameter(values.clone()))):
        param = nn.Parameter(source)
        assert guarded_class.plain_class(type(param)) is nn.Parameter
        assert param.requires_grad
        assert torch.equal(param, values)


def test_a_saved_tensor_keeps_its_device(evict, values):
    assert saved_and_loaded(evict(values.clone())).device == values.device


@pytest.mark.parametrize("device", [torch.device("cpu")])
@pytest.mark.parametrize(
    "share",
    [
        lambda t: torch.sparse_coo_tensor(torch.arange(64)[None], t, (64, 48), check_invariants=True),
        lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)),
        lambda t: pickle.loads(ForkingPickler.dumps(t)),
    ],
    ids=["sparse", "dlpack", "multiprocessing"],
)
def test_what_shares_its_memory_without_a_guard_holds_it(share, evict, values):
    tensor = evict(values.clone())
    sharer, storage = share(tensor), manage(tensor, evict.store)
    assert not storage.can_move()
    assert torch.equal(sharer.to_dense(), values)


def test_a_view_taken_after_planning_stops_the_eviction(evict, values):
    tensor = values.clone()
    storage, row = manage(tensor, evict.store), tensor[3]
    evict.store.mover.demote({storage: Split(0, 0, storage.nbytes)})
    assert not storage.evicted
    assert torch.equal(row, values[3])


def test_a_parameter_that_a_graph_has_saved_unguarded_stays(evict, values):
    param = nn.Parameter(values.clone())
    loss = param.square().sum()
    assert not manage(param, evict.store).can_move()
    loss.backward()
    assert manage(param, evict.store).can_move()


def test_metadata_fetches_nothing(evict, values):
    tensor = evict(values.clone())
    assert (tensor.shape, tensor.stride(), tensor.device) == (values.shape, values.stride(), values.device)
    assert tensor.to(values.device, values.dtype) is tensor.contiguous() is tensor
    assert torch.zeros_like(tensor.detach()).sum() == 0
    assert evict.store.tiers.disk.bytes_read == 0
    assert repr(tensor) == repr(values)


def test_a_parameter_trains_and_keeps_its_identity(evict, values):
    param = nn.Parameter(values.clone())
    version = param._version
    evict(param).square().sum().backward()
    assert isinstance(param, nn.Parameter)
    assert param._version == version
    assert torch.equal(param.grad, 2 * values)
    assert type(copy.deepcopy(evict(param))) is type(saved_and_loaded(evict(param))) is nn.Parameter


def test_a_gradient_accumulates_inside_autograd(evict, values):
    param = nn.Parameter(values.clone())
    param.square().sum().backward()
    manage(param.grad, evict.store, Kind.GRADIENT)
    grad = evict(param.grad)
    param.square().sum().backward()
    assert param.grad is grad
    assert torch.equal(evict(param.grad), 4 * values)


def test_a_view_saved_for_backward(evict, values):
    inputs, expected = (torch.ones(2, 48, device=values.device, requires_grad=True) for _ in range(2))
    nn.functional.linear(expected, values).sum().backward()
    param = nn.Parameter(values.clone())
    evict.guard(param)
    loss = nn.functional.linear(inputs, param).sum()  # saves the transposed weight
    evict(param)
    loss.backward()
    assert torch.equal(inputs.grad, expected.grad)


def test_an_edit_after_saving_for_backward_is_still_caught(evict, values):
    param = nn.Parameter(values.clone())
    evict.guard(param)
    loss = param.square().sum()
    evict(param).detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("alias", [
    lambda t: t[3],
    lambda t: t.data,
    lambda t: t.untyped_storage(),
    lambda t: (torch.ones(2, 48, device=t.device, requires_grad=True) @ t.t()).sum(),
])  # fmt: skip
def test_an_alias_from_before_the_guard_holds_the_storage(alias, evict, values):
    tensor = values.clone()
    storage, held = manage(tensor, evict.store), alias(tensor)
    assert not storage.can_move()
    del held
    assert storage.can_move()


def test_a_view_from_after_the_guard_follows_the_storage(evict, values):
    tensor = evict(values.clone())
    row = tensor[3]
    evict(tensor)
    assert row.tolist() == values[3].tolist()
    evict(tensor)
    row.zero_()
    assert tensor[3].count_nonzero() == 0


@pytest.mark.parametrize("device", [torch.device("cpu")])
@pytest.mark.parametrize("export", [torch.Tensor.numpy, lambda t: t.numpy(), np.asarray, np.from_dlpack])
def test_raw_memory_holds_the_storage_until_it_is_dropped(export, evict, values):
    tensor = evict(values.clone())
    array = export(tensor)
    storage = manage(tensor, evict.store)
    assert not storage.can_move()
    assert np.array_equal(array, values.numpy())
    del array
    assert torch.equal(evict(tensor), values)


def test_a_tensor_from_torch_load_can_leave(evict, values):
    assert torch.equal(evict(saved_and_loaded(values)), values)


def test_the_guard_comes_off(evict, values):
    tensor = evict(values.clone())
    tensor.sum()
    storage = manage(tensor, evict.store)
    storage.mark_clean(stays=True)
    stop_guarding(storage)
    assert type(tensor) is torch.Tensor
    assert not aliases.has_guard_key(tensor)
    assert torch.equal(tensor, values)


def test_a_dropped_tensor_frees_its_disk_space(evict, values):
    tensor = evict(values.clone())
    assert sum(evict.store.tiers.disk.bytes_by_folder().values()) == values.nbytes
    del tensor
    assert evict.store.tiers.disk.bytes_by_folder() == {}


@pytest.mark.parametrize("device", [torch.device("cpu")])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_nothing(evict, values):
    tensor = evict(values.clone())
    if (pid := os.fork()) == 0:
        try:
            tensor.sum()
        except OffloadError:
            os._exit(7)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    assert torch.equal(tensor, values)
