"""Time Gloo's all-reduce of float32 in place, as `ringfold bench` times its own.

    ringfold run -n 2 -- python3 benches/gloo.py cuda STORE_FILE BYTES...

STORE_FILE must not exist yet. Each line of output is a size, a colon and the seconds for one call.
"""

from __future__ import annotations

import math
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

BATCH_SECONDS = 0.005
ROUNDS = 3


def seconds_per_call(tensor: torch.Tensor, iterations: int) -> float:
    """Return the mean over the ranks, for back-to-back calls and the final wait."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(iterations):
        dist.all_reduce(tensor)
    if tensor.is_cuda:
        torch.cuda.synchronize()
    total = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(total)
    return float(total) / dist.get_world_size() / iterations


def main() -> None:
    device, store, *sizes = sys.argv[1:]
    rank, ranks = int(os.environ["RINGFOLD_RANK"]), int(os.environ["RINGFOLD_SIZE"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    for size in map(int, sizes):
        positions = (torch.arange(size // 4, device=device, dtype=torch.int32) % 16381).float()
        tensor = positions + rank
        dist.all_reduce(tensor)
        if not torch.equal(tensor, positions * ranks + sum(range(ranks))):
            sys.exit(f"Gloo's sum of {size} bytes is wrong")
        iterations = math.ceil(BATCH_SECONDS / seconds_per_call(tensor, 1))
        seconds = statistics.median(seconds_per_call(tensor, iterations) for _ in range(ROUNDS))
        if rank == 0:
            print(f"{size}: {seconds:e}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
