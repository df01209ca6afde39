"""Trains a small GPT-2 on the bytes of a text under ColossalAI's Gemini, with offloadctl placing its state.

    torchrun --nproc_per_node 2 examples/colossalai_gemini.py README.md --policy configs/adaptive.yaml

With --checkpoint it saves at the end, and the next run resumes from there.
"""

import argparse
from pathlib import Path

import colossalai
import torch
from colossalai.accelerator import get_accelerator
from colossalai.booster import Booster
from torch import Tensor, distributed
from transformers import GPT2Config, GPT2LMHeadModel

from offloadctl.integrations.colossalai import OffloadGeminiPlugin
from offloadctl.units import format_bytes

BATCH_SIZE, SEQUENCE_BYTES, HEAD_WIDTH = 4, 64, 64


def parse_arguments() -> tuple[argparse.Namespace, Tensor]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--policy", help="a YAML file; by default, all stays on the GPU while it fits")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save to")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--heads", type=int, default=12)
    arguments = parser.parse_args()
    if not arguments.text.is_file() or arguments.text.stat().st_size < SEQUENCE_BYTES:
        parser.error(f"{arguments.text} is not a file of at least {SEQUENCE_BYTES} bytes")
    text = torch.frombuffer(bytearray(arguments.text.read_bytes()), dtype=torch.uint8)
    return arguments, text.unfold(0, SEQUENCE_BYTES, SEQUENCE_BYTES)


def build_model(layers: int, heads: int) -> GPT2LMHeadModel:
    sizes = dict(vocab_size=256, n_positions=SEQUENCE_BYTES, n_embd=heads * HEAD_WIDTH)
    no_dropout = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    no_tokens = dict(bos_token_id=None, eos_token_id=None)
    return GPT2LMHeadModel(GPT2Config(n_layer=layers, n_head=heads, **sizes, **no_dropout, **no_tokens))


def batch_of(sequences: Tensor, step: int) -> Tensor:
    generator = torch.Generator().manual_seed(step * distributed.get_world_size() + distributed.get_rank())
    rows = torch.randint(len(sequences), (BATCH_SIZE,), generator=generator)
    return sequences[rows].to(get_accelerator().get_current_device(), torch.long)


def main() -> None:
    arguments, sequences = parse_arguments()
    colossalai.launch_from_torch()
    model = build_model(arguments.layers, arguments.heads)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.5, total_iters=10)

    # The one line that differs from a Gemini script: this was GeminiPlugin(precision=..., max_norm=...).
    booster = Booster(plugin=OffloadGeminiPlugin(arguments.policy, precision="bf16", max_norm=1.0))
    model, optimizer, *_ = booster.boost(model, optimizer)

    folder = arguments.checkpoint
    if folder and (folder / "scheduler.pt").exists():
        # Gemini takes a tied weight's second name for an unexpected key.
        booster.load_model(model, str(folder / "model.pt"), strict=False)
        booster.load_optimizer(optimizer, str(folder / "optimizer"))
        booster.load_lr_scheduler(scheduler, str(folder / "scheduler.pt"))

    for step in range(scheduler.last_epoch, scheduler.last_epoch + arguments.steps):
        tokens = batch_of(sequences, step)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        booster.backward(loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if distributed.get_rank() == 0:
            tiers = ", ".join(f"{tier} {format_bytes(n)}" for tier, n in optimizer.stats().bytes.items())
            print(f"step {step + 1}: loss {loss.item():.4f}; {tiers}")

    if folder:
        booster.save_optimizer(optimizer, str(folder / "optimizer"))
        booster.save_model(model, str(folder / "model.pt"))
        booster.save_lr_scheduler(scheduler, str(folder / "scheduler.pt"))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
