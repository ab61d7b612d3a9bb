"""Fine-tunes a small pretrained model in a loop of one's own, with accelerate."""

import torch
from accelerate import Accelerator
from common import PRETRAINED, report, reviews
from transformers import AutoModelForSequenceClassification, set_seed

accelerator = Accelerator(cpu=True)
set_seed(0)
model = AutoModelForSequenceClassification.from_pretrained(PRETRAINED, num_labels=2)
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(reviews(), batch_size=2)
model, optimiser, loader = accelerator.prepare(model, optimiser, loader)
losses = []
for batch in loader:
    optimiser.zero_grad()
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimiser.step()
    losses.append(accelerator.gather(loss.detach()).mean().item())
if accelerator.is_main_process:
    report(losses)
accelerator.end_training()
