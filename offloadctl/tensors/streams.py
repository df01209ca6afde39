"""Orders kernels that offloadctl queues of its own accord, which the program cannot know to wait for."""

import torch
from torch import Tensor


def current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.get_device_module(device).current_stream(device)


def follow(stream: torch.Stream | None) -> torch.Stream | None:
    """Returns the current stream of that one's device, once it waits for it."""
    if stream is None or (current := current_stream(stream.device)) == stream:
        return stream
    assert current is not None
    current.wait_stream(stream)
    return current


class QueuedResult:
    """A tensor that the current stream may still be computing."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._stream = tensor, current_stream(tensor.device)

    def get(self) -> Tensor:
        """For whichever stream is current now."""
        if (stream := follow(self._stream)) is not self._stream and stream is not None:
            self._tensor.record_stream(stream)
        return self._tensor
