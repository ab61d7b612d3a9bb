"""The order in which a peer has enqueued its sends and its collectives on the GPU.

With `CUDA_DEVICE_MAX_CONNECTIONS=1` all streams of a process share one hardware queue, and CUDA does not
promise that a kernel runs while an earlier one waits. A receive that is enqueued before a collective then
deadlocks if its send comes after that collective, and one that is held back deadlocks if its send comes
before. So each rank tells its peers what it enqueues, over the host, and a receive is enqueued on the same
side of each collective as its send.
"""

import os

from .._native import Communicator

_SEND = "send"
_COLLECTIVE = "collective"


def has_one_queue() -> bool:
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


class PeerOrder:
    """Both ranks of a pair's communicator make one together. Each says whether it needs the other's news."""

    def __init__(self, comm: Communicator, collectives: int) -> None:
        """`collectives` is how many this rank has enqueued on the group so far."""
        self._comm = comm
        self._peer = comm.size - 1 - comm.rank
        self.listens = comm.size > 1 and has_one_queue()
        self._tells, self._their_collectives = comm.all_gather_object((self.listens, collectives))[self._peer]
        self.unreceived = 0
        """The peer's sends that we know of, less the receives that this rank has enqueued."""

    def tell_of_send(self) -> None:
        if self._tells:
            self._comm.send_object(_SEND, self._peer)

    def tell_of_collective(self) -> None:
        if self._tells:
            self._comm.send_object(_COLLECTIVE, self._peer)

    def catch_up(self, collectives: int) -> bool:
        """Counts the sends that the peer has enqueued before the collective that follows our first `collectives`.

        Returns whether it has enqueued that collective too, so that there will be no more such sends.
        """
        while self.listens and self._their_collectives <= collectives:
            if self._comm.probe(self._peer, timeout=0) is None:
                return False
            if self._comm.receive_object(self._peer)[0] == _SEND:
                self.unreceived += 1
            else:
                self._their_collectives += 1
        return True
