"""Builds a model on the meta device: with transformers' code where it has some, and else a plain decoder."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from offloadctl.analysis.decoder import LAYER_KEYS, LLAMA, Decoder, Shape, Style, outline
from offloadctl.analysis.models import Model, has_transformers
from offloadctl.analysis.plan.adapters import adapt, linear_layers, quantized_bytes
from offloadctl.analysis.plan.job import Attention, Engine, Job
from offloadctl.analysis.recipe import Precision
from offloadctl.errors import OffloadError
from offloadctl.policy.mistakes import describe, shorten

_MOST_LAYERS = 1024


class Weight(NamedTuple):
    shape: torch.Size
    nbytes: int
    is_trained: bool
    is_inner_matrix: bool
    """Whether it has two dimensions, and neither embeds tokens nor makes the logits."""


@dataclass(frozen=True)
class Blueprint:
    module: nn.Module
    """Called with a token more than the sequence has, it returns the loss."""
    origin: str
    """Whose code the module is."""
    head: nn.Module | None
    """The layer that makes the logits."""
    approximations: Callable[[], Iterable[str]] = tuple
    takes_text: bool = True
    add_input: Callable[[], bool] = bool
    """After a pass has failed. Returns whether the module now gives its model more than text."""
    parameters: int = 0
    """The model's own, without adapters."""
    weights: tuple[Weight, ...] = ()


def build(model: Model, job: Job) -> Blueprint:
    _check_layers(model.name, model.config)
    dtype = torch.float32 if job.precision.weight_bytes == 4 else torch.bfloat16
    with torch.device("meta"):
        if model.count is None:
            return _for_training(_of_config(model, job, dtype), job, dtype)
        shape = Shape.with_about(model.count)
        decoder = decoder_for(job, shape).to(dtype)
        origin = f"a Llama-like decoder, {shape.layers} layers of width {shape.width}"
        return _for_training(Blueprint(decoder, origin, decoder.head), job, dtype)


def _check_layers(name: str, config: Mapping[str, Any], least: int = 1) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            _check_layers(name, value, least=0)  # A tower that is switched off may have none.
        elif key in LAYER_KEYS and isinstance(value, int) and not least <= value <= _MOST_LAYERS:
            raise OffloadError(f"{name}: {key} is {value}, and plan takes 1 to {_MOST_LAYERS} layers")


def decoder_for(job: Job, shape: Shape, style: Style = LLAMA) -> Decoder:
    is_eager = job.attention == Attention.EAGER
    return Decoder(shape, replace(style, is_eager=is_eager, checkpointing=job.checkpointing))


def _of_config(model: Model, job: Job, dtype: torch.dtype) -> Blueprint:
    obstacle = "transformers is not installed"
    if has_transformers():
        from offloadctl.integrations import architectures

        if architectures.has_code_for(model.config):
            is_eager = job.attention == Attention.EAGER
            module = architectures.Architecture(model.config, dtype, is_eager, job.checkpointing)
            return Blueprint(
                module, module.origin, module.head, module.approximations, module.takes_text, module.add_input
            )
        kind = model.config.get("model_type")
        obstacle = f"transformers has no model_type {describe(kind)}" if kind else "it has no model_type"
    try:
        decoder = decoder_for(job, *outline(model.config)).to(dtype)
    except ValueError as error:
        raise OffloadError(
            f"{model.name}: {obstacle}, and the config alone is not enough: {error}; give a count such as 7B"
        ) from None
    guess = f"The count and the layers are those of a plain decoder of its sizes, since {obstacle}."
    return Blueprint(
        decoder, f"a plain decoder of its sizes, since {obstacle}", decoder.head, lambda: [guess]
    )


def _for_training(blueprint: Blueprint, job: Job, dtype: torch.dtype) -> Blueprint:
    """Adds the adapters, if any, and lists the weights."""
    module, notes = blueprint.module.train(), []
    parameters = sum(param.numel() for param in module.parameters())
    ends = [each for each in module.modules() if isinstance(each, nn.Embedding) or each is blueprint.head]
    outer, quantized = {param for end in ends for param in end.parameters()}, set()
    if job.lora:
        layers = linear_layers(module, blueprint.head)
        # PEFT keeps adapters in fp32, unless the whole model is cast.
        is_cast = job.engine != Engine.NONE or job.precision == Precision.PURE_BF16
        adapt(module, layers, job.lora, dtype if is_cast else torch.float32)
        quantized = {layer.weight for layer in layers.values() if job.lora.is_quantized}
        if any("expert" in name and param.dim() == 3 for name, param in module.named_parameters()):
            notes.append("Its experts are no linear layers, so they get no adapters, and keep their bits.")
    weights = tuple(
        Weight(
            param.shape,
            quantized_bytes(param) if param in quantized else param.nbytes,
            param.requires_grad,
            param.dim() == 2 and param not in outer,
        )
        for param in module.parameters()
    )
    if not any(weight.is_trained for weight in weights):
        raise OffloadError(f"{blueprint.origin} has nothing to train")
    return replace(
        blueprint,
        parameters=parameters,
        weights=weights,
        approximations=lambda: [*blueprint.approximations(), *notes],
    )


def _is_too_long(model: Model, job: Job) -> bool:
    return job.sequence > (model.longest_sequence or job.sequence)


@contextmanager
def blamed_on(model: Model, job: Job, doing: str) -> Iterator[None]:
    """A config can make a model's code fail in any way. What libraries log meanwhile is of no use here."""
    logged_above = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except OffloadError:
        raise
    except Exception as error:
        reason = shorten(" ".join(f"{type(error).__name__}: {error}".split()), 300)
        remedy = "give a count such as 7B instead" if model.config else "give a smaller batch or sequence"
        if _is_too_long(model, job):
            remedy = f"it was made for at most --sequence {model.longest_sequence}"
        raise OffloadError(f"{model.name}: cannot {doing} ({reason}); {remedy}") from error
    finally:
        logging.disable(logged_above)


def caveats(model: Model, job: Job) -> Iterator[str]:
    if _is_too_long(model, job):
        yield f"It was made for at most {model.longest_sequence} tokens, and may refuse {job.sequence}."
    if job.lora and job.reference:
        yield "The reference is the model with its adapters off, as in TRL, and not a second copy."
    if model.config.get("quantization_config") and not (job.lora and job.lora.is_quantized):
        yield "Its quantization is ignored: the weights have the precision given. --qlora plans a 4-bit base."
