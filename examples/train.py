"""An ordinary Trainer script that knows nothing of offloading, to try `offloadctl run` on.

    offloadctl run -- python train.py --max_steps 10
    offloadctl run -- deepspeed train.py --deepspeed ds_config.json --max_steps 10

It fine-tunes on Python's language reference, and takes all of Trainer's arguments.
"""

from dataclasses import dataclass, field
from pydoc_data.topics import topics

import torch
from causal_lm import load, tokenize
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments


@dataclass
class Options:
    model: str = field(default="openai-community/gpt2", metadata={"help": "A Hugging Face name or a folder."})
    sequence: int = field(default=128, metadata={"help": "Tokens in a sequence."})


def main() -> None:
    parser = HfArgumentParser([Options, TrainingArguments], description=__doc__)
    parser.set_defaults(
        output_dir="runs/train",
        max_steps=10,
        per_device_train_batch_size=1,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    options, arguments = parser.parse_args_into_dataclasses()

    rows = tokenize(load(AutoTokenizer, options.model), "\n\n".join(topics.values()), options.sequence)
    model = load(AutoModelForCausalLM, options.model, dtype=torch.float32)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train(arguments.resume_from_checkpoint)


if __name__ == "__main__":
    main()
