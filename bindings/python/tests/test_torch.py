"""The backend of `torch.distributed`, on the CPU."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.fsdp  # Imported here once, and not by each rank.
from ranks import groups, processes
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import ringfold

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

NAMES = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES = [getattr(torch, name) for name in f"{NAMES} complex64 complex128".split()]
DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2]


def sample(seed, *shape, dtype=torch.float32):
    """Small numbers, so that their sums are exact in every type."""
    values = torch.randint(3, (2, *shape), generator=torch.Generator().manual_seed(seed)).double()
    return (torch.complex(*values) if dtype.is_complex else values[0]).to(dtype)


def total(tensors):
    wide = torch.complex128 if tensors[0].is_complex() else torch.float64
    return sum(tensor.to(wide) for tensor in tensors).to(tensors[0].dtype)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def strided(tensor):
    """The same values, transposed in memory and with gaps."""
    room = torch.zeros(*reversed(tensor.shape), 2, dtype=tensor.dtype)
    return room[..., 1].permute(*reversed(range(tensor.dim()))).copy_(tensor)


def every_collective(me, size, dtype, lay, async_op):
    def call(function, *arguments, **keywords):
        work = function(*arguments, **keywords, async_op=async_op)
        work.wait() if async_op else None

    def blank(like):
        return [blank(it) for it in like] if isinstance(like, list) else lay(torch.ones_like(like))

    every = [sample(rank, 2 * size, 3, dtype=dtype) for rank in range(size)]
    root = size - 1
    ours = every[me]
    whole = total(every)
    call(dist.all_reduce, out := lay(ours))
    same(out, whole)
    call(dist.all_reduce_coalesced, out := [lay(ours), lay(ours[1:])])
    same(out, [whole, whole[1:]])
    call(dist.reduce, out := lay(ours), root)
    same(out, whole if me == root else ours)
    call(dist.broadcast, out := lay(ours), root)
    same(out, every[root])
    call(dist.all_gather_into_tensor, out := blank(torch.cat(every)), lay(ours))
    same(out, torch.cat(every))
    call(dist.reduce_scatter_tensor, out := blank(ours[:2]), lay(ours))
    same(out, whole.chunk(size)[me])
    out = blank(every)
    call(dist.gather, lay(ours), out if me == root else None, root)
    same(out, every if me == root else blank(every))
    call(dist.scatter, out := blank(ours), [lay(it) for it in every] if me == root else None, root)
    same(out, ours)
    expected = [[it, it[1:]] for it in every]
    call(dist.all_gather_coalesced, out := blank(expected), [lay(ours), lay(ours[1:])])
    same(out, expected)

    for rows in [[2] * size, [0] * (size - 1) + [2 * size], [1] * (size - 1) + [size + 1]]:
        parts = [list(it.split(rows)) for it in every]
        diagonal = [parts[rank][rank] for rank in range(size)]
        column = [it[me] for it in parts]
        call(dist.all_gather, out := blank(diagonal), lay(diagonal[me]))
        same(out, diagonal)
        call(dist.reduce_scatter, out := blank(diagonal[me]), [lay(it) for it in parts[me]])
        same(out, total(column))
        call(dist.all_to_all, out := blank(column), [lay(it) for it in parts[me]])
        same(out, column)
        sent = None if rows == [2] * size else rows
        call(dist.all_to_all_single, out := blank(torch.cat(column)), lay(ours), None, sent)
        same(out, torch.cat(column))
    if size > 1:
        send = dist.P2POp(dist.isend, lay(ours), (me + 1) % size)
        out = blank(ours)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, out, (me - 1) % size)]):
            work.wait()
        same(out, every[me - 1])
    call(dist.barrier)


@pytest.mark.parametrize(("size", "async_op"), [(1, False), (3, False), (3, True)])
def test_every_collective_on_every_type_and_layout(size, async_op):
    def body(rank, size):
        for dtype in DTYPES:
            # In the last round the ranks' layouts differ.
            for lay in [torch.clone, strided, [torch.clone, strided][rank % 2]]:
                every_collective(rank, size, dtype, lay, async_op)

    groups(size, body)


def test_a_barrier_delivers_async_results_into_strided_tensors():
    def body(rank, size):
        for async_op in [False, True]:
            dist.all_reduce(out := strided(sample(rank, 4, 3)), async_op=True)
            work = dist.barrier(async_op=async_op)
            work.wait() if async_op else None
            same(out, sample(0, 4, 3) + sample(1, 4, 3))

    groups(2, body)


def test_a_blocking_collective_lets_another_thread_send():
    def body(rank, size):
        if rank == 0:
            sender = threading.Timer(0.2, dist.send, [sample(7, 5), 1])
            sender.start()
            dist.all_reduce(torch.ones(1))
            sender.join()
        else:
            dist.recv(out := torch.empty(5), 0)
            dist.all_reduce(torch.ones(1))
            same(out, sample(7, 5))

    groups(2, body)


def test_operators_objects_and_odd_tensors():
    def body(rank, size):
        op = dist.ReduceOp
        a = sample(0, 99).long() + 1
        b = sample(1, 99).long() * 5
        results = {op.MIN: a.minimum(b), op.MAX: a.maximum(b), op.PRODUCT: a * b, op.AVG: (a + b) // 2}
        for operator, result in {**results, op.BAND: a & b, op.BOR: a | b, op.BXOR: a ^ b}.items():
            dist.all_reduce(out := [a, b][rank].clone(), operator)
            same(out, result)
        dist.all_reduce(out := [a, b][rank].float(), dist._make_nccl_premul_sum(0.5 + rank))
        same(out, 0.5 * a + 1.5 * b)

        dist.all_gather_object(objects := [None, None], {"rank": "x" * rank})
        dist.broadcast_object_list(listed := [rank, [rank]], 1)
        dist.scatter_object_list(part := [None], ["a", "bb"], 0)
        assert (objects, listed, part) == ([{"rank": ""}, {"rank": "x"}], [1, [1]], [["a", "bb"][rank]])

        dist.all_reduce(out := [a, b][rank].float().to_sparse())
        same(out.to_dense(), (a + b).float())
        negated = torch.tensor([1 + 2j]).conj().imag if rank else torch.tensor([5.0])
        dist.all_gather_into_tensor(out := torch.empty(2), negated)
        same(out, torch.tensor([5.0, -2.0]))
        dist.all_reduce(out := torch.nn.Parameter(torch.ones(3, 2).t()))
        same(out, torch.full((2, 3), 2.0))
        with torch.inference_mode():
            work = dist.all_reduce(out := torch.ones(3, 2).t(), async_op=True)
        same(work.get_future().wait(), [torch.full((2, 3), 2.0)])

        # An output may be one of the inputs.
        dist.all_to_all_single(out := torch.arange(4) + 10 * rank, out)
        same(out, torch.tensor([0, 1, 10, 11]) + 2 * rank)
        parts = list((torch.arange(4) + 10 * rank).chunk(2))
        dist.reduce_scatter(parts[1], parts)
        same(parts[1], torch.tensor([10, 12]) + 4 * rank)
        parts = [torch.tensor([rank + 5]), torch.tensor([0])]
        dist.all_gather(parts, parts[0])
        same(parts, [torch.tensor([5]), torch.tensor([6])])

        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            for tensor in (out := [a.clone(), b.clone()]):
                dist.all_reduce(tensor)
        manager.wait()
        same(out, [2 * a, 2 * b])

        for reason, call in {
            "expanded": lambda: dist.all_reduce(torch.ones(1).expand(3)),
            "has 1 tensors, but there are 2 ranks": lambda: dist.all_gather([a], a),
            "does not split": lambda: dist.all_to_all_single(a.clone(), a, [1, 1], [1, 1]),
            "fnuz can be moved, but not reduced": lambda: dist.all_reduce(a.to(torch.float8_e4m3fnuz)),
            "cannot reduce f32": lambda: dist.all_reduce(a.float(), op.BXOR),
        }.items():
            with pytest.raises(ringfold.ArgumentError, match=reason):
                call()
        dist.barrier()

    groups(2, body)


def test_subgroups_meshes_and_functional_collectives():
    def body(rank, size):
        group = dist.new_group([3, 1])
        if rank % 2:
            dist.all_reduce(out := torch.tensor([rank]), group=group)
            assert out == 4 and dist.get_backend(group) == "ringfold"
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        row = functional.all_gather_tensor(torch.tensor([rank]), 0, mesh["inner"])
        dist.all_reduce(row)  # A tensor that has no memory of its own.
        same(row + 0, torch.tensor([4, 8]))
        same(functional.all_reduce(torch.tensor([rank]), "sum", mesh["outer"]) + 0, 2 + 2 * out_of(rank))
        matrix = sample(0, 6, 5)
        sharded = distribute_tensor(matrix, mesh, [Shard(0), Shard(1)])
        same(sharded.redistribute(mesh, [Shard(1), Shard(0)]).full_tensor(), matrix)

    def out_of(rank):
        return torch.tensor([rank % 2])

    groups(4, body)


def test_async_work_goes_on_unattended_and_waiting_takes_no_core():
    def body(rank, size):
        ours = sample(rank, 1 << 20)
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
            time.sleep(1)
            dist.all_reduce(ours)
            dist.send(torch.zeros(1), 0)
            time.sleep(1)
            return dist.barrier()
        work = dist.all_reduce(ours, async_op=True)
        future = work.get_future()
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=10))
        dist.send(torch.zeros(1), 1)
        start = time.process_time()
        dist.recv(torch.zeros(1), 1)  # It comes only once the all-reduce has ended there.
        dist.barrier()
        assert time.process_time() - start < 0.2
        same(future.wait(), [sample(0, 1 << 20) + sample(1, 1 << 20)])

    groups(2, body)


def test_a_blocking_collective_starts_no_thread():
    def body(rank, size):
        before = len(os.listdir("/proc/self/task"))
        every = [torch.ones(2), torch.ones(2)]
        dist.all_reduce(every[0])
        dist.all_gather(every, every[rank])
        dist.barrier()
        assert len(os.listdir("/proc/self/task")) <= before

    groups(2, body)


def test_one_thread_may_receive_while_another_sends():
    def body(rank, size):
        receiver = threading.Thread(target=dist.recv, args=(out := torch.zeros(1 << 20), 1 - rank))
        receiver.start()
        time.sleep(0.1)
        dist.send(sample(rank, 1 << 20), 1 - rank)
        receiver.join()
        same(out, sample(1 - rank, 1 << 20))

    groups(2, body)


def test_receives_match_by_tag_and_source_and_may_have_room_to_spare():
    def body(rank, size):
        if rank > 0:
            for tag in [65538, 131073]:
                dist.send(sample(rank + tag, 3), 0, tag=tag)
            return dist.barrier()
        stop = dist.irecv(torch.zeros(1), 1, tag=99)  # Nobody sends it, and destroying the group cancels it.
        for tag in [131073, 65538]:
            sources = set()
            for lay in [torch.clone, strided]:
                sources.add(source := dist.recv(room := lay(torch.full((2, 4), 9.0)), tag=tag))
                same(room.flatten(), torch.cat([sample(source + tag, 3), torch.full((5,), 9.0)]))
            assert sources == {1, 2}
        assert not stop.is_completed()
        dist.barrier()

    groups(3, body)


def test_destroying_a_group_warns_of_a_message_that_nobody_received():
    def body(rank, size):
        group = dist.new_group()
        if rank == 1:
            dist.send(sample(1, 3), 0, group, tag=6)
            return dist.send(sample(1, 3), 0, group, tag=7)
        dist.recv(torch.zeros(3), 1, group, tag=7)
        with pytest.warns(RuntimeWarning, match="a message from rank 1 with tag 6"):
            dist.destroy_process_group(group)

    groups(2, body)


def test_a_batch_may_send_from_and_receive_into_one_tensor():
    def body(rank, size):
        out = sample(rank, 1 << 20)
        for work in dist.batch_isend_irecv(
            [dist.P2POp(it, out, 1 - rank) for it in [dist.isend, dist.irecv]]
        ):
            work.wait()
        same(out, sample(1 - rank, 1 << 20))

    groups(2, body)


def test_the_timeout_of_a_group_names_the_late_rank():
    def body(rank, size):
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank == 0:
            with pytest.raises(ringfold.RankTimeout, match="rank 1"):
                dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()

    groups(2, body)


def test_a_monitored_barrier_names_the_late_rank_to_all():
    def body(rank, size):
        group = dist.new_group()
        group.monitored_barrier(timedelta(seconds=30))
        if rank != 1:
            with pytest.raises(ringfold.RankTimeout, match="Rank 1 failed"):
                group.monitored_barrier(timedelta(seconds=30 if rank else 2))
        dist.barrier()

    groups(3, body)


def test_a_peer_that_dies_during_backward_is_an_exception_that_names_it():
    def body(rank, size):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        dist.barrier()
        if rank == 1:
            loss.register_hook(lambda _: (time.sleep(0.3), os._exit(9)))
        with pytest.raises(RuntimeError, match="rank 1 is lost"):
            loss.backward()

    groups(2, body, {1: 9})


def test_callbacks_may_chain_collectives_and_loaders_may_fork():
    def body(rank, size):
        model = DistributedDataParallel(torch.nn.Linear(32, 32))
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, 1, 2), powerSGD_hook.powerSGD_hook)
        loader = torch.utils.data.DataLoader(
            sample(rank, 8, 32), 2, num_workers=1, multiprocessing_context="fork"
        )
        for batch in [batch for _ in range(2) for batch in loader]:
            model(batch).sum().backward()
        dist.all_gather(gradients := [torch.empty(32, 32) for _ in range(2)], model.module.weight.grad)
        assert gradients[0].any()
        same(*gradients)

    groups(2, body)


def test_a_store_can_serve_one_group_after_another(tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        for turn in range(3):
            time.sleep(0.1 * (rank == turn % 2))
            dist.init_process_group("ringfold", store=store, rank=rank, world_size=2)
            dist.all_reduce(out := torch.tensor([turn]))
            assert out == 2 * turn
            dist.destroy_process_group()

    processes(2, body)
