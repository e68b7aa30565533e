"""Softmax along any axis, and cross-entropy with its gradient in one pass over the logits."""

import math

import numpy as np

from distnn.kernels.instructions import exp_minus
from distnn.kernels.jit import kernel
from distnn.kernels.layout import memory_of
from distnn.kernels.memory import FLOAT, Array, Order, allocate, axis_order
from distnn.kernels.vectors import (
    LANES,
    advance,
    at_least,
    fma,
    load_first,
    local,
    pointer,
    splat,
    store_first,
    sum_lanes,
    where_equal,
    where_greater,
)

_STRIP = 16  # Vectors of neighbouring softmaxes that are taken together, so that memory is read in runs.
_RUN = 64  # Terms that are added up before they join the total, which bounds the error of a long sum.
_LOWEST = float(np.finfo(FLOAT).min)


def probabilities(x: Array, axis: int, if_all_masked: float = math.nan) -> Array:
    """Returns the softmax along `axis`. Each has its own lane, so neighbours and trailing -inf do not change it."""
    if x.dtype != FLOAT or not x.size:
        y = np.exp(x - x.max(axis, keepdims=True, initial=np.finfo(x.dtype).min))
        total = y.sum(axis, keepdims=True)
        return np.divide(y, total, out=np.full_like(y, if_all_masked), where=total != 0)
    order, inner = _arrangement(x, axis)
    y, memory = allocate(x.shape, order)
    _probabilities(memory_of(x, order), memory, x.shape[axis], inner, if_all_masked)
    return y


def through_softmax(y: Array, change: Array, axis: int) -> Array:
    """Multiplies a tangent or a gradient by the Jacobian of the softmax that gave `y`."""
    if y.dtype != FLOAT or not y.size:
        return y * (change - (y * change).sum(axis, keepdims=True))
    order, inner = _arrangement(y, axis)
    result, memory = allocate(y.shape, order)
    _through_softmax(
        memory_of(y, order), memory_of(np.broadcast_to(change, y.shape), order), memory, y.shape[axis], inner
    )
    return result


def _arrangement(x: Array, axis: int) -> tuple[Order, int]:
    """Returns a memory order, and the stride along `axis` in it, which is at least a vector's width if possible."""
    order = axis_order(x)
    inner = math.prod(x.shape[other] for other in order[order.index(axis) + 1 :])
    if inner >= LANES:
        return order, inner
    return (axis, *(other for other in order if other != axis)), x.size // x.shape[axis]


@kernel
def _probabilities(x: Array, y: Array, size: int, inner: int, if_all_masked: float) -> None:
    zero = splat(0.0)
    peaks, parts, totals = local(zero, _STRIP), local(zero, _STRIP), local(zero, _STRIP)
    for matrix in range(0, len(x), size * inner):
        for left in range(0, inner, _STRIP * LANES):
            source, target = advance(pointer(x), matrix + left), advance(pointer(y), matrix + left)
            width = inner - left
            vectors = min(_STRIP, (width + LANES - 1) // LANES)
            for v in range(vectors):
                peaks[v], parts[v], totals[v] = splat(_LOWEST), zero, zero
            for row in range(size):
                for v in range(vectors):
                    peaks[v] = at_least(load_first(source, row * inner + v * LANES, width - v * LANES), peaks[v])
            for top in range(0, size, _RUN):
                for row in range(top, min(top + _RUN, size)):
                    for v in range(vectors):
                        at, count = row * inner + v * LANES, width - v * LANES
                        term = exp_minus(peaks[v] - load_first(source, at, count))
                        store_first(target, at, term, count)
                        parts[v] = parts[v] + term
                for v in range(vectors):
                    totals[v], parts[v] = totals[v] + parts[v], zero
            for v in range(vectors):
                parts[v] = where_equal(totals[v], zero, zero, splat(1.0) / totals[v])
                totals[v] = where_equal(totals[v], zero, splat(if_all_masked), zero)
            for row in range(size):
                for v in range(vectors):
                    at, count = row * inner + v * LANES, width - v * LANES
                    store_first(target, at, fma(load_first(target, at, count), parts[v], totals[v]), count)


@kernel
def _through_softmax(y: Array, change: Array, result: Array, size: int, inner: int) -> None:
    means, shares, changes = local(splat(0.0), _STRIP), pointer(y), pointer(change)
    for matrix in range(0, len(y), size * inner):
        for left in range(0, inner, _STRIP * LANES):
            width = inner - left
            vectors = min(_STRIP, (width + LANES - 1) // LANES)
            for v in range(vectors):
                means[v] = splat(0.0)
            for row in range(size):
                for v in range(vectors):
                    at, count = matrix + row * inner + left + v * LANES, width - v * LANES
                    means[v] = fma(load_first(shares, at, count), load_first(changes, at, count), means[v])
            for row in range(size):
                for v in range(vectors):
                    at, count = matrix + row * inner + left + v * LANES, width - v * LANES
                    value = load_first(shares, at, count) * (load_first(changes, at, count) - means[v])
                    store_first(pointer(result), at, value, count)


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
        for c in range(0, classes, LANES):
            # Further down the result would be subnormal, which slows every layer that the gradient passes through.
            below = splat(peak) - load_first(pointer(x), c, classes - c)
            store_first(pointer(out), c, where_greater(below, splat(60.0), splat(0.0), exp_minus(below)), classes - c)
        for c in range(0, classes, LANES):
            exponentials += sum_lanes(load_first(pointer(out), c, classes - c))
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
