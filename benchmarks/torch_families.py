"""PyTorch models of the common families, written as their users write them. `from_torch` takes them unchanged."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128), classes: int = 4) -> None:
        super().__init__()
        self.down = nn.ModuleList(self.block(a, b) for a, b in zip((3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairwise(widths))
        self.merge = nn.ModuleList(self.block(2 * a, a) for a in widths[:-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        layers = []
        for width in inputs, outputs:
            layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for level, block in enumerate(self.down):
            x = block(F.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for up, merge, skip in zip(self.up[::-1], self.merge[::-1], skips[-2::-1]):
            x = merge(torch.cat([skip, up(x)], dim=1))
        return self.head(x)


class ViT(nn.Module):
    def __init__(self, width: int = 192, depth: int = 4, heads: int = 3) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, 65, width) * 0.02)
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1) + self.positions
        return self.head(self.encoder(x)[:, 0])


class GPTBlock(nn.Module):
    """Its attention is written out, as in most tutorials."""

    def __init__(self, width: int, heads: int, context: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.register_buffer("visible", torch.tril(torch.ones(context, context)).view(1, 1, context, context))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows, length, width = x.size()
        parts = self.qkv(self.norm1(x)).split(width, dim=2)
        q, k, v = (part.view(rows, length, self.heads, width // self.heads).transpose(1, 2) for part in parts)
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.visible[:, :, :length, :length] == 0, float("-inf"))
        y = self.drop(F.softmax(scores, dim=-1)) @ v
        x = x + self.drop(self.out(y.transpose(1, 2).contiguous().view(rows, length, width)))
        return x + self.drop(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    def __init__(self, words: int = 256, width: int = 128, depth: int = 4, dropout: float = 0.0) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(128, width)
        self.blocks = nn.Sequential(*(GPTBlock(width, 4, 128, dropout) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.head.weight = self.words.weight
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.words(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        return self.head(self.norm(self.blocks(x))).transpose(1, 2)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int, shared: int) -> None:
        super().__init__()
        self.size, self.shared = width // heads, shared
        self.norm1, self.norm2 = RMSNorm(width), RMSNorm(width)
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // shared, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 11 * width // 4, bias=False) for _ in range(2))
        self.down = nn.Linear(11 * width // 4, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rotated(y: torch.Tensor) -> torch.Tensor:
            first, second = y.chunk(2, dim=-1)
            return y * cos + torch.cat((-second, first), dim=-1) * sin

        h = self.norm1(x)
        q, k, v = (layer(h).view(*x.shape[:2], -1, self.size).transpose(1, 2) for layer in (self.q, self.k, self.v))
        k, v = (y.repeat_interleave(self.shared, dim=1) for y in (rotated(k), v))
        y = F.scaled_dot_product_attention(rotated(q), k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).reshape(x.shape))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, words: int = 256, width: int = 256, depth: int = 2, heads: int = 8) -> None:
        super().__init__()
        self.words, self.norm, self.head = nn.Embedding(words, width), RMSNorm(width), nn.Linear(width, words, False)
        self.blocks = nn.ModuleList(LlamaBlock(width, heads, 2) for _ in range(depth))
        size = width // heads
        self.register_buffer("rates", 10000.0 ** -(torch.arange(0, size, 2) / size), persistent=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        angles = torch.outer(torch.arange(ids.shape[1]).float(), self.rates).repeat(1, 2)
        x, cos, sin = self.words(ids), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x)).transpose(1, 2)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide, self.adds = 6 * inputs, stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            *_convolution(inputs, wide, 1),
            nn.ReLU6(inplace=True),
            *_convolution(wide, wide, 3, stride, wide),
            nn.ReLU6(inplace=True),
            *_convolution(wide, outputs, 1),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.layers(x) if self.adds else self.layers(x)


def mobilenet() -> nn.Module:
    widths, strides = (16, 24, 24, 32, 32, 64, 64, 96), (1, 1, 2, 1, 2, 1, 1)
    blocks = map(InvertedResidual, widths, widths[1:], strides)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(640, 10)
    return nn.Sequential(*_convolution(3, 16, 3), nn.Hardswish(), *blocks, *_convolution(96, 640, 1), nn.ReLU6(), *head)


class Forecaster(nn.Module):
    def __init__(self, cell: Callable[..., nn.Module], units: int = 128) -> None:
        super().__init__()
        self.recurrent, self.head = cell(8, units, num_layers=2, batch_first=True), nn.Linear(units, 24)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outputs, _ = self.recurrent(x)
        return self.head(outputs[:, -1])


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        down = [nn.Conv2d(3, 32, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(32, 64, 4, 2, 1), nn.GroupNorm(8, 64)]
        up = [nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Sigmoid()]
        self.encoder = nn.Sequential(*down, nn.SiLU(), nn.Flatten(), nn.Linear(4096, 64))
        self.decoder = nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Unflatten(1, (64, 8, 8)), *up)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.decoder(self.encoder(x))


def bert() -> nn.Module:
    """BERT-mini's shape."""
    import transformers

    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))


def resnet() -> nn.Module:
    """ResNet-26, with bottlenecks."""
    import transformers

    return transformers.ResNetForImageClassification(transformers.ResNetConfig(depths=[2] * 4, num_labels=10))


class Family(NamedTuple):
    """A model and the shapes of a batch. A count of classes or words means whole numbers below it, and 0 floats."""

    build: Callable[[], nn.Module]
    inputs: tuple[int, ...]
    words: int
    labels: tuple[int, ...]
    classes: int

    def batches(self, batch_size: int | None = None) -> list[tuple[Any, Any]]:
        rng, rows = np.random.default_rng(0), batch_size or self.inputs[0]

        def draw(shape: tuple[int, ...], count: int) -> Any:
            return rng.integers(0, count, (rows, *shape)) if count else rng.random((rows, *shape), np.float32)

        return [(draw(self.inputs[1:], self.words), draw(self.labels, self.classes)) for _ in range(2)]


FAMILIES = {
    "unet": Family(UNet, (8, 3, 64, 64), 0, (64, 64), 4),
    "vit": Family(ViT, (32, 3, 32, 32), 0, (), 10),
    "gpt": Family(GPT, (16, 128), 256, (128,), 256),
    "llama": Family(Llama, (16, 128), 256, (128,), 256),
    "mobilenet": Family(mobilenet, (32, 3, 32, 32), 0, (), 10),
    "lstm_forecaster": Family(lambda: Forecaster(nn.LSTM), (64, 96, 8), 0, (24,), 0),
    "gru_forecaster": Family(lambda: Forecaster(nn.GRU), (64, 96, 8), 0, (24,), 0),
    "autoencoder": Family(Autoencoder, (64, 3, 32, 32), 0, (3, 32, 32), 0),
    "hf_bert": Family(bert, (16, 128), 30000, (), 2),
    "hf_resnet": Family(resnet, (8, 3, 128, 128), 0, (), 10),
}
