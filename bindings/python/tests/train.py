"""Trains with DDP and FSDP2, on Ringfold and on Gloo, and compares the weights. Start it with torchrun.

The arguments are the models: resnet18, gpt2. Nothing here imports Ringfold, which registers itself.
"""

import sys

import torch
import torch.distributed as dist
from models import GPT2, ResNet18
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS = 3


def weights(model: torch.nn.Module) -> torch.Tensor:
    whole = (it.full_tensor() if hasattr(it, "full_tensor") else it for it in model.parameters())
    return torch.cat([it.detach().flatten() for it in whole])


def train(name: str, method: str, group: dist.ProcessGroup) -> tuple[torch.Tensor, float]:
    """The final weights, and the farthest that one has moved."""
    torch.manual_seed(0)
    model = {"resnet18": ResNet18, "gpt2": GPT2}[name]()
    if name == "resnet18" and group.size() > 2:
        # The libraries add in different orders, and batch norm over so few values magnifies each rounding.
        model.double()
    start = weights(model)
    if method == "DDP":
        model = DistributedDataParallel(model, process_group=group)
    else:
        mesh = DeviceMesh.from_group(group, "cpu")
        for part in [*model.blocks, model]:
            fully_shard(part, mesh=mesh)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for step in range(STEPS):
        optimiser.zero_grad()
        model(step * group.size() + group.rank()).backward()
        optimiser.step()
    end = weights(model)
    return end, (end - start).abs().max().item()


def main() -> None:
    dist.init_process_group("ringfold")
    gloo = dist.new_group(backend="gloo")
    for name in sys.argv[1:]:
        for method in ["DDP", "FSDP2"]:
            (ours, moved) = train(name, method, dist.group.WORLD)
            (theirs, _) = train(name, method, gloo)
            difference = (ours - theirs).abs().max().item()
            if dist.get_rank() == 0:
                print(
                    f"{name} {method} on {gloo.size()} ranks: moved {moved:.1e}, {difference:.1e} from Gloo"
                )
            # With two ranks there is only one order to add in.
            assert moved > 1e-4 and difference <= (0 if gloo.size() == 2 else moved / 1000)
    # No `destroy_process_group`: many programs leave it out, and must still end well.


if __name__ == "__main__":
    main()
