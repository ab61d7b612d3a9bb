"""Arrays on GPUs. It needs a driver with three, such as the stand-in that `scripts/python-test` sets up."""

import contextlib
import time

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


@pytest.mark.parametrize("sends_first", [False, True])
def test_a_pending_receive_and_a_collective_do_not_deadlock_on_one_hardware_queue(sends_first, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    def body(rank, size):
        tensor = imitate_cuda(rank)
        # The message is longer than the slots, so its send waits for the receive.
        x = tensor(sample(rank))
        message = tensor(sample(rank + 5, 3 << 20))
        dist.all_reduce(x)
        (dist.send if rank else dist.recv)(x, 1 - rank)
        if rank == 0:
            work = dist.irecv(message, 1)
            dist.all_reduce(x)
            work.wait()
        else:
            time.sleep(0.2)
            calls = [lambda: dist.all_reduce(x), lambda: dist.send(message, 0)]
            for call in reversed(calls) if sends_first else calls:
                call()
        assert (x.array.read() == 2 * (sample(0) + sample(1))).all()
        assert (message.array.read() == sample(6, 3 << 20)).all()

    groups(2, body)


@pytest.mark.parametrize("batches_are_marked", [True, False])
def test_the_backend_orders_its_work_on_streams(batches_are_marked, monkeypatch):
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
