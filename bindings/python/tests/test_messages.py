"""`ringfold.Communicator`'s sends and receives of host arrays and objects."""

import time

import numpy as np
import pytest
from arrays import same
from ranks import communicators

import ringfold


def test_messages_match_by_source_and_tag_and_tell_their_length():
    def body(comm):
        if comm.rank > 0:
            comm.send(np.arange(3) + 1j * comm.rank, 0, tag=2**40 + comm.rank)
            comm.send_object({"from": comm.rank}, 0, tag=7)
            return comm.barrier()
        assert comm.receive_object(2, tag=7)[0] == {"from": 2}
        value, status = comm.receive_object(tag=7)
        assert (value, status.source) == ({"from": 1}, 1)
        assert comm.probe(2)[:2] == (2, 2**40 + 2) and comm.probe(tag=7, timeout=0.01) is None
        with pytest.raises(ringfold.ArgumentError):
            comm.receive_message(np.zeros(2, "D"), 2)
        for background in [False, True]:
            status = comm.receive_message(room := np.full(16, 9j)[::2], background=background)
            source, tag, length = status.result() if background else status
            assert (tag, length) == (2**40 + source, 3)
            same(room, np.concatenate([np.arange(3) + 1j * source, np.full(5, 9j)]))
        with pytest.raises(ringfold.ArgumentError, match="pass `None`"):
            comm.receive(room, -1)
        comm.barrier()

    communicators(3, body)


def test_a_strided_array_is_filled_once_its_receive_is_done_or_synchronized():
    with ringfold.Communicator() as comm:
        for is_polled in [False, True]:
            pending = comm.receive(out := np.zeros(10)[::2], 0, background=True)
            comm.send(np.arange(5.0), 0)
            while is_polled and not pending.done():
                time.sleep(0.001)
            if not is_polled:
                comm.synchronize()
            same(out, np.arange(5.0))


def test_receives_can_be_waited_for_together_and_cancelled():
    def body(comm):
        if comm.rank == 1:
            comm.send(np.array([5]), 0, tag=2)
            comm.barrier()
            comm.send(np.array([6]), 0, tag=1)
            return comm.barrier()
        rooms = [np.zeros(1, int) for _ in range(3)]
        calls = [comm.receive(room, 1, tag=tag, background=True) for tag, room in enumerate(rooms)]
        assert ringfold.wait_any(calls) == 2 and calls.pop().wait() and rooms[2] == 5
        assert ringfold.wait_any(calls, timeout=0.01) is None
        comm.barrier()
        assert ringfold.wait_any(calls) == 1
        calls[1].cancel()
        comm.receive(again := np.zeros(1, int), 1, tag=1)
        assert again == 6
        comm.barrier()
        comm.close()
        for call in calls:
            with pytest.raises(ringfold.Cancelled):
                call.wait()

    communicators(2, body)


def test_a_send_to_a_rank_that_has_left_fails_and_its_messages_stay_readable():
    def body(comm):
        if comm.rank == 1:
            comm.send(np.arange(50_000, dtype="i4"), 0, tag=1)
            return comm.send_object({"last": "words"}, 0, tag=2)
        never = comm.receive(np.zeros(1), 1, tag=9, background=True)
        assert ringfold.wait_any([never]) == 0
        with pytest.raises(ringfold.RankLost, match="rank 1 is lost: it left"):
            comm.send(np.zeros(1), 1)
        assert comm.receive_object(tag=2)[0] == {"last": "words"}
        comm.receive(out := np.zeros(50_000, "i4"), 1, tag=1, background=True).wait()
        same(out, np.arange(50_000, dtype="i4"))

    communicators(2, body)


def test_closing_reports_a_message_that_nobody_received():
    def body(comm):
        if comm.rank == 1:
            return comm.send(np.zeros(3), 0, tag=6)
        assert comm.probe().tag == 6
        with pytest.raises(ringfold.Unreceived, match="a message from rank 1 with tag 6"):
            comm.close()

    communicators(2, body)
