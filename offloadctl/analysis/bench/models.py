"""The built-in model and those of Hugging Face, behind one face."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from offloadctl.analysis.bench.workload import Workload
from offloadctl.analysis.decoder import Decoder, Shape
from offloadctl.analysis.models import builtin_count, find_model, has_transformers
from offloadctl.analysis.recipe import Precision
from offloadctl.errors import OffloadError

if TYPE_CHECKING:
    from offloadctl.integrations.hub import CausalModel

_DTYPES = {Precision.BF16: torch.bfloat16, Precision.PURE_BF16: torch.bfloat16, Precision.FP16: torch.float16}


@dataclass(frozen=True)
class Learner:
    model: nn.Module
    vocabulary: int
    loss: Callable[[Tensor], Tensor]
    """Of predicting each token but the first from those before it."""
    is_random: bool


def _hub_model(workload: Workload) -> "CausalModel":
    if not has_transformers():
        raise OffloadError("Hugging Face models need transformers: pip install transformers")
    from offloadctl.integrations import hub

    hub.silence()
    return hub.CausalModel(workload.model, workload.trust_remote_code, workload.random_weights)


def prepare(workload: Workload) -> int:
    """Check the model, download what it needs, and count its parameters, all without loading it."""
    found = find_model(workload.model)
    if (longest := found.longest_sequence) and longest < workload.sequence:
        raise OffloadError(f"{found.name} takes at most {longest} tokens a sequence, not {workload.sequence}")
    with torch.device("meta") if found.count else nullcontext():
        model = Decoder(Shape.with_about(found.count)) if found.count else _hub_model(workload).skeleton()
    return sum(param.numel() for param in model.parameters())


def build(workload: Workload, device: torch.device | None) -> Learner:
    """The built-in model is made on `device`. The others have buffers, whose bits would depend on it."""
    dtype = _DTYPES.get(workload.precision, torch.float32)
    if count := builtin_count(workload.model):
        shape, default_dtype = Shape.with_about(count), torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            with device or nullcontext():
                decoder = Decoder(shape)
        finally:
            torch.set_default_dtype(default_dtype)
        return Learner(decoder, shape.vocabulary, decoder, is_random=True)
    model = _hub_model(workload).load(dtype)

    def loss(tokens: Tensor) -> Tensor:
        logits = model(tokens[:, :-1], use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())

    return Learner(model, model.config.get_text_config().vocab_size, loss, workload.random_weights)


def draw_again(model: nn.Module) -> None:
    """Random weights come from the host's generator or the GPU's, depending on when a mode moves them."""
    torch.manual_seed(0)
    for param in model.parameters():
        nn.init.normal_(param, std=0.02)
