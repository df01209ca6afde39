"""Every error that offloadctl raises on purpose."""


class OffloadError(Exception):
    """The base of offloadctl's errors."""


class PolicyError(OffloadError):
    """A policy is malformed, or asks for something that cannot be honoured."""


class CapacityError(OffloadError):
    """No placement fits the limits. A step that raises it has not begun."""


class StorageError(OffloadError):
    """Offloaded bytes could not be written, or did not read back as written."""


class IncompleteStepError(StorageError):
    """A step ran out of room, or lost its disk, after it had changed something. Load a checkpoint.

    Never a `CapacityError` or a `torch.OutOfMemoryError`, after which programs repeat the step.
    """


class CheckpointError(OffloadError):
    """A checkpoint could not be written, is damaged, or does not suit the optimizer."""
