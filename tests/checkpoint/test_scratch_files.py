"""`torch.save` reads offloaded tensors from scratch files, which small ones share."""

import io
import os
import resource
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from offloadctl import CapacityError
from offloadctl.tiers.scratch_file import ScratchFile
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
    assert 2 < max(counts) <= 5
    assert scratch_mappings(tmp_path) == 0


def copy_around_a_fork(folder):
    file = ScratchFile(Path(folder), 0)

    def fill(write):
        write(memoryview(b"before"))
        if not (child := os.fork()):
            file.close()  # As at its exit.
            os._exit(0)
        os.waitpid(child, 0)
        write(memoryview(b"after"))

    return bytes(file.append(11, fill)).decode()


def test_a_child_that_is_forked_during_a_save_writes_nothing(run_forked, tmp_path):
    assert run_forked(copy_around_a_fork, folder=str(tmp_path)) == "beforeafter"


def saves_around_a_full_disk():
    twins = Twins(optim.AdamW, ON_DISK, nn.Linear(200, 200), lambda model, _: model.weight.sin().sum()).step(
        2
    )
    plain, ours = (next(iter(opt.state_dict()["state"].values())) for _, opt in twins.runs)
    twins.opt.flush()
    _first_copy = ours["exp_avg"].__reduce_ex__(2)  # The second goes into its file, and crosses the limit.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    with pytest.raises(CapacityError, match="scratch space"):
        torch.save(ours, io.BytesIO())
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    torch.save(ours, file := io.BytesIO())
    assert_identical(torch.load(io.BytesIO(file.getvalue())), plain)


def test_a_disk_that_fills_in_the_middle_of_a_copy_spoils_no_other(run_forked):
    run_forked(saves_around_a_full_disk)
