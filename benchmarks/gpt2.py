"""What the benchmarks share: GPT-2's shape with random weights, on 1x128 tokens."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def build(**shape: int) -> GPT2LMHeadModel:
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **shape)).train()


def random_loss(model: torch.nn.Module, vocab_size: int) -> torch.Tensor:
    tokens = torch.randint(vocab_size, (1, 128))
    logits = model(tokens).logits
    return torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:])


def forward_and_backward(model: GPT2LMHeadModel) -> float:
    model.zero_grad()
    loss = random_loss(model, model.config.vocab_size)
    loss.backward()
    return loss.item()
