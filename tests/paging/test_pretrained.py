"""Hugging Face models, from a folder into the tiers and back."""

import pytest
import torch
from torch import optim

from offloadctl import AdaptiveOffload, offloaded_init
from tests.children import MiB
from tests.long import IS_LONG
from tests.training import ON_DISK, assert_identical

pytest.importorskip("transformers")

from tests.paging.pretrained_scenarios import TOKENS, create, fine_tune, generate_at_length, load, train


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return create(tmp_path_factory.mktemp("small"), 64, 2)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_generating_and_saving(small, checkpointing, device, tmp_path):
    plain = load(small).to(device)
    plain.tie_weights()
    with offloaded_init(ON_DISK, device):
        paged = load(small).to(device)
    opt, results = AdaptiveOffload(optim.AdamW(paged.parameters()), ON_DISK, paged), []
    for model, optimizer in ((plain, optim.AdamW(plain.parameters())), (paged, opt)):
        if checkpointing:
            model.activation_checkpointing_enable()
        losses = train(model, optimizer)
        results.append(
            (losses, model.eval().generate(TOKENS[:1].to(device), max_new_tokens=5, do_sample=False))
        )
    assert_identical(*results)
    paged.save_pretrained(tmp_path)
    assert opt.stats().held_in_place_bytes == 0
    assert_identical(load(tmp_path).state_dict(), plain.cpu().state_dict())


def test_lora_on_a_frozen_base_writes_no_base_weight_twice(small):
    peft = pytest.importorskip("peft")

    def adapted(base):
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))

    plain = adapted(load(small))
    expected = train(plain, optim.AdamW(p for p in plain.parameters() if p.requires_grad), steps=3)
    with offloaded_init(ON_DISK):
        base = load(small)
    model = adapted(base)
    adapters = [param for param in model.parameters() if param.requires_grad]
    opt = AdaptiveOffload(optim.AdamW(adapters), ON_DISK, model)
    assert train(model, opt, steps=3) == expected
    weight_bytes, adapter_bytes = (sum(p.nbytes for p in params) for params in (model.parameters(), adapters))
    # Every weight once. Then in a step: the adapters, their two moments, and their gradients three times.
    assert weight_bytes < opt.stats().disk_written_bytes <= weight_bytes + 3 * 6 * adapter_bytes
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("policy", [None, ON_DISK])
def test_edits_made_in_the_mapped_file_survive_wrapping(small, policy):
    model = load(small)
    for param in model.parameters():
        param.data.add_(1)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    AdaptiveOffload(optim.AdamW(model.parameters()), policy, model)
    assert_identical(dict(model.state_dict()), expected)


def test_weights_that_exceed_the_limit_train_within_it(small, tmp_path, run_forked):
    folder = create(tmp_path / "large", 512, 16)
    assert (folder / "model.safetensors").stat().st_size > 160 * MiB
    runs = {
        m: run_forked(fine_tune, small=small, folder=folder, output=tmp_path / m, mode=m)
        for m in ("plain", "built", "mapped")
    }
    expected = (tmp_path / "plain" / "model.safetensors").read_bytes()
    for mode in ("built", "mapped"):
        assert runs[mode]["over_limit"] < 0 < runs["plain"]["over_limit"]
        assert runs[mode]["losses"] == runs["plain"]["losses"]
        assert (tmp_path / mode / "model.safetensors").read_bytes() == expected


def test_a_long_generation_keeps_its_memory_flat(tmp_path, run_forked):
    folder = create(tmp_path, 128, 4)
    samples = run_forked(generate_at_length, folder=folder, rounds=100 if IS_LONG else 10)
    resident, read, written = zip(*samples, strict=True)
    print(resident, read[-1])
    assert read[-1] - read[-2] > 10 * (folder / "model.safetensors").stat().st_size
    assert written[-1] == written[0]
    assert max(resident[3:]) <= max(resident[:3]) + 2 * MiB
