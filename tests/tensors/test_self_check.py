"""A private part of torch that has moved is named, before anything is offloaded."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from offloadctl import AdaptiveOffload, OffloadError
from offloadctl.tensors import seal
from offloadctl.tensors.self_check import INTERNALS, require_torch_internals

PACKAGE = Path(seal.__file__).parents[1]


def wrap():
    return AdaptiveOffload(torch.optim.SGD([torch.ones(3, requires_grad=True)]))


def test_this_torch_has_every_part():
    for module in INTERNALS:
        import_module(module)
    require_torch_internals()


def test_every_private_name_in_the_source_is_listed():
    listed = {part for m, names in INTERNALS.items() for part in re.split(r"[\s.]+", f"{m} {names}")}
    sources = [path.read_text() for path in PACKAGE.rglob("*.py") if "analysis" not in path.parts]
    chains = [chain for text in sources for chain in re.findall(r"\b_?(?:torch|aten)((?:\.\w+)+)", text)]
    used = {part for chain in chains for part in chain.split(".") if re.match("_[A-Za-z]", part)}
    assert len(used) > 25
    assert used - listed == set()


def test_importing_names_all_that_have_moved():
    code = "import torch; del torch._C._storage_id, torch._C._dispatch_keys; import offloadctl.optimizer"
    error = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=PACKAGE.parent
    ).stderr
    assert re.search(
        r"OffloadError: .* moved: torch._C._dispatch_keys, torch._C._storage_id\. Upgrade", error
    )


def test_wrapping_checks_what_was_imported_since(monkeypatch):
    stager = import_module("torch.distributed.checkpoint._state_dict_stager").StateDictStager
    monkeypatch.delattr(stager, "_offload_tensor")
    with pytest.raises(OffloadError, match=r"StateDictStager\._offload_tensor"):
        wrap()


def test_wrapping_refuses_a_storage_whose_fields_it_cannot_find(monkeypatch):
    monkeypatch.setattr(torch._C, "_set_throw_on_mutable_data_ptr", lambda _: None)
    monkeypatch.setattr(seal, "_layout", seal._layout.__wrapped__)
    with pytest.raises(OffloadError, match="c10::StorageImpl"):
        wrap()
