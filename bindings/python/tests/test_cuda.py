"""Arrays on GPUs. It needs a driver with three, such as the stand-in that `scripts/python-test` sets up."""

import contextlib
import time
from datetime import timedelta

import driver
import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import communicators, groups

import ringfold
from ringfold._torch import register


def sample(rank, count=600):
    return np.random.default_rng(rank).integers(0, 1000, count).astype("f")


def test_the_array_interface_and_dlpack():
    def body(comm):
        driver.use(comm.device)
        stream = driver.Stream()
        other = driver.Stream()
        ours = sample(comm.rank)
        total = sample(0) + sample(1)
        for wrap, named in [("interface", None), ("interface", stream), ("dlpack", stream.cuda_stream)]:
            x = driver.Array(ours, stream)
            y = driver.Array(np.zeros(1200, "f"), stream)
            comm.all_gather(getattr(x, wrap)(), getattr(y, wrap)(), stream=named)
            comm.all_reduce(getattr(x, wrap)(), stream=named)
            assert (x.read() == total).all() and (y.read() == np.concatenate([sample(0), sample(1)])).all()

        x = driver.Array(ours, stream)
        y = driver.Array(ours, stream)
        comm.all_reduce_list([x.dlpack(), y.dlpack()], stream=other)
        comm.synchronize()
        assert (x.read() == total).all() and (y.read() == total).all()
        comm.all_reduce(ours)
        assert (ours == total).all()

        for reason, call in {
            "read-only": lambda: comm.all_reduce(x.interface(data=(x.address.value, True))),
            "not contiguous": lambda: comm.all_reduce(x.interface(shape=(300,), strides=(8,))),
            "can be moved, but not reduced": lambda: comm.all_reduce(x.interface(typestr=">f4")),
            "does not know": lambda: comm.all_reduce(x.interface(data=(ours.ctypes.data, False))),
            "but `stream` is": lambda: comm.all_reduce(x.interface(), stream=other),
            "two CUDA streams": lambda: comm.all_reduce(x.interface(), y.interface(stream=other.cuda_stream)),
            "neither a CUDA stream": lambda: comm.all_reduce(x.interface(), stream="fast"),
            "in host memory": lambda: comm.all_reduce(x.interface(), ours),
            "is for host arrays": lambda: comm.all_reduce(x.interface(), background=True),
            "has none": lambda: ringfold.Communicator().all_reduce(x.interface()),
            "but this rank uses GPU 2": lambda: ringfold.Communicator(device=2).all_reduce(x.interface()),
        }.items():
            with pytest.raises(ringfold.ArgumentError, match=reason):
                call()

    communicators(2, body, on_gpus=True)


class OnGpu(torch.Tensor):
    """Tells the backend what a CUDA tensor would. PyTorch's own need a real GPU."""

    is_cpu = False
    is_cuda = True
    device = property(lambda _: torch.device("cuda", dist.get_rank()))

    def data_ptr(self):
        return self.array.address.value

    def record_stream(self, stream):
        pass


def imitate_cuda(rank):
    """Gives the backend the driver's streams in place of PyTorch's. Returns a maker of tensors on the GPU."""
    driver.use(rank)
    current = driver.Stream()
    torch.cuda.Stream = driver.Stream
    torch.cuda.current_stream = lambda _: current
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.is_initialized = lambda: True
    torch.cuda.is_current_stream_capturing = lambda: False

    def tensor(values):
        made = torch.from_numpy(values).as_subclass(OnGpu)
        made.array = driver.Array(values, current)
        return made

    return tensor


LONG = 50_000
"""More elements than the slots of `one_queue` hold, so that a send waits for its receive."""


@pytest.fixture
def one_queue(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    monkeypatch.setenv("RINGFOLD_GPU_BUFFER", str(256 << 10))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


def test_transfers_and_collectives_in_any_order_do_not_deadlock_on_one_hardware_queue(one_queue):
    # What ranks 0 and 1 call. Rank 1 sends the message, and rank 0 the reply. Each waits for its work at the end.
    orders = [
        ("irecv world", "world send"),
        ("irecv world", "send world"),
        ("world irecv", "isend world"),
        ("recv world", "isend world"),
        ("world world recv", "isend world world"),
        ("irecv pair", "pair isend"),
        ("pair irecv", "isend pair"),
        ("irecv reply world", "world reply+isend"),
    ]

    def body(rank, size):
        tensor = imitate_cuda(rank)
        named = {"world": None, "pair": dist.new_group([0, 1])}
        (dist.send if rank else dist.recv)(tensor(sample(rank)), 1 - rank)
        for salt, order in enumerate(orders):
            calls = order[rank].split()
            message, reply = (tensor(sample([salt, rank, it], LONG)) for it in range(2))
            terms = [tensor(sample([salt, rank])) for call in calls if call in named]
            unreduced = iter(terms)
            works = []
            time.sleep(0.05 * (rank == salt % 2))
            for call in calls:
                if call in named:
                    dist.all_reduce(next(unreduced), group=named[call])
                elif call == "reply":
                    works.append(dist.isend(reply, 1))
                elif call == "reply+isend":
                    both = [dist.P2POp(dist.irecv, reply, 0), dist.P2POp(dist.isend, message, 0)]
                    works += dist.batch_isend_irecv(both)
                elif call in ("isend", "irecv"):
                    works.append(getattr(dist, call)(message, 1 - rank))
                else:
                    getattr(dist, call)(message, 1 - rank)
            for work in works:
                work.wait()
            total = sample([salt, 0]) + sample([salt, 1])
            assert all((it.array.read() == total).all() for it in terms), order
            assert (message.array.read() == sample([salt, 1, 0], LONG)).all(), order
            assert "reply" not in order[0] or (reply.array.read() == sample([salt, 0, 1], LONG)).all()

    groups(2, body)


def test_a_first_transfer_that_its_peer_never_calls_times_out_and_says_why():
    def body(rank, size):
        tensor = imitate_cuda(rank)
        impatient = dist.new_group([0, 1])
        if rank == 0:
            impatient.set_timeout(timedelta(seconds=0.3))
            with pytest.raises(ringfold.RankTimeout, match="make one transfer between the two beforehand"):
                dist.irecv(tensor(sample(0)), 1, group=impatient).wait()
        dist.barrier()

    groups(2, body)


@pytest.mark.parametrize("how", ["blocking", "async", "first call"])
def test_a_calls_own_timeout_ends_it_on_the_gpu(how):
    def body(rank, size):
        tensor = imitate_cuda(rank)
        group = dist.new_group(timeout=timedelta(hours=1))
        x = tensor(sample(rank))
        if how != "first call":
            dist.all_reduce(x, group=group)
        dist.barrier(group)
        if rank == 0:
            options = dist.AllreduceOptions()
            options.timeout = timedelta(seconds=0.3)
            options.asyncOp = how == "async"
            with pytest.raises(ringfold.RankTimeout):
                work = group.allreduce([x], options)
                work.wait()
                x.array.read()
                dist.barrier(group)
        dist.barrier()

    groups(2, body)


def test_a_calls_own_timeout_may_be_longer_than_the_groups_and_is_not_that_of_other_calls():
    def body(rank, size):
        tensor = imitate_cuda(rank)
        group = dist.new_group()
        x = tensor(sample(0))
        dist.all_reduce(x, group=group)
        dist.barrier(group)
        if rank == 0:
            group.set_timeout(timedelta(seconds=0.2))
        time.sleep(1.5 * rank)
        group.allreduce(x, timeout=timedelta(seconds=60)).wait()
        assert (x.array.read() == 4 * sample(0)).all()
        dist.barrier()
        if rank == 0:
            with pytest.raises(ringfold.RankTimeout, match="rank 1"):
                dist.all_reduce(x, group=group)
                dist.barrier(group, timeout=timedelta(hours=1))
        dist.barrier()

    groups(2, body)


def test_a_wait_with_a_timeout_blocks_the_thread_for_at_most_that_long():
    def body(rank, size):
        tensor = imitate_cuda(rank)
        dist.all_reduce(x := tensor(sample(0)))
        bystanders = dist.new_group()
        if rank == 1:
            dist.barrier(bystanders)
        work = dist.all_reduce(x, async_op=True)
        if rank == 0:
            with pytest.raises(ringfold.Error, match="the call goes on"):
                work.wait(timedelta(seconds=0.1))
            dist.barrier(bystanders)
        assert work.wait(timedelta(seconds=60)) and work.is_completed()
        assert (x.array.read() == 4 * sample(0)).all()

    groups(2, body)


@pytest.mark.parametrize(("batches_are_marked", "queues"), [(True, 8), (False, 8), (True, 1)])
def test_the_backend_orders_its_work_on_streams(batches_are_marked, queues, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", str(queues))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(
        register, "CAN_SUBCLASS_BACKEND", register.CAN_SUBCLASS_BACKEND and batches_are_marked
    )

    def body(rank, size):
        tensor = imitate_cuda(rank)
        # The ring comes first, when no communicator has a GPU yet.
        x = tensor(sample(rank))
        y = tensor(sample(9))
        ring = [(dist.isend, x, (rank + 1) % size), (dist.irecv, y, (rank - 1) % size)]
        if batches_are_marked:
            works = dist.batch_isend_irecv([dist.P2POp(*transfer) for transfer in ring])
        else:
            works = [call(*arguments) for call, *arguments in ring]
        for work in works:
            work.wait()
        assert (y.array.read() == sample((rank - 1) % size)).all()
        if rank != 1:
            dist.send(x, 2) if rank == 0 else dist.recv(y, 0)
            assert (y.array.read() == sample(2 if rank == 0 else 0)).all()

        for async_op in [False, True]:
            x = tensor(sample(rank))
            whole = tensor(sample(9, 600 * size))
            works = [dist.all_gather_into_tensor(whole, x, async_op=async_op)]
            works.append(dist.all_reduce(x, async_op=async_op))
            for work in filter(None, works):
                work.wait()
            assert (x.array.read() == sum(map(sample, range(size)))).all()
            assert (whole.array.read() == np.concatenate([sample(it) for it in range(size)])).all()

        x = tensor(sample(rank))
        parts = [tensor(sample(9)) for _ in range(size)]
        dist.all_gather(parts, x)
        assert all((part.array.read() == sample(at)).all() for at, part in enumerate(parts))
        parts = [tensor(sample(9)) for _ in range(size)]
        dist.gather(x, None if rank else parts)
        dist.scatter(x, None if rank else parts[::-1])
        assert (x.array.read() == sample(size - 1 - rank)).all()

        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(x := tensor(sample(rank)), group=pair)
            assert (x.array.read() == sample(0) + sample(2)).all()
        dist.all_reduce(on_cpu := torch.tensor([rank]))
        assert on_cpu == 3
        dist.barrier()

    groups(3, body)
