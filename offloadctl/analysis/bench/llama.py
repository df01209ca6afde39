"""Llama 2's architecture with random weights, in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEAD_WIDTH = 64


@dataclass(frozen=True)
class Shape:
    """The defaults come to about a billion parameters."""

    width: int = 2048
    layers: int = 16
    heads: int = 16
    feed_forward: int = 5632
    vocabulary: int = 32000

    @classmethod
    def with_about(cls, parameters: int) -> "Shape":
        """A layer has 12 squares of the width, and Llamas are about 100 times as wide as they are deep."""
        heads = max(round((parameters * 100 / 12) ** (1 / 3) / _HEAD_WIDTH), 1)
        width = heads * _HEAD_WIDTH
        layers = max(round(parameters * 0.85 / (12 * width**2)), 1)
        # The two embeddings take what the layers leave.
        vocabulary = max((parameters - layers * 12 * width**2) // (2 * width) // 64 * 64, 256)
        return cls(width, layers, heads, width * 8 // 3 // 8 * 8, vocabulary)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attention_norm, self.feed_forward_norm = nn.RMSNorm(shape.width), nn.RMSNorm(shape.width)
        self.query, self.key, self.value, self.mix = (
            nn.Linear(shape.width, shape.width, bias=False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(shape.width, shape.feed_forward, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.feed_forward, shape.width, bias=False)

    def forward(self, hidden: Tensor, angles: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        query, key, value = (
            projection(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            _rotated(query, angles), _rotated(key, angles), value, is_causal=True
        )
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.feed_forward_norm(hidden)
        return torch.add(hidden, self.down(functional.silu(self.gate(normed)) * self.up(normed)))


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width)
        self.output = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        exponents = torch.arange(0, self.head_width, 2, device=tokens.device) / self.head_width
        angles = torch.arange(inputs.shape[1], device=tokens.device)[:, None] / 10_000**exponents
        hidden = self.embedding(inputs)
        for layer in self.layers:
            hidden = layer(hidden, angles)
        logits = self.output(self.norm(hidden))
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
