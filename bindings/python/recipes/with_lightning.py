"""Trains with Lightning's DDP strategy."""

import lightning
import torch
from common import STEPS, report, samples, small_model
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = small_model()
        self.losses: list[float] = []

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        loss = torch.nn.functional.mse_loss(self.layers(inputs), targets)
        self.losses.append(self.all_gather(loss).mean().item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Regression()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=STEPS, **quiet)
trainer.fit(model, DataLoader(TensorDataset(*samples(0, 64)), batch_size=8))
if trainer.is_global_zero:
    report(model.losses)
