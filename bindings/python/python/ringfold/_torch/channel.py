"""A communicator for CUDA tensors, with its stream."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._native import Communicator
from .staging import Staging


class Channel:
    """A communicator, and the stream on which its asynchronous calls overlap with compute."""

    def __init__(self, comm: Communicator, device: Any) -> None:
        self.comm = comm
        self.device = device
        self.stream = torch.cuda.Stream(device, priority=-1)

    def start(self, enqueue: Callable[[int], None], stagings: Sequence[Staging]) -> Any:
        """Calls `enqueue` with the handle of the channel's stream, and returns an event behind that work."""
        for staging in stagings:
            for tensor in staging.tensors:
                tensor.record_stream(self.stream)
        enqueue(self.stream.cuda_stream)
        with torch.cuda.stream(self.stream):
            for staging in stagings:
                staging.copy_back()
        return self.stream.record_event()


class Enqueued(NamedTuple):
    channel: Channel
    end: Any
    """The event behind the work."""
