"""A Trainer script that knows nothing of offloadctl. As a program it takes `run`'s arguments in JSON."""

import hashlib
import json
import os
import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from tests.integrations.accelerate_engines import allow_fsdp_on_the_cpu

STEPS = 4
ENGINES = {
    None: {},
    "ddp": {},
    "fsdp2": {"fsdp": True},
    "fsdp2 sharded": {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}},
    "fsdp2 from rank 0": {"fsdp": True, "fsdp_config": {"cpu_ram_efficient_loading": True}},
}


def create(folder, width=64, layers=2):
    """With tied weights and dropout."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=512, n_positions=32, n_embd=width, n_layer=layers, n_head=2)
    GPT2LMHeadModel(GPT2Config(eos_token_id=0, bos_token_id=0, **sizes)).save_pretrained(folder)
    return folder


def settings(**changes):
    return (
        dict(use_cpu=True, max_steps=STEPS, save_steps=STEPS // 2, logging_steps=1, learning_rate=0.01)
        | dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_grad_norm=0.5)
        | dict(warmup_steps=1, weight_decay=0.1, report_to=[], disable_tqdm=True, dataloader_pin_memory=False)
        | changes
    )


def build(model, output, engine=None, cls=Trainer, **changes):
    if "fsdp" in ENGINES[engine]:
        allow_fsdp_on_the_cpu()
        os.environ["ACCELERATE_USE_FSDP"] = "true"  # As `accelerate launch` sets it.
    rows = torch.randint(512, (48, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = TrainingArguments(str(output), **settings(**ENGINES[engine] | changes))
    return cls(AutoModelForCausalLM.from_pretrained(model), arguments, train_dataset=data)


def digest(model):
    hashed = hashlib.sha256()
    for param in model.parameters():
        param = getattr(param, "ds_tensor", param)  # Under ZeRO-3, this rank's part.
        whole = param.full_tensor() if isinstance(param, DTensor) else param
        hashed.update(whole.detach().cpu().clone().view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()


def finish(trainer, resume=None):
    """Trains, from the middle of any run in `resume`. Returns the results and the bytes on disk."""
    trainer.train(resume and str(Path(resume, f"checkpoint-{STEPS // 2}")))
    trainer.accelerator.wait_for_everyone()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    results = {"losses": [entry["loss"] for entry in steps], "weights": digest(trainer.model)}
    return results, steps[-1].get("offload/bytes/nvme", 0)


def run(resume=None, **arguments):
    return finish(build(**arguments), resume)


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    Path(arguments["output"], "outcome.json").write_text(json.dumps(run(**arguments)))
