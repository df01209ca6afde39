"""The step of a mixture of experts with thousands of tensors, beside a dense model of the same bytes.

Both keep AdamW's state on disk, and take turns in one process. An expert that got no token has no gradient,
so the mixture steps other tensors each time, and a little fewer bytes. Its step should take at most 1.3 times
as long, also for each byte stepped. Choose the disk with OFFLOADCTL_NVME_PATH.
"""

import argparse
import statistics
import time
from dataclasses import dataclass, field

import torch
from figures import spread
from torch import Tensor, nn

from offloadctl import AdaptiveOffload
from offloadctl.units import MiB

TARGET, WARM_UP_STEPS, STEPS_IN_A_TURN = 1.3, 3, 3
# With this many tokens for each expert, about one in twenty gets none.
TOKENS_PER_EXPERT = 3
POLICY = {"placement": {"nvme": 1.0}}


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.down(nn.functional.silu(self.gate(tokens)) * self.up(tokens))


class Mixture(nn.Module):
    """It routes at random, as a router that is well balanced does."""

    def __init__(self, width: int, inner: int, experts: int) -> None:
        super().__init__()
        self.experts = nn.ModuleList(FeedForward(width, inner) for _ in range(experts))

    def forward(self, tokens: Tensor) -> Tensor:
        chosen, counts = torch.randint(len(self.experts), tokens.shape[:1]).unique(return_counts=True)
        shares = zip(chosen.tolist(), tokens.split(counts.tolist()), strict=True)
        return torch.cat([self.experts[index](share) for index, share in shares])


@dataclass
class Run:
    layers: nn.ModuleList
    tokens: Tensor
    fused: bool
    seconds: list[float] = field(default_factory=list)
    """A step's, for each turn."""
    stepped_bytes: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        inner = torch.optim.AdamW(self.layers.parameters(), fused=self.fused or None)
        self.opt = AdaptiveOffload(inner, POLICY)

    def step(self) -> float:
        """Its time includes the writes that would end under the next pass, or the other model's step."""
        sum(layer(self.tokens).square().mean() for layer in self.layers).backward()
        self.stepped_bytes.append(sum(p.nbytes for p in self.layers.parameters() if p.grad is not None))
        began = time.perf_counter()
        self.opt.step()
        self.opt.flush()
        seconds = time.perf_counter() - began
        self.opt.zero_grad()
        return seconds

    def take_turn(self) -> None:
        self.seconds.append(statistics.median(self.step() for _ in range(STEPS_IN_A_TURN)))

    def row(self, name: str) -> str:
        params = list(self.layers.parameters())
        sizes = sum(p.nbytes for p in params), statistics.mean(self.stepped_bytes)
        cells = name, f"{len(params):,}", *(f"{nbytes / MiB:,.0f}" for nbytes in sizes)
        return f"| {' | '.join(cells)} | {spread([1000 * each for each in self.seconds], 0)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--experts", type=int, default=96, help="in a layer, with three tensors each")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--inner", type=int, default=128, help="an expert's width")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each model")
    parser.add_argument("--fused", action="store_true", help="AdamW as Trainer makes it")
    parser.add_argument("--bf16", action="store_true", help="weights and state, without masters")
    args = parser.parse_args()
    if min(args.layers, args.experts, args.width, args.inner, args.rounds) < 1:
        parser.error("every number must be at least 1")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16 if args.bf16 else torch.float32)
    tokens, layers = torch.randn(TOKENS_PER_EXPERT * args.experts, args.width), range(args.layers)
    sparse_layers = nn.ModuleList(Mixture(args.width, args.inner, args.experts) for _ in layers)
    dense_layers = nn.ModuleList(FeedForward(args.width, args.inner * args.experts) for _ in layers)
    # The dense step does not depend on the batch, and a small one saves time.
    runs = mixture, dense = Run(sparse_layers, tokens, args.fused), Run(dense_layers, tokens[:8], args.fused)
    for run in runs * WARM_UP_STEPS:
        run.step()
    for number in range(args.rounds):
        for run in reversed(runs) if number % 2 else runs:
            run.take_turn()
    ratios = [own / other for own, other in zip(mixture.seconds, dense.seconds, strict=True)]
    share = statistics.mean(mixture.stepped_bytes) / statistics.mean(dense.stepped_bytes)
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads: the median of {args.rounds} rounds.\n"
    )
    print("| Model | Tensors | Weights, MiB | Stepped, MiB | Step, ms |\n|---|---|---|---|---|")
    print(mixture.row("Mixture of experts"), dense.row("Dense"), sep="\n")
    print(f"\nTime ratio, to be at most {TARGET}: {spread(ratios)}")
    print(f"For each byte stepped: {spread([ratio / share for ratio in ratios])}")


if __name__ == "__main__":
    main()
