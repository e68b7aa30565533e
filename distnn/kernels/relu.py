"""ReLU and its gradient, in whatever memory order the values have."""

import numpy as np

from distnn.kernels.batch_norm import channel_sums
from distnn.kernels.jit import kernel
from distnn.kernels.layout import CHANNELS_LAST, allocate, image_order, memory_of
from distnn.kernels.memory import FLOAT, Array, axis_order, empty, empty_like
from distnn.kernels.vectors import LANES, load_first, pointer, splat, store_first, sum_lanes, where_greater


def rectify(x: Array) -> Array:
    return np.maximum(x, 0, out=empty_like(x))


def where_positive(y: Array, values: Array) -> Array:
    """`values` where `y` is positive and zero elsewhere, in the memory order of `y`."""
    if y.dtype != FLOAT or values.dtype != FLOAT:
        return np.where(y > 0, values, 0)
    order = axis_order(y)
    result, memory = allocate(y.shape, order)
    _where_positive(memory_of(y, order), memory_of(values, order), memory)
    return result


@kernel
def _where_positive(y: Array, values: Array, result: Array) -> None:
    size, zero = len(result), splat(0.0)
    for i in range(0, size, LANES):
        kept = where_greater(load_first(pointer(y), i, size - i), zero, load_first(pointer(values), i, size - i), zero)
        store_first(pointer(result), i, kept, size - i)


def passed_and_summed(y: Array | None, gradient: Array, out: Array | None) -> tuple[Array, Array]:
    """The gradient behind the ReLU that gave `y`, if any, and its sum over all axes but the second: a bias's gradient.

    The sums may be written to `out`.
    """
    model = gradient if y is None else y
    order = (1, 0) if model.ndim == 2 else image_order(model)
    if order == CHANNELS_LAST or not gradient.dtype == model.dtype == FLOAT or not gradient.size:
        passed = gradient if y is None else where_positive(y, gradient)
        return passed, channel_sums(passed if passed.ndim == 4 else passed[:, :, None, None])
    sums, values = empty(gradient.shape[1:2]) if out is None else out, memory_of(gradient, order)
    passed, memory = (gradient, values[:0]) if y is None else allocate(y.shape, order)
    _pass_and_sum_runs(values if y is None else memory_of(y, order), values, memory, sums)
    return passed, sums


@kernel
def _pass_and_sum_runs(y: Array, values: Array, passed: Array, sums: Array) -> None:
    length, zero = len(values) // len(sums), splat(0.0)
    for run in range(len(sums)):
        total, end = 0.0, (run + 1) * length
        for block in range(run * length, end, 64 * LANES):
            part = zero
            for i in range(block, min(block + 64 * LANES, end), LANES):
                value = load_first(pointer(values), i, end - i)
                if len(passed):
                    value = where_greater(load_first(pointer(y), i, end - i), zero, value, zero)
                    store_first(pointer(passed), i, value, end - i)
                part = part + value
            total += sum_lanes(part)
        sums[run] = total
