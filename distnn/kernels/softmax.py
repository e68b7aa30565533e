"""Softmax, cross-entropy and its gradient, in one pass over the logits."""

import math

import numpy as np

from distnn.kernels.jit import kernel
from distnn.kernels.memory import Array


@kernel
def softmax_cross_entropy(
    logits: Array,
    labels: Array,
    class_weights: Array,
    row_weights: Array,
    ignore_index: int,
    smoothing: float,
    gradient: Array,
) -> tuple[float, float, bool]:
    """Returns the summed loss, its weight, and whether every label was valid. Fills `gradient` for the sum.

    `logits` and `gradient` are (rows, classes), and `labels` is float64. An empty array of weights stands for ones.
    """
    rows, classes = logits.shape
    total = total_weight = 0.0
    for i in range(rows):
        x, out = logits[i], gradient[i]
        if labels[i] == ignore_index:
            out[:] = 0
            continue
        if not 0 <= labels[i] < classes or labels[i] != math.floor(labels[i]):
            return total, total_weight, False
        label = int(labels[i])

        peak, exponentials = x[0], 0.0
        for c in range(classes):
            peak = max(peak, x[c])
        for c in range(classes):
            # Below this the result would be subnormal, which slows down every layer that the gradient passes through.
            out[c] = np.float32(0) if x[c] - peak < -60 else np.exp(x[c] - peak)
            exponentials += out[c]
        log_sum = peak + math.log(exponentials)

        # The target puts `hit` on the label, and `spread` times its weight on every class.
        row_weight = np.float64(row_weights[i]) if len(row_weights) else 1.0
        weight = row_weight * class_weights[label] if len(class_weights) else row_weight
        hit, spread = weight * (1 - smoothing), row_weight * smoothing / classes
        total += hit * (log_sum - x[label])
        total_weight += weight
        mass = hit
        if smoothing:
            for c in range(classes):
                share = spread * class_weights[c] if len(class_weights) else spread
                total += share * (log_sum - x[c])
                mass += share
        scale = np.float32(mass / exponentials)
        for c in range(classes):
            out[c] *= scale
        out[label] -= hit
        if smoothing:
            for c in range(classes):
                out[c] -= spread * class_weights[c] if len(class_weights) else spread
    return total, total_weight, True
