"""A group's calls on CUDA tensors.

A communicator gets its GPU when it joins, and only a tensor tells which that is. So the group's first
collective on CUDA tensors makes a second communicator. Sends and receives cannot wait for the whole
group, so each pair of ranks that uses them makes one more.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from .._errors import ArgumentError
from .._native import Communicator, Region
from .call import Call
from .work import FINISHED, Work

Join = Callable[[str, int, int, int], Communicator]
"""Takes a name, this rank, the size and the GPU."""


class Lane:
    """A communicator, and the stream on which its asynchronous calls overlap with compute."""

    def __init__(self, comm: Communicator, device: Any) -> None:
        self.comm, self.device = comm, device
        self.stream = torch.cuda.Stream(device, priority=-1)

    def enqueue(self, call: Call, stream: Any) -> None:
        if call.device != self.device:
            raise ArgumentError(f"the tensor is on {call.device}, but this rank's group uses {self.device}")
        call.run(self.comm, stream=stream.cuda_stream)

    def start(self, call: Call) -> Any:
        """Enqueues `call` behind the current stream's work so far, and returns an event at its end."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        for tensor in call.tensors:
            tensor.record_stream(self.stream)
        self.enqueue(call, self.stream)
        with torch.cuda.stream(self.stream):
            call.copy_back()
        return self.stream.record_event()


class GpuWork(Work):
    """Work on a lane's stream. As with NCCL, `wait` blocks the current stream and not the thread."""

    source = -1

    def __init__(self, outputs: Sequence[Any], launch: Callable[[], None]) -> None:
        super().__init__()
        self.outputs, self._launch = outputs, launch
        self.end: tuple[Lane, Any] | None = None
        """Its lane and the event at its end, once it is enqueued."""

    def _enqueued(self) -> tuple[Lane, Any]:
        if self.end is None:
            self._launch()
        if self.end is None:
            raise ArgumentError("the call was dropped, because another in its batch failed")
        return self.end

    def wait(self, timeout: timedelta | None = None) -> bool:
        lane, event = self._enqueued()
        torch.cuda.current_stream(lane.device).wait_event(event)
        lane.comm.check()
        return True

    def is_completed(self) -> bool:
        return bool(self._enqueued()[1].query())

    def _source_rank(self) -> int:
        return self.source

    def get_future(self) -> Any:
        lane, _ = self._enqueued()
        future = torch.futures.Future(devices=[lane.device])
        with torch.cuda.stream(lane.stream):  # The future records an event on the current stream.
            future.set_result(self.result())
        return future


class Transfer(NamedTuple):
    call: Call
    region: Region
    peer: int
    is_send: bool
    work: GpuWork
    stream: Any
    """The one that was current when it was queued."""


class Gpu:
    def __init__(self, rank: int, size: int, join: Join) -> None:
        self._rank, self._size, self._join = rank, size, join
        self._lanes: dict[int | None, Lane] = {}
        """By peer, and the whole group's under `None`."""
        self._queued: list[Transfer] = []

    def communicators(self) -> list[Communicator]:
        return [lane.comm for lane in self._lanes.values()]

    def _lane(self, peer: int | None, device: Any) -> Lane:
        if peer not in self._lanes:
            ranks = range(self._size) if peer is None else sorted({self._rank, peer})
            name = "gpu" if peer is None else f"gpu {ranks}"
            comm = self._join(name, ranks.index(self._rank), len(ranks), device.index)
            self._lanes[peer] = Lane(comm, device)
        return self._lanes[peer]

    def collective(self, call: Call, outputs: Sequence[Any], is_async: bool) -> Work:
        self.launch()
        lane = self._lane(None, call.device)
        if not is_async:
            lane.enqueue(call, torch.cuda.current_stream(lane.device))
            call.copy_back()
            return FINISHED
        work = GpuWork(outputs, self.launch)
        work.end = lane, lane.start(call)
        return work

    def queue(self, call: Call, region: Region, peer: int, is_send: bool, outputs: Sequence[Any]) -> GpuWork:
        """Keeps a send or receive until `launch`, which waiting for it implies."""
        if not 0 <= peer < self._size:
            raise ArgumentError(f"there is no rank {peer} among {self._size} ranks")
        work = GpuWork(outputs, self.launch)
        self._queued.append(
            Transfer(call, region, peer, is_send, work, torch.cuda.current_stream(call.device))
        )
        return work

    def launch(self) -> None:
        """Enqueues the queued transfers, those with one peer together.

        All ranks take their peers in rising order, so no cycle of them can wait for each other.
        """
        queued, self._queued = self._queued, []
        batches = [[it for it in queued if it.peer == peer] for peer in sorted({it.peer for it in queued})]
        # Joining may wait for the whole GPU, so it comes before anything is enqueued.
        lanes = [self._lane(batch[0].peer, batch[0].call.device) for batch in batches]
        for lane, batch in zip(lanes, batches, strict=True):
            call, other = batch[0].call, lane.comm.size - 1 - lane.comm.rank
            for transfer in batch[1:]:
                call.tensors += transfer.call.tensors
                call.copies += transfer.call.copies
            sends = [(it.region, other) for it in batch if it.is_send]
            call.add(Communicator.exchange, sends, [(it.region, other) for it in batch if not it.is_send])
            for transfer in batch:
                lane.stream.wait_stream(transfer.stream)
            end = lane, lane.start(call)
            for transfer in batch:
                transfer.work.end = end

    def synchronize(self) -> None:
        self.launch()
        if None in self._lanes:
            self._lanes[None].comm.synchronize()
