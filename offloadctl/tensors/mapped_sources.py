"""Tensors that a load copies out of a mapped file, as `torch.load(mmap=True)` and safetensors give them.

Their pages would stay in the resident size until the whole file is dropped, however large it is.
"""

import mmap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from offloadctl import _native
from offloadctl.sensors.process import mapped_files, unchanged_pages
from offloadctl.tensors.aliases import extent_of, storage_of
from offloadctl.tensors.predicates import is_dense_and_real
from offloadctl.tensors.registry import managed_storage
from offloadctl.units import MiB

NEIGHBOURHOOD_BYTES = 2 * MiB
"""Reading a page maps its neighbours too, up to this far, so what was dropped can come back."""


def _span(value: object) -> range:
    """The addresses of a tensor that may lie in a file."""
    if not (type(value) is Tensor and value.is_cpu and is_dense_and_real(value)) or managed_storage(value):
        return range(0)
    start = storage_of(value).data_ptr() + int(value.storage_offset()) * value.itemsize
    return range(start, start + extent_of(value.shape, value.stride()) * value.itemsize)


def drop_pages(sources: Iterable[object], files: list[range]) -> None:
    """Of those that lie in these mapped files. Pages that the program has changed stay."""
    for span in filter(None, map(_span, sources)):
        if file := next((file for file in files if span.start in file), None):
            start = max(span.start - NEIGHBOURHOOD_BYTES, file.start)
            for run in unchanged_pages(start, min(span.stop + NEIGHBOURHOOD_BYTES, file.stop)):
                _native.advise_pages(run.start, len(run), mmap.MADV_DONTNEED)


@contextmanager
def dropping_sources(model: nn.Module) -> Iterator[None]:
    """Meanwhile, what `load_state_dict` has copied out of a mapped file leaves the resident size again."""
    copied: list[object] = []
    files: list[range] = []

    def before_module(module: nn.Module, state_dict: Mapping[str, object], prefix: str, *_: object) -> None:
        drop_pages(copied, files)
        if not prefix:
            files[:] = mapped_files(private_only=True)
        copied[:] = (state_dict.get(prefix + name) for name in module._parameters)

    with ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                hooks.enter_context(module.register_load_state_dict_pre_hook(before_module))
        yield
        drop_pages(copied, files)
        copied.clear()
