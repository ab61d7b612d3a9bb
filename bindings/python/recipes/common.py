"""The data and the small model that the recipes share, and how they report their losses."""

import json
from collections.abc import Iterable

import torch
from torch import Tensor, nn

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
STEPS = 4


def reviews() -> list[dict[str, Tensor]]:
    """Short sentences as the pretrained model's tokens, each labelled as praise or not."""
    from transformers import AutoTokenizer

    verdicts = {"wonderful": 1, "dull": 0, "superb": 1, "awful": 0}
    texts = {
        f"the {it} was {word}": label
        for it in ["film", "book", "meal", "song"]
        for word, label in verdicts.items()
    }
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(list(texts), padding=True, return_tensors="pt")
    rows = zip(tokens["input_ids"], tokens["attention_mask"], texts.values(), strict=True)
    return [
        {"input_ids": ids, "attention_mask": mask, "labels": torch.tensor(label)} for ids, mask, label in rows
    ]


def small_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


def samples(seed: int, count: int = 8) -> tuple[Tensor, Tensor]:
    """Inputs, and the targets that the small model should learn for them."""
    inputs = torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.sum(1, keepdim=True).sin()


def report(losses: Iterable[float]) -> None:
    print("losses:", json.dumps(list(losses)), flush=True)
