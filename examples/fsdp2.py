"""Trains a small transformer under FSDP2, with each rank's optimizer state wherever it has room.

    torchrun --nproc-per-node 2 examples/fsdp2.py --checkpoint runs/fsdp2 --policy configs/all-nvme.yaml

Run it again to resume, with any number of ranks.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from offloadctl import AdaptiveOffload

TOKENS, WIDTH, LAYERS = 64, 128, 2


def sharded_model(device_type: str) -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(TOKENS, WIDTH), *layers, nn.Linear(WIDTH, TOKENS))
    mesh = init_device_mesh(device_type, (distributed.get_world_size(),))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, required=True, help="resumed if it exists, then saved")
    parser.add_argument("--policy", help="a YAML file")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device_type == "cuda" else "gloo")
    model = sharded_model(device_type)

    with AdaptiveOffload(torch.optim.AdamW(model.parameters()), args.policy, model=model) as opt:
        if args.checkpoint.exists():
            opt.load(args.checkpoint)
        # A group's entries are saved with it.
        first = opt.param_groups[0].get("next_step", 0)
        for step in range(first, first + args.steps):
            torch.manual_seed(step * distributed.get_world_size() + distributed.get_rank())
            tokens = torch.randint(TOKENS, (4, 16), device=device_type)
            # The task is to name the token that follows each in the vocabulary.
            loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), (tokens + 1) % TOKENS)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            opt.step()
            opt.zero_grad()
            if distributed.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.3f}, {opt.stats().offload_fraction:.0%} offloaded")
        opt.param_groups[0]["next_step"] = first + args.steps
        opt.save(args.checkpoint)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
