"""Trains with DeepSpeed's ZeRO stage 3, which shards the weights, the gradients and the optimiser."""

import deepspeed
import torch
from common import STEPS, report, samples, small_model

deepspeed.init_distributed("gloo")
model = small_model()
config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 3}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
losses = []
for step in range(STEPS):
    inputs, targets = samples(step * engine.world_size + engine.global_rank)
    loss = torch.nn.functional.mse_loss(engine(inputs), targets)
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
if engine.global_rank == 0:
    report(losses)
