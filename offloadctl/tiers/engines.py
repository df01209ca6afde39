"""The choice between disk engines."""

import logging

from offloadctl._native import DiskEngine
from offloadctl.errors import StorageError
from offloadctl.tiers.engine_contract import Engine

logger = logging.getLogger(__name__)


def open_engine(name: str) -> Engine:
    """Start the engine that `nvme.engine` names, or raise StorageError."""
    if name == "auto":
        try:
            return DiskEngine("io_uring")
        except OSError as error:
            logger.info("io_uring is not available (%s), so disk I/O uses a thread pool", error.strerror)
            return open_engine("threads")
    try:
        if name == "aiofiles":
            # Imported here because asyncio is slow to load.
            from offloadctl.tiers.aiofiles_engine import AiofilesEngine

            return AiofilesEngine()
        return DiskEngine(name)
    except OSError as error:
        remedy = (
            "Containers and kernel.io_uring_disabled often block it: set nvme.engine to auto or threads."
            if name == "io_uring"
            else "Check the process's limits on memory, threads and open files."
        )
        raise StorageError(f"nvme.engine {name} cannot start ({error.strerror}). {remedy}") from error
