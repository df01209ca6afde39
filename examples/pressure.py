"""Trains a small model under a RAM limit, while other data comes and goes. Takes half a minute on a CPU.

    python examples/pressure.py
    offloadctl report pressure.jsonl --plot timeline.png

`offloadctl report pressure.jsonl --follow` in a second terminal shows it as it runs.
"""

import argparse
import sys

import psutil

from offloadctl import OffloadError
from offloadctl.units import MiB, format_bytes

LAYERS = 12
# What the rest of the program holds, as a share of Adam's state: (from this step on, share).
OTHER_DATA = [(1, 0), (5, 0.7), (10, 0), (20, 0.45), (26, 1.0), (34, 0.6), (43, 0)]


def train(log: str, width: int, steps: int) -> None:
    import torch

    from offloadctl import AdaptiveOffload

    torch.manual_seed(0)
    blocks = [
        (torch.nn.Linear(width, width), torch.nn.LayerNorm(width), torch.nn.GELU()) for _ in range(LAYERS)
    ]
    model = torch.nn.Sequential(*(layer for block in blocks for layer in block))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    inputs, targets = torch.randn(2, 16, width)

    # Room for gradients, state and a little more. The reserve is what a sudden allocation may take.
    state_bytes = 2 * sum(param.nbytes for param in model.parameters())
    reserve_bytes = state_bytes * 3 // 4
    limit_bytes = psutil.Process().memory_info().rss + state_bytes * 13 // 8 + reserve_bytes + 16 * MiB
    policy = {"cpu": {"limit": limit_bytes, "reserve": reserve_bytes}, "log": log}
    print(f"Adam's state is {format_bytes(state_bytes)}, and the limit {format_bytes(limit_bytes)}")

    other_data: list[torch.Tensor] = []
    with AdaptiveOffload(optimizer, policy) as opt:
        for step in range(1, steps + 1):
            pieces = round(20 * next(share for start, share in reversed(OTHER_DATA) if start <= step))
            del other_data[pieces:]
            other_data += [torch.ones(state_bytes // 20 // 4) for _ in range(pieces - len(other_data))]

            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            opt.step()
            opt.zero_grad()

            other, stats = format_bytes(sum(piece.nbytes for piece in other_data)), opt.stats()
            print(
                f"step {step:2}  loss {loss.item():.4f}  other data {other:>8}  "
                f"on disk {format_bytes(stats.bytes['nvme']):>8} ({stats.offload_fraction:.0%})",
                flush=True,
            )
    print(f"Now run: offloadctl report {log} --plot timeline.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--log", default="pressure.jsonl", help="the file to append the log to")
    parser.add_argument(
        "--width", type=int, default=2048, help="of each layer; the default needs 1.5 GiB of RAM"
    )
    parser.add_argument("--steps", type=int, default=52)
    args = parser.parse_args()
    try:
        train(args.log, args.width, args.steps)
    except OffloadError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
