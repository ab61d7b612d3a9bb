"""A group's calls on CUDA tensors.

A communicator gets its GPU when it joins, and only a tensor tells which GPU that is. So the group's first
collective on CUDA tensors makes a second communicator. Sends and receives cannot wait for the whole
group, so each pair of ranks that uses them makes one more.
"""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError, Error, RankTimeout
from .._native import Communicator, GpuCalls, Region, Untraced
from .peer_order import PeerOrder
from .staging import Staging
from .work import FINISHED, Work, typed_future

Join = Callable[[str, list[int], int], Communicator]
"""Takes a name, the group's ranks that call it, and this rank's GPU."""

_POLL = 100e-6
"""Seconds between looks for the sends of receives that are held back."""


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

    def __init__(self, outputs: Sequence[Any], gpu: "Gpu") -> None:
        super().__init__()
        self.outputs = outputs
        self._gpu = gpu
        self.enqueued: Enqueued | None = None

    def _launched(self) -> Enqueued:
        if self.enqueued is None:
            Untraced(self._gpu.launch)(needed=self)
        if self.enqueued is None:
            for comm in self._gpu.communicators():
                comm.check()
            raise ArgumentError("the call was dropped, because another in its batch failed")
        return self.enqueued

    def wait(self, timeout: timedelta | None = None) -> bool:
        channel, end = self._launched()
        torch.cuda.current_stream(channel.device).wait_event(end)
        channel.comm.check()
        return super().wait()

    def is_completed(self) -> bool:
        if self.enqueued is None:
            Untraced(self._gpu.launch)()
        return not self._gpu.holds_back(self) and bool(self._launched().end.query())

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
    ready: Any
    """An event behind the work that came before it on the caller's stream."""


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
        self._orders: dict[int, PeerOrder] = {}
        self._collectives = 0
        self._queued: list[Transfer] = []
        """Transfers whose batch has not ended."""
        self._held: dict[int, list[Transfer]] = {}
        """By peer, the receives that wait for their sends to be enqueued. See `peer_order`."""
        self._lock = threading.RLock()
        self._watcher: threading.Thread | None = None

    def communicators(self) -> list[Communicator]:
        return [channel.comm for channel in self._channels.values()]

    def _channel(self, peer: int | None, device: Any) -> Channel:
        if peer not in self._channels:
            ranks = list(range(self._size)) if peer is None else sorted({self._rank, peer})
            comm = self._join("gpu" if peer is None else "gpu pair", ranks, device.index)
            self._channels[peer] = Channel(comm, device)
            if peer is not None:
                self._orders[peer] = PeerOrder(comm, self._collectives)
        channel = self._channels[peer]
        if device != channel.device:
            raise ArgumentError(f"the tensor is on {device}, but this rank's group uses {channel.device}")
        return channel

    def collective(self, calls: GpuCalls, staging: Staging, outputs: Sequence[Any], is_async: bool) -> Work:
        with self._lock:
            self.launch()
            self._order_receives()
            channel = self._channel(None, staging.device)
            self._collectives += 1
            current = torch.cuda.current_stream(channel.device)
            if not is_async:
                calls.enqueue(channel.comm, current.cuda_stream)
                staging.copy_back()
                return FINISHED
            channel.stream.wait_stream(current)
            end = channel.start(functools.partial(calls.enqueue, channel.comm), [staging])
            work = GpuWork(outputs, self)
            work.enqueued = Enqueued(channel, end)
            return work

    def transfer(self, tensor: Tensor, peer: int, is_send: bool) -> Work:
        """Queues a send or a receive until its batch ends."""
        staging = Staging(on_gpu=True)
        region = _region(staging.read(tensor) if is_send else staging.write(tensor))
        work = GpuWork([tensor], self)
        work.peer = peer
        ready = torch.cuda.current_stream(staging.device).record_event()
        with self._lock:
            self._queued.append(Transfer(staging, region, peer, is_send, work, ready))
            if self._batches_are_marked and not self.is_in_batch:
                self.launch()
        return work

    def launch(self, needed: GpuWork | None = None) -> None:
        """Enqueues the queued transfers, those with one peer together. It may hold back any but the `needed`.

        All ranks take their peers in rising order, so no cycle of ranks can wait for each other.
        """
        with self._lock:
            queued, self._queued = self._queued, []
            # Joining may wait for the whole GPU, so it comes before anything is enqueued.
            for transfer in sorted(queued, key=lambda it: it.peer):
                self._channel(transfer.peer, transfer.staging.device)
            for transfer in queued:
                self._held.setdefault(transfer.peer, []).append(transfer)
            # A send may be waiting for the peer to take it, and so must not overtake an earlier receive.
            may_hold = all(not it.is_send and self._orders[it.peer].listens for it in queued)
            if queued and (not may_hold or torch.cuda.is_current_stream_capturing()):
                for peer in sorted(self._held):
                    self._enqueue(peer, len(self._held[peer]))
            elif needed is not None and self.holds_back(needed):
                works = [it.work for it in self._held[needed.peer]]
                self._enqueue(needed.peer, works.index(needed) + 1)
            if self._held:
                self._enqueue_those_sent()
            if self._held and self._watcher is None:
                self._watcher = threading.Thread(target=self._watch, name="ringfold-receives", daemon=True)
                self._watcher.start()

    def holds_back(self, work: GpuWork) -> bool:
        with self._lock:
            return any(it.work is work for it in self._held.get(work.peer, []))

    def _enqueue_those_sent(self) -> list[int]:
        """Returns the peers that may yet send, before the next collective, what a held receive waits for."""
        undecided = []
        for peer, order in sorted(self._orders.items()):
            is_decided = order.catch_up(self._collectives)
            if peer in self._held and order.unreceived > 0:
                self._enqueue(peer, order.unreceived)
            if peer in self._held and not is_decided:
                undecided.append(peer)
        return undecided

    def _order_receives(self) -> None:
        """Before a collective, enqueues just those held receives whose sends come before it."""
        for order in self._orders.values():
            order.tell_of_collective()
        start = time.monotonic()
        while undecided := self._enqueue_those_sent():
            timeout = self._channels[undecided[0]].comm.timeout
            if time.monotonic() - start > timeout:
                problem = f"rank {undecided[0]} has made neither a send nor this collective in {timeout} s"
                raise RankTimeout(problem, undecided[0])
            time.sleep(_POLL)

    def _watch(self) -> None:
        """Enqueues held receives as their sends come, while the caller does something else."""
        while True:
            time.sleep(_POLL)
            with self._lock:
                try:
                    self._enqueue_those_sent()
                except Error:  # The group has failed or been closed, as the receives' `wait` will say.
                    self._held.clear()
                if not self._held:
                    self._watcher = None
                    return

    def _enqueue(self, peer: int, count: int) -> None:
        """Enqueues the first `count` held transfers with a peer, together."""
        batch = self._held[peer][:count]
        del self._held[peer][:count]
        if not self._held[peer]:
            del self._held[peer]
        channel = self._channels[peer]
        comm = channel.comm
        other = comm.size - 1 - comm.rank
        sends = [(it.region, other) for it in batch if it.is_send]
        receives = [(it.region, other) for it in batch if not it.is_send]
        self._orders[peer].unreceived -= len(receives)
        for _ in sends:
            self._orders[peer].tell_of_send()
        for transfer in batch:
            channel.stream.wait_event(transfer.ready)
        stagings = [it.staging for it in batch]
        end = channel.start(lambda stream: comm.exchange(sends, receives, stream=stream), stagings)
        for transfer in batch:
            transfer.work.enqueued = Enqueued(channel, end)

    def synchronize(self) -> None:
        if self._queued:
            Untraced(self.launch)()
        if None in self._channels:
            self._channels[None].comm.synchronize()


def _region(tensor: Tensor) -> Region:
    size = tensor.element_size()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Region(tensor, tensor.data_ptr(), [(tensor.numel(), size)], dtype, size, on_gpu=True)
