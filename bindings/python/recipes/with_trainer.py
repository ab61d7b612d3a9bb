"""Fine-tunes a small pretrained model with Hugging Face's Trainer."""

import tempfile

from common import PRETRAINED, STEPS, report, reviews
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments, set_seed

set_seed(0)
model = AutoModelForSequenceClassification.from_pretrained(PRETRAINED, num_labels=2)
with tempfile.TemporaryDirectory() as directory:
    arguments = TrainingArguments(
        directory,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=reviews())
    trainer.train()
if trainer.is_world_process_zero():
    report(entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
