"""A group's calls on CUDA tensors.

A communicator gets its GPU when it joins, and only a tensor tells which GPU that is. So the group's first
collective on CUDA tensors makes a second communicator. Sends and receives cannot wait for the whole
group, so each pair of ranks that uses them makes one more.
"""

import functools
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError, Error, RankTimeout
from .._native import Communicator, GpuCalls, Region, Untraced
from .channel import Channel, Enqueued
from .staging import Staging
from .transfers import Membership, Transfer, Transfers
from .work import FINISHED, Work, typed_future

Join = Callable[[str, list[int], int, timedelta | None], Communicator]
"""Takes a name, the group's ranks that call it, this rank's GPU, and the call's own timeout."""

_WARN_AFTER = 10
"""Seconds."""
_POLL = 1e-3
"""Seconds between polls for the end of work that is waited for with a timeout."""


class GpuWork(Work):
    """Work on a channel's stream.

    As with NCCL, `wait` blocks the current stream, and blocks the thread only if it is given a timeout.
    """

    def __init__(self, outputs: Sequence[Any], gpu: "Gpu", call: Enqueued | Transfer) -> None:
        super().__init__()
        self.outputs = outputs
        self._gpu = gpu
        self._call = call

    def _launched(self) -> Enqueued:
        call = self._call
        if isinstance(call, Enqueued):
            return call
        if call.enqueued is None:
            Untraced(self._gpu.launch)(needed=call)
        if call.enqueued is None:
            for comm in self._gpu.communicators():
                comm.check()
            raise ArgumentError("the call was dropped, because another in its batch failed")
        return call.enqueued

    def wait(self, timeout: timedelta | None = None) -> bool:
        channel, end = self._launched()
        if timeout:  # To PyTorch, a timeout of zero means none.
            deadline = time.monotonic() + timeout.total_seconds()
            while not end.query():
                channel.comm.check()
                if time.monotonic() > deadline:
                    raise Error(f"the wait timed out after {timeout}; the call goes on")
                time.sleep(_POLL)
        torch.cuda.current_stream(channel.device).wait_event(end)
        channel.comm.check()
        return super().wait()

    def is_completed(self) -> bool:
        if isinstance(self._call, Transfer) and self._call.enqueued is None:
            Untraced(self._gpu.launch)()
            if self._gpu.holds_back(self._call):
                return False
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


class Gpu:
    def __init__(self, rank: int, membership: Membership, join: Join, batches_are_marked: bool) -> None:
        """`batches_are_marked` says whether PyTorch tells the backend where a batch of transfers ends."""
        self._rank = rank
        self._membership = membership
        self._members = frozenset(membership.ranks)
        self._join = join
        self._batches_are_marked = batches_are_marked
        self.is_in_batch = False
        self._channels: dict[int | None, Channel] = {}
        """By peer, and the whole group's under `None`."""
        self._queued: list[Transfer] = []
        """Transfers whose batch has not ended."""
        self._transfers = Transfers(membership)
        self._lock = threading.RLock()

    def communicators(self) -> list[Communicator]:
        return [channel.comm for channel in self._channels.values()]

    def _channel(self, peer: int | None, device: Any, own_timeout: timedelta | None = None) -> Channel:
        if peer not in self._channels:
            if peer is None:
                comm = self._join("gpu", list(range(len(self._members))), device.index, own_timeout)
                self._channels[peer] = Channel(comm, device)
            else:
                self._channels[peer] = Channel(self._join_pair(peer, device), device)
                self._transfers.add_peer(peer, self._channels[peer])
        channel = self._channels[peer]
        if device != channel.device:
            raise ArgumentError(f"the tensor is on {device}, but this rank's group uses {channel.device}")
        return channel

    def _join_pair(self, peer: int, device: Any) -> Communicator:
        cause = (
            f"the first send or receive of CUDA tensors between ranks {self._rank} and {peer} blocks until both "
            f"have called it, and rank {peer} has not. If it first needs something else of rank {self._rank}, "
            "such as the result of a collective, make one transfer between the two beforehand"
        )
        warning = threading.Timer(_WARN_AFTER, warnings.warn, [f"ringfold: {cause}"])
        warning.daemon = True
        warning.start()
        try:
            return self._join("gpu pair", sorted({self._rank, peer}), device.index, None)
        except RankTimeout as error:
            raise RankTimeout(f"timed out: {cause}", peer) from error
        finally:
            warning.cancel()

    def collective(self, calls: GpuCalls, staging: Staging, outputs: Sequence[Any], is_async: bool) -> Work:
        with self._lock:
            self.launch()
            family = self._membership.family
            family.before_collective(self._members)
            try:
                return self._enqueue_collective(calls, staging, outputs, is_async)
            finally:
                family.after_collective(self._members)

    def _enqueue_collective(
        self, calls: GpuCalls, staging: Staging, outputs: Sequence[Any], is_async: bool
    ) -> Work:
        channel = self._channel(None, staging.device, calls.timeout)
        current = torch.cuda.current_stream(channel.device)
        if not is_async:
            calls.enqueue(channel.comm, current.cuda_stream)
            staging.copy_back()
            return FINISHED
        channel.stream.wait_stream(current)
        end = channel.start(functools.partial(calls.enqueue, channel.comm), [staging])
        return GpuWork(outputs, self, Enqueued(channel, end))

    def transfer(self, tensor: Tensor, peer: int, is_send: bool) -> Work:
        """Queues a send or a receive until its batch ends."""
        staging = Staging(on_gpu=True)
        region = _region(staging.read(tensor) if is_send else staging.write(tensor))
        ready = torch.cuda.current_stream(staging.device).record_event()
        transfer = Transfer(staging, region, peer, is_send, ready)
        work = GpuWork([tensor], self, transfer)
        work.peer = peer
        with self._lock:
            self._queued.append(transfer)
            if self._batches_are_marked and not self.is_in_batch:
                self.launch()
        return work

    def launch(self, needed: Transfer | None = None) -> None:
        """Ends the batch of queued transfers. Any but the `needed` one may be held back."""
        with self._lock:
            batch = self._queued
            if batch:
                self._queued = []
                # Joining may wait for the whole GPU, so it comes before anything is enqueued.
                for transfer in sorted(batch, key=lambda it: it.peer):
                    self._channel(transfer.peer, transfer.staging.device)
                self._transfers.add_batch(batch)
            if needed is not None:
                self._transfers.enqueue_through(lambda it: it is needed)

    def holds_back(self, transfer: Transfer) -> bool:
        return self._transfers.holds(transfer)

    def synchronize(self) -> None:
        if self._queued:
            Untraced(self.launch)()
        if None in self._channels:
            self._channels[None].comm.synchronize()

    def close(self) -> None:
        """Enqueues the sends that are held back, so that closing the communicators delivers them."""
        self._transfers.close()


def _region(tensor: Tensor) -> Region:
    size = tensor.element_size()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Region(tensor, tensor.data_ptr(), [(tensor.numel(), size)], dtype, size, on_gpu=True)
