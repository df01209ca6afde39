"""Apart from the test, so that only the scenario's process imports transformers."""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from offloadctl import AdaptiveOffload, CapacityError
from offloadctl.integrations.transformers import OffloadTrainer
from tests.children import MiB, cap_data
from tests.limits.processes import peak_bytes, resident_bytes_when_warm


def outgrow_the_data_limit(folder):
    """The error's classes and message. Weights take 5 MiB, and each layer's activations over 100."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]  # A plain script has no launcher.
    shape = dict(hidden_size=32, intermediate_size=2048, num_hidden_layers=6, num_attention_heads=1)
    model, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=256, **shape)), torch.arange(256)
    trainer = OffloadTrainer(
        model,
        TrainingArguments(
            folder, max_steps=1, per_device_train_batch_size=16, report_to=[], disable_tqdm=True, use_cpu=True
        ),
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * 16,
        offload_policy={"offload": ["optimizer", "gradients", "parameters"]},
    )
    cap_data(400 * MiB)
    try:
        trainer.train()
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__], str(error)
    return ["no error"], "the activations fitted"


def outgrow_the_limit_in_the_loss(dtype):
    """The logits take 125 MiB in fp32. Returns the error's message, and how much of the limit was left."""
    shape = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    model, tokens = LlamaForCausalLM(LlamaConfig(**shape)).to(dtype), torch.arange(1024).view(8, -1)
    limit = resident_bytes_when_warm() + 300 * MiB
    _opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), {"cpu": {"limit": limit}}, model)
    try:
        model(input_ids=tokens, labels=tokens).loss.backward()
    except CapacityError as error:
        return str(error), limit - peak_bytes()
    return "no error", limit - peak_bytes()
