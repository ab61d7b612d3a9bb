"""A group's calls on CUDA tensors.

A communicator gets its GPU when it joins, and only a tensor tells which GPU that is. So the group's first
collective on CUDA tensors makes a second communicator. Sends and receives cannot wait for the whole
group, so each pair of ranks that uses them makes one more.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._native import Communicator, GpuCalls, Region, Untraced
from .staging import Staging
from .work import FINISHED, Work, typed_future

Join = Callable[[str, list[int], int], Communicator]
"""Takes a name, the group's ranks that call it, and this rank's GPU."""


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


class GpuWork(Work):
    """Work on a channel's stream. As with NCCL, `wait` blocks the current stream and not the thread."""

    def __init__(self, outputs: Sequence[Any], launch: Callable[[], None]) -> None:
        super().__init__()
        self.outputs = outputs
        self._launch = Untraced(launch)
        self.enqueued: Enqueued | None = None

    def _launched(self) -> Enqueued:
        if self.enqueued is None:
            self._launch()
        if self.enqueued is None:
            raise ArgumentError("the call was dropped, because another in its batch failed")
        return self.enqueued

    def wait(self, timeout: timedelta | None = None) -> bool:
        channel, end = self._launched()
        torch.cuda.current_stream(channel.device).wait_event(end)
        channel.comm.check()
        return super().wait()

    def is_completed(self) -> bool:
        return bool(self._launched().end.query())

    def get_future(self) -> Any:
        return Untraced(self._new_future)()

    def _new_future(self) -> Any:
        if self.needs_typed_future:  # Such a future has no events, so the current stream has to wait.
            self.wait()
            future = typed_future(super().get_future(), self.result())
            future.wait()
            return future
        channel = self._launched().channel
        future = torch.futures.Future(devices=[channel.device])
        with torch.cuda.stream(channel.stream):  # The future records an event on the current stream.
            future.set_result(self.result())
        return future


class Transfer(NamedTuple):
    staging: Staging
    region: Region
    peer: int
    is_send: bool
    work: GpuWork
    stream: Any
    """The one that was current when it was queued."""


class Gpu:
    def __init__(self, rank: int, size: int, join: Join, batches_are_marked: bool) -> None:
        """`batches_are_marked` says whether PyTorch tells the backend where a batch of transfers ends."""
        self._rank = rank
        self._size = size
        self._join = join
        self._batches_are_marked = batches_are_marked
        self.is_in_batch = False
        self._channels: dict[int | None, Channel] = {}
        """By peer, and the whole group's under `None`."""
        self._queued: list[Transfer] = []

    def communicators(self) -> list[Communicator]:
        return [channel.comm for channel in self._channels.values()]

    def _channel(self, peer: int | None, device: Any) -> Channel:
        if peer not in self._channels:
            ranks = list(range(self._size)) if peer is None else sorted({self._rank, peer})
            comm = self._join("gpu" if peer is None else f"gpu {ranks}", ranks, device.index)
            self._channels[peer] = Channel(comm, device)
        channel = self._channels[peer]
        if device != channel.device:
            raise ArgumentError(f"the tensor is on {device}, but this rank's group uses {channel.device}")
        return channel

    def collective(self, calls: GpuCalls, staging: Staging, outputs: Sequence[Any], is_async: bool) -> Work:
        self.launch()
        channel = self._channel(None, staging.device)
        current = torch.cuda.current_stream(channel.device)
        if not is_async:
            calls.enqueue(channel.comm, current.cuda_stream)
            staging.copy_back()
            return FINISHED
        channel.stream.wait_stream(current)
        end = channel.start(functools.partial(calls.enqueue, channel.comm), [staging])
        work = GpuWork(outputs, self.launch)
        work.enqueued = Enqueued(channel, end)
        return work

    def transfer(self, tensor: Tensor, peer: int, is_send: bool) -> Work:
        """Queues a send or a receive until its batch ends."""
        staging = Staging(on_gpu=True)
        region = _region(staging.read(tensor) if is_send else staging.write(tensor))
        work = GpuWork([tensor], self.launch)
        work.peer = peer
        current = torch.cuda.current_stream(staging.device)
        self._queued.append(Transfer(staging, region, peer, is_send, work, current))
        if self._batches_are_marked and not self.is_in_batch:
            self.launch()
        return work

    def launch(self) -> None:
        """Enqueues the queued transfers, those with one peer together.

        All ranks take their peers in rising order, so no cycle of ranks can wait for each other.
        """
        queued, self._queued = self._queued, []
        # Joining may wait for the whole GPU, so it comes before anything is enqueued.
        for transfer in sorted(queued, key=lambda it: it.peer):
            self._channel(transfer.peer, transfer.staging.device)
        for peer in sorted({it.peer for it in queued}):
            _exchange(self._channels[peer], [it for it in queued if it.peer == peer])

    def synchronize(self) -> None:
        if self._queued:
            Untraced(self.launch)()
        if None in self._channels:
            self._channels[None].comm.synchronize()


def _exchange(channel: Channel, batch: list[Transfer]) -> None:
    """Enqueues the transfers with one peer."""
    comm = channel.comm
    peer = comm.size - 1 - comm.rank
    sends = [(it.region, peer) for it in batch if it.is_send]
    receives = [(it.region, peer) for it in batch if not it.is_send]
    for transfer in batch:
        channel.stream.wait_stream(transfer.stream)
    stagings = [it.staging for it in batch]
    end = channel.start(lambda stream: comm.exchange(sends, receives, stream=stream), stagings)
    for transfer in batch:
        transfer.work.enqueued = Enqueued(channel, end)


def _region(tensor: Tensor) -> Region:
    size = tensor.element_size()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Region(tensor, tensor.data_ptr(), [(tensor.numel(), size)], dtype, size, on_gpu=True)
