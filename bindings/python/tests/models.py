"""ResNet-18 (He et al., 2015) and GPT-2 (Radford et al., 2019), with random data to train them on."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem = nn.Sequential(convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(*map(Residual, widths, widths[1:]))
        self.head = nn.Linear(512, 1000)

    def forward(self, seed: int) -> Tensor:
        """The loss on a batch."""
        random = torch.Generator().manual_seed(seed)
        images = torch.randn(4, 3, 32, 32, generator=random, dtype=self.head.bias.dtype)
        labels = torch.randint(1000, (4,), generator=random)
        return functional.cross_entropy(self.head(self.blocks(self.stem(images)).mean((2, 3))), labels)


class Decoder(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        wide = 4 * width
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, wide), nn.GELU("tanh"), nn.Linear(wide, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class GPT2(nn.Module):
    def __init__(self, words: int = 1001, width: int = 128, layers: int = 4, context: int = 16) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.places = nn.Embedding(context, width)
        for table in [self.words, self.places]:
            nn.init.normal_(table.weight, std=0.02)
        self.blocks = nn.Sequential(*(Decoder(width, 4) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, seed: int) -> Tensor:
        """The loss on a batch."""
        shape = (2, self.places.num_embeddings + 1)
        random = torch.Generator().manual_seed(seed)
        text = torch.randint(self.words.num_embeddings, shape, generator=random)
        hidden = self.norm(self.blocks(self.words(text[:, :-1]) + self.places.weight))
        return functional.cross_entropy((hidden @ self.words.weight.T).transpose(1, 2), text[:, 1:])
