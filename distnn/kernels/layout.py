"""Converts between memory orders. An array always has its logical shape, and a kernel asks for the order it needs.

An activation stays in one kernel's order until another needs a different one, so most requests copy nothing.
"""

import functools
import math
import operator
from itertools import accumulate, pairwise

import numpy as np

from distnn.kernels.elementwise import copy_into
from distnn.kernels.jit import kernel
from distnn.kernels.memory import FLOAT, Array, Order, allocate, empty
from distnn.kernels.vectors import LANES, advance, pointer, transpose_square

CHANNELS_LAST: Order = (0, 2, 3, 1)
BATCH_LAST: Order = (1, 2, 3, 0)


def is_in_order(array: Array, order: Order) -> bool:
    return array.transpose(order).flags.c_contiguous


def image_order(x: Array) -> Order:
    """Picks an order for (N, C, H, W) where either works: its own if that fills vectors, else the longer axis last."""
    wider, narrower = (CHANNELS_LAST, BATCH_LAST) if x.shape[1] >= x.shape[0] else (BATCH_LAST, CHANNELS_LAST)
    return narrower if x.shape[narrower[-1]] >= LANES // 2 and is_in_order(x, narrower) else wider


def memory_of(array: Array, order: Order) -> Array:
    """Returns the values of `array` as flat float32 in `order`. It copies them only if they are not stored so."""
    permuted = array.transpose(order)
    if permuted.flags.c_contiguous and permuted.dtype == FLOAT:
        return permuted.ravel()
    memory = empty((array.size,))
    _copy_into(memory, permuted)
    return memory


def in_order(array: Array, order: Order) -> Array:
    """Returns `array` itself if it is stored in `order` or is not float32, and otherwise a copy in that order."""
    if array.dtype != FLOAT or is_in_order(array, order):
        return array
    copy, memory = allocate(array.shape, order)
    _copy_into(memory, array.transpose(order))
    return copy


def reshaped(array: Array, shape: tuple[int, ...], order: Order | None = None) -> Array:
    """Returns `array.reshape(shape)`. If that cannot be a view, it first copies to `order`, or to a near one."""
    if array.flags.c_contiguous or _can_view(array.shape, array.strides, shape):
        return array.reshape(shape)
    return in_order(array, order or _order_to_view(array.shape, array.strides, shape)).reshape(shape)


@functools.lru_cache(1024)
def _order_to_view(shape: tuple[int, ...], strides: tuple[int, ...], new_shape: tuple[int, ...]) -> Order:
    """Keeps together the axes that the new shape joins, and sorts those groups as they lie in memory now."""
    ends, groups = {1, *accumulate(new_shape, operator.mul)}, [[0]]
    for axis in range(1, len(shape)):
        groups += [[]] if math.prod(shape[:axis]) in ends else []
        groups[-1].append(axis)
    groups.sort(key=lambda axes: -min((abs(strides[i]) for i in axes if strides[i] and shape[i] > 1), default=math.inf))
    return tuple(axis for axes in groups for axis in axes)


@functools.lru_cache(1024)
def _can_view(shape: tuple[int, ...], strides: tuple[int, ...], new_shape: tuple[int, ...]) -> bool:
    """Returns whether the new shape ends an axis wherever the old axes do not follow on in memory."""
    axes = [axis for axis, length in enumerate(shape) if length != 1]
    breaks = {math.prod(shape[:j]) for i, j in pairwise(axes) if strides[i] != shape[j] * strides[j]}
    return breaks <= set(accumulate(new_shape, operator.mul))


def zero_padded(array: Array, shape: tuple[int, ...], order: Order, at: tuple[int, int] = (0, 0)) -> Array:
    """Pads `array` with zeros along its first two axes to `shape`. Its values start at the indices `at`."""
    if array.shape == shape:
        return array
    padded = allocate(shape, order)[0] if array.dtype == FLOAT else np.empty(shape, array.dtype)
    padded.fill(0)
    padded[at[0] : at[0] + array.shape[0], at[1] : at[1] + array.shape[1]] = array
    return padded


def _copy_into(memory: Array, array: Array) -> None:
    """Writes `array` to flat `memory` in C order. Plain transpositions have a kernel that compiles much sooner."""
    plan = _transposition(array.shape, array.strides) if array.dtype == FLOAT else None
    if plan is None:
        copy_into(memory.reshape(array.shape), array)
    else:
        _transpose(array.ravel("K"), memory, *plan)


@functools.lru_cache(1024)
def _transposition(shape: tuple[int, ...], byte_strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """Describes a copy to C order as a stack of matrix transpositions, or returns None if it is not one."""
    axes: list[tuple[int, int, int]] = []  # Length, source stride and target stride, with neighbours merged.
    for axis in reversed(range(len(shape))):
        length, stride = shape[axis], byte_strides[axis] // FLOAT.itemsize
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * length, *axes[-1][1:])
        elif length != 1:
            axes.append((length, stride, math.prod(shape[axis + 1 :])))
    by_source = sorted(axes, key=lambda axis: axis[1])
    has_gaps = any(axis[1] != math.prod(inner[0] for inner in by_source[:i]) for i, axis in enumerate(by_source))
    if has_gaps or len(axes) not in (2, 3) or by_source[0] is axes[0] or 0 in shape:
        return None
    (rows, source_pitch, _), (columns, _, target_pitch) = axes[0], by_source[0]
    stack = next((axis for axis in axes[1:] if axis is not by_source[0]), (1, 0, 0))
    return rows, columns, source_pitch, target_pitch, *stack


@kernel
def _transpose(
    source: Array,
    target: Array,
    rows: int,
    columns: int,
    source_pitch: int,
    target_pitch: int,
    matrices: int,
    source_step: int,
    target_step: int,
) -> None:
    band = 64  # Rows taken together, so that whole cache lines are written while the lines being read stay cached.
    for matrix in range(matrices):
        read, write = advance(pointer(source), matrix * source_step), advance(pointer(target), matrix * target_step)
        if rows < LANES or columns < LANES:
            for column in range(columns):
                for row in range(rows):
                    write[column * target_pitch + row] = read[row * source_pitch + column]
            continue
        for top in range(0, rows, band):
            for left in range(0, columns, LANES):
                column = min(left, columns - LANES)  # The last square overlaps the one before.
                for first in range(top, min(top + band, rows), LANES):
                    row = min(first, rows - LANES)
                    square = advance(read, row * source_pitch + column)
                    transpose_square(square, source_pitch, advance(write, column * target_pitch + row), target_pitch)


def as_float(array: Array) -> Array:
    """Returns floats as they are, and converts integers and booleans to float32."""
    return array if array.dtype.kind == "f" else array.astype(np.float32)
