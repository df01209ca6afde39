"""Files that are mapped under `RLIMIT_DATA`, which counts a writable mapping whole."""

import pytest
import torch

from offloadctl import CapacityError
from offloadctl.checkpoint.mapped_loading import outside_the_data_limit
from tests.children import MiB, cap_data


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
