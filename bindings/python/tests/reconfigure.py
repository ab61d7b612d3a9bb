"""Takes torchft's group through three quorums: all ranks, the survivors of a death, and those with a newcomer."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import processes

from ringfold.torchft import ProcessGroupRingfold

QUORUMS = [[0, 1, 2], [2, 1], [3, 1, 2]]


def replica(process: int) -> None:
    group = ProcessGroupRingfold(timedelta(seconds=60))
    for number, quorum in enumerate(QUORUMS):
        if process not in quorum:
            continue
        group.configure(f"127.0.0.1:{store.port}/{number}", str(process), quorum.index(process), len(quorum))
        group.allreduce([out := torch.tensor([10**process])], dist.ReduceOp.SUM).wait()
        assert out == sum(10**member for member in quorum)
        if number == 0:
            if process == 0:
                os._exit(9)
            try:
                group.allreduce([out], dist.ReduceOp.SUM).wait()
            except RuntimeError as error:
                assert "rank 0" in str(error) or "aborted" in str(error)
            else:
                raise AssertionError("an all-reduce succeeded without rank 0")
    group.shutdown()


store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
processes(4, replica, {0: 9})
