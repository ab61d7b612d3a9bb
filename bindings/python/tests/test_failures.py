"""`ringfold.Communicator` when ranks die, differ, fork or get a signal."""

import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest
from ranks import communicators, processes

import ringfold


@pytest.mark.parametrize("blocked_in", ["call", "wait", "split", "join", "queue"])
def test_ctrl_c_interrupts(blocked_in):
    def body(comm):
        if comm.rank == 1:
            with pytest.raises(ringfold.Aborted) as caught:
                while True:
                    comm.check()
                    time.sleep(0.02)
            assert caught.value.rank == 0
            return
        if blocked_in == "queue":
            threading.Thread(target=pytest.raises, args=(ringfold.Aborted, comm.barrier)).start()
            time.sleep(0.2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            {
                "wait": lambda: comm.barrier(background=True).wait(),
                "split": lambda: comm.split(0),
                "join": lambda: ringfold.Communicator(ringfold.unique_id(local=True), 0, 2, timeout=60),
            }.get(blocked_in, comm.barrier)()
        assert time.monotonic() - start < 10
        comm.abort()

    communicators(2, body)


def test_a_signal_handler_runs_after_a_blocked_call_and_may_make_its_own():
    def body(comm):
        first = np.array([comm.rank + 1])
        second = np.array([comm.rank + 10])
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: comm.all_reduce(second))
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            time.sleep(1)
        comm.all_reduce(first)
        if comm.rank == 1:
            comm.all_reduce(second)
        assert (first, second) == (3, 21)

    communicators(2, body)


def test_a_dead_rank_is_named_and_the_others_can_go_on():
    def body(comm):
        pair = comm.split(comm.rank % 2, -comm.rank)
        assert (pair.rank, pair.size) == [(1, 2), (0, 1), (0, 2)][comm.rank]
        comm.barrier()
        if comm.rank == 1:
            time.sleep(1)
            os._exit(9)
        with pytest.raises(ringfold.RankLost, match="rank 1") as caught:
            comm.barrier()
        smaller, survivors = comm.shrink()
        assert (caught.value.rank, survivors) == (1, [0, 2])
        with smaller, pair, smaller.subgroup([1, 0]) as mirrored:
            mirrored.broadcast(ours := np.array([comm.rank]))
        assert ours == 2

    communicators(3, body, {1: 9})


def test_survivors_agree_on_a_step_and_admit_a_replacement():
    ids = multiprocessing.get_context("fork").SimpleQueue()

    def body(process):
        if process == 0:
            secret = ringfold.unique_id(local=True)
            for _ in range(3):
                ids.put(secret)
        else:
            secret = ids.get()
        if process == 3:
            has_died.wait()
            comm = ringfold.Communicator.join_running(secret, timeout=60)
        else:
            comm = ringfold.Communicator(secret, process, 3, timeout=60)
            assert comm.newcomers() == 0
            if process == 1:
                for source in [0, 2]:
                    comm.receive_object(source)
                has_died.set()
                os._exit(9)
            comm.send_object("ready", 1)
            with pytest.raises(ringfold.RankLost):
                comm.barrier()
            assert comm.agree_on_step(7 - process) == 5
            comm = comm.grow()
        with comm:
            assert comm.all_gather(process) == [0, 3, 2]

    has_died = multiprocessing.get_context("fork").Event()
    processes(4, body, {1: 9})


def test_different_calls_are_an_error():
    def body(comm):
        with pytest.raises(ringfold.MismatchError, match="f32"):
            comm.all_reduce(np.ones(4 + comm.rank, "f"))

    communicators(2, body)


def test_a_forked_child_is_refused_and_harms_nothing():
    def body(comm):
        note = np.zeros(1)
        pending = comm.receive(note, 1 - comm.rank, background=True)
        if (child := os.fork()) == 0:
            for call in [comm.barrier, pending.wait]:
                with pytest.raises(ringfold.Error, match="fork"):
                    call()
            comm.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        comm.send(np.ones(1), 1 - comm.rank)
        assert pending.wait() and note == 1

    communicators(2, body)


def test_a_close_that_has_to_abort_work_says_so():
    def body(comm):
        if comm.rank == 0:
            comm.barrier(background=True)
            with pytest.raises(ringfold.Aborted):
                comm.close(timeout=0.2)
        else:
            with pytest.raises(ringfold.Aborted):
                comm.receive(np.zeros(1), 0)

    communicators(2, body)
