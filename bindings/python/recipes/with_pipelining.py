"""Trains a model in two stages, with PyTorch's one-forward-one-backward schedule."""

import torch
import torch.distributed as dist
from common import STEPS, report, samples, small_model
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

dist.init_process_group("gloo")
rank = dist.get_rank()
layers = small_model()[:2] if rank == 0 else small_model()[2:]
stage = PipelineStage(layers, rank, 2, torch.device("cpu"))
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
optimiser = torch.optim.SGD(layers.parameters(), lr=0.1)
losses: list[torch.Tensor] = []
for step in range(STEPS):
    inputs, targets = samples(step)
    optimiser.zero_grad()
    if rank == 0:
        schedule.step(inputs)
    else:
        schedule.step(target=targets, losses=(of_step := []))
        losses.append(torch.stack(of_step).mean())
    optimiser.step()
if rank == 1:
    report(loss.item() for loss in losses)
dist.destroy_process_group()
