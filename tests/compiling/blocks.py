"""A model of repeated blocks, and the ways in which programs compile those."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Scale(nn.Module):
    """A layer from outside torch, which carries hooks while weights are paged."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width))

    def forward(self, hidden):
        return hidden * self.weight


class Block(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.scale, self.up, self.down = Scale(width), nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.scale(hidden)).relu())


class Stack(nn.Module):
    def __init__(self, blocks=3, width=33, inner=1100, recomputes=False, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.recomputes = nn.Linear(33, width), recomputes
        self.blocks = nn.ModuleList(block(width, inner) for _ in range(blocks))

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.recomputes else block(hidden)
        return hidden


def in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)


def wrapped(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, **options)


def forward_only(model, **options):
    for block in model.blocks:
        block.forward = torch.compile(block.forward, **options)


def whole(model, **options):
    model.compile(**options)
