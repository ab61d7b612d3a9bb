"""`ringfold.Communicator`'s collectives on host arrays, numbers and objects."""

import array
import gc
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from arrays import same, sample
from ranks import communicators

import ringfold

DTYPES = [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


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

        me = comm.rank
        root = size - 1
        counts = [5, 0, 16][-size:] if size > 1 else [21]
        for dtype in DTYPES:
            every = [sample(rank, 21, dtype) for rank in range(size)]
            ours = every[me]
            total = sum(every[1:], every[0])
            out = np.empty(21, dtype)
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
                column = np.empty(size * len(part), dtype)
                received = uneven and [len(part)] * size
                call("all_to_all", ours, column, sent=uneven, received=received)
                same(column, np.concatenate([of_rank[me] for of_rank in parts]))
            call("exchange", [(ours, (me + 1) % size)], [(out, (me - 1) % size)])
            same(out, every[me - 1])
        call("barrier")

    communicators(size, body)


def test_operators_and_other_kinds_of_array():
    def body(comm):
        a = sample(0, 300_000, "i") + 1
        b = sample(1, 300_000, "i") * 3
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
    comm = ringfold.Communicator()
    x = np.ones(4, "f")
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
        ours = sample(comm.rank, 500_000)
        note = np.zeros(1)
        if comm.rank == 1:
            comm.receive(note, 0)
            comm.all_reduce(ours)
            return same(ours, sample(0, 500_000) + sample(1, 500_000))
        pending = comm.all_reduce(ours, background=True)
        alive = weakref.ref(ours)
        del ours
        gc.collect()
        assert alive() is not None and not pending.done() and not pending.wait(0.01)
        comm.send(note, 1)
        assert pending.wait() and alive() is None

    communicators(2, body)


def test_ranks_can_be_threads_because_the_gil_is_released():
    secret = ringfold.unique_id(local=True)
    results = [np.full(3, rank + 1.0) for rank in range(3)]

    def body(rank):
        with ringfold.Communicator(secret, rank, 3, timeout=30) as comm:
            comm.all_reduce(results[rank])

    threads = [threading.Thread(target=body, args=(rank,)) for rank in range(3)]
    for step in ["start", "join"]:
        for thread in threads:
            getattr(thread, step)()
    same(np.array(results), np.full((3, 3), 6.0))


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
        me = comm.rank
        every = [{"rank": "x" * 100_000 * rank} for rank in range(3)]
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
        me = comm.rank
        every = [sample(rank, 50, "i") for rank in range(3)]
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
