"""The built-in model and those of Hugging Face, behind one face."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from offloadctl.analysis.bench.llama import Llama, Shape
from offloadctl.analysis.bench.workload import BUILTIN, Precision, Workload
from offloadctl.errors import OffloadError
from offloadctl.integrations.hub_models import HubModel

_COUNT = re.compile(r"([0-9]{1,4}(?:\.[0-9]{1,3})?)([MB])", re.IGNORECASE)
_FEWEST_PARAMETERS, _MOST_PARAMETERS = 10**6, 10**12


@dataclass(frozen=True)
class Learner:
    model: nn.Module
    vocabulary: int
    loss: Callable[[Tensor], Tensor]
    """Of predicting each token but the first from those before it."""


def _builtin_shape(name: str) -> Shape:
    match = _COUNT.fullmatch(name.removeprefix(BUILTIN))
    count = round(float(match[1]) * (1e6 if match[2] in "Mm" else 1e9)) if match else 0
    if not _FEWEST_PARAMETERS <= count <= _MOST_PARAMETERS:
        raise OffloadError(f"{name} is no model; give a size from 1M to 1000B, as in {BUILTIN}1.3B")
    return Shape.with_about(count)


def _hub_model(workload: Workload) -> HubModel:
    return HubModel(workload.model, workload.trust_remote_code, workload.random_weights)


def prepare(workload: Workload) -> int:
    """Check the model, download what it needs, and count its parameters, all without loading it."""
    model: nn.Module
    if workload.model.startswith(BUILTIN):
        with torch.device("meta"):
            model = Llama(_builtin_shape(workload.model))
    else:
        model = _hub_model(workload).skeleton(workload.sequence)
    return sum(param.numel() for param in model.parameters())


def build(workload: Workload) -> Learner:
    """In host memory, so that its weights are the same whichever way they then reach their device."""
    is_bf16 = workload.precision in (Precision.PURE_BF16, Precision.BF16)
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    if not workload.model.startswith(BUILTIN):
        model = _hub_model(workload).load(dtype)

        def loss(tokens: Tensor) -> Tensor:
            logits = model(tokens[:, :-1], use_cache=False).logits
            return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())

        return Learner(model, model.config.get_text_config().vocab_size, loss)
    shape, default_dtype = _builtin_shape(workload.model), torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        llama = Llama(shape)
    finally:
        torch.set_default_dtype(default_dtype)
    return Learner(llama, shape.vocabulary, llama)
