"""Unedited programs for Trainer and accelerate, in a process that has called `enable`."""

import errno
import io
import os
from collections import defaultdict
from contextlib import nullcontext, redirect_stderr
from copy import deepcopy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)
from transformers.distributed import DistributedConfig

import offloadctl
from offloadctl.integrations.trainers import has_offloaded_weights, wrapper_in
from offloadctl.integrations.transformers import OffloadTrainer
from tests import simulated_gpu
from tests.children import MiB, cap_data, status_bytes
from tests.integrations import frameworks, stock_script
from tests.integrations.accelerate_engines import allow_fsdp_on_the_cpu
from tests.integrations.frameworks import Net, adamw, peak_rise, samples
from tests.integrations.quick_deepspeed import deepspeed
from tests.training import ON_DISK


def _start(way, policy):
    """Returns the trainer's class."""
    if way == "prefix":
        offloadctl.enable(policy)
    return partial(OffloadTrainer, offload_policy=policy) if way == "OffloadTrainer" else Trainer


def create_model(folder, **sizes):
    stock_script.create(folder, **sizes)


def stock_runs(way, runs, policy=ON_DISK, **arguments):
    """`runs` has the folder that each resumes from, by its own. Returns their outcomes, and what was said."""
    cls = _start(way, policy)
    with redirect_stderr(io.StringIO()) as said:
        outcomes = [
            stock_script.run(resume, output=output, cls=cls, **arguments) for output, resume in runs.items()
        ]
    return outcomes, [line for line in said.getvalue().splitlines() if line.startswith("offloadctl:")]


def under_zero(model, folder, stages):
    """By stage: the outcomes of Trainer, of OffloadTrainer, and of each from the other one's checkpoint."""
    deepspeed.init_distributed("gloo")
    outcomes, offloading = {}, _start("OffloadTrainer", ON_DISK)
    for stage in stages:
        config = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
        config |= {"gradient_accumulation_steps": "auto", "zero_optimization": {"stage": stage}}
        runs = [(Trainer, "bare", None), (offloading, "offloaded", None)]
        runs += [(Trainer, "left", folder / "offloaded"), (offloading, "resumed", folder / "bare")]
        outcomes[stage] = [
            stock_script.run(resume, model=model, output=folder / name, cls=cls, deepspeed=deepcopy(config))
            for cls, name, resume in runs
        ]
    return outcomes


def out_of_memory_under_zero(model, folder):
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}

    def train(*failure):
        zero = config | {"zero_optimization": {"stage": 2}}
        trainer = stock_script.build(model, folder, cls=_Counting, save_strategy="no", deepspeed=zero)
        if failure:
            _fail_once(trainer, *failure)
        return stock_script.finish(trainer)[0]

    expected = train()
    offloadctl.enable()
    assert train("forward", 2) == expected
    with pytest.raises(offloadctl.CapacityError, match="forward or backward"):
        train("backward", 2)


def _resume_and_stop(trainer, checkpoint):
    with (
        patch.object(trainer, "training_step", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        trainer.train(str(checkpoint))


def checkpoint_memory(model, folder, engine):
    """Returns how far RAM rises in a save and in loading the state, and the bytes on disk after that."""
    offloadctl.enable(ON_DISK | {"offload": "optimizer"})
    build = partial(stock_script.build, model, folder, engine, gradient_accumulation_steps=1)
    first, second = build(max_steps=1, save_strategy="no"), build(max_steps=2)
    first.train()
    first.save_model(str(folder / "warm-up"))
    with peak_rise() as saving:
        first._save_checkpoint(first.model, None)
    first.accelerator.wait_for_everyone()
    _resume_and_stop(second, folder / "checkpoint-1")
    with peak_rise() as loading:
        second._load_optimizer_and_scheduler(str(folder / "checkpoint-1"))
    return saving.nbytes, loading.nbytes, wrapper_in(second.optimizer).stats().bytes["nvme"]


def under_a_data_limit(model, folder, extra_bytes, way, resume=None):
    stock_script.run(model=stock_script.create(folder / "small"), output=folder / "warm-up", max_steps=1)
    if extra_bytes:
        cap_data(extra_bytes)
    return stock_script.run(resume, model=model, output=folder / way, cls=_start(way, None))


def under_a_limit_on_ram(model, folder, room_bytes, resume):
    """Returns the results, and the peak's excess over the limit, from loading to the last save."""
    stock_script.run(model=stock_script.create(folder / "small"), output=folder / "warm-up", max_steps=1)
    limit = status_bytes("VmRSS") + room_bytes
    offloadctl.enable({"cpu": {"limit": limit, "reserve": "40MiB"}})
    with peak_rise():
        results, _ = stock_script.run(resume, model=model, output=folder / "limited")
    return results, status_bytes("VmHWM") - limit


def _plain_loop(folder, engine, resumes, order="together"):
    if "fsdp2" in engine:
        allow_fsdp_on_the_cpu()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2) if "fsdp2" in engine else None
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin)
    if "scaled" in engine:
        # Accelerate makes one only on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1000.0)
    net = Net()
    own = torch.optim.AdamW(net.parameters(), lr=0.01, fused="scaled" in engine)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(own, 0.9)
    loader = DataLoader(samples(12 * accelerator.num_processes), batch_size=2)
    if order == "together":
        model, optimizer, loader, scheduler = accelerator.prepare(net, own, loader, scheduler)
    else:
        optimizer, model, loader, scheduler = map(accelerator.prepare, (own, net, loader, scheduler))
    assert scheduler.optimizers is not accelerator._optimizers
    if resumes:
        accelerator.load_state(resumes)
    for index, batch in list(enumerate(loader))[3 if resumes else 0 :]:
        overflows = "scaled" in engine and index == 1
        accelerator.backward(model(**batch)["loss"] * (torch.inf if overflows else 1))
        if "scaled" in engine and index % 2:
            accelerator.scaler.unscale_(own)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)
        if index == 2:
            accelerator.save_state(folder)
    opt = wrapper_in(optimizer)
    return stock_script.digest(net), opt.stats().bytes["nvme"] if opt else 0


def plain_loops(way, runs, engine):
    _start(way, ON_DISK)
    orders = ["together"] if "fsdp2" in engine else ["together", "one by one"]
    return [
        _plain_loop(folder, engine, resumes, order) for folder, resumes in runs.items() for order in orders
    ]


def plain_loop_checkpoint_memory(folder):
    """Returns how far RAM rises in `save_state` and in `load_state`, and the bytes on disk after that."""
    offloadctl.enable(ON_DISK)
    accelerator, net = Accelerator(cpu=True), Net(is_large=True)
    model, optimizer = accelerator.prepare(net, adamw(net))
    accelerator.backward(model(torch.ones(33))["loss"])
    optimizer.step()
    optimizer.zero_grad()
    with peak_rise() as saving:
        accelerator.save_state(folder)
    with peak_rise() as loading:
        accelerator.load_state(folder)
    return saving.nbytes, loading.nbytes, optimizer.optimizer.stats().bytes["nvme"]


def what_is_left_alone(folder):
    """Returns what was said about an optimizer that is wrapped already, a layerwise one and FSDP1."""
    offloadctl.enable(ON_DISK)
    with redirect_stderr(io.StringIO()) as said:
        net = Net()
        own = offloadctl.AdaptiveOffload(adamw(net))
        arguments = TrainingArguments(folder, **stock_script.settings(save_strategy="no"))
        trainer = Trainer(net, arguments, train_dataset=samples(), optimizers=(own, None))
        trainer.train()
        assert trainer.optimizer.optimizer is own
        assert (own.stats().steps, own.stats().bytes["nvme"]) == (stock_script.STEPS, 0)

        layerwise = dict(optim="galore_adamw_layerwise", optim_target_modules=["layers"], optim_args="rank=2")
        layerwise |= dict(gradient_accumulation_steps=1, lr_scheduler_type="constant", save_strategy="no")
        arguments = TrainingArguments(folder, **stock_script.settings(**layerwise))
        trainer = Trainer(Net(), arguments, train_dataset=samples())
        trainer.train()
        assert stock_script.digest(trainer.model) != stock_script.digest(Net())

        allow_fsdp_on_the_cpu()
        accelerator = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1))
        net = Net()
        optimizer = accelerator.prepare(adamw(net))
        accelerator.backward(net(torch.ones(33))["loss"])
        assert wrapper_in(optimizer) is None
    return [line for line in said.getvalue().splitlines() if line.startswith("offloadctl:")]


def _with_a_compiled_forward(net):
    net.forward = torch.compile(net.forward, backend="eager")
    return net


def _with_a_parallel_part(net):
    net.layers = torch.nn.DataParallel(net.layers)
    return net


def with_weights_that_are_read_unseen(folder):
    """Returns the kinds that may move, for each way to compile a model or to copy it to several GPUs."""
    offloadctl.enable(ON_DISK)
    wrappers = []
    for adapt in (partial(torch.compile, backend="eager"), _with_a_compiled_forward, _with_a_parallel_part):
        accelerator, net = Accelerator(cpu=True, mixed_precision="bf16"), Net()
        model, optimizer = accelerator.prepare(adapt(net), adamw(net))
        for _ in range(2):
            accelerator.backward(model(torch.ones(33))["loss"])
            optimizer.step()
        wrappers.append(wrapper_in(optimizer))
    for cls in (Trainer, partial(OffloadTrainer, offload_policy=ON_DISK | {"offload": "all"})):
        arguments = TrainingArguments(folder, **stock_script.settings(save_strategy="no", bf16=True))
        arguments._n_gpu = 2  # Without GPUs, DataParallel calls the module itself.
        (trainer := cls(Net(), arguments, train_dataset=samples())).train()
        assert isinstance(trainer.model_wrapped, torch.nn.DataParallel)
        wrappers.append(wrapper_in(trainer.optimizer))
    assert all(opt.stats().bytes["nvme"] for opt in wrappers)
    return [set(opt.policy.offload) for opt in wrappers]


def with_a_distributed_config(model, folder):
    """Returns the results without and with the prefix, what it said, and OffloadTrainer's refusal."""

    def build(cls=Trainer):
        arguments = TrainingArguments(folder, **stock_script.settings(save_strategy="no", max_steps=2))
        loaded = AutoModelForCausalLM.from_pretrained(
            model, distributed_config=DistributedConfig(fsdp_size=2)
        )
        data = [{"input_ids": row, "labels": row} for row in torch.arange(384).view(48, 8)]
        return cls(loaded, arguments, train_dataset=data)

    expected = stock_script.finish(build())
    with pytest.raises(offloadctl.OffloadError) as refusal:
        build(OffloadTrainer)
    offloadctl.enable(ON_DISK)
    with redirect_stderr(io.StringIO()) as said:
        return expected, stock_script.finish(build()), said.getvalue(), str(refusal.value)


def create_shardable_model(folder):
    sizes = dict(vocab_size=512, hidden_size=32, intermediate_size=64, num_attention_heads=2)
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(folder)


def under_accelerates_tensor_parallelism():
    """Returns what was said."""
    offloadctl.enable(ON_DISK)
    accelerator, net = Accelerator(cpu=True), Net()
    # Accelerate accepts this setting only on GPUs.
    accelerator.state.parallelism_config = ParallelismConfig(tp_size=2)
    with redirect_stderr(io.StringIO()) as said:
        optimizer = accelerator.prepare_optimizer(adamw(net))
        accelerator.backward(net(torch.ones(33))["loss"])
    assert wrapper_in(optimizer) is None
    return said.getvalue()


def with_a_save_that_finds_the_disk_full(model, folder, way):
    """A second run gets as far as overwriting the weights of the first one's checkpoint."""
    build = partial(stock_script.build, model, folder, cls=_start(way, ON_DISK), max_steps=2)
    build().train()
    (older := folder / "checkpoint-2/optimizer-offloadctl").mkdir()
    full = patch.object(torch, "save", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    with full, pytest.raises(OSError, match="No space"):
        build(learning_rate=0.5).train()
    with pytest.raises(FileNotFoundError, match=r"trainer_state\.json"):
        build(max_steps=3).train(True)
    assert not older.exists()


class _Counting(Trainer):
    """Keeps books as TRL's trainers do, and takes its batch apart."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tokens, self.metrics = 0, {"train": defaultdict(list)}
        self.rows = torch.tensor(0)

    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        inputs["input_ids"] = inputs["input_ids"][:, 1:]  # Trainer counts its FLOPs on what is left.
        labels = labels[:, 1:].contiguous()
        self.tokens += labels.numel()
        self.rows += len(labels)
        self.metrics["train"]["noise"].append(torch.rand(()).item())
        return model(**inputs, labels=labels).loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        self.accelerator.backward(loss := self.compute_loss(model, inputs))
        return loss.detach()


def _fail_once(trainer, where, micro_batch, spoil=None):
    def allocate(*_):
        if len(trainer.metrics["train"]["noise"]) == micro_batch + 1 and not failures:
            failures.append(spoil and spoil())
            torch.empty(1 << 60, dtype=torch.uint8)

    failures, block = [], trainer.model.transformer.h[0]
    block.register_forward_hook(allocate) if where == "forward" else block.ln_1.weight.register_hook(allocate)


def out_of_memory_in_passes(model, folder):
    def train(*failure, **changes):
        trainer = stock_script.build(model, folder, cls=_Counting, save_strategy="no", **changes)
        if failure:
            _fail_once(trainer, *failure)
        results = stock_script.finish(trainer)[0]
        books = trainer.tokens, trainer.rows.item(), trainer.metrics, trainer.state.total_flos
        return (results, books), wrapper_in(trainer.optimizer)

    search = partial(train, "forward", 0, auto_find_batch_size=True)
    (expected, _), (with_a_smaller_batch, _) = train(), search()
    offloadctl.enable(ON_DISK)
    assert search()[0] == with_a_smaller_batch != expected
    offloadctl.enable({})
    for failure in [("forward", 2), ("backward", 2), ("forward", 3)]:
        outcome, opt = train(*failure)
        assert (outcome, opt.stats().retries) == (expected, 1), failure
    with pytest.raises(offloadctl.CapacityError, match="gradients of earlier passes"):
        train("backward", 3)

    trainer, batches = stock_script.build(model, folder, cls=_Counting, save_strategy="no"), []
    trainer.model.register_forward_pre_hook(lambda _, __, batch: batches.append(batch), with_kwargs=True)
    _fail_once(trainer, "forward", 2, spoil=lambda: batches[-1]["input_ids"].zero_())
    with pytest.raises(offloadctl.CapacityError):
        trainer.train()


def loading(model, small, room_bytes, **options):
    """Returns the peak's excess over the limit, whether weights are offloaded, their digest, and logits."""
    tokens = torch.arange(8)[None]
    AutoModelForCausalLM.from_pretrained(small, **options)(tokens)
    limit = status_bytes("VmRSS") + (room_bytes or 0)
    if room_bytes:
        offloadctl.enable({"cpu": {"limit": limit, "reserve": "20MiB"}})
    with peak_rise():
        loaded = AutoModelForCausalLM.from_pretrained(model, **options)
        with torch.no_grad():
            logits = loaded(tokens).logits
    excess = status_bytes("VmHWM") - limit
    return excess, has_offloaded_weights(loaded), (stock_script.digest(loaded), logits.float().tolist())


def _enable_with_no_room():
    """All that is free is the reserve, which leaves room to compute."""
    offloadctl.enable({"cpu": {"limit": status_bytes("VmRSS") + 1024 * MiB, "reserve": "1100MiB"}})


def loading_what_others_place(model, folder):
    """Returns whether weights are offloaded, for each way of loading, with no room in RAM for them."""
    _enable_with_no_room()
    load = partial(AutoModelForCausalLM.from_pretrained, model)
    device_map = dict.fromkeys(["transformer.wte", "transformer.wpe", "transformer.ln_f", "lm_head"], "cpu")
    device_map["transformer.h"] = "disk"
    models = {
        "plain": load(),
        "device_map": load(
            device_map=device_map,
            offload_folder=folder,
        ),
        "8-bit": load(quantization_config=BitsAndBytesConfig(load_in_8bit=True), device_map="cpu"),
    }
    for each in models.values():
        each(torch.arange(8)[None])
    return {name: has_offloaded_weights(each) for name, each in models.items()}


def loading_with_the_machine_full(model):
    """Returns whether weights are offloaded if they can stay in their file, and if they are cast."""
    offloadctl.enable({"cpu": {"reserve": "99%"}})
    return [
        has_offloaded_weights(AutoModelForCausalLM.from_pretrained(model, dtype=dtype))
        for dtype in ("auto", "bfloat16")
    ]


def with_weights_that_were_loaded_offloaded(model, output, engine):
    def trainer(loaded, *args, **kwargs):
        assert has_offloaded_weights(loaded) == (engine != "fsdp2 from rank 0")
        offloadctl.enable(ON_DISK)
        return Trainer(loaded, *args, **kwargs)

    _enable_with_no_room()
    return stock_script.run(model=model, output=output, engine=engine, cls=trainer)


def on_a_small_gpu(folder, capacity_bytes, way, program):
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(frameworks.install_simulated_gpu())
    if capacity_bytes:
        simulated_gpu.set_capacity(capacity_bytes)
    cls = _start(way, None)
    with offloadctl.offloaded_init(ON_DISK) if "paged" in program and capacity_bytes else nullcontext():
        net = Net(is_large=True)
    if "Trainer" in program:
        settings = stock_script.settings(use_cpu=False, max_steps=2, save_strategy="no", optim="adamw_torch")
        return stock_script.finish(cls(net, TrainingArguments(folder, **settings), train_dataset=samples()))[
            0
        ]
    accelerator = Accelerator()
    model = accelerator.prepare(net)
    optimizer = accelerator.prepare(adamw(model))
    accelerator.backward(model(torch.ones(2, 33, device=accelerator.device))["loss"])
    optimizer.step()
    return stock_script.digest(model)


def moved_by_the_script(model, room):
    """Returns the logits after `model.to(gpu)`."""
    device = frameworks.install_simulated_gpu()
    if not room:
        _enable_with_no_room()
    loaded = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    assert has_offloaded_weights(loaded) != room
    loaded.to(device)
    assert {(type(param), param.device) for param in loaded.parameters()} == {(torch.nn.Parameter, device)}
    return loaded(torch.arange(8, device=device)[None]).logits.tolist()


def trainers_other_ways(model, folder, way):
    """Returns the results of a search for the batch size, of training twice, and of `model_init`."""

    def refuse_large_batches(_module, _args, batch):
        if len(batch["input_ids"]) > 1:
            torch.empty(1 << 60, dtype=torch.uint8)

    cls = _start(way, ON_DISK)
    searching = stock_script.build(model, folder, cls=cls, auto_find_batch_size=True)
    searching.model.register_forward_pre_hook(refuse_large_batches, with_kwargs=True)
    twice = stock_script.build(model, folder, cls=cls)
    twice.train()
    fresh = cls(
        model_init=lambda: AutoModelForCausalLM.from_pretrained(model),
        args=twice.args,
        train_dataset=twice.train_dataset,
    )
    fresh.train()
    return [stock_script.finish(trainer) for trainer in (searching, twice, fresh)]


def with_a_moved_seam(model, folder):
    """Returns what was said, and the bytes on disk."""
    with redirect_stderr(io.StringIO()) as said:
        with patch.object(Trainer, "_load_best_model", lambda self, folder: None):
            offloadctl.enable(ON_DISK)
        (trainer := stock_script.build(model, folder, save_strategy="no")).train()
    return said.getvalue(), wrapper_in(trainer.optimizer).stats().bytes["nvme"]
