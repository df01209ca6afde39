"""Trains a small network under ZeRO, with the ds_config's offload blocks read as offloadctl's policy.

deepspeed examples/deepspeed_zero.py --deepspeed_config examples/deepspeed_zero.json --checkpoint run
"""

import argparse

import deepspeed
import torch
from torch import nn

from offloadctl.integrations.deepspeed import initialize
from offloadctl.units import format_bytes

WIDTH = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, help="the step to stop after")
    parser.add_argument("--policy", help="a policy file, whose keys replace those of the offload blocks")
    parser.add_argument(
        "--checkpoint", help="a folder to resume from, if it has a checkpoint, and to save to"
    )
    parser.add_argument("--local_rank", type=int, default=-1, help="set by the launcher")
    args = deepspeed.add_config_arguments(parser).parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    engine, *_ = initialize(args, model, policy=args.policy)  # in place of deepspeed.initialize
    if args.checkpoint:
        engine.load_checkpoint(args.checkpoint)

    while engine.global_steps < args.steps:
        torch.manual_seed(engine.global_steps * engine.world_size + engine.global_rank)
        for _ in range(engine.gradient_accumulation_steps()):
            inputs = torch.randn(engine.train_micro_batch_size_per_gpu(), WIDTH)
            inputs = inputs.to(engine.device, engine.get_data_types()[0])
            loss = nn.functional.mse_loss(engine(inputs).float(), inputs.float())
            engine.backward(loss)
            engine.step()
        if engine.global_rank == 0:
            tiers = engine.basic_optimizer.stats().bytes
            where = ", ".join(f"{tier} {format_bytes(nbytes)}" for tier, nbytes in tiers.items())
            print(f"step {engine.global_steps}: loss {loss.item():.4f}; {where}")

    if args.checkpoint:
        engine.save_checkpoint(args.checkpoint)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
