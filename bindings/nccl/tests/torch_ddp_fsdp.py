"""Trains a small model on two ranks with DDP, FSDP2 and a pipeline, and compares with one process's weights.

    LD_PRELOAD=LIBRARY python torch_ddp_fsdp.py    # backend="nccl", on one GPU or two
    python torch_ddp_fsdp.py --package [--cpu]     # backend="ringfold", from the Python package
    python torch_ddp_fsdp.py --cpu                 # Gloo: checks this script, and nothing of Ringfold

It exits with 0 only if every comparison holds.
"""

import argparse
import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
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


def batches(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        inputs, targets = (torch.randn(BATCH, width, generator=generator).to(device) for width in (37, 3))
        yield inputs, targets


def new_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """Plain SGD, because Adam would hide a sum in place of a mean."""
    return torch.optim.SGD(model.parameters(), lr=0.05)


def all_weights(model: nn.Module) -> Tensor:
    weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([weight.detach().flatten() for weight in weights]).cpu()


def train(model: nn.Module, device: torch.device, rows: slice) -> Tensor:
    """Trains on some rows of each batch, and returns all the weights as one vector."""
    optimizer = new_optimizer(model)
    for inputs, targets in batches(device):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
    return all_weights(model)


def train_pipeline(device: torch.device) -> Tensor:
    """Rank 0 trains the first layer and rank 1 the others. Returns this rank's weights."""
    is_first = dist.get_rank() == 0
    model = new_model(device)
    layers = model[:2] if is_first else model[2:]
    stage = PipelineStage(layers, dist.get_rank(), RANKS, device)
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    optimizer = new_optimizer(layers)
    for inputs, targets in batches(device):
        optimizer.zero_grad()
        if is_first:
            schedule.step(inputs)
        else:
            schedule.step(target=targets)
        optimizer.step()
    return all_weights(layers)


def with_ddp(device: torch.device) -> nn.Module:
    # Ranks start apart, so DDP's broadcast has to bring them together.
    return nn.parallel.DistributedDataParallel(new_model(device, seed=dist.get_rank()))


def with_fsdp2(device: torch.device) -> nn.Module:
    model = new_model(device)
    mesh = init_device_mesh(device.type, (RANKS,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def run_rank(rank: int, backend: str, on_cpu: bool, store: str) -> None:
    torch.set_num_threads(1)
    device = torch.device("cpu") if on_cpu else torch.device("cuda", rank % torch.cuda.device_count())
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    if backend == "ringfold":
        # An installed package registers itself, but one that is only on PYTHONPATH does not.
        import ringfold

        ringfold.register_torch_backend()
    if not on_cpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend,
        init_method=f"file://{store}",
        rank=rank,
        world_size=RANKS,
        timeout=timedelta(seconds=45),
        device_id=None if on_cpu else device,
    )
    expected = train(new_model(device), device, slice(None))
    own_rows = slice(rank, None, RANKS)
    alone = (train(new_model(device), device, own_rows) - expected).abs().max()
    assert alone > 100 * TOLERANCE, "the comparison would pass without any communication"

    def compare(name: str, weights: Tensor, wanted: Tensor) -> None:
        torch.testing.assert_close(weights, wanted, rtol=0, atol=TOLERANCE)
        if rank == 0:
            error = (weights - wanted).abs().max()
            print(
                f"PyTorch {torch.__version__}, {backend}, {name}: weights within {error:.1e} of one process's"
            )

    compare("DDP", train(with_ddp(device), device, own_rows), expected)
    compare("FSDP2", train(with_fsdp2(device), device, own_rows), expected)
    own = train_pipeline(device)
    compare("pipeline", own, expected[: len(own)] if rank == 0 else expected[-len(own) :])
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="train on the CPU")
    parser.add_argument("--package", action="store_true", help="use the Python package's backend")
    arguments = parser.parse_args()
    on_cpu = arguments.cpu
    backend = "ringfold" if arguments.package else "gloo" if on_cpu else "nccl"
    if backend == "nccl" and not hasattr(ctypes.CDLL(None), "ringfoldBarrier"):
        sys.exit("Ringfold is not loaded; set LD_PRELOAD to the path of its libnccl.so.2")
    if not on_cpu and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, args=(backend, on_cpu, f"{folder}/store"), nprocs=RANKS)


if __name__ == "__main__":
    main()
