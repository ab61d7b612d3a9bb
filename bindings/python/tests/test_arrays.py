"""`ringfold.Communicator` on host arrays."""

import array
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from ranks import communicators, processes

import ringfold

DTYPES = [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def sample(rank, count, dtype="f"):
    """Small numbers, so that their sums are exact in every type."""
    values = np.random.default_rng([rank, count]).integers(0, 3, (2, count))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def same(actual, expected):
    assert actual.dtype == expected.dtype and actual.tobytes() == expected.tobytes()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream: array.__dlpack__()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("background", [False, True])
def test_every_collective_on_every_type(size, background):
    def body(comm):
        def call(name, *arguments, **keywords):
            pending = getattr(comm, name)(*arguments, **keywords, background=background)
            assert pending.wait() and pending.done() if background else pending is None

        me, root, counts = comm.rank, size - 1, [5, 0, 16][-size:] if size > 1 else [21]
        for dtype in DTYPES:
            every = [sample(rank, 21, dtype) for rank in range(size)]
            ours, total, out = every[me], sum(every[1:], every[0]), np.empty(21, dtype)
            call("all_reduce", ours, out)
            same(out, total)
            call("all_reduce", own := ours.copy())
            same(own, total)
            call("all_reduce_list", several := [ours[:4].copy(), ours[4:].copy()])
            same(np.concatenate(several), total)
            call("reduce", own := ours.copy(), root=root)
            same(own, total if me == root else ours)
            call("broadcast", own := ours.copy(), root=root)
            same(own, every[root])
            for uneven in [None, counts]:
                ends = np.cumsum(uneven or [21 // size] * size)[:-1]
                parts = [np.split(of_rank, ends) for of_rank in every]
                joined = np.concatenate([parts[rank][rank] for rank in range(size)])
                call("reduce_scatter", ours, part := np.empty_like(parts[me][me]), counts=uneven)
                same(part, np.split(total, ends)[me])
                call("scatter", ours if me == root else None, part, root=root, counts=uneven)
                same(part, parts[root][me])
                call("all_gather", parts[me][me], out, counts=uneven)
                same(out, joined)
                call("gather", parts[me][me], own := ours.copy(), root=root, counts=uneven)
                same(own, joined if me == root else ours)
                column, received = np.empty(size * len(part), dtype), uneven and [len(part)] * size
                call("all_to_all", ours, column, sent=uneven, received=received)
                same(column, np.concatenate([of_rank[me] for of_rank in parts]))
            call("exchange", [(ours, (me + 1) % size)], [(out, (me - 1) % size)])
            same(out, every[me - 1])
        call("barrier")

    communicators(size, body)


def test_operators_and_other_kinds_of_array():
    def body(comm):
        a, b = sample(0, 300_000, "i") + 1, sample(1, 300_000, "i") * 3
        expected = {" Max": np.maximum(a, b), "min": np.minimum(a, b), "product": a * b, "xor": a ^ b}
        for op, result in {**expected, "mean": (a + b) // 2, "or": a | b, "and": a & b}.items():
            for wrap in [memoryview, OnlyDLPack, OldDLPack]:
                ours = [a, b][comm.rank].copy()
                comm.all_reduce(wrap(ours.reshape(100, 1, -1)), op=op)
                same(ours, result)
        comm.all_reduce(numbers := array.array("d", [comm.rank, 2.5]))
        comm.broadcast(b"hello", text := bytearray(5))
        comm.all_reduce(scalar := np.array(comm.rank + 1))
        assert (list(numbers), text, scalar) == ([1, 5], b"hello", 3)

    communicators(2, body)


def read_only(dtype="f"):
    values = np.ones(4, dtype)
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (read_only(), "read-only"),
        (read_only(ml_dtypes.bfloat16), "read-only"),
        (OnlyDLPack(read_only()), "read-only"),
        (b"abc", "read-only"),
        (np.lib.stride_tricks.as_strided(np.ones(1), (3,), (0,)), "share memory"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), "masked"),
        (np.ones(2, ">f4"), ">f4 can be moved, but not reduced"),
        (np.ones(2, object), "holds Python objects"),
        (np.zeros(2, "O,M8[s]"), "holds Python objects"),
        (np.ones(2, "M8[s]"), r"datetime64\[s\] can be moved"),
        (np.ones(2, "i4,f4"), "can be moved"),
        (np.ones(2, ml_dtypes.int4), "int4 can be moved"),
        ([1.0, 2.0], "a list is not an array"),
    ],
)
def test_a_bad_array_is_refused_with_the_reason(bad, reason):
    with ringfold.Communicator() as comm:
        with pytest.raises(ringfold.ArgumentError, match=reason):
            comm.all_reduce(bad)
        comm.barrier()


def test_bad_arguments_are_refused_with_the_reason():
    comm, x = ringfold.Communicator(), np.ones(4, "f")
    for reason, call in {
        "not an operator": lambda: comm.all_reduce(x, op="plus"),
        "cannot reduce": lambda: comm.all_reduce(x.astype("F"), op="max"),
        "differ in their types": lambda: comm.all_gather(x, np.ones(4, ">f4")),
        "but the output is f64": lambda: comm.all_reduce(x, np.ones(4)),
        "has 3 elements, but 4": lambda: comm.all_gather(x, x[:3].copy()),
        "no rank 1": lambda: comm.broadcast(x, root=1, background=True).wait(),
        "give both": lambda: comm.all_to_all(x, x.copy(), sent=[4]),
        "-1 is not a rank": lambda: comm.broadcast(x, root=-1),
        "cannot be negative": lambda: comm.split(-1),
        "one of `colour` and `color`": lambda: comm.split(0, color=1),
        "not a number$": lambda: comm.all_reduce(1.0, background=True),
        "128 bytes": lambda: ringfold.Communicator(b"short", 0, 1),
        "give all": lambda: ringfold.Communicator(rank=0),
        "not a number of seconds": lambda: ringfold.Communicator(timeout=-1),
        "closed": lambda: (comm.close(), comm.barrier()),
    }.items():
        with pytest.raises(ValueError, match=reason):
            call()


def test_background_work_keeps_its_array_and_lets_the_caller_go_on():
    def body(comm):
        ours, note = sample(comm.rank, 500_000), np.zeros(1)
        if comm.rank == 1:
            comm.receive(note, 0)
            comm.all_reduce(ours)
            return same(ours, sample(0, 500_000) + sample(1, 500_000))
        pending, alive = comm.all_reduce(ours, background=True), weakref.ref(ours)
        del ours
        gc.collect()
        assert alive() is not None and not pending.done() and not pending.wait(0.01)
        comm.send(note, 1)
        assert pending.wait() and alive() is None

    communicators(2, body)


def test_ranks_can_be_threads_because_the_gil_is_released():
    secret, results = ringfold.unique_id(local=True), [np.full(3, rank + 1.0) for rank in range(3)]

    def body(rank):
        with ringfold.Communicator(secret, rank, 3, timeout=30) as comm:
            comm.all_reduce(results[rank])

    threads = [threading.Thread(target=body, args=(rank,)) for rank in range(3)]
    for step in ["start", "join"]:
        for thread in threads:
            getattr(thread, step)()
    same(np.array(results), np.full((3, 3), 6.0))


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
        first, second = np.array([comm.rank + 1]), np.array([comm.rank + 10])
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


LAYOUTS = {
    "Fortran order": np.asfortranarray,
    "gaps": lambda values: np.repeat(values, 2, axis=-1)[..., ::2],
    "rows with gaps": lambda values: np.repeat(values, 2, axis=0)[::2],
    "reversed": lambda values: values[::-1, :, ::-1].copy()[::-1, :, ::-1],
}


@pytest.mark.parametrize("background", [False, True])
def test_arrays_of_any_layout_are_taken_in_c_order(background):
    def body(comm):
        def call(name, *arguments):
            pending = getattr(comm, name)(*arguments, background=background)
            assert pending.wait() if background else pending is None

        for dtype in ["b", "f", "D", ml_dtypes.bfloat16]:
            every = [sample(rank, 24, dtype).reshape(2, 3, 4) for rank in range(2)]
            for lay in LAYOUTS.values():
                ours = lay(every[comm.rank]) if comm.rank else every[0].copy()
                call("all_gather", ours, out := lay(np.zeros((4, 3, 4), dtype)))
                same(out, np.concatenate(every))
                call(
                    "exchange",
                    [(ours, 1 - comm.rank)],
                    [(out := lay(np.zeros_like(every[0])), 1 - comm.rank)],
                )
                same(out, every[1 - comm.rank])
                call("all_reduce", OnlyDLPack(ours) if dtype == "f" else ours)
                same(ours, every[0] + every[1])

    communicators(2, body)


def test_calls_that_only_move_data_take_any_type():
    def body(comm):
        for dtype in [">f4", "M8[s]", "U3", "i2,f8", "g", ml_dtypes.int4]:
            every = [np.arange(5 * rank, 5 * rank + 2 + rank).astype(dtype) for rank in range(2)]
            comm.all_gather(every[comm.rank], out := np.zeros(5, dtype), counts=[2, 3])
            assert (out == np.concatenate(every)).all()

    communicators(2, body)


def test_numbers_are_reduced_exactly_and_returned():
    def body(comm):
        me = comm.rank
        assert comm.all_reduce(2**70 + me) == 3 * 2**70 + 3
        assert comm.all_reduce([0, 0.5, np.float32(2)][me]) == 2.5
        assert comm.all_reduce(me, op="mean") == 1 and comm.all_reduce(np.bool_(me == 1), op="or")
        assert comm.all_reduce([np.nan, 4.0, 2.0][me], op="min") == 2
        assert comm.reduce(me + 2j, root=1, op="product") == (2j * (1 + 2j) * (2 + 2j) if me == 1 else None)
        assert comm.broadcast(7.5 if me == 2 else None, root=2) == 7.5
        assert comm.all_gather(me * 10) == [0, 10, 20]
        assert comm.gather(np.int8(me)) == (None if me else [0, 1, 2])

    communicators(3, body)


def test_objects():
    def body(comm):
        me, every = comm.rank, [{"rank": "x" * 100_000 * rank} for rank in range(3)]
        assert comm.broadcast_object(every[me], root=2) == every[2]
        assert (comm.broadcast_object() if me else comm.broadcast_object("hello")) == "hello"
        assert comm.all_gather_object(every[me]) == every
        assert comm.gather_object(every[me], root=1) == (every if me == 1 else None)
        assert comm.scatter_object(every if me == 1 else None, root=1) == every[me]
        assert comm.all_to_all_object([(me, to) for to in range(3)]) == [(source, me) for source in range(3)]
        assert comm.all_reduce_object([me]) == [0, 1, 2]
        assert comm.reduce_object(str(me), op=lambda left, right: f"({left}{right})") == (
            None if me else "((01)2)"
        )

    communicators(3, body)


def test_scans_indexed_minima_and_an_all_to_all_that_finds_its_counts():
    def body(comm):
        me, every = comm.rank, [sample(rank, 50, "i") for rank in range(3)]
        comm.scan(every[me], out := np.empty(50, "i"))
        same(out, sum(every[1 : me + 1], every[0]))
        comm.exclusive_scan(every[me], out := np.full(100, -7, "i")[::2], op="max")
        same(out, np.max(every[:me], axis=0) if me else np.full(50, -7, "i"))
        assert (comm.scan(me + 1), comm.exclusive_scan(me + 1)) == [(1, None), (3, 1), (6, 3)][me]

        for dtype in [[("value", "f4"), ("index", "i4")], [("value", "i8"), ("index", "i8")]]:
            best = np.array([(value, me) for value in every[me]], dtype)
            comm.all_reduce(best, op="min")
            assert (best["value"] == np.min(every, 0)).all() and (best["index"] == np.argmin(every, 0)).all()

        counts = [[1, 0, 49], [10, 20, 20], [50, 0, 0]]
        out, received = comm.all_to_all_resizing(every[me], counts[me])
        same(out, np.concatenate([np.split(every[it], np.cumsum(counts[it]))[me] for it in range(3)]))
        assert received == [it[me] for it in counts]

    communicators(3, body)


def test_gathers_make_their_output():
    def body(comm):
        every = [sample(rank, 6, "h").reshape(2, 3) for rank in range(2)]
        ours = np.asfortranarray(every[comm.rank])
        for whole in [comm.all_gather(ours), comm.all_gather(ours, background=True).result()]:
            assert whole.shape == (2, 2, 3)
            same(whole, np.stack(every))
        whole = comm.gather(every[comm.rank][: comm.rank + 1], root=1, counts=[3, 6])
        assert (whole == np.concatenate([every[0][0], *every[1]])).all() if comm.rank else whole is None
        assert comm.split(color=comm.rank).size == 1 and comm.split(color=None) is None

    communicators(2, body)


def test_an_output_may_overlap_the_input():
    def body(comm):
        count = 1 << 20
        every = [np.arange(count + 1) * (rank + 1) for rank in range(2)]
        ours = every[comm.rank].copy()
        comm.all_reduce(ours[:-1], ours[1:])
        same(ours[1:], 3 * np.arange(count))
        ours = every[comm.rank][:-1].copy()
        comm.exchange([(ours, 1 - comm.rank)], [(ours, 1 - comm.rank)])
        same(ours, every[1 - comm.rank][:-1])
        ours = every[comm.rank][:-1].copy()
        comm.all_gather(ours[: count // 2], ours)
        same(ours, np.concatenate([it[: count // 2] for it in every]))

    communicators(2, body)


def test_a_dead_rank_is_named_and_the_others_can_go_on():
    def body(comm):
        pair = comm.split(comm.rank % 2, -comm.rank)
        assert (pair.rank, pair.size) == [(1, 2), (0, 1), (0, 2)][comm.rank]
        comm.barrier()
        if comm.rank == 1:
            time.sleep(0.3)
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


PROGRAM = """
import sys, time, numpy, ringfold
comm = ringfold.Communicator()
values = numpy.arange(3) + comm.rank
time.sleep(comm.rank / 2)  # Rank 0 ends first, and does not close.
comm.broadcast(values)
sys.stdout.write(f"{comm.rank} {values} {'torch' in sys.modules}\\n")
"""


def command(*arguments):
    program = Path(sys.executable).with_name("ringfold")
    return subprocess.run([program, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_command_starts_ranks_that_need_no_pytorch_and_leave_at_exit():
    output = command("run", "-n", "2", "--", sys.executable, "-c", PROGRAM)
    assert sorted(output.splitlines()) == ["0 [0 1 2] False", "1 [0 1 2] False"]


def test_the_command_can_start_itself():
    assert "all_reduce" in command("bench", "-n", "2", "-b", "8", "-e", "8")
