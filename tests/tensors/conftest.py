import pytest
import torch

from tests.tensors.evictor import Evictor


@pytest.fixture
def evict(swap_folder, device):
    evictor = Evictor(swap_folder, device)
    yield evictor
    evictor.store.tiers.rest()


@pytest.fixture
def values(device):
    return torch.randn(64, 48, generator=torch.Generator().manual_seed(0)).to(device)
