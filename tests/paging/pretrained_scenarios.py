"""Small Llama models, and runs of them whose memory is measured."""

import gc

import torch
from torch import nn, optim
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from offloadctl import AdaptiveOffload, offloaded_init
from tests.children import MiB, status_bytes
from tests.training import ON_DISK

TOKENS = torch.arange(24).view(2, 12)


def create(folder, width, layers):
    torch.manual_seed(0)
    sizes = dict(
        hidden_size=width, intermediate_size=2 * width, num_hidden_layers=layers, num_attention_heads=4
    )
    LlamaForCausalLM(LlamaConfig(vocab_size=2000, tie_word_embeddings=True, **sizes)).save_pretrained(folder)
    return folder


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options).train()


def train(model, opt, steps=2):
    losses = []
    for step in range(steps):
        for micro_batch in range(2):
            tokens = (TOKENS + step + micro_batch).to(model.device)
            loss = model(tokens, labels=tokens).loss
            loss.backward()
        losses += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
        opt.step()
        opt.zero_grad()
    return losses


def fine_tune(small, folder, output, mode):
    warm_up = load(small)
    train(warm_up, optim.AdamW(warm_up.parameters()), steps=1)
    warm_up.save_pretrained(output)
    limit = status_bytes("VmRSS") + 120 * MiB
    policy = {"cpu": {"limit": limit, "reserve": "30MiB"}}
    if mode == "built":
        with offloaded_init(policy):
            model = load(folder)
    else:
        model = load(folder)
    opt = optim.AdamW(model.parameters(), fused=True)
    losses = train(model, opt if mode == "plain" else AdaptiveOffload(opt, policy, model))
    peak = status_bytes("VmHWM")
    model.save_pretrained(output)
    return {"losses": losses, "over_limit": peak - limit}


def generate_at_length(folder, rounds):
    """No step ever comes, so nothing that a step tidies may pile up."""
    model = load(folder).eval()
    opt, samples = AdaptiveOffload(optim.AdamW(model.parameters()), ON_DISK, model), []
    gc.disable()
    for _ in range(rounds):
        model.generate(TOKENS[:1], min_new_tokens=20, max_new_tokens=20, do_sample=False)
        samples.append((status_bytes("VmRSS"), opt.stats().disk_read_bytes, opt.stats().disk_written_bytes))
    return samples
