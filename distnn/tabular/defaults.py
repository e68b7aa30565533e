"""The default training settings of the ML stages. Most depend on the number of rows."""

import math

from distnn import optim
from distnn.models.tabular import TabularNetwork
from distnn.nn.module import Module
from distnn.tabular.targets import Quantity, Target

HIDDEN_LAYERS = (128, 64)
DROPOUT = 0.1
LEARNING_RATE = 0.004


def batch_size(rows: int) -> int:
    """Returns the largest power of two up to twice the square root of `rows`, kept between 32 and 4096."""
    return min(max(2 ** int(math.log2(2 * math.sqrt(rows))), 32), 4096)


def epochs(rows: int, copies: int, batch_size: int) -> int:
    """Returns enough epochs for min(copies, 1000) steps, and at least 4. `copies` counts rows by their weights."""
    return max(4, math.ceil(min(copies, 1000) / math.ceil(rows / batch_size)))


def weight_decay(network: Module, rows: int) -> float:
    """Returns min(4, 200/√rows), so that small tables are not memorised. A user's network gets PyTorch's default."""
    return min(4.0, 200 / math.sqrt(rows)) if isinstance(network, TabularNetwork) else 0.01


def optimizer(network: Module, learning_rate: float, weight_decay: float, epochs: int) -> optim.Optimizer:
    groups = {}
    if isinstance(network, TabularNetwork):
        groups["*.bias"] = {"weight_decay": 0.0}
        if network.embedding:  # The embeddings of rare values overfit first, so they decay faster.
            groups["embedding"] = {"weight_decay": max(weight_decay, min(10 * weight_decay, 8.0))}
    schedule = optim.CosineAnnealingLR(learning_rate, warmup=epochs / 20)
    return optim.AdamW(schedule, weight_decay=weight_decay, groups=groups)


def metrics(target: Target) -> list[str]:
    """A regressor reports only R², as that is the same for the rescaled label on which it trains."""
    return ["r2"] if isinstance(target, Quantity) else ["accuracy", "auc"] if target.outputs == 2 else ["accuracy"]
