"""Trains a small model with DDP and with FSDP2 on two ranks, and compares the weights with one process's.

    LD_PRELOAD=LIBRARY python torch_ddp_fsdp.py    # backend="nccl", both ranks on GPU 0
    python torch_ddp_fsdp.py --cpu                 # Gloo: checks this script, and nothing of Ringfold

It exits with 0 only if every comparison holds.
"""

import argparse
import ctypes
import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

RANKS = 2
STEPS = 5
BATCH = 32
TOLERANCE = 1e-5


def new_model(device: torch.device, seed: int = 0) -> nn.Sequential:
    """The widths are odd, so that FSDP's shards are uneven."""
    torch.manual_seed(seed)
    layers = nn.Linear(37, 513), nn.Tanh(), nn.Linear(513, 255), nn.Tanh(), nn.Linear(255, 3)
    return nn.Sequential(*layers).to(device)


def train(model: nn.Module, device: torch.device, rows: slice) -> Tensor:
    """Trains on some rows of each batch, and returns all the weights as one vector."""
    # Plain SGD, because Adam would hide a sum in place of a mean.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        inputs, targets = (
            torch.randn(BATCH, width, generator=generator)[rows].to(device) for width in (37, 3)
        )
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([weight.detach().flatten() for weight in weights]).cpu()


def with_ddp(device: torch.device) -> nn.Module:
    # Ranks start apart, so DDP's broadcast has to bring them together.
    return nn.parallel.DistributedDataParallel(new_model(device, seed=dist.get_rank()))


def with_fsdp2(device: torch.device) -> nn.Module:
    model, mesh = new_model(device), init_device_mesh(device.type, (RANKS,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def run_rank(rank: int, on_cpu: bool, store: str) -> None:
    torch.set_num_threads(1)
    device = torch.device("cpu") if on_cpu else torch.device("cuda", 0)
    backend = "gloo" if on_cpu else "nccl"
    if not on_cpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend,
        init_method=f"file://{store}",
        rank=rank,
        world_size=RANKS,
        timeout=timedelta(seconds=120),
        device_id=None if on_cpu else device,
    )
    expected = train(new_model(device), device, slice(None))
    own_rows = slice(rank, None, RANKS)
    alone = (train(new_model(device), device, own_rows) - expected).abs().max()
    assert alone > 100 * TOLERANCE, "the comparison would pass without any communication"

    for name, wrap in (("DDP", with_ddp), ("FSDP2", with_fsdp2)):
        weights = train(wrap(device), device, own_rows)
        torch.testing.assert_close(weights, expected, rtol=0, atol=TOLERANCE)
        if rank == 0:
            error = (weights - expected).abs().max()
            print(
                f"PyTorch {torch.__version__}, {backend}, {name}: weights within {error:.1e} of one process's"
            )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="use Gloo on the CPU")
    on_cpu = parser.parse_args().cpu
    if not on_cpu and not hasattr(ctypes.CDLL(None), "ringfoldBarrier"):
        sys.exit("Ringfold is not loaded; set LD_PRELOAD to the path of its libnccl.so.2")
    if not on_cpu and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", LOCAL_RANK="0")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, args=(on_cpu, f"{folder}/store"), nprocs=RANKS)


if __name__ == "__main__":
    main()
