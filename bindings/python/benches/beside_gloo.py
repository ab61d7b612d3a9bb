"""Times Ringfold and Gloo through the same calls of `torch.distributed`, in the same processes.

Cells are microseconds: Ringfold's, then Gloo's. A size is that of a call's largest buffer or list.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable

os.environ.update(RINGFOLD_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
import torch.distributed as dist
from timing import cell, race, row, size_name
from torch.nn.parallel import DistributedDataParallel

Group = dist.ProcessGroup


def collectives(size: int) -> dict[str, Callable[[Group], object]]:
    me = dist.get_rank()
    ranks = dist.get_world_size()
    x = torch.zeros(size // 4)
    y = torch.zeros(size // 4)
    part = torch.zeros(size // 4 // ranks)
    xs = list(x.chunk(ranks))
    ys = list(y.chunk(ranks))
    many = list(x.chunk(16))

    def there_and_back(group: Group) -> None:
        for call in [dist.recv, dist.send] if me % 2 else [dist.send, dist.recv]:
            call(x, me ^ 1, group)

    def ring(group: Group) -> None:
        send = dist.P2POp(dist.isend, x, (me + 1) % ranks, group)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, y, (me - 1) % ranks, group)]):
            work.wait()

    return {
        "all_reduce": lambda group: dist.all_reduce(x, group=group),
        "all_reduce, async": lambda group: dist.all_reduce(x, group=group, async_op=True).wait(),
        "all_reduce_coalesced": lambda group: dist.all_reduce_coalesced(many, group=group),
        "reduce": lambda group: dist.reduce(x, 0, group=group),
        "broadcast": lambda group: dist.broadcast(x, 0, group),
        "all_gather": lambda group: dist.all_gather(ys, part, group),
        "all_gather_into_tensor": lambda group: dist.all_gather_into_tensor(y, part, group),
        "reduce_scatter": lambda group: dist.reduce_scatter(part, xs, group=group),
        "reduce_scatter_tensor": lambda group: dist.reduce_scatter_tensor(part, x, group=group),
        "gather": lambda group: dist.gather(part, None if me else ys, 0, group),
        "scatter": lambda group: dist.scatter(part, None if me else xs, 0, group),
        "all_to_all": lambda group: dist.all_to_all(ys, xs, group),
        "all_to_all_single": lambda group: dist.all_to_all_single(y, x, group=group),
        "send and recv, there and back": there_and_back,
        "batch_isend_irecv": ring,
        "barrier": dist.barrier,
    }


def main(rank: int, store: str, options: argparse.Namespace) -> None:
    dist.init_process_group("ringfold", f"file://{store}", rank=rank, world_size=options.ranks)
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    show = row if rank == 0 else lambda *_: None

    def slowest(seconds: float) -> float:
        dist.all_reduce(value := torch.tensor([seconds], dtype=torch.float64), dist.ReduceOp.MAX)
        return value.item()

    def beside(call: Callable[[Group], object], seconds: float) -> str:
        return cell(*race([functools.partial(call, group) for group in groups], slowest, seconds))

    # Every Trainer and DataLoader has a thread that mostly sleeps.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    if options.table == "sizes":
        for size in [8, 1 << 10, 16 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]:
            show(size_name(size), beside(collectives(size)["all_reduce"], 0.08))
    elif options.table == "collectives":
        columns = {size_name(size): collectives(size) for size in [64, 64 << 10, 8 << 20]}
        show("", *columns)
        for name in collectives(64):
            show(name, *(beside(calls[name], 0.015) for calls in columns.values()))
    elif options.table == "overhead":
        overhead(slowest, show)
    else:
        training(groups, slowest, show)
    dist.destroy_process_group()


class Idle(dist.distributed_c10d.C10DBackend):
    """A backend whose calls do nothing. It shows what PyTorch costs before any backend is reached."""

    supports_coalescing = False

    class Work(dist.Work):
        def wait(self, timeout: object = None) -> bool:
            return True

    def getBackendName(self) -> str:
        return "idle"

    def allreduce(self, *_: object) -> Work:
        return self.Work()

    send = recv = allreduce


def overhead(slowest: Callable[[float], float], show: Callable[..., None]) -> None:
    dist.Backend.register_backend("idle", lambda _, rank, size, __: Idle(rank, size), devices=["cpu"])
    groups = [dist.group.WORLD, dist.new_group(backend="idle")]
    show("", "Ringfold / a backend that does nothing")
    for name in ["all_reduce", "all_reduce, async", "send and recv, there and back", "batch_isend_irecv"]:
        show(name, cell(*race([functools.partial(collectives(8)[name], it) for it in groups], slowest, 0.03)))

    def new_group(backend: str) -> None:
        dist.destroy_process_group(dist.new_group(backend=backend))

    rivals = [functools.partial(new_group, backend) for backend in ["ringfold", "gloo"]]
    show("new_group and destroy, beside Gloo", cell(*race(rivals, slowest, 0.05)))


def training(groups: list[Group], slowest: Callable[[float], float], show: Callable[..., None]) -> None:
    def stepper(width: int, group: Group) -> Callable[[], None]:
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
        model = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)
        batch = torch.randn(1, width)

        def step() -> None:
            optimiser.zero_grad()
            model(batch).sum().backward()
            optimiser.step()

        return step

    for width in [64, 1024]:
        times = race([stepper(width, group) for group in groups], slowest, 0.25)
        show(f"DDP step, 8 layers of {width}", cell(*times))

    # Rank 0 computes while its all-reduce waits for the others, which come late.
    matrix = torch.randn(256, 256)
    used = []
    for group in groups:
        slowest(0)
        if dist.get_rank() > 0:
            time.sleep(1)
        start = time.process_time()
        own = time.thread_time()
        work = dist.all_reduce(torch.zeros(1 << 10), group=group, async_op=True)
        while not work.is_completed():
            matrix @ matrix
        work.wait()
        used.append(time.process_time() - start - (time.thread_time() - own))
    show("CPU time of other threads during 1 s of waiting", cell(*used))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["sizes", "collectives", "overhead", "training"])
    parser.add_argument("--ranks", type=int, default=2, choices=[2, 4, 8])
    parser.add_argument("--tcp", action="store_true", help="keep Ringfold from sharing memory")
    options = parser.parse_args()
    os.environ["RINGFOLD_SHM_DISABLE"] = str(options.tcp)
    warnings.simplefilter("ignore", FutureWarning)
    with tempfile.TemporaryDirectory() as directory:
        start = functools.partial(multiprocessing.get_context("fork").Process, target=main)
        ranks = [start(args=(rank, f"{directory}/store", options)) for rank in range(options.ranks)]
        for step in ["start", "join"]:
            for process in ranks:
                getattr(process, step)()
    sys.exit(any(process.exitcode for process in ranks))
