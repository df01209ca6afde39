"""Hugging Face models, from a folder into the tiers and back."""

import copy

import pytest
import torch
from torch import optim

from offloadctl import AdaptiveOffload, offloaded_init
from tests.children import MiB
from tests.long import IS_LONG
from tests.training import ON_DISK, assert_identical

pytest.importorskip("transformers")

from transformers import BitsAndBytesConfig, MixtralConfig, MixtralForCausalLM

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


def adapted(base):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


@pytest.fixture
def four_bits(monkeypatch):
    # At its import, bitsandbytes would look for a kernel on the Hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return {"quantization_config": config, "device_map": "cpu"}


@pytest.mark.parametrize("is_quantised", [False, True])
def test_lora_on_a_frozen_base_writes_no_base_weight_twice(small, is_quantised, request):
    options = request.getfixturevalue("four_bits") if is_quantised else {}
    plain = adapted(load(small, **options))
    expected = train(plain, optim.AdamW(p for p in plain.parameters() if p.requires_grad), steps=3)
    with offloaded_init(ON_DISK):
        base = load(small, **options)
    model = adapted(base)
    adapters = [param for param in model.parameters() if param.requires_grad]
    opt = AdaptiveOffload(optim.AdamW(adapters), ON_DISK, model)
    assert train(model, opt, steps=3) == expected
    weight_bytes, adapter_bytes = (sum(p.nbytes for p in params) for params in (model.parameters(), adapters))
    # Every weight once. Then in a step: the adapters, their two moments, and their gradients three times.
    assert weight_bytes < opt.stats().disk_written_bytes <= weight_bytes + 3 * 6 * adapter_bytes
    assert opt.stats().bytes["cpu"] == opt.stats().held_in_place_bytes == 0
    assert_identical(model.state_dict(), plain.state_dict())


def test_a_paged_4_bit_model_is_copied_resumed_merged_and_closed_as_a_plain_one(small, four_bits, tmp_path):
    def wrapped():
        model = adapted(load(small, **four_bits))
        return model, AdaptiveOffload(
            optim.AdamW(p for p in model.parameters() if p.requires_grad), ON_DISK, model
        )

    plain = adapted(load(small, **four_bits))
    train(plain, plain_opt := optim.AdamW(p for p in plain.parameters() if p.requires_grad))
    first, opt = wrapped()
    train(first, opt)
    opt.save(tmp_path)
    model, opt = wrapped()
    opt.load(tmp_path)
    read_bytes = opt.stats().disk_read_bytes
    model.to("cpu")
    assert model.get_nb_trainable_parameters() == plain.get_nb_trainable_parameters()
    assert opt.stats().disk_read_bytes == read_bytes
    assert train(model, opt) == train(plain, plain_opt)
    assert_identical(copy.deepcopy(model).state_dict(), plain.state_dict())
    assert_identical(*(each.merge_and_unload().state_dict() for each in (model, plain)))
    assert_identical(*(each.eval().generate(TOKENS[:1], max_new_tokens=3) for each in (model, plain)))
    opt.close()
    assert list(map(type, model.parameters())) == list(map(type, plain.parameters()))


@pytest.mark.parametrize("policy", [None, ON_DISK])
def test_a_4_bit_model_takes_its_scales_along_to_a_gpu(small, four_bits, policy, gpu):
    plain = load(small, **four_bits | {"device_map": gpu})
    with offloaded_init(policy, gpu):
        built = load(small, **four_bits)
    weight = built.model.layers[0].mlp.up_proj.weight
    assert weight.device == weight.quant_state.absmax.device == gpu
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would try to compile for the simulated GPU.
        assert_identical(*(model.to(gpu)(TOKENS.to(gpu)).logits for model in (built, plain)))


def test_saving_reads_fused_experts_a_few_times_and_not_once_for_each(tmp_path):
    sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=64, num_attention_heads=8)
    plain = MixtralForCausalLM(MixtralConfig(num_hidden_layers=1, num_local_experts=64, **sizes))
    paged = copy.deepcopy(plain)
    opt = AdaptiveOffload(optim.SGD(paged.parameters()), ON_DISK, paged)
    for name, model in {"plain": plain, "paged": paged}.items():
        model.save_pretrained(tmp_path / name, max_shard_size="1MB")
    assert opt.stats().disk_read_bytes < 4 * sum(param.nbytes for param in plain.parameters())
    expected, files = (
        {f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("plain", "paged")
    )
    assert files == expected


@pytest.mark.parametrize("policy", [None, ON_DISK])
def test_edits_made_in_the_mapped_file_survive_wrapping(small, policy):
    model = load(small)
    for param in model.parameters():
        param.data.add_(1)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    AdaptiveOffload(optim.AdamW(model.parameters()), policy, model)
    assert_identical(dict(model.state_dict()), expected)


def test_weights_that_exceed_the_limit_train_within_it(small, tmp_path, run_forked):
    modes = ("built", "mapped") if IS_LONG else ("mapped",)  # test_recipes.py builds offloaded under a limit.
    folder = create(tmp_path / "large", 512, 16)
    assert (folder / "model.safetensors").stat().st_size > 160 * MiB
    runs = {
        m: run_forked(fine_tune, small=small, folder=folder, output=tmp_path / m, mode=m)
        for m in ("plain", *modes)
    }
    expected = (tmp_path / "plain" / "model.safetensors").read_bytes()
    for mode in modes:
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
