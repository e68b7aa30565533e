"""The backward pass of the bias and the ReLU that end a dense layer or a convolution."""

import numpy as np

from distnn.kernels.jit import kernel
from distnn.kernels.layout import CHANNELS_LAST, image_order, memory_of
from distnn.kernels.memory import FLOAT, Array, allocate, axis_order, empty
from distnn.kernels.ops.batch_norm import channel_sums
from distnn.kernels.vectors import LANES, load_first, pointer, splat, store_first, sum_lanes, where_greater


def where_positive(y: Array, values: Array) -> Array:
    """Returns `values` where `y` is positive and zero elsewhere, in the memory order of `y`."""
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


def relu_and_bias_gradient(y: Array | None, gradient: Array, out: Array | None) -> tuple[Array, Array]:
    """Passes `gradient` back through the ReLU that gave `y`, if any, and sums it per channel for the bias.

    It returns the gradient and the sums, which may be written to `out`.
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
