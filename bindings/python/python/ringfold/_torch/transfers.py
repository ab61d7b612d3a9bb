"""Enqueues a group's sends and receives of CUDA tensors.

They are enqueued at once, unless the streams share one hardware queue (see `peer_order`). Then a transfer is
held back until the peer has called its other end, or until the caller waits for it.

A send never falls behind a later call that could need it, as a collective of other ranks or a transfer of
another group could. It falls only behind a collective that its receiver makes before the receive.
"""

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._errors import Error, RankTimeout
from .._native import Region
from .channel import Channel, Enqueued
from .peer_order import PeerOrder
from .staging import Staging

_POLL = 100e-6
"""Seconds between polls for the other ends of transfers that are held back."""


@dataclass(eq=False)
class Transfer:
    staging: Staging
    region: Region
    peer: int
    is_send: bool
    ready: Any
    """An event behind the work that came before it on the caller's stream."""
    number: int = 0
    """What `PeerOrder.tell_of_transfer` gave it."""
    enqueued: Enqueued | None = None


class Family:
    """A group that joined through the store, and all groups made from it. They use the first one's ranks here."""

    def __init__(self) -> None:
        self._collectives: collections.Counter[frozenset[int]] = collections.Counter()
        """How many this rank has enqueued, by their ranks."""
        self.ordered: weakref.WeakSet[Transfers] = weakref.WeakSet()
        """The transfers of the groups in which some pair has one hardware queue."""

    def collectives_with(self, rank: int) -> int:
        return sum(count for ranks, count in list(self._collectives.items()) if rank in ranks)

    def before_collective(self, ranks: frozenset[int]) -> None:
        """Enqueues the transfers that must come before a collective of `ranks`."""
        if self.ordered:
            # All peers are told before any is awaited, since they may be waiting for this rank too.
            for transfers in list(self.ordered):
                transfers.tell_of_collective(ranks)
            for transfers in list(self.ordered):
                transfers.await_peers(ranks)

    def after_collective(self, ranks: frozenset[int]) -> None:
        self._collectives[ranks] += 1
        if self.ordered:
            for transfers in list(self.ordered):
                transfers.count_collective(ranks)


class Membership(NamedTuple):
    """A group's family, and the rank there of each of its own ranks."""

    family: Family
    ranks: Sequence[int]

    def of_subgroup(self, ranks: Sequence[int]) -> "Membership":
        return Membership(self.family, [self.ranks[rank] for rank in ranks])


class Transfers:
    def __init__(self, membership: Membership) -> None:
        self._family, self._ranks = membership
        self._channels: dict[int, Channel] = {}
        self._orders: dict[int, PeerOrder] = {}
        self._held: list[list[Transfer]] = []
        """Batches, oldest first. Receives join the next batch that has a send, so only the last can have none."""
        self._lock = threading.RLock()
        self._poller: threading.Thread | None = None

    def add_peer(self, peer: int, channel: Channel) -> None:
        order = PeerOrder(channel.comm, self._family.collectives_with(self._ranks[peer]))
        with self._lock:
            self._channels[peer] = channel
            self._orders[peer] = order
        if order.is_needed:
            self._family.ordered.add(self)

    def add_batch(self, batch: list[Transfer]) -> None:
        for other in list(self._family.ordered):
            if other is not self:
                other.enqueue_through(lambda it: it.is_send)
        with self._lock:
            for transfer in batch:
                transfer.number = self._orders[transfer.peer].tell_of_transfer(transfer.is_send)
            if self._held and not any(it.is_send for it in self._held[-1]):
                self._held[-1].extend(batch)
            else:
                self._held.append(batch)
            if torch.cuda.is_current_stream_capturing():
                self.enqueue_through(lambda _: True)
            self._enqueue_matched()
            if self._held and self._poller is None:
                self._poller = threading.Thread(target=self._poll, name="ringfold-transfers", daemon=True)
                self._poller.start()

    def holds(self, transfer: Transfer) -> bool:
        with self._lock:
            return any(transfer in batch for batch in self._held)

    def enqueue_through(self, is_due: Callable[[Transfer], bool]) -> None:
        """Enqueues the held transfers that are due, and those that they must not overtake.

        All ranks take a batch's peers in rising order, so no cycle of ranks can wait for each other.
        """
        with self._lock:
            while any(is_due(it) for batch in self._held for it in batch):
                batch = self._held.pop(0)
                if not any(it.is_send for it in batch):
                    # Receives from different peers need not wait for each other.
                    last_due = {it.peer: it.number for it in batch if is_due(it)}
                    if later := [it for it in batch if it.number > last_due.get(it.peer, 0)]:
                        self._held.append(later)
                    batch = [it for it in batch if it.number <= last_due.get(it.peer, 0)]
                for peer in sorted({it.peer for it in batch}):
                    _enqueue(self._channels[peer], [it for it in batch if it.peer == peer])

    def tell_of_collective(self, ranks: frozenset[int]) -> None:
        with self._lock:
            for order in self._orders_among(ranks):
                order.tell_of_collective()
                order.read_news()  # Or else the peer's news would pile up while nothing is held.
            self.enqueue_through(lambda it: it.is_send and self._ranks[it.peer] not in ranks)

    def await_peers(self, ranks: frozenset[int]) -> None:
        """Waits until each held transfer with one of `ranks` is known to come before their collective or after it."""
        start = time.monotonic()
        while awaited := [peer for peer in self._enqueue_matched() if self._ranks[peer] in ranks]:
            timeout = self._channels[awaited[0]].comm.timeout
            if time.monotonic() - start > timeout:
                late = self._ranks[awaited[0]]
                problem = (
                    f"rank {late} has called neither its end of a transfer nor this collective in {timeout} s"
                )
                raise RankTimeout(problem, late)
            time.sleep(_POLL)

    def count_collective(self, ranks: frozenset[int]) -> None:
        with self._lock:
            for order in self._orders_among(ranks):
                order.count_collective()

    def close(self) -> None:
        self._family.ordered.discard(self)
        with self._lock, contextlib.suppress(Error):  # Closing the failed communicator reports it.
            self.enqueue_through(lambda it: it.is_send)
            self._held.clear()

    def _orders_among(self, ranks: frozenset[int]) -> list[PeerOrder]:
        return [order for peer, order in self._orders.items() if self._ranks[peer] in ranks]

    def _held_peers(self) -> set[int]:
        return {it.peer for batch in self._held for it in batch}

    def _enqueue_matched(self) -> list[int]:
        """Enqueues the transfers whose other ends the peers have called.

        Returns the peers that may yet call the other end of a held transfer before their next collective.
        """
        with self._lock:
            undecided = {peer for peer in self._held_peers() if not self._orders[peer].read_news()}
            self.enqueue_through(lambda it: self._orders[it.peer].may_enqueue(it.is_send, it.number))
            return sorted(undecided & self._held_peers())

    def _poll(self) -> None:
        """Enqueues held transfers as their other ends come, while the caller does something else."""
        while True:
            time.sleep(_POLL)
            with self._lock:
                try:
                    self._enqueue_matched()
                except Error:  # The group has failed or been closed, as the transfers' `wait` will say.
                    self._held.clear()
                if not self._held:
                    self._poller = None
                    return


def _enqueue(channel: Channel, batch: list[Transfer]) -> None:
    """Enqueues transfers with one peer, together."""
    comm = channel.comm
    other = comm.size - 1 - comm.rank
    sends = [(it.region, other) for it in batch if it.is_send]
    receives = [(it.region, other) for it in batch if not it.is_send]
    for transfer in batch:
        channel.stream.wait_event(transfer.ready)
    stagings = [it.staging for it in batch]
    end = channel.start(lambda stream: comm.exchange(sends, receives, stream=stream), stagings)
    for transfer in batch:
        transfer.enqueued = Enqueued(channel, end)
