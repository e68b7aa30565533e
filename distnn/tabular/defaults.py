"""The recipe that the ML stages choose from the number of rows, so that a small table is not learned by heart."""

import math

from distnn import optim
from distnn.models.tabular import TabularNetwork
from distnn.nn.module import Module

HIDDEN_LAYERS = (128, 64)
DROPOUT = 0.1
LEARNING_RATE = 0.004


def batch_size(rows: int) -> int:
    """A power of two, up to twice the root of `rows`."""
    return min(max(2 ** int(math.log2(2 * math.sqrt(rows))), 32), 4096)


def epochs(rows: int, copies: int, batch_size: int) -> int:
    """Enough for as many steps as the rows have copies by their weights, or a thousand."""
    return max(4, math.ceil(min(copies, 1000) / math.ceil(rows / batch_size)))


def weight_decay(network: Module, rows: int) -> float:
    """A built network forgets a row within a few epochs. A user's own gets PyTorch's default."""
    return min(4.0, 200 / math.sqrt(rows)) if isinstance(network, TabularNetwork) else 0.01


def optimizer(network: Module, learning_rate: float, weight_decay: float, epochs: int) -> optim.Optimizer:
    groups = {}
    if isinstance(network, TabularNetwork):
        groups["*.bias"] = {"weight_decay": 0.0}
        if network.embedding:  # A rare value's embedding is the first place where rows get memorised.
            groups["embedding"] = {"weight_decay": max(weight_decay, min(10 * weight_decay, 8.0))}
    schedule = optim.CosineAnnealingLR(learning_rate, warmup=epochs / 20)
    return optim.AdamW(schedule, weight_decay=weight_decay, groups=groups)
