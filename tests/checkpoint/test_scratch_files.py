"""`torch.save` reads offloaded tensors from scratch files, which small ones share."""

import io
from pathlib import Path

import torch
from torch import nn, optim

from tests.training import ON_DISK, Twins, assert_identical


def scratch_mappings(folder):
    return sum(str(folder) in line for line in Path("/proc/self/maps").read_text().splitlines())


def test_hundreds_of_tensors_take_a_few_files_which_end_with_the_save(tmp_path):
    sizes = [*range(1000, 1200), 5_000_000, 3]
    model = nn.ParameterList(map(torch.randn, sizes))
    policy = ON_DISK | {"nvme": {"path": str(tmp_path)}}
    twins = Twins(optim.AdamW, policy, model, lambda model, _: sum(p.sin().sum() for p in model)).step(2)
    counts = []

    class Counting(io.BytesIO):
        def write(self, data):
            counts.append(scratch_mappings(tmp_path) if len(data) > 1_000_000 else 0)
            return super().write(data)

    saved = []
    for _, opt in twins.runs:
        torch.save(opt.state_dict()["state"], file := Counting())
        saved.append(torch.load(io.BytesIO(file.getvalue())))
    assert_identical(*saved)
    assert 2 < max(counts) <= 4
    assert scratch_mappings(tmp_path) == 0
