"""Time Gloo's all-reduce of float32 in place, as `ringfold bench` times its own.

    ringfold run -n 2 -- python3 bindings/python/benches/gloo.py cuda STORE_FILE BYTES...

STORE_FILE must not exist yet. Each line of output is a size, a colon and the seconds for one call.
"""

from __future__ import annotations

import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from timing import race


def mean_over_ranks(seconds: float) -> float:
    total = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(total)
    return float(total) / dist.get_world_size()


def main() -> None:
    device, store, *sizes = sys.argv[1:]
    rank = int(os.environ["RINGFOLD_RANK"])
    ranks = int(os.environ["RINGFOLD_SIZE"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    for size in map(int, sizes):
        positions = (torch.arange(size // 4, device=device, dtype=torch.int32) % 16381).float()
        tensor = positions + rank
        dist.all_reduce(tensor)
        if not torch.equal(tensor, positions * ranks + sum(range(ranks))):
            sys.exit(f"Gloo's sum of {size} bytes is wrong")
        [seconds] = race([partial(dist.all_reduce, tensor)], mean_over_ranks, 0.005, rounds=3, finish=finish)
        if rank == 0:
            print(f"{size}: {seconds:e}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
