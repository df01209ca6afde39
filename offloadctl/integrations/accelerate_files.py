"""Has accelerate and Trainer write and read their own files of state in bounded memory.

`torch.save` and the sharded kind of `torch.distributed.checkpoint` need no help.
"""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from offloadctl.checkpoint.gathering import gathering_to_disk
from offloadctl.checkpoint.mapped_loading import MappedLoading
from offloadctl.checkpoint.state_classes import trusting_projectors
from offloadctl.integrations.trainers import taken_by
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.tensors.shards import is_sharded
from offloadctl.update.inner import replaced

_STEMS = ("optimizer", "pytorch_model", "pytorch_model_fsdp")


def writing_state(opt: AdaptiveOffload | None) -> AbstractContextManager[None]:
    """Under FSDP2, the default is to gather all weights and state in the first rank's RAM."""
    if opt is None or not any(is_sharded(param) for group in opt.param_groups for param in group["params"]):
        return nullcontext()
    return gathering_to_disk(opt._session)


@contextmanager
def reading_state(wrappers: Mapping[int, AdaptiveOffload]) -> Iterator[None]:
    """Meanwhile, the files with these indices are mapped, and not read whole into RAM or a GPU."""
    stems = {f"{stem}_{index}" if index else stem for stem in _STEMS for index in wrappers}
    read_whole = torch.load

    def read(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(f, str | os.PathLike) and Path(f).stem in stems and zipfile.is_zipfile(f)):
            return read_whole(f, map_location, *args, **kwargs)
        with trusting_projectors():
            return taken_by(mapped, read_whole(f, "cpu", *args, **kwargs | {"mmap": True}))

    with MappedLoading(next(iter(wrappers.values()))._session) as mapped, replaced(torch, load=read):
        yield
