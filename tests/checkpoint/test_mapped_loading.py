"""Mapped files: their pages count as resident, and `RLIMIT_DATA` counts a writable mapping whole."""

import hashlib
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

from offloadctl import AdaptiveOffload, CapacityError, offloaded_init
from offloadctl.checkpoint.mapped_loading import outside_the_data_limit
from tests.children import MiB, cap_data
from tests.limits.processes import limit_above_warm, peak_bytes
from tests.training import ON_DISK, assert_identical, mlp, mlp_loss


def map_files(folder):
    for name, nbytes in (("small", MiB), ("large", 128 * MiB)):
        torch.save(torch.ones(nbytes, dtype=torch.uint8), folder / name)
    cap_data(64 * MiB)
    with pytest.raises(RuntimeError, match="unable to mmap"):
        torch.load(folder / "large", mmap=True)
    with outside_the_data_limit():
        last = torch.load(folder / "large", mmap=True)[-1].item()
        kept = [torch.load(folder / "small", mmap=True)]
    changed = kept[0].add_(1)[0].item()
    with pytest.raises(CapacityError, match="RLIMIT_DATA has no room"), outside_the_data_limit():
        kept.append(torch.load(folder / "large", mmap=True))
    return last, changed, torch.load(folder / "small")[0].item()


def test_a_file_larger_than_the_limit_is_read_and_what_is_kept_can_be_written(tmp_path, run_forked):
    assert run_forked(map_files, folder=tmp_path) == (1, 2, 1)


def train_with_an_average(folder, first, stop, is_limited):
    """Resumes from the files of a plain run. Each model has 48 MiB, and the state twice as much."""
    limit = limit_above_warm(40 * MiB)
    policy = {"cpu": {"limit": limit, "reserve": "12MiB"}}
    torch.manual_seed(first)
    with offloaded_init(policy) if is_limited else nullcontext():
        model = nn.Sequential(nn.Linear(33, 512), *(nn.Linear(512, 512) for _ in range(48)))
        average = AveragedModel(model)
    opt = torch.optim.AdamW(model.parameters())
    if is_limited:
        opt = AdaptiveOffload(opt, policy, model, manage=[average])
    if first:
        model.load_state_dict(load_file(folder / "model"))
        average.load_state_dict(torch.load(folder / "average", mmap=True))
        opt.load_state_dict(torch.load(folder / "state", mmap=True))
    for seed in range(first, stop):
        mlp_loss(model, seed).backward()
        opt.step()
        opt.zero_grad()
        average.update_parameters(model)
        if seed == 0:
            save_file(model.state_dict(), folder / "model")
            torch.save(average.state_dict(), folder / "average")
            torch.save(opt.state_dict(), folder / "state")
    digest = hashlib.sha256()
    for param in (*model.parameters(), *average.parameters()):
        digest.update(param.detach().clone().numpy())
    return digest.hexdigest(), peak_bytes() - limit


def test_a_managed_model_and_the_state_resume_from_mapped_files_within_the_limit(tmp_path, run_forked):
    run = partial(run_forked, train_with_an_average, folder=tmp_path, stop=2)
    expected, plain_over_bytes = run(first=0, is_limited=False)
    digest, over_bytes = run(first=1, is_limited=True)
    assert digest == expected
    assert over_bytes <= 0 < plain_over_bytes


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_what_the_program_has_changed_in_a_mapped_file_stays_changed(tmp_path):
    model = mlp()
    model.append(torch.jit.script(nn.Linear(5, 5)))
    torch.save(model.state_dict(), tmp_path / "model")
    mapped, expected = (torch.load(tmp_path / "model", mmap=mmap) for mmap in (True, False))
    for state_dict in (mapped, expected):
        state_dict["2.weight"][100:110] += 1
    with AdaptiveOffload(torch.optim.SGD(model.parameters()), ON_DISK, model):
        model.load_state_dict(mapped)
    assert_identical([mapped, model.state_dict()], [expected, expected])
