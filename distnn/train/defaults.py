"""The recipe that the ML stages choose from the number of rows."""

import math

from distnn import optim

USUAL_WEIGHT_DECAY = 0.01


def batch_size(rows: int) -> int:
    return min(max(2 ** round(math.log2(1.4 * math.sqrt(rows))), 32), 4096)


def epochs(rows: int, batch_size: int) -> int:
    return max(4, math.ceil(min(800, 2 * rows) / math.ceil(rows / batch_size)))


def weight_decay(rows: int) -> float:
    return 0.3


def optimizer(learning_rate: float, weight_decay: float, epochs: int) -> optim.Optimizer:
    return optim.AdamW(optim.CosineAnnealingLR(learning_rate, warmup=epochs / 20), weight_decay=weight_decay)
