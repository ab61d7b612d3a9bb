"""Times `dist.all_reduce` on Ringfold beside DeepSpeed's shared-memory all-reduce, in the same two processes.

Cells are microseconds: Ringfold's, then DeepSpeed's. Start it with `ringfold run -n 2`.
"""

import os

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", LOCAL_SIZE=os.environ["WORLD_SIZE"])

import deepspeed
import torch
import torch.distributed as dist
from timing import cell, race, row, size_name

dist.init_process_group("ringfold")
deepspeed.init_distributed("ringfold")
show = row if dist.get_rank() == 0 else lambda *_: None


def slowest(seconds: float) -> float:
    dist.all_reduce(value := torch.tensor([seconds], dtype=torch.float64), dist.ReduceOp.MAX)
    return value.item()


# The operator itself, which is DeepSpeed's quickest form. It exists only if its extension was built.
shared_memory_all_reduce = torch.ops.deepspeed.inference_all_reduce_
shared_memory_all_reduce(check := torch.tensor([dist.get_rank() + 1.0]))
assert check == 3

show("", "float32", "bfloat16")
for size in [2 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 16 << 20]:
    cells = []
    for dtype in [torch.float32, torch.bfloat16]:
        x = torch.zeros(size // dtype.itemsize, dtype=dtype)
        rivals = [lambda x=x: dist.all_reduce(x), lambda x=x: shared_memory_all_reduce(x)]
        cells.append(cell(*race(rivals, slowest, 0.015)))
    show(size_name(size), *cells)
dist.destroy_process_group()
