"""Runs a function as several ranks. They are forked, so that PyTorch is imported only once."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta

import ringfold

TIME_LIMIT = 120


def exit_statuses(size: int, body: Callable[[int], object], seconds: float) -> list[int | None]:
    """Runs `body(rank)` in a process for each rank. One that outlasts `seconds` is killed, and has no status."""
    ranks = [multiprocessing.get_context("fork").Process(target=body, args=(rank,)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + seconds
    for rank in ranks:
        rank.join(max(0, deadline - time.monotonic()))
    ended = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    return ended


def processes(size: int, body: Callable[[int], object], statuses: dict[int, int] | None = None) -> None:
    """Each rank must end with its entry in `statuses`, or else with 0."""
    assert exit_statuses(size, body, TIME_LIMIT) == [(statuses or {}).get(rank, 0) for rank in range(size)]


def communicators(size, body, statuses=None, timeout=60.0, on_gpus=False):
    ids = multiprocessing.get_context("fork").SimpleQueue()

    def main(rank):
        if rank == 0:
            secret = ringfold.unique_id(local=True)
            for _ in range(size):
                ids.put(secret)
        device = rank if on_gpus else None
        with ringfold.Communicator(ids.get(), rank, size, timeout=timeout, device=device) as comm:
            body(comm)

    processes(size, main, statuses)


def groups(size, body, statuses=None, backend="ringfold"):
    """`body(rank, size)` runs inside a default process group."""
    import torch.distributed as dist

    def main(rank):
        place = {"init_method": f"file://{directory}/store", "rank": rank, "world_size": size}
        dist.init_process_group(backend, timeout=timedelta(seconds=60), **place)
        body(rank, size)
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as directory:
        processes(size, main, statuses)
