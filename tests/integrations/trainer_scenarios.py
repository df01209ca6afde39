"""Hugging Face's Trainer, with the plain wrapper and as `OffloadTrainer`."""

import os
import runpy
import shutil
import sys
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    GPT2Tokenizer,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
)

from offloadctl import AdaptiveOffload, CheckpointError, OffloadError, offloaded_init
from offloadctl.integrations.transformers import OffloadTrainer
from tests.integrations import frameworks
from tests.integrations.accelerate_engines import allow_fsdp_on_the_cpu
from tests.integrations.frameworks import STEPS, Net, Shifts, adamw, peak_rise, samples, weights
from tests.integrations.ranks import ROOT
from tests.training import ON_DISK, assert_identical

_ALL_ON_DISK = ON_DISK | {"offload": "all"}


class _Shifting(TrainerCallback, Shifts):
    def on_step_end(self, args, state, control, optimizer, **_):
        self.after_step(optimizer.optimizer)


def _arguments(folder, **changes):
    defaults = dict(use_cpu=True, max_steps=STEPS, save_steps=STEPS // 2, logging_steps=1, learning_rate=0.01)
    defaults |= dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_grad_norm=0.5)
    defaults |= dict(warmup_steps=1, weight_decay=0.1, report_to=[], disable_tqdm=True)
    return Seq2SeqTrainingArguments(str(folder), dataloader_pin_memory=False, **defaults | changes)


def _trained(trainer, resume=None):
    shifts = None
    if isinstance(trainer, OffloadTrainer) or isinstance(trainer.optimizer, AdaptiveOffload):
        trainer.add_callback(shifts := _Shifting())
    trainer.train(resume and str(resume / f"checkpoint-{STEPS // 2}"))
    trainer.accelerator.wait_for_everyone()
    if shifts:
        shifts.check(trainer.model, pages="parameters" in (trainer.optimizer.optimizer.policy.offload or ()))
    return weights(trainer.model)


def stock_trainer_parity(folder, bf16):
    def trainer(name, wraps=True, pages=False):
        net = Net()
        opt = adamw(net)
        if wraps:
            opt = AdaptiveOffload(opt, _ALL_ON_DISK, net) if pages else AdaptiveOffload(opt, ON_DISK)
        arguments = _arguments(folder / name, bf16=bf16)
        return Trainer(net, arguments, train_dataset=samples(), optimizers=(opt, None))

    expected = _trained(trainer("plain", wraps=False))
    for pages in (False, True):
        for resume in (None, folder / "wrapped"):
            frameworks.assert_trained_alike(_trained(trainer("wrapped", pages=pages), resume), expected)


def _gpt2_trainer(cls, folder, policy=None, adapt=lambda model: model, **changes):
    """With tied weights and dropout."""
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=512, n_positions=8, n_embd=64, n_layer=1, n_head=2, eos_token_id=0, bos_token_id=0
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (48, 8))]
    options = {"offload_policy": policy} if policy else {}
    arguments = _arguments(folder, **changes)
    model = adapt(GPT2LMHeadModel(config))
    return cls(model, arguments, train_dataset=data, eval_dataset=data[:2], **options)


class _OwnOptimizer(OffloadTrainer, Seq2SeqTrainer):
    def create_optimizer(self, model=None):
        self.optimizer = adamw(self.model)
        return self.optimizer


def offload_trainer_parity(folder, bf16):
    stock = _gpt2_trainer(Trainer, folder / "stock", bf16=bf16)
    initial, expected = weights(stock.model), _trained(stock)
    assert not torch.equal(initial[0], expected[0])
    for name, policy, resume in [
        ("state", ON_DISK, None),
        ("all", _ALL_ON_DISK, None),
        ("resumed", _ALL_ON_DISK, folder / "state"),
        ("resumed", ON_DISK, folder / "all"),
        ("resumed", ON_DISK, folder / "stock"),
    ]:
        trainer = _gpt2_trainer(OffloadTrainer, folder / name, policy, bf16=bf16)
        assert_identical(_trained(trainer, resume), expected, f"{name} from {resume}")
    earlier = _gpt2_trainer(OffloadTrainer, folder / "earlier", ON_DISK, bf16=bf16)
    _resume_and_stop(earlier, str(saved := folder / f"state/checkpoint-{STEPS // 2}"))
    if earlier.args.should_save:
        _store_as_version_0_2_did(earlier.offload, shutil.copytree(saved, folder / "earlier" / saved.name))
    return trainer.state.log_history


def offload_trainer_with_lora(folder):
    def adapt(model):
        return get_peft_model(model, LoraConfig(r=64, target_modules=["c_attn"], fan_in_fan_out=True))

    stock = _gpt2_trainer(Trainer, folder / "stock", adapt=adapt)
    initial, expected = weights(stock.model), _trained(stock)
    assert sum(not torch.equal(*pair) for pair in zip(initial, expected, strict=True)) == 2
    for policy, resume in [
        (_ALL_ON_DISK, None),
        (_ALL_ON_DISK, folder / "lora"),
        (ON_DISK, folder / "stock"),
    ]:
        trainer = _gpt2_trainer(OffloadTrainer, folder / "lora", policy, adapt)
        assert_identical(_trained(trainer, resume), expected)


def _store_as_version_0_2_did(opt, checkpoint):
    opt.save(checkpoint / "optimizer-offloadctl", weights=False)
    (checkpoint / "optimizer.pt").unlink()


def offload_trainer_resumes(folder):
    """Returns the steps that the state has counted."""
    expected = _trained(_gpt2_trainer(Trainer, folder / "fewer"), folder / "state")
    for name in ("state", "earlier"):
        trainer = _gpt2_trainer(OffloadTrainer, folder / "fewer", ON_DISK)
        assert_identical(_trained(trainer, folder / name), expected, name)
    return {int(state["step"]) for state in trainer.offload.state.values()}


def offload_trainer_keeps_the_best(folder):
    options = dict(eval_strategy="steps", eval_steps=2, save_steps=2, save_total_limit=2)
    options |= dict(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=False)
    stock = _gpt2_trainer(Seq2SeqTrainer, folder / "stock", **options)
    stock.optimizer = adamw(stock.model)
    expected = _trained(stock)
    trainer = _gpt2_trainer(_OwnOptimizer, folder / "mixed", _ALL_ON_DISK, **options)
    assert_identical(_trained(trainer), expected)
    return trainer.state.best_global_step, sorted(path.name for path in (folder / "mixed").iterdir())


def _resume_and_stop(trainer, checkpoint=True):
    with (
        patch.object(trainer, "training_step", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        trainer.train(checkpoint)


def offload_trainer_memory(folder, device):
    """Returns the rises in a save, a resume and an older checkpoint's resume, of RAM or of the device."""
    if device != "cpu":
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(frameworks.install_simulated_gpu())

    def build(steps):
        arguments = _arguments(
            folder,
            max_steps=steps,
            save_strategy="no",
            gradient_accumulation_steps=1,
            use_cpu=device == "cpu",
            optim="adamw_torch",
        )
        return OffloadTrainer(Net(is_large=True), arguments, train_dataset=samples(), offload_policy=ON_DISK)

    def measured(work):
        if device == "cpu":
            with peak_rise() as rise:
                work()
            return rise.nbytes
        torch.simgpu.reset_peak_memory_stats()
        before = torch.simgpu.memory_allocated()
        work()
        return torch.simgpu.max_memory_allocated() - before

    first, second, third, checkpoint = build(1), build(2), build(2), folder / "checkpoint-1"
    first.train()
    assert next(first.model.parameters()).device.type == device
    rises = [
        measured(lambda: first._save_checkpoint(first.model, None)),
        measured(lambda: _resume_and_stop(second)),
    ]
    _store_as_version_0_2_did(first.offload, checkpoint)
    rises.append(measured(lambda: _resume_and_stop(third)))
    return rises, [trainer.offload.stats().bytes for trainer in (second, third)]


def offload_trainer_refusals(folder):
    def build(**changes):
        return OffloadTrainer(Net(), _arguments(folder, **changes), train_dataset=samples())

    moved = patch.object(Trainer, "_load_optimizer_and_scheduler", lambda self, folder, strict: None)
    with moved, pytest.raises(OffloadError, match=r"has no _load_optimizer_and_scheduler\(checkpoint\)"):
        build()
    layerwise = dict(optim="galore_adamw_layerwise", optim_target_modules=["layers"], optim_args="rank=2")
    with pytest.raises(OffloadError, match="during backward"):
        build(gradient_accumulation_steps=1, **layerwise).train()
    build(max_steps=1).train()
    (folder / "checkpoint-1/optimizer.pt").rename(folder / "elsewhere")
    with pytest.raises(CheckpointError, match="the optimizer's is missing"):
        build().train(True)


def offload_trainer_with_a_disk_each(folder):
    """Each rank plays a node. Returns the steps that the state has counted after the one good resume."""
    rank, os.environ["LOCAL_RANK"] = int(os.environ["RANK"]), "0"
    node = folder / f"node-{rank}"

    def build(name, steps=2):
        arguments = _arguments(node / name, max_steps=steps, save_steps=1, save_on_each_node=True)
        return OffloadTrainer(Net(), arguments, train_dataset=samples(), offload_policy=ON_DISK)

    def assert_refused(resume):
        with pytest.raises(CheckpointError, match="different saves"):
            build("run", 3).train(resume)

    build("run").train()
    latest = str(node / "run/checkpoint-2")
    assert_refused(None if rank else latest)
    (resumed := build("resumed", 3)).train(latest)
    if rank:
        (node / "run/checkpoint-2/trainer_state.json").unlink()
    assert_refused(True)
    if rank:
        shutil.rmtree(latest)
    assert_refused(True)
    return {int(state["step"]) for state in resumed.offload.state.values()}


def offload_trainer_under_fsdp1(folder):
    allow_fsdp_on_the_cpu()
    arguments = _arguments(folder, fsdp=True, fsdp_config={"version": 1, "sync_module_states": False})
    OffloadTrainer(Net(), arguments, train_dataset=samples())


def offload_trainer_with_offloaded_init(folder):
    def build(steps):
        with offloaded_init(ON_DISK):
            net = Net(is_large=True)
        arguments = _arguments(folder, max_steps=steps, gradient_accumulation_steps=1)
        return OffloadTrainer(net, arguments, train_dataset=samples(), offload_policy=ON_DISK)

    first, second = build(1), build(2)
    first.train()
    with peak_rise() as rise:
        _resume_and_stop(second)
    placed = second.offload.stats().bytes
    assert_identical(weights(second.model), weights(first.model))
    return rise.nbytes, placed


def trainer_example(folder):
    _gpt2_trainer(Trainer, folder).model.save_pretrained(folder)
    GPT2Tokenizer(vocab={"<|endoftext|>": 0, "a": 1, "b": 2}, merges=[]).save_pretrained(folder)
    (folder / "text").write_text("aab" * 100)
    sys.path.insert(0, str(ROOT / "examples"))
    for steps in (5, 10):
        options = dict(
            model=folder, policy=ROOT / "configs/all-nvme.yaml", output=folder / "run", steps=steps
        )
        sys.argv = ["trainer.py", str(folder / "text"), "--seq-len=8"]
        sys.argv += [f"--{name}={value}" for name, value in options.items()]
        runpy.run_path(str(ROOT / "examples/trainer.py"), run_name="__main__")
