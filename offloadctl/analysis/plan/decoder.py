"""A plain transformer decoder, which stands in for a model whose own code is not at hand."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from offloadctl.analysis.plan.job import Attention, Job

LAYER_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_HEAD_WIDTH = 64
_LLAMA_VOCABULARY = 32_000


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    width: int
    layers: int
    heads: int
    key_heads: int
    head_width: int
    inner_width: int
    positions: int = 0
    """The length of a learned position table."""
    activation: str = "silu"
    is_gated: bool = True
    is_tied: bool = False
    has_rms_norm: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0


def shape_of_count(parameters: int) -> Shape:
    """Llama's proportions: 128 times as wide as deep, with the MLP's width set to meet the count."""
    layers = max(round((parameters / (12 * 128**2)) ** (1 / 3)) - 1, 1)
    width = 128 * layers
    vocabulary = min(_LLAMA_VOCABULARY, parameters // (4 * width))
    heads = width // _HEAD_WIDTH
    per_layer = (parameters - 2 * vocabulary * width) // layers
    return Shape(
        vocabulary, width, layers, heads, heads, _HEAD_WIDTH, (per_layer - 4 * width**2) // (3 * width)
    )


def shape_of_config(config: Mapping[str, Any]) -> Shape:
    """Raises a ValueError that says what is missing."""

    def first(*keys: str, default: Any = None) -> Any:
        return next((config[key] for key in keys if config.get(key) is not None), default)

    def size(*keys: str, default: int | None = None) -> int:
        value = first(*keys, default=default)
        if type(value) is not int or value < 1:
            raise ValueError(f"it needs a whole number above 0 for {keys[0]}")
        return value

    if first(*_EXPERT_KEYS, "is_encoder_decoder"):
        raise ValueError("it is not a plain decoder")
    width, heads = size("hidden_size", "n_embd", "d_model"), size("num_attention_heads", "n_head", "n_heads")
    shape = Shape(
        vocabulary=size("vocab_size"),
        width=width,
        layers=size(*LAYER_KEYS),
        heads=heads,
        key_heads=size("num_key_value_heads", default=heads),
        head_width=size("head_dim", default=width // heads),
        inner_width=size("intermediate_size", "ffn_dim", "n_inner", default=4 * width),
        activation=str(first("hidden_act", "hidden_activation", "activation_function", default="gelu")),
        is_tied=bool(first("tie_word_embeddings", default="rms_norm_eps" not in config)),
        dropout=float(first("resid_pdrop", "hidden_dropout", "dropout", default=0)),
        attention_dropout=float(first("attn_pdrop", "attention_dropout", default=0)),
    )
    if "rms_norm_eps" in config:  # Llama and its kin.
        return shape
    is_rotary = any(key.startswith(("rope", "rotary")) for key in config)
    positions = 0 if is_rotary else first("n_positions", "max_position_embeddings", default=0)
    return replace(shape, positions=positions, is_gated=shape.activation == "silu", has_rms_norm=False)


class _RmsNorm(nn.Module):
    """In fp32 and from separate operators, as in transformers, which keeps far more than a fused one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden: Tensor) -> Tensor:
        wide = hidden.float()
        return self.weight * (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(hidden.dtype)


def _norm(shape: Shape) -> nn.Module:
    return _RmsNorm(shape.width) if shape.has_rms_norm else nn.LayerNorm(shape.width)


def _activate(x: Tensor, name: str) -> Tensor:
    """Only what is kept for backward matters: ReLU's output, GPT-2's four terms, or else the input."""
    if name == "gelu_new":
        return 0.5 * x * (1 + torch.tanh(x + x.pow(3)))
    return x.relu() if name == "relu" else functional.silu(x)


class _Layer(nn.Module):
    def __init__(self, shape: Shape, attention: Attention) -> None:
        super().__init__()
        self._shape, self._attention = shape, attention
        self.norms = nn.ModuleList(_norm(shape) for _ in range(2))
        self.inputs = nn.ModuleList(
            nn.Linear(shape.width, heads * shape.head_width, bias=False)
            for heads in (shape.heads, shape.key_heads, shape.key_heads)
        )
        self.output = nn.Linear(shape.heads * shape.head_width, shape.width, bias=False)
        self.up = nn.Linear(shape.width, shape.inner_width, bias=False)
        self.gate = nn.Linear(shape.width, shape.inner_width, bias=False) if shape.is_gated else None
        self.down = nn.Linear(shape.inner_width, shape.width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + functional.dropout(self._attend(self.norms[0](hidden)), self._shape.dropout)
        normed = self.norms[1](hidden)
        inner = _activate(self.up(normed), self._shape.activation)
        inner = inner if self.gate is None else inner * self.gate(normed)
        return hidden + functional.dropout(self.down(inner), self._shape.dropout)

    def _attend(self, hidden: Tensor) -> Any:
        shape, dropout = self._shape, self._shape.attention_dropout
        q, k, v = (part(hidden).unflatten(-1, (-1, shape.head_width)).transpose(1, 2) for part in self.inputs)
        if self._attention == Attention.SDPA:
            mixed = functional.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=True
            )
        else:
            k, v = (part.repeat_interleave(shape.heads // shape.key_heads, 1) for part in (k, v))
            weights = (q @ k.transpose(2, 3)).softmax(-1, dtype=torch.float32).to(q.dtype)
            mixed = functional.dropout(weights, dropout) @ v
        return self.output(mixed.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    """Called with tokens, it returns the loss."""

    def __init__(self, shape: Shape, job: Job) -> None:
        super().__init__()
        self._checkpointing = job.checkpointing
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.positions, shape.width) if shape.positions else None
        self.layers = nn.ModuleList(_Layer(shape, job.attention) for _ in range(shape.layers))
        self.norm = _norm(shape)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        if shape.is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        if self.positions is not None:
            hidden = hidden + self.positions(torch.arange(tokens.shape[1]))
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False) if self._checkpointing else layer(hidden)
        logits = self.head(self.norm(hidden))
        return functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())
