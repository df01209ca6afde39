"""What the scenarios share. Each runs in a process of its own, whose peak is the scenario's alone."""

import torch
from torch import nn

from offloadctl.units import GiB
from tests.children import cap_data, status_bytes


def resident_bytes_when_warm():
    """After a tiny plain training, so that a limit above this need not allow for torch's code."""
    model = nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 256), nn.Tanh())
    opt = torch.optim.AdamW(model.parameters())
    model(torch.arange(8)).square().mean().backward()
    opt.step()
    return status_bytes("VmRSS")


def limit_above_warm(room_bytes):
    """For `cpu.limit`. Far above it the allocator refuses, so that a failing test cannot fill the machine."""
    limit = resident_bytes_when_warm() + int(room_bytes)
    cap_data(int(room_bytes) + 2 * GiB)
    return limit


def peak_bytes():
    return status_bytes("VmHWM")


def ballast(nbytes):
    """Written, so that it is resident."""
    return torch.ones(int(nbytes), dtype=torch.uint8)


def with_default_reserve(usable_bytes):
    """The limit that leaves this much below its reserve."""
    return int(usable_bytes / 0.9)
