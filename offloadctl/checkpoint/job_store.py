"""The key-value store that a job's ranks have in common. Unlike a collective, it waits for nobody."""

import os
import secrets
from contextlib import suppress
from typing import Any

from torch import distributed

from offloadctl.tensors.aliases import has_process_group


def job_store() -> Any:
    """Its calls raise RuntimeError once the rank that serves it has ended."""
    c10d: Any = distributed.distributed_c10d
    # torchrun may keep one store over the restarts of its workers.
    prefix = f"offloadctl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return c10d.PrefixStore(prefix, c10d._get_default_store())


def settled(key: str, proposal: str) -> str:
    """The first proposal that any rank has made under this key."""
    return str(job_store().compare_set(key, "", proposal), "utf-8")


def job_id() -> str | None:
    """Equal on all ranks, and new in each job. None without other ranks, or if the store is gone."""
    if has_process_group() and distributed.get_world_size() > 1:
        with suppress(RuntimeError):
            return settled("job", secrets.token_hex(8))
    return None
