"""Does what a reader of the manual would, each time in a fork of this process, which has the imports.

Samples run as they are written. They are tiny because the models that they name are folders of that name in
the working directory. A launcher parses its arguments, and its script then runs as a single rank.
"""

import builtins
import gc
import multiprocessing.util
import os
import resource
import runpy
import sys
import traceback
from functools import cached_property
from pathlib import Path
from unittest import mock

import accelerate.commands.launch
import deepspeed.launcher.runner
import torch.distributed.run
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2Tokenizer,
    LlamaConfig,
    Trainer,  # noqa: F401
    TrainingArguments,
)

import offloadctl
from offloadctl import AdaptiveOffload
from offloadctl.cli.main import main
from offloadctl.integrations.launcher.enabling import enable_as_inherited
from tests.children import MiB, status_bytes
from tests.integrations import quick_deepspeed  # noqa: F401

LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VOCABULARY = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
_TOKENS = dict(vocab_size=len(_VOCABULARY), bos_token_id=0, eos_token_id=0, max_position_embeddings=128)
MODELS = {
    LLAMA: LlamaConfig(
        hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, **_TOKENS
    ),
    "openai-community/gpt2": GPT2Config(n_embd=32, n_layer=1, n_head=2, **_TOKENS),
    "openai-community/gpt2-medium": GPT2Config(n_embd=512, n_layer=4, n_head=2, **_TOKENS),
}
# What `ulimit` leaves beyond the imports: less than the last model takes with its gradients and state.
_CAPPED_BYTES = 184 * MiB
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")

gc.freeze()


def create_models(folder):
    for name, config in MODELS.items():
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        GPT2Tokenizer(vocab=_VOCABULARY, merges=[], pad_token="<|endoftext|>").save_pretrained(folder / name)


def _leave_the_job():
    """Returns the variables that make this process a rank again."""
    return {name: os.environ.pop(name) for name in _RANK_VARIABLES}


class _Program:
    """What the samples take the reader's own program to have."""

    torch, offloadctl, AdaptiveOffload = torch, offloadctl, AdaptiveOffload

    @property
    def policy(self):
        return {"placement": {"nvme": "100%"}}

    @cached_property
    def model(self):
        return AutoModelForCausalLM.from_pretrained(LLAMA).train()

    @cached_property
    def reference_model(self):
        return AutoModelForCausalLM.from_pretrained(LLAMA)

    @cached_property
    def optimizer(self):
        return torch.optim.AdamW(self.model.parameters())

    @cached_property
    def opt(self):
        opt = AdaptiveOffload(self.optimizer, self.policy, model=self.model)
        _step(self.model, opt)
        return opt

    @property
    def data(self):
        return [{"input_ids": row, "labels": row} for row in torch.arange(32).view(4, 8)]

    @property
    def loader(self):
        return torch.utils.data.DataLoader(self.data, batch_size=2)

    @property
    def preferences(self):
        from datasets import Dataset

        return Dataset.from_dict({"prompt": ["Two and two"], "chosen": [" four"], "rejected": [" five"]})

    @property
    def args(self):
        return TrainingArguments("runs", max_steps=2, use_cpu=True)

    @property
    def ds_config(self):
        return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}}

    @property
    def accelerator(self):
        return accelerate.Accelerator()

    def generate(self, batch):
        return self.model.generate(batch["input_ids"], max_new_tokens=2)

    def train_on(self, tokens):
        _step(self.model, self.opt, tokens)

    class MyOptimizer(torch.optim.SGD): ...

    @property
    def MyLightningModule(self):
        from lightning import LightningModule

        model = self.model

        class Module(LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model

            def training_step(self, batch):
                return self.model(**batch).loss

        return Module


class _Names(dict):
    """Python's built-in names, and then the program's, which are made when a sample asks for them."""

    program = _Program()

    def __missing__(self, name):
        if not hasattr(_Program, name):
            raise KeyError(name)
        return getattr(self.program, name)


def _step(model, opt, tokens=None):
    tokens = torch.arange(16).view(2, 8) if tokens is None else tokens
    model(tokens, labels=tokens).loss.backward()
    opt.step()
    opt.zero_grad()


def run_python(code, place, folder):
    os.chdir(folder)
    if "colossalai" in code:
        import tests.integrations.colossalai_accelerator  # noqa: F401
    if any(engine in code for engine in ("colossalai", "deepspeed", "fsdp")):
        torch.distributed.init_process_group("gloo")
    else:
        _leave_the_job()
    made = {"__builtins__": _Names(vars(builtins)), "__name__": "__main__"}
    exec(compile(code, place, "exec"), made)
    if code.splitlines()[-1].startswith("opt = "):  # It leaves the training to the reader.
        _step(made.get("model") or _Names.program.model, made["opt"])
        assert made["opt"].stats().steps == 1
        assert (made["opt"].stats().bytes["nvme"] > 0) == (not made["opt"].policy.is_adaptive)


def _script_of(words):
    match words:
        case ["python", *script]:
            return script
        case ["deepspeed", *arguments]:
            parsed = deepspeed.launcher.runner.parse_args(arguments)
            return [parsed.user_script, "--local_rank=0", *parsed.user_args]
        case ["torchrun", *arguments]:
            parsed = torch.distributed.run.parse_args(arguments)
        case ["accelerate", "launch", *arguments]:
            parsed = accelerate.commands.launch.launch_command_parser().parse_args(arguments)
        case _:
            raise ValueError(f"the tests of the manual cannot run {words[0]}")
    return [parsed.training_script, *parsed.training_script_args]


def _execute(words, rank_variables):
    def become(_program, command, environment):
        os.environ.update(environment)
        enable_as_inherited()
        _execute(command, rank_variables)
        sys.exit(0)

    if words[0] == "offloadctl":
        with mock.patch("os.execvpe", become):
            main(words[1:])
    if words[0] != "python":
        os.environ.update(rank_variables)
    sys.argv = _script_of(words)
    sys.path.insert(0, str(Path(sys.argv[0]).absolute().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_command(words, folder, variables, is_capped):
    """Returns the exit code, and all that was printed."""
    os.chdir(folder)
    os.environ.update(variables)
    printed = folder / "printed.txt"
    descriptor = os.open(printed, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    if is_capped:
        limit = status_bytes("VmData") + _CAPPED_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    code = 0
    try:
        _execute(words, _leave_the_job())
    except SystemExit as ending:
        code = ending.code or 0
    except Exception:
        code = 1
        traceback.print_exc()
    # This fork ends without exit handlers, and the summary of `offloadctl run` is one.
    multiprocessing.util._run_finalizers()
    sys.stdout.flush()
    return code, printed.read_text()
