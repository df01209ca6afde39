"""Whole recipes, from constructing to saving, run plainly and then under a limit in the same process."""

import copy
import ctypes
import functools
import gc
import hashlib
import os
import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path

import accelerate
import peft
import torch
import transformers
from torch import nn, optim
from transformers import BitsAndBytesConfig, Trainer, TrainingArguments

import offloadctl
from offloadctl import AdaptiveOffload, offloaded_init
from offloadctl.integrations.trainers import wrapper_in
from tests import simulated_gpu
from tests.children import MiB, status_bytes
from tests.integrations.frameworks import install_simulated_gpu
from tests.paging.architectures import NEED_CHECKPOINTING, auto_class, batch, small_config
from tests.training import ON_DISK

ROOM_BYTES = 26 * MiB
GPU_ROOM_BYTES = 42 * MiB
AS_FLOAT32 = dict(dtype=torch.float32, use_kernels=False)


class Run:
    """Notes how far each phase has raised the resident size. With `is_limited`, there is a policy."""

    def __init__(self, is_limited, room_bytes=ROOM_BYTES, **policy):
        _warm_up()
        _free_memory()
        gc.freeze()  # Each collection would walk all of transformers.
        self._start_bytes = status_bytes("VmRSS")
        limits = {"limit": self._start_bytes + room_bytes, "reserve": room_bytes // 3}
        self.policy = {"cpu": limits, **policy} if is_limited else None
        self.rises, self.results = {}, {}

    @contextmanager
    def phase(self, name):
        Path("/proc/self/clear_refs").write_text("5")
        yield
        self.rises[name] = status_bytes("VmHWM") - self._start_bytes

    def building(self):
        return offloaded_init(self.policy) if self.policy else nullcontext()

    def wrap(self, optimizer, model):
        return AdaptiveOffload(optimizer, self.policy, model) if self.policy else optimizer

    def save(self, name, model, folder, **options):
        with self.phase(name):
            model.save_pretrained(folder, **options)
        self.results[name] = digests(folder)


def _free_memory():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def _warm_up():
    """The limits are too tight for what offloadctl imports and registers at its first use."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "LOCAL_RANK"):
        os.environ.pop(name, None)  # Trainer would run under DDP.
    with offloaded_init(ON_DISK):
        layer = nn.Linear(8, 8)
    opt = AdaptiveOffload(optim.AdamW(layer.parameters()), ON_DISK, layer)
    layer(torch.ones(8)).sum().backward()
    opt.step()
    opt.close()


def digests(folder):
    def digest(path):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    files = {path.name: digest(path) for path in Path(folder).glob("*.safetensors")}
    assert files
    return files


def train(model, opt, steps):
    torch.manual_seed(1)
    losses = []
    for step in range(steps):
        inputs = {name: values.to(model.device) for name, values in batch(model.config, step).items()}
        loss = model.train()(**inputs, use_cache=False).loss
        loss.backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item().hex())
    return losses


def from_scratch(run, kind, config, folder, make_optimizer, steps):
    torch.manual_seed(0)
    with run.phase("construct"), run.building():
        model = auto_class(kind).from_config(copy.deepcopy(config))
    run.save("save with no optimizer", model, folder / "new")
    del model
    _free_memory()
    with run.phase("load"), run.building():
        model = auto_class(kind).from_pretrained(folder / "new", use_kernels=False)
    if kind in NEED_CHECKPOINTING:
        model.activation_checkpointing_enable()
    for param in () if run.policy else model.parameters():
        # In its mapped file it may be aligned to 8 bytes only, and then MKL adds in another order.
        param.data = param.data.clone()
    with run.phase("train"):
        opt = run.wrap(make_optimizer(model.parameters()), model)
        run.results["losses"] = train(model, opt, steps)
    run.save("save", model, folder / "trained")
    if run.policy:
        opt.close(discard=True)
    return run.rises, run.results


def in_one_line(kind, folder):
    """Returns the rises and the results, without and with offloadctl."""
    config = small_config(kind)
    return [from_scratch(Run(limited), kind, config, folder, optim.AdamW, 2) for limited in (False, True)]


def faults(plain, ours, room_bytes=ROOM_BYTES):
    if isinstance(ours, str):
        return [ours]
    (plain_rises, expected), (rises, results) = plain, ours
    found = [f"{name} differs" for name in expected if results[name] != expected[name]]
    found += [f"{phase} took {nbytes} bytes" for phase, nbytes in rises.items() if nbytes >= room_bytes]
    return found + ["the plain run fits"] * (max(plain_rises.values()) <= room_bytes)


def sweep(kinds, folder):
    """Returns the faults of each that runs at all, with an optimizer that takes less time."""

    config_of = functools.lru_cache(1)(small_config)

    def attempt(kind, is_limited):
        try:
            sgd = functools.partial(optim.SGD, lr=0.01)
            return from_scratch(Run(is_limited), kind, config_of(kind), folder / kind, sgd, 1)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    found = {}
    for kind in kinds:
        if isinstance(plain := attempt(kind, False), str):
            print(f"{kind} is left out, since it fails without offloadctl: {plain!r:.150}", flush=True)
        else:
            found[kind] = faults(plain, attempt(kind, True))
            print(f"{kind}: {found[kind] or 'ok'}", flush=True)
        shutil.rmtree(folder / kind, ignore_errors=True)
    return found


def _stock_script(run, load, folder, **settings):
    if run.policy:
        offloadctl.enable(run.policy)
    with run.phase("load"):
        model = load()
    rows = batch(model.config, 0)
    data = [{name: values[at] for name, values in rows.items()} for at in range(2)]
    settings |= dict(max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
    with run.phase("train and save"):
        trainer = Trainer(model, TrainingArguments(folder, **settings), train_dataset=data)
        run.results["loss"] = trainer.train().training_loss
    run.results["checkpoint"] = digests(folder / "checkpoint-2")
    assert (wrapper_in(trainer.optimizer) is not None) == bool(run.policy)
    return run.rises, run.results


def _create(kind, folder, **changes):
    config = small_config(kind)
    config.update(changes)
    torch.manual_seed(0)
    auto_class(kind).from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def under_the_prefix(kind, folder):
    """As `in_one_line`, for a script that uses Trainer, and casts the weights as it loads them."""
    base = _create(kind, folder / "base")
    load = functools.partial(auto_class(kind).from_pretrained, base, **AS_FLOAT32)
    return [_stock_script(Run(limited), load, folder / str(limited)) for limited in (False, True)]


def constructed_under_the_prefix(kind, folder):
    """The same for a script that starts from a config."""
    config = small_config(kind)

    def construct():
        torch.manual_seed(0)
        return auto_class(kind).from_config(copy.deepcopy(config))

    runs = [_stock_script(Run(limited), construct, folder / str(limited)) for limited in (False, True)]
    with accelerate.init_empty_weights():
        assert all(param.is_meta for param in construct().parameters())
    offloadctl.enable({})
    assert {type(param) for param in construct().parameters()} == {nn.Parameter}
    return runs


def on_a_small_gpu(folder):
    """As `in_one_line`, for a mixture that the prefix loads onto a GPU, and that RAM cannot hold."""
    device, base = install_simulated_gpu(), _create("qwen3_moe", folder / "base")
    kernels = dict(attn_implementation="eager", experts_implementation="eager")

    def recipe(run):
        if run.policy:
            simulated_gpu.set_capacity(16 * MiB)
            offloadctl.enable(run.policy)
        with run.phase("load"):
            model = auto_class("qwen3_moe").from_pretrained(base, **AS_FLOAT32, device_map=device, **kernels)
        with run.phase("train"):
            run.results["losses"] = train(model, opt := run.wrap(optim.SGD(model.parameters()), model), 1)
        run.save("save", model, folder / "trained")
        opt.zero_grad()
        return run.rises, run.results

    plain = recipe(Run(is_limited=False))
    _free_memory()
    torch.simgpu.empty_cache()
    # The simulated GPU's memory is in the resident size.
    return plain, recipe(Run(is_limited=True, room_bytes=GPU_ROOM_BYTES))


FOUR_BITS = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


def create_base(folder):
    """Returns a folder for each kind of base. Each exceeds the limit as it is loaded."""
    wide = dict(hidden_size=512, intermediate_size=768, head_dim=128, num_hidden_layers=26)
    full, quantised = _create("llama", folder / "full", **wide), folder / "4-bit"
    options = dict(quantization_config=BitsAndBytesConfig(**FOUR_BITS), device_map="cpu", use_kernels=False)
    auto_class("llama").from_pretrained(full, **options).save_pretrained(quantised)
    return {
        "plain": _create("llama", folder / "plain"),
        "stored in 4 bits": quantised,
        "quantised at loading": full,
    }


def _load_base(kind, base):
    quantising = {"quantization_config": BitsAndBytesConfig(**FOUR_BITS)} if "loading" in kind else {}
    return auto_class("llama").from_pretrained(base, **AS_FLOAT32, **quantising)


def _adapt(base, layers=None):
    torch.manual_seed(0)
    if getattr(base, "is_loaded_in_4bit", False):
        base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], layers_to_transform=layers)
    return peft.get_peft_model(base, lora)


def lora_in_one_line(kind, base, folder):
    """Also returns the bytes that were written, and the base's.

    Only the first layer has adapters, so that backward passes all the others without a gradient.
    """

    def recipe(run):
        with run.phase("load"), run.building():
            model = _load_base(kind, base)
        base_bytes = sum(param.nbytes for param in model.parameters())
        with run.phase("train"):
            model = _adapt(model, layers=[0])
            model.activation_checkpointing_enable()
            adapters = [param for param in model.parameters() if param.requires_grad]
            opt = run.wrap(optim.AdamW(adapters), model)
            run.results["losses"] = train(model, opt, 2)
        run.save("save the adapters", model, folder / "adapters")
        run.results["parameters"] = model.get_nb_trainable_parameters()
        written_bytes = opt.stats().disk_written_bytes if run.policy else 0
        # Transformers cannot undo its own conversion of weights that were stored in 4 bits.
        run.save("save the base", model.unload(), folder / "base", save_original_format=False)
        return (run.rises, run.results), (written_bytes, base_bytes)

    kinds = ["optimizer", "gradients", "parameters"]  # Activations would count among the bytes written.
    (plain, _), (ours, sizes) = (recipe(Run(limited, offload=kinds)) for limited in (False, True))
    return plain, ours, sizes


def lora_under_the_prefix(kind, base, folder):
    def load():
        return _adapt(_load_base(kind, base))

    return [
        _stock_script(Run(limited), load, folder / str(limited), gradient_checkpointing=True)
        for limited in (False, True)
    ]
