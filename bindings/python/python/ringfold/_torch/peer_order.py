"""The order in which a peer has made its sends, its receives and its collectives on the GPU.

With `CUDA_DEVICE_MAX_CONNECTIONS=1` all streams of a process share one hardware queue, and CUDA does not
promise that a kernel runs while an earlier one waits. A send or a receive that is enqueued before a collective
then deadlocks if its other end comes after that collective. So the two ranks of a pair tell each other over
the host what they have called, and both enqueue a transfer after the same collective: the last one that either
of them had made before it called its end.
"""

import collections
import os

from .._errors import Error
from .._native import Communicator

_SEND = "send"
_RECEIVE = "receive"
_COLLECTIVE = "collective"


def has_one_queue() -> bool:
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


class PeerOrder:
    """Both ranks of a pair's communicator make one together. Each says whether it needs the other's news.

    The collectives that count are those of every group that has both ranks.
    """

    def __init__(self, comm: Communicator, collectives: int) -> None:
        """`collectives` is how many this rank has enqueued so far."""
        self._comm = comm
        self._peer = comm.size - 1 - comm.rank
        self._listens = comm.size > 1 and has_one_queue()
        self._tells, their_collectives = comm.all_gather_object((self._listens, collectives))[self._peer]
        self._ours = collections.Counter({_COLLECTIVE: collectives})
        self._theirs = collections.Counter({_COLLECTIVE: their_collectives})

    @property
    def is_needed(self) -> bool:
        """Whether either rank has one hardware queue."""
        return self._listens or self._tells

    def tell_of_transfer(self, is_send: bool) -> int:
        """Returns the transfer's number among this rank's sends, or among its receives."""
        kind = _SEND if is_send else _RECEIVE
        self._tell(kind)
        self._ours[kind] += 1
        return self._ours[kind]

    def tell_of_collective(self) -> None:
        self._tell(_COLLECTIVE)

    def count_collective(self) -> None:
        """Notes that the collective which the peer was told of has been enqueued."""
        self._ours[_COLLECTIVE] += 1

    def may_enqueue(self, is_send: bool, number: int) -> bool:
        """Whether the transfer's other end is known to come before this rank's next collective."""
        return not self._listens or number <= self._theirs[_RECEIVE if is_send else _SEND]

    def read_news(self) -> bool:
        """Counts the transfers that the peer has called before this rank's next collective.

        Returns whether the peer has come to that collective, so that there will be no more such transfers.
        """
        try:
            while self._listens and self._theirs[_COLLECTIVE] <= self._ours[_COLLECTIVE]:
                if self._comm.probe(self._peer, timeout=0) is None:
                    return False
                self._theirs[self._comm.receive_object(self._peer)[0]] += 1
        except Error:  # The peer has gone. A transfer that needs it says so when it is enqueued.
            self._listens = False
        return True

    def _tell(self, kind: str) -> None:
        try:
            if self._tells:
                self._comm.send_object(kind, self._peer)
        except Error:  # As in `read_news`. Another group's collective must not fail for it.
            self._tells = False
