"""Each refusal names its cause, and leaves everything as it was."""

import os
import shutil
from functools import partial

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload, CapacityError, CheckpointError, OffloadError, StorageError
from offloadctl.checkpoint import manifest
from tests.checkpoint.folders import MANIFEST, edit_manifest, flip_bit, manifest_of, shards_of
from tests.children import MiB
from tests.native.system import run_in_fork
from tests.training import ON_DISK, Twins, assert_identical, mlp

TENSOR = ("shards", 0, "tensors", 1)


def deep(levels):
    return [deep(levels - 1)] if levels else []


def move_outside(path):
    path.symlink_to(path.rename(path.parent.parent / "outside"))


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


def replace_text(old, new, path):
    path.write_text(path.read_text().replace(old, new))


def assert_refused(twins, folder, cause):
    with pytest.raises(CheckpointError, match=cause) as refusal:
        twins.opt.load(folder)
    assert str(folder) in str(refusal.value)
    twins.assert_identical()
    twins.step().assert_identical()


@pytest.fixture
def twins(folder):
    """One step past their checkpoint."""
    twins = Twins(pages=True).step()
    twins.opt.save(folder)
    return twins.step()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.unlink, r"safetensors is missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated"),
        (lambda path: os.truncate(path, path.stat().st_size + 1), "altered"),
        *((partial(flip_bit, offset=offset), "altered: the checksum") for offset in (0, 20, 500_000, -1)),
        (move_outside, "outside the folder"),
        (make_pipe, "not a regular file"),
    ],
)
def test_a_damaged_shard(damage, cause, twins, folder):
    damage(*shards_of(folder))
    assert_refused(twins, folder, cause)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.unlink, "offloadctl.json is missing"),
        (lambda path: shutil.rmtree(path.parent), "offloadctl.json is missing"),
        (lambda path: os.truncate(path, 300), "not readable JSON"),
        (lambda path: os.truncate(path, 100_000 * MiB), "larger than 64 MiB"),
        (lambda path: path.write_text("[" * 1_000_000), "not readable JSON"),
        (lambda path: path.write_text("9" * 1_000_000), "not readable JSON"),
        (lambda path: path.write_bytes(b"\xff\xff\xff"), "not readable JSON"),
        (lambda path: path.write_text("[]"), "not written by offloadctl"),
        (partial(replace_text, "0.001", "0.003"), "manifest was altered"),
        (partial(replace_text, '"version":4', '"version":5'), "version 5.*upgrade"),
        (move_outside, "outside the folder"),
        (make_pipe, "not a regular file"),
    ],
)
def test_a_damaged_manifest(damage, cause, twins, folder):
    damage(folder / MANIFEST)
    assert_refused(twins, folder, cause)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("shards", 0, "file"), "../outside.safetensors", "outside this checkpoint"),
        (("shards", 0, "file"), "/outside.safetensors", "outside this checkpoint"),
        (("id",), "../../0123456789", "invalid at id"),
        (("shards", 0, "checksums"), [], "do not cover"),
        (("shards", 0, "nbytes"), 1 << 50, "lie outside the file"),
        ((*TENSOR, "offset"), -4096, "invalid at shards.0.tensors.1.offset"),
        ((*TENSOR, "offset"), 4096, "overlap"),
        ((*TENSOR, "name"), "model.0.weight", "same name"),
        ((*TENSOR, "dtype"), "load", "no such dtype"),
        ((*TENSOR, "strides"), [1 << 40], "strides"),
        ((*TENSOR, "parameter"), 6, "not listed"),
        ((*TENSOR, "global_shape"), [1000], r"is float32 \[1000\] in the checkpoint"),
        ((*TENSOR, "global_offset"), [1], "outside the tensor"),
        ((*TENSOR, "sharded_dims"), [1], "dimension that it lacks"),
        (
            ("parameters", 0, 0),
            {"dtype": "int8", "shape": [0, *[1 << 59] * 3], "strides": [1] * 4},
            "too large",
        ),
        (("state_dict",), deep(100), "nested too deeply"),
        (("state_dict",), {"tensor": "absent"}, "invalid value"),
        (("state_dict",), {"pickle": "cos\nsystem"}, "not a known kind"),
        (("state_dict",), {"numpy": ["load", "file"]}, "not a known kind"),
        (("state_dict",), {"sparse": ["model.0.bias", "model.0.bias", [3], True]}, "do not match"),
        (("state_dict", "dict", 1, 1), [], "groups"),
        (("model", "0.bias"), 3, "not a dense tensor"),
    ],
)
def test_a_forged_manifest(path, value, cause, twins, folder):
    edit_manifest(folder, path, value)
    assert_refused(twins, folder, cause)


def changed(change):
    model = mlp()
    change(model)
    return model


@pytest.mark.parametrize(
    ("make", "model", "cause"),
    [
        (optim.Adam, mlp, "another optimizer: Adam, not AdamW"),
        (optim.AdamW, lambda: mlp()[:3], r"groups have \[4\] parameters"),
        (lambda params: optim.AdamW({"params": [param]} for param in params), mlp, "groups have"),
        (optim.AdamW, lambda: mlp().double(), r"parameter 0 is float64 \[301, 33\] in the checkpoint"),
        (optim.AdamW, lambda: mlp()[:4].append(nn.Linear(257, 6)), r"parameter 4 is float32 \[6, 257\]"),
        (optim.AdamW, lambda: mlp().insert(4, nn.Tanh()), "the checkpoint has no 4.weight"),
        (
            optim.AdamW,
            partial(changed, lambda m: m.register_buffer("b", torch.ones(1))),
            "this model has no b",
        ),
    ],
)
def test_another_model_or_optimizer(make, model, cause, twins, folder):
    Twins(make, model=model(), pages=True).opt.save(folder)
    assert_refused(twins, folder, cause)


@pytest.mark.parametrize("saved_tied", [False, True])
def test_weights_that_are_tied_on_one_side_only(saved_tied, folder):
    def wrap(is_tied):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0 if is_tied else 1].weight
        return AdaptiveOffload(optim.SGD([model[0].bias]), model=model)

    wrap(saved_tied).save(folder)
    with pytest.raises(CheckpointError, match=r"1\.weight is tied"):
        wrap(not saved_tied).load(folder)


def test_state_that_has_no_room(twins, folder):
    twins.opt.set_policy({**ON_DISK, "nvme": {"limit": "100KiB"}})
    with pytest.raises(CapacityError, match=r"nvme\.limit"):
        twins.opt.load(folder)
    twins.opt.set_policy(ON_DISK)
    twins.step().assert_identical()


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: print, r"param_groups\.0\.extra cannot be stored: it is a builtin_function"),
        (lambda: {"inner": [object()]}, r"extra\.inner\.0 cannot be stored"),
        (cycle, "contains itself"),
        (lambda: torch.empty(3, device="meta"), "on meta"),
        (nn.UninitializedParameter, "UninitializedParameter"),
        (lambda: "x" * MiB, "the limit is 1 MiB"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_anything_is_written(make, cause, folder, monkeypatch):
    monkeypatch.setattr(manifest, "LARGEST_MANIFEST_BYTES", MiB)
    opt = Twins().step().opt
    opt.param_groups[0]["extra"] = make()
    with pytest.raises(CheckpointError, match=cause):
        opt.save(folder)
    assert not folder.exists()


def test_a_file_in_place_of_the_folder(folder):
    folder.write_text("notes")
    for call in (Twins().opt.save, Twins().opt.load):
        with pytest.raises(CheckpointError):
            call(folder)
    assert folder.read_text() == "notes"


def test_a_closed_optimizer_and_a_forked_child(twins, folder):
    def assert_both_raise(cause):
        for call in (twins.opt.save, twins.opt.load):
            with pytest.raises(OffloadError, match=cause):
                call(folder)

    run_in_fork(partial(assert_both_raise, "forked"))
    twins.opt.close()
    assert_both_raise("closed")


def wreck_swap_files(swap_folder):
    for link in os.scandir("/proc/self/fd"):
        if os.path.realpath(link).startswith(f"{swap_folder}/"):
            os.truncate(link, 0)


@pytest.mark.parametrize("policy", [ON_DISK, None])
def test_damaged_state_is_never_saved_and_a_load_repairs_it(policy, device, folder, swap_folder):
    twins = Twins(model=mlp(device), pages=True).step()
    twins.opt.save(folder)
    saved = manifest_of(folder)
    wreck_swap_files(swap_folder)
    for cause in ("failed 3 reads", "damaged"):
        with pytest.raises(StorageError, match=cause):
            twins.opt.save(folder)
    assert manifest_of(folder) == saved
    twins.opt.set_policy(policy)
    twins.opt.load(folder)
    twins.step().assert_identical()


def test_a_load_that_stops_halfway_is_refused_until_another_ends(folder):
    twins = Twins(pages=True).step()
    twins.opt.save(folder)
    with twins.opt.register_load_state_dict_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        twins.opt.load(folder)
    with pytest.raises(StorageError, match="loading stopped halfway"):
        twins.opt.step()
    twins.opt.load(folder)
    assert_identical(twins.opt.state_dict(), twins.plain.state_dict())
    twins.step().assert_identical()
