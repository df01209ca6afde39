"""A transformer decoder in plain torch: a Llama of any size, or a stand-in for a model without code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from offloadctl.policy.mistakes import describe

LAYER_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
# Keys whose numbers, lists and mappings have no bearing on how large a model is.
_SIZELESS = re.compile(
    r"architectures|auto_map|task_specific_params|quantization_config|id2label|label2id|pretraining_tp|n_ctx"
    r"|.*(token|rope|rotary|window|drop|position|length|seq_len|eps).*"
)
_HEAD_WIDTH = 64


@dataclass(frozen=True)
class Shape:
    """The defaults come to about a billion parameters."""

    width: int = 2048
    layers: int = 16
    heads: int = 16
    feed_forward: int = 5632
    vocabulary: int = 32_000

    @classmethod
    def with_about(cls, parameters: int) -> "Shape":
        """Llama's proportions: 128 times as wide as deep, with the MLP's width set to meet the count."""
        layers = max(round((parameters / (12 * 128**2)) ** (1 / 3)) - 1, 1)
        width = 128 * layers
        # GPUs multiply faster in multiples of 8.
        vocabulary = min(cls.vocabulary, parameters // (8 * width) // 8 * 8)
        per_layer = (parameters - 2 * vocabulary * width) // layers
        feed_forward = round((per_layer - 4 * width**2) / (3 * width) / 8) * 8
        return cls(width, layers, width // _HEAD_WIDTH, feed_forward, vocabulary)


@dataclass(frozen=True)
class Style:
    """The defaults are Llama's. The other styles are for tracing: they only keep what the real ones keep."""

    key_heads: int | None = None
    head_width: int | None = None
    positions: int = 0
    """The length of a learned position table. Without one, positions are rotary."""
    activation: str = "silu"
    is_gated: bool = True
    is_tied: bool = False
    has_rms_norm: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    is_eager: bool = False
    checkpointing: bool = False


LLAMA = Style()


def outline(config: Mapping[str, Any]) -> tuple[Shape, Style]:
    """Of a Hugging Face config. Raises a ValueError that says what is missing."""

    read: set[str] = set()

    def first(*keys: str, default: Any = None) -> Any:
        read.update(keys)
        return next((config[key] for key in keys if config.get(key) is not None), default)

    def size(*keys: str, default: int | None = None) -> int:
        value = first(*keys, default=default)
        if type(value) is not int or value < 1:
            raise ValueError(f"it needs a whole number above 0 for {keys[0]}")
        return value

    if first("is_encoder_decoder"):
        raise ValueError("it is not a plain decoder")
    width, heads = size("hidden_size", "n_embd", "d_model"), size("num_attention_heads", "n_head", "n_heads")
    feed_forward = size("intermediate_size", "ffn_dim", "n_inner", default=4 * width)
    shape = Shape(width, size(*LAYER_KEYS), heads, feed_forward, size("vocab_size"))
    style = Style(
        key_heads=size("num_key_value_heads", default=heads),
        head_width=size("head_dim", default=width // heads),
        activation=str(first("hidden_act", "hidden_activation", "activation_function", default="gelu")),
        is_tied=bool(first("tie_word_embeddings", default="rms_norm_eps" not in config)),
        dropout=float(first("resid_pdrop", "hidden_dropout", "dropout", default=0)),
        attention_dropout=float(first("attn_pdrop", "attention_dropout", default=0)),
    )
    for key, value in config.items():
        if value and type(value) in (int, list, dict) and key not in read and not _SIZELESS.fullmatch(key):
            raise ValueError(f"a plain decoder has no {describe(key)}")
    if "rms_norm_eps" in config:  # Llama and its kin.
        return shape, style
    is_rotary = any(key.startswith(("rope", "rotary")) for key in config)
    positions = 0 if is_rotary else first("n_positions", "max_position_embeddings", default=0)
    return shape, replace(style, positions=positions, is_gated=style.activation == "silu", has_rms_norm=False)


class _RmsNorm(nn.Module):
    """In fp32 and from separate operators, as in transformers, which keeps far more than a fused one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden: Tensor) -> Tensor:
        wide = hidden.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(hidden.dtype)


def _norm(shape: Shape, style: Style) -> nn.Module:
    return _RmsNorm(shape.width) if style.has_rms_norm else nn.LayerNorm(shape.width)


def _activate(x: Tensor, name: str) -> Tensor:
    """Only what is kept for backward matters: ReLU's output, GPT-2's four terms, or else the input."""
    if name == "gelu_new":
        return 0.5 * x * (1 + torch.tanh(x + x.pow(3)))
    return x.relu() if name == "relu" else functional.silu(x)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


class _Layer(nn.Module):
    def __init__(self, shape: Shape, style: Style, head_width: int) -> None:
        super().__init__()
        key_heads = style.key_heads or shape.heads
        self._style, self._head_width, self._heads_per_key = style, head_width, shape.heads // key_heads
        self.norms = nn.ModuleList(_norm(shape, style) for _ in range(2))
        self.inputs = nn.ModuleList(
            nn.Linear(shape.width, heads * head_width, bias=False)
            for heads in (shape.heads, key_heads, key_heads)
        )
        self.output = nn.Linear(shape.heads * head_width, shape.width, bias=False)
        self.up = nn.Linear(shape.width, shape.feed_forward, bias=False)
        self.gate = nn.Linear(shape.width, shape.feed_forward, bias=False) if style.is_gated else None
        self.down = nn.Linear(shape.feed_forward, shape.width, bias=False)

    def forward(self, hidden: Tensor, *rotation: Tensor) -> Tensor:
        dropout = self._style.dropout
        hidden = hidden + functional.dropout(self._attend(self.norms[0](hidden), rotation), dropout)
        normed = self.norms[1](hidden)
        inner = _activate(self.up(normed), self._style.activation)
        inner = inner if self.gate is None else inner * self.gate(normed)
        return hidden + functional.dropout(self.down(inner), dropout)

    def _attend(self, hidden: Tensor, rotation: tuple[Tensor, ...]) -> Any:
        dropout = self._style.attention_dropout
        q, k, v = (part(hidden).unflatten(-1, (-1, self._head_width)).transpose(1, 2) for part in self.inputs)
        if rotation:
            q, k = _rotated(q, *rotation), _rotated(k, *rotation)
        if self._style.is_eager:
            k, v = (part.repeat_interleave(self._heads_per_key, 1) for part in (k, v))
            weights = (q @ k.transpose(2, 3)).softmax(-1, dtype=torch.float32).to(q.dtype)
            mixed = functional.dropout(weights, dropout) @ v
        else:
            mixed = functional.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=self._heads_per_key > 1
            )
        return self.output(mixed.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self, shape: Shape, style: Style = LLAMA) -> None:
        super().__init__()
        self._checkpointing = style.checkpointing
        self._head_width = style.head_width or shape.width // shape.heads
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(style.positions, shape.width) if style.positions else None
        self.layers = nn.ModuleList(_Layer(shape, style, self._head_width) for _ in range(shape.layers))
        self.norm = _norm(shape, style)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        if style.is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token but the first from those before it."""
        hidden = self.embedding(tokens[:, :-1])
        places, rotation = torch.arange(hidden.shape[1], device=tokens.device), []
        if self.positions is None:
            exponents = torch.arange(0, self._head_width, 2, device=tokens.device) / self._head_width
            angles = places[:, None] / 10_000**exponents
            rotation = [angles.cos(), angles.sin()]
        else:
            hidden = hidden + self.positions(places)
        for layer in self.layers:
            if self._checkpointing:
                hidden = checkpoint(layer, hidden, *rotation, use_reentrant=False)
            else:
                hidden = layer(hidden, *rotation)
        logits = self.head(self.norm(hidden))
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
