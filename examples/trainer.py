"""Fine-tune a causal language model with Hugging Face's Trainer, under an offloadctl policy.

    python examples/trainer.py README.md --policy configs/all-nvme.yaml
    torchrun --nproc-per-node 2 examples/trainer.py README.md --policy configs/node-budget.yaml

Run it again with more --steps, and it resumes from its last checkpoint.
"""

import argparse
from pathlib import Path

import torch
from causal_lm import load, tokenize
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from offloadctl.integrations.transformers import OffloadTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=argparse.FileType(encoding="utf-8-sig"), help="a text file to train on")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--policy", type=Path, help="a YAML file; the default adapts to the machine")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--output", default="runs/trainer")
    options = parser.parse_args()

    rows = tokenize(load(AutoTokenizer, options.model), options.text.read(), options.seq_len)
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        logging_steps=5,
        save_steps=10,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = OffloadTrainer(
        load(AutoModelForCausalLM, options.model),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        offload_policy=options.policy,
    )
    trainer.train(get_last_checkpoint(options.output) if Path(options.output).is_dir() else None)


if __name__ == "__main__":
    main()
