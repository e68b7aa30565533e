"""ReLU and its gradient, in whatever memory order the values have."""

import numpy as np

from distnn.kernels.jit import kernel
from distnn.kernels.layout import allocate, memory_of
from distnn.kernels.memory import FLOAT, Array, axis_order, empty_like
from distnn.kernels.vectors import LANES, load_first, pointer, splat, store_first, where_greater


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
