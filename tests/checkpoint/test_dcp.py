"""`torch.distributed.checkpoint` in one process, on each device."""

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from offloadctl import AdaptiveOffload
from tests.children import MiB, status_bytes
from tests.training import Twins, mlp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state_of(twins):
    return dict(zip(("model", "optimizer"), get_state_dict(twins.model, twins.opt), strict=True))


@pytest.mark.parametrize("is_async", [False, True])
def test_saving_fetches_nothing_and_loading_restores_all(is_async, device, folder):
    twins = Twins(model=mlp(device), pages=True).step()
    # The loader that overlaps copies needs streams of the device's own.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    if is_async:
        dcp.async_save(state_of(twins), checkpoint_id=folder).result()
    else:
        dcp.save(state_of(twins), storage_writer=writer)
    assert all(storage.evicted for storage in twins.opt._session.store.storages)
    twins.opt.step()
    dcp.load(state := state_of(twins), checkpoint_id=folder)
    set_state_dict(
        twins.model, twins.opt, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert twins.step().opt.stats().offload_fraction == 1
    twins.assert_identical()


def ram_for_staging_weights():
    """Of 64 MiB, as `async_save` does, in a process that has not asked any optimizer for its state."""
    model = nn.ParameterList(torch.full((4 * MiB,), float(index)) for index in range(4))
    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), model=model)
    opt.sleep()
    before = status_bytes("RssAnon")
    staged = DefaultStager(StagingOptions(False, False, False, False)).stage(model.state_dict())
    rise = status_bytes("RssAnon") - before
    assert all(staged[str(index)].eq(index).all() for index in range(4))
    return rise


def test_saving_the_weights_alone_does_not_copy_them_into_ram(run_forked):
    assert run_forked(ram_for_staging_weights) < 32 * MiB
