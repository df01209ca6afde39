"""Has DeepSpeed's ranks resume in bounded memory, and from one save, also with a disk for each node.

DeepSpeed's files do not say which save they belong to, and a tag may be used again. So each tag's folder gets
a mark with the id of the last save that began there, and whether that has ended.
"""

import copy
import secrets
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from offloadctl.checkpoint import job
from offloadctl.checkpoint.drafts import replacing
from offloadctl.checkpoint.mapped_loading import MappedLoading
from offloadctl.checkpoint.roll_call import whoever_comes
from offloadctl.errors import CheckpointError
from offloadctl.integrations.deepspeed import swap_files
from offloadctl.integrations.deepspeed.seams import surrounding
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.update.inner import replaced

_MARK = "offloadctl-save.txt"
_FROZEN = "frozen_param_fragments"
_OPTIMIZER_FILE = "_optim_states.pt"


def take_over(engine: Any, opt: AdaptiveOffload) -> None:
    load = partial(_load_mapped, engine, opt, engine.load_checkpoint)
    engine.save_checkpoint = partial(_save_marked, engine, engine.save_checkpoint)
    engine.load_checkpoint = partial(_load_one_save, engine, load)


def save_as_with_nvme(engine: Any) -> None:
    """With `offload_optimizer` on NVMe, DeepSpeed alone resumes from no other format."""
    write, session = engine.checkpoint_engine.save, engine.basic_optimizer._session

    def save(state_dict: Any, path: str) -> Any:
        if str(path).endswith(_OPTIMIZER_FILE):
            folder = swap_files.folder_of(engine, path)
            state_dict = swap_files.written_apart(state_dict, engine, session, folder)
        return write(state_dict, path)

    engine.checkpoint_engine.save = save


def _load_mapped(
    engine: Any, opt: AdaptiveOffload, load: Callable[..., Any], *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """DeepSpeed would read the weights, and a rank's whole state and masters, into RAM first."""
    read_whole = engine.checkpoint_engine.load

    def read(path: Any, **options: Any) -> Any:
        # Elastic loading keeps views of what it has read.
        if not zipfile.is_zipfile(path) or engine.zero_elastic_checkpoint():
            return read_whole(path, **options)
        contents = torch.load(path, map_location="cpu", mmap=True, weights_only=False)
        if not str(path).endswith(_OPTIMIZER_FILE):
            return _with_weights_mapped(contents, engine.module, mapped)
        if (folder := swap_files.folder_of(engine, path)).parent.is_dir():
            contents = swap_files.mapped_in(contents, engine, folder)
        return tree_map_only(Tensor, mapped.take, contents)

    with (
        MappedLoading(opt._session) as mapped,
        replaced(engine.checkpoint_engine, load=read),
        surrounding({"runtime.zero.stage_1_and_2._get_padded_tensor": _padded_in_place}),
    ):
        path, client_state = load(*args, **kwargs)
        # DeepSpeed hands back some of its own entries too, and the file may be rewritten while they live.
        if client_state:
            client_state.pop(_FROZEN, None)
            if "optimizer" in client_state:
                client_state["optimizer"] = copy.deepcopy(client_state["optimizer"])
    opt._session.place_arrivals()
    return path, client_state


def _with_weights_mapped(contents: dict[str, Any], module: nn.Module, mapped: MappedLoading) -> Any:
    """The rest of a model's file is copied, since whoever gets it may keep it."""
    names = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    # In place, since a state dict has attributes.
    weights = contents.get("module") or {}
    for entries, large in ((weights, names), (contents, {"optimizer", _FROZEN})):
        for key, value in entries.items():
            if value is not weights:
                is_large = key in large
                entries[key] = tree_map_only(Tensor, mapped.take, value) if is_large else copy.deepcopy(value)
    return contents


def _padded_in_place(pad: Callable[[Tensor, int], Tensor], saved: Tensor, length: int) -> Tensor:
    """The last rank saves a view of its master without the padding, which is in the file all the same."""
    end = (int(saved.storage_offset()) + length) * saved.itemsize
    if saved.dim() == 1 and len(saved) < length and end <= saved.untyped_storage().nbytes():
        whole = saved.detach().as_strided([length], [1])
        if not whole[len(saved) :].any():
            return whole
    return pad(saved, length)


def _mark(folder: Path, save_id: str, stage: str) -> None:
    with replacing(folder / _MARK) as file:
        file.write(f"{save_id} {stage}\n".encode())


def _save_marked(
    engine: Any, save: Callable[..., Any], save_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    peers = job.all_ranks()
    folder = Path(save_dir, f"global_step{engine.global_steps}" if tag is None else str(tag))
    save_id = peers.gathered(secrets.token_hex(8))[0]
    with peers.together():
        _mark(folder, save_id, "begun")
    result = save(save_dir, tag, *args, **kwargs)  # It ends with a barrier.
    with peers.together():
        _mark(folder, save_id, "ended")
    return result


def _tag_folder(engine: Any, load_dir: Any, tag: Any) -> Path | None:
    latest = Path(load_dir, "latest_universal" if engine.load_universal_checkpoint() else "latest")
    if tag is None and latest.is_file():
        tag = latest.read_text().strip()
    return folder if tag is not None and (folder := Path(load_dir, str(tag))).is_dir() else None


def _load_one_save(
    engine: Any, load: Callable[..., Any], load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    peers, save_id, stage = whoever_comes(), "unknown", ""
    with peers.together():
        if (folder := _tag_folder(engine, load_dir, tag)) and (folder / _MARK).is_file():
            save_id, _, stage = (folder / _MARK).read_text().strip().partition(" ")
    peers.require_same(f"{folder.name} (id {save_id})" if folder else "none")
    # One node's word that it has ended is enough, since that is given after all ranks have written.
    if set(peers.gathered(stage).values()) == {"begun"}:
        raise CheckpointError(
            f"The last save to {folder} was interrupted, so its files may be of different saves. Load "
            f"another tag, or remove {_MARK} there on every node to load it all the same."
        )
    with peers.together():
        result = load(load_dir, tag, *args, **kwargs)
    # All that tells two saves of DeepSpeed alone apart under one tag.
    peers.require_same(f"one after step {engine.global_steps}")
    return result
