"""The checkpoints of ZeRO-3 with `offload_optimizer` on NVMe.

Its large masters, and their state, are saved as empty tensors. Each has a file of its raw bytes beside them.
"""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map_only

from offloadctl.checkpoint.drafts import replacing
from offloadctl.checkpoint.masters import write_out
from offloadctl.control.session import Session
from offloadctl.errors import CheckpointError
from offloadctl.integrations.deepspeed.seams import member, seam

_ZERO, _INNER, _MASTERS = "optimizer_state_dict", "optimizer_state_dict", "fp32_flat_groups"


def folder_of(engine: Any, zero_file: str | Path) -> Path:
    rank = engine.local_rank if engine.use_node_local_storage() else engine.global_rank
    name = f"rank{seam('checkpoint.ds_to_universal.dp_index_to_str')(rank)}"
    return Path(zero_file).parent / "offloaded_tensors" / name


def _file(folder: Path, name: str) -> Path:
    return folder / f"{name}.tensor.swp"


def written_apart(contents: dict[str, Any], engine: Any, session: Session, folder: Path) -> dict[str, Any]:
    """Writes the files that DeepSpeed would have. Returns what is left for the rank's own."""
    aio, sizes = engine.aio_config(), seam("runtime.swap_tensor.utils")
    least_bytes = max(member(sizes, "MIN_AIO_BYTES"), aio["block_size"])
    alignment = member(sizes, "AIO_ALIGNED_BYTES") * aio["intra_op_parallelism"]

    def swapped(value: Any, name: str, master: Tensor) -> Any:
        if master.nbytes < least_bytes or not (isinstance(value, Tensor) and value.shape == master.shape):
            return value
        with replacing(_file(folder, name)) as file:
            write_out(session, value, file)
            file.write(bytes(-value.nbytes % alignment))
        empty = torch.empty(0, dtype=value.dtype, device="cpu")
        vars(empty)["ds_id"] = name
        return empty

    folder.mkdir(parents=True, exist_ok=True)  # DeepSpeed looks for it even if nothing is large.
    zero = contents[_ZERO]
    masters = zero[_MASTERS]
    state = {
        index: {
            key: swapped(value, f"{key}-{masters[index].ds_id}", masters[index]) for key, value in own.items()
        }
        for index, own in zero[_INNER]["state"].items()
    }
    left = [swapped(master, master.ds_id, master) for master in masters]
    return contents | {_ZERO: zero | {_MASTERS: left, _INNER: zero[_INNER] | {"state": state}}}


def mapped_in(contents: dict[str, Any], engine: Any, folder: Path) -> Any:
    masters = member(engine.optimizer, "fp32_partitioned_groups_flat")
    pairs = zip(contents[_ZERO][_MASTERS], masters, strict=False)
    lengths = {saved.ds_id: len(master) for saved, master in pairs}

    def filled(saved: Tensor) -> Tensor:
        if saved.numel() or (name := getattr(saved, "ds_id", None)) is None:
            return saved
        # State is named after its master, as in exp_avg-0_7.
        file, nbytes = _file(folder, name), lengths.get(name.rpartition("-")[2], 0) * saved.itemsize
        if not (file.is_file() and 0 < nbytes <= file.stat().st_size):
            raise CheckpointError(f"{file} is missing, cut short, or of another model or sub_group_size.")
        storage = cast(UntypedStorage, UntypedStorage.from_file(str(file), False, nbytes))
        return saved.new_empty(0).set_(storage)

    return tree_map_only(Tensor, filled, contents)
