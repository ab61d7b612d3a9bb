"""Trains with Ray Train, which starts the ranks itself."""

import tempfile
from pathlib import Path

import ray.train.torch
import torch
from common import STEPS, report, samples, small_model


def train(config: dict[str, str]) -> None:
    context = ray.train.get_context()
    model = ray.train.torch.prepare_model(small_model())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for step in range(STEPS):
        inputs, targets = samples(step * context.get_world_size() + context.get_world_rank())
        optimiser.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    if context.get_world_rank() == 0:
        torch.save(losses, config["losses"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        environment = {"env_vars": {"PYTHONPATH": str(Path(__file__).resolve().parent)}}
        ray.init(num_cpus=4, object_store_memory=100 << 20, runtime_env=environment)
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"losses": f"{directory}/losses"},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=directory),
        ).fit()
        report(torch.load(f"{directory}/losses"))
        ray.shutdown()
