"""TRL's trainers on one process, with a tiny model and data that is made up here."""

import gc
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, GPT2Tokenizer

import offloadctl
from offloadctl.integrations.trainers import wrapper_in
from offloadctl.integrations.transformers import OffloadTrainer
from offloadctl.tensors import guard
from offloadctl.update.inventory import is_paged
from tests.children import status_bytes
from tests.integrations import stock_script
from tests.integrations.frameworks import without_a_job_of_one
from tests.integrations.quick_deepspeed import deepspeed
from tests.limits.processes import peak_bytes
from tests.training import ON_DISK

_TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
}
_LETTERS = "abcdefgh"
guard._install()  # Every rank would, at its first eviction.
gc.freeze()


@without_a_job_of_one
def create_model(folder, **shape):
    stock_script.create(folder, **shape)
    words = ["<|endoftext|>", *_LETTERS, *(f"w{index}" for index in range(503))]
    vocabulary = {word: index for index, word in enumerate(words)}
    GPT2Tokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>").save_pretrained(folder)


def _length(completions, **_):
    return [float(len(completion)) for completion in completions]


def _build(kind, model, output, policy=None, **changes):
    """With a policy, the trainer is an `OffloadTrainer` too."""
    texts = [_LETTERS[index % 8 :] + _LETTERS[: index // 8 + 1] for index in range(24)]
    columns = {
        "sft": {"text": texts},
        "dpo": {"prompt": texts, "chosen": texts[::-1], "rejected": [text[::-1] for text in texts]},
        "grpo": {"prompt": texts},
    }
    trainer, config = _TRAINERS[kind]
    settings = {"num_generations": 2, "max_completion_length": 6, "beta": 0.1} if kind == "grpo" else {}
    if policy:
        trainer = partial(type("Offloading", (OffloadTrainer, trainer), {}), offload_policy=policy)
    return trainer(
        model=AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str | Path) else model,
        args=config(str(output), **stock_script.settings(bf16=False, **settings | changes)),
        train_dataset=Dataset.from_dict(columns[kind]),
        **{"reward_funcs": _length} if kind == "grpo" else {},
    )


@without_a_job_of_one
def runs(kind, model, folders, is_enabled):
    """`folders` has the one that each run resumes from, by its own."""
    if is_enabled:
        offloadctl.enable(ON_DISK)
    return [stock_script.finish(_build(kind, model, output), resume) for output, resume in folders.items()]


@without_a_job_of_one
def with_a_reference(kind, model, output):
    """The trained model fits, so `OffloadTrainer` manages only its state, and the reference."""
    trainer = _build(kind, model, output, {"placement": "adaptive"}, max_steps=1, save_strategy="no")
    trainer.train()
    return trainer.offload.stats().bytes["cpu"], sum(param.nbytes for param in trainer.model.parameters())


@without_a_job_of_one
def with_the_default_reference(tiny, model, output, way, room_bytes):
    """Returns the results, the bytes that were managed, and how far the peak lay above the limit."""
    brief = {"max_steps": 2, "gradient_accumulation_steps": 1, "save_strategy": "no"}
    _build("dpo", tiny, output, **brief).train()  # It loads the code.
    policy = {"cpu": {"limit": status_bytes("VmRSS") + room_bytes}}
    if way == "run":
        offloadctl.enable(policy)
    with offloadctl.offloaded_init(policy) if way == "mixin" else nullcontext():
        model = AutoModelForCausalLM.from_pretrained(model)
    trainer = _build("dpo", model, output, policy if way == "mixin" else None, **brief)
    results, _ = stock_script.finish(trainer)
    opt = wrapper_in(trainer.optimizer)
    return results, opt and sum(opt.stats().bytes.values()), peak_bytes() - policy["cpu"]["limit"]


@without_a_job_of_one
def with_a_failure_in_backward(kind, model, output):
    """Returns the results and the logs of an undisturbed run, and of one that had to repeat a pass."""

    def fail_once(_gradient):
        if trainer.state.global_step == 1 and not wrapper_in(trainer.optimizer).stats().retries:
            raise MemoryError

    offloadctl.enable()
    outcomes = []
    for fails in (False, True):
        trainer = _build(kind, model, output)
        if fails:
            trainer.model.transformer.h[0].ln_1.weight.register_hook(fail_once)
        results, _ = stock_script.finish(trainer)
        assert wrapper_in(trainer.optimizer).stats().retries == fails
        logs = [
            {name: value for name, value in entry.items() if "offload/" not in name and "time" not in name}
            for entry in trainer.state.log_history[:-1]
        ]
        outcomes.append((results, logs))
    return outcomes


def with_a_reference_under_deepspeed(model, output, stage, way):
    """Returns the results, and whether the reference's weights were on disk."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    config |= {"gradient_clipping": "auto", "zero_optimization": {"stage": stage}}
    if way == "run":
        offloadctl.enable(ON_DISK)
    brief = {"max_steps": 3, "save_steps": 2, "deepspeed": config}
    trainer = _build("dpo", model, output, ON_DISK if way == "mixin" else None, **brief)
    results, _ = stock_script.finish(trainer)
    return results, all(is_paged(getattr(p, "ds_tensor", p)) for p in trainer.ref_model.parameters())
