"""Builds a model on the meta device: with transformers' code where it has some, and else a plain decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn

from offloadctl.analysis.decoder import LAYER_KEYS, LLAMA, Decoder, Shape, Style, outline
from offloadctl.analysis.models import Model, has_transformers
from offloadctl.analysis.plan.job import Attention, Job
from offloadctl.errors import OffloadError

_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Blueprint:
    module: nn.Module
    """Called with a token more than the sequence has, it returns the loss."""
    origin: str
    """Whose code the module is."""


def build(model: Model, job: Job) -> Blueprint:
    for key in LAYER_KEYS:
        if isinstance(layers := model.config.get(key), int) and not 1 <= layers <= _MOST_LAYERS:
            raise OffloadError(f"{model.name}: {key} is {layers}, and plan takes 1 to {_MOST_LAYERS} layers")
    with torch.device("meta"):
        if model.count is None:
            return _of_config(model, job)
        shape = Shape.with_about(model.count)
        origin = f"a Llama-like decoder, {shape.layers} layers of width {shape.width}"
        return Blueprint(decoder_for(job, shape), origin)


def decoder_for(job: Job, shape: Shape, style: Style = LLAMA) -> Decoder:
    is_eager = job.attention == Attention.EAGER
    return Decoder(shape, replace(style, is_eager=is_eager, checkpointing=job.checkpointing))


def _of_config(model: Model, job: Job) -> Blueprint:
    obstacle = "transformers is not installed"
    if has_transformers():
        from offloadctl.integrations import hub

        if hub.has_code_for(model.config):
            module = hub.LanguageModel(model.config, job.attention.value, job.checkpointing)
            return Blueprint(module, module.origin)
        obstacle = f"transformers has no model_type {model.config.get('model_type')!r}"
    try:
        decoder = decoder_for(job, *outline(model.config))
    except ValueError as error:
        raise OffloadError(f"{model.name}: {obstacle}, and the config alone is not enough: {error}") from None
    return Blueprint(decoder, f"a plain decoder of its sizes, since {obstacle}")


def _is_too_long(model: Model, job: Job) -> bool:
    return job.sequence > (model.longest_sequence or job.sequence)


@contextmanager
def blamed_on(model: Model, job: Job) -> Iterator[None]:
    """A config can make a model's code fail in any way."""
    try:
        yield
    except OffloadError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        remedy = "check its config, or give a count such as 7B"
        if _is_too_long(model, job):
            remedy = f"it was made for at most --sequence {model.longest_sequence}"
        raise OffloadError(f"{model.name}: cannot run this model ({reason}); {remedy}") from error


def caveats(model: Model, job: Job) -> Iterator[str]:
    if _is_too_long(model, job):
        yield f"It was made for at most {model.longest_sequence} tokens, and may refuse {job.sequence}."
    if model.config.get("quantization_config"):
        yield "Its quantization is ignored: every weight is trained, in the precision given."
