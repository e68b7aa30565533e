"""Runs element-wise programs, copies and sums, on arrays that broadcast and that differ in memory order.

One kernel serves them all, so a new model compiles nothing. It walks the result in tiles that fit the first-level
cache, and takes three steps on each: it fetches the inputs, runs the program's instructions, and stores or sums the
outputs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distnn.kernels.instructions import ADD, COUNT, DIVIDE, MULTIPLY, SUBTRACT, Expression, Program, execute
from distnn.kernels.jit import inline, kernel
from distnn.kernels.memory import FLOAT, Array, Order, allocate, empty_like, strides_in, workspace
from distnn.kernels.vectors import (
    LANES,
    advance,
    fence,
    load,
    load_first,
    local,
    pointer,
    pointer_at,
    specialized,
    splat,
    store,
    store_first,
    sum_lanes,
    transpose_square,
)

MAX_REGISTERS = 256
_SIDE = 64  # Tile sizes set the order of summation, so they depend on nothing but shapes and the CPU type.
_SQUARE_TILE, _STREAMED_TILE = _SIDE * _SIDE, 1024
_SMALL = 4096  # Below this many elements, NumPy has finished one instruction before the kernel has been called.
_NO_TOTALS = np.zeros(0)
_UNREAD, _STORED = -1, -2  # What the kernel does with an array. Any other role is where its sums start in the totals.

_A, _B = Expression(), Expression()
_COPY = Program([_A], [_A])
_ARITHMETIC: dict[np.ufunc, Program] = {
    function: Program([_A, _B], [Expression(instruction, _A, _B)])
    for function, instruction in {np.add: ADD, np.subtract: SUBTRACT, np.multiply: MULTIPLY, np.divide: DIVIDE}.items()
}

Shape = tuple[int, ...]
Layout = tuple[Shape, Shape]  # An array's shape, and its strides in bytes.
Loop = tuple[int, ...]  # An axis's length, then its stride in elements through each array. 0 broadcasts or sums.


class _Plan(NamedTuple):
    order: Order
    tables: tuple[Array, Array, Array]  # The loops, the arrays' roles and the program's steps.
    sizes: tuple[int, int, int, int]  # A tile's width and height, a register's size, and the number of inputs.
    scratch: int
    starts: list[int]  # The outputs' roles.
    totals: int


def run(
    program: Program, inputs: Sequence[Array], shape: Shape, kept: tuple[Shape, ...], order: Order | None = None
) -> list[Array]:
    """Returns the outputs for inputs that broadcast to `shape`. Each output is summed to its shape in `kept`.

    They are stored in `order`, or by default in that of the largest input.
    """
    if 0 in shape or not all(map(_is_readable, inputs)):
        outputs = (
            np.broadcast_to(np.asarray(each, np.result_type(*inputs)), shape) for each in program.in_numpy(inputs)
        )
        return [np.asarray(each.sum(broadcast_axes(small, shape), keepdims=True)) for each, small in zip(outputs, kept)]
    plan = _plan(program, tuple([(each.shape, each.strides) for each in inputs]), shape, kept, order)
    results = [allocate(each, plan.order) for each in kept]
    totals = _launch(plan, [*inputs, *program.numbers, *[memory for _, memory in results]])
    for (_, memory), start in zip(results, plan.starts):
        if start != _STORED:
            memory[:] = totals[start : start + len(memory)]
    return [array for array, _ in results]


def combine(function: np.ufunc, a: Array, b: Array) -> Array:
    """Returns `function(a, b)` for NumPy's add, subtract, multiply or divide, with NumPy's bits."""
    if a.dtype == b.dtype == FLOAT and a.shape == b.shape and (a.strides == b.strides or a.size < _SMALL):
        return function(a, b, out=empty_like(a))
    shape = np.broadcast(a, b).shape
    return run(_ARITHMETIC[function], (a, b), shape, (shape,))[0]


def copy_into(out: Array, array: Array) -> Array:
    """Does `out[...] = array` for arrays that share no memory, and returns `out`."""
    plan = None
    if out.size >= _SMALL and _is_readable(array) and _is_readable(out) and out.flags.writeable:
        plan = _plan_copy((array.shape, array.strides), (out.shape, out.strides))
    if plan is None:
        out[...] = array
    else:
        _launch(plan, [array, out])
    return out


def sum_over(axes: tuple[int, ...], a: Array) -> Array:
    """Returns `a.sum(axes, keepdims=True)`.

    A sum along one of several axes adds its terms in order, 64 at a time. So it has the same bits in any batch and
    memory order.
    """
    if a.dtype != FLOAT or len(axes) == a.ndim:
        return np.asarray(a.sum(axes, keepdims=True))
    return run(_COPY, (a,), a.shape, (kept_shape(a.shape, axes),))[0]


def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    if len(set(axes)) < len(axes):
        raise ValueError(f"Cannot sum over an axis twice, but got the axes {axes}.")
    return tuple([1 if axis in axes else length for axis, length in enumerate(shape)])


def broadcast_axes(shape: Shape, result: Shape) -> tuple[int, ...]:
    """Returns the axes of `result` along which an operand of `shape` was repeated."""
    padded = (1,) * (len(result) - len(shape)) + shape
    return tuple(axis for axis, size in enumerate(padded) if size != result[axis])


@functools.lru_cache(4096)
def order_like(shape: Shape, strides: Shape) -> Order:
    """Returns a memory order for results that are computed from an array, and may be longer along any axis.

    An axis along which the array does not vary goes just inside the axis before it, so the two flatten without a copy.
    """
    order = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis]]
    order.sort(key=lambda axis: -abs(strides[axis]))
    for axis in range(len(shape)):
        if axis not in order:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(order)


def blank_like(array: Array) -> Callable[[], Array]:
    """Returns a function that allocates an array like this one, and that does not keep this one alive."""
    shape, dtype, order = array.shape, array.dtype, order_like(array.shape, array.strides)
    return lambda: allocate(shape, order)[0] if dtype == FLOAT else np.empty(shape, dtype)


def merged(loops: Sequence[Loop]) -> list[Loop]:
    """Drops loops of length 1, and joins neighbours that step as one through all arrays. The innermost comes first."""
    joined: list[Loop] = []
    for loop in loops:
        if joined and loop[1:] == tuple(joined[-1][0] * stride for stride in joined[-1][1:]):
            joined[-1] = (joined[-1][0] * loop[0], *joined[-1][1:])
        elif loop[0] != 1:
            joined.append(loop)
    return joined


def _is_readable(array: Array) -> bool:
    return array.dtype == FLOAT and array.flags.aligned


def _launch(plan: _Plan, arrays: list[Array]) -> Array:
    totals = np.zeros(plan.totals) if plan.totals else _NO_TOTALS
    _run(np.array([each.ctypes.data for each in arrays]), *plan.tables, *plan.sizes, workspace(plan.scratch), totals)
    return totals


def _strides(layout: Layout, shape: Shape) -> Shape:
    """Returns an array's strides in elements, when it is broadcast to `shape`."""
    if np.broadcast_shapes(layout[0], shape) != shape:
        raise ValueError(f"An array of shape {layout[0]} does not broadcast to {shape}.")
    own = (0 if length == 1 else stride // FLOAT.itemsize for length, stride in zip(*layout))
    return (0,) * (len(shape) - len(layout[0])) + tuple(own)


def _loops(shape: Shape, order: Order, strides: Sequence[Sequence[int]]) -> list[Loop]:
    return merged([(shape[axis], *(each[axis] for each in strides)) for axis in reversed(order)])


@functools.lru_cache(4096)
def _plan(
    program: Program, layouts: tuple[Layout, ...], shape: Shape, kept: tuple[Shape, ...], order: Order | None
) -> _Plan:
    unmoving = (0,) * len(shape)
    strides = [_strides(layout, shape) if is_read else unmoving for layout, is_read in zip(layouts, program.is_read)]
    order = order or _order_of_largest(shape, strides)
    outputs = [[s if length > 1 else 0 for length, s in zip(each, strides_in(each, order))] for each in kept]
    loops = _loops(shape, order, [*strides, *[unmoving] * len(program.numbers), *outputs])
    return _tiled(program, order, loops, [0 if each == shape else math.prod(each) for each in kept])


def _order_of_largest(shape: Shape, strides: list[Shape]) -> Order:
    """Of equally large inputs, it prefers one that is not in C order, as a kernel chose that for the next to use."""

    def rank(each: Shape) -> tuple[int, bool]:
        size = math.prod(length for length, stride in zip(shape, each) if stride)
        return size, order_like(shape, each) != tuple(range(len(shape)))

    return order_like(shape, max(strides, key=rank))


@functools.lru_cache(1024)
def _plan_copy(array: Layout, out: Layout) -> _Plan | None:
    """Returns None where NumPy is as fast, or the kernel cannot store."""
    shape, order = out[0], order_like(*out)
    loops = _loops(shape, order, [_strides(array, shape), _strides(out, shape)])
    return None if len(loops) < 2 or loops[0][2] != 1 else _tiled(_COPY, order, loops, [0])


def _tiled(program: Program, order: Order, loops: list[Loop], sums: list[int]) -> _Plan:
    """Picks a tile's loops and size. `sums` has the size of each output that is summed, and 0 for the others."""
    once, first = (1,) + (0,) * program.arrays, 1 + program.inputs
    summed = [loop for loop in loops if 0 in loop[first:]]
    if len(summed) == len(sums) == 1:
        rows, (columns, *others) = summed[0], [loop for loop in loops if loop is not summed[0]] or [once]
    else:
        columns, *others = loops or [once]
        strided = [i for i in range(1, first) if columns[i] not in (0, 1)]
        contiguous = [loop for loop in others if any(loop[i] == 1 for i in strided)]
        rows = [*contiguous, *(loop for loop in summed if loop is not columns), *others, once][0]
    sums_rows = rows[0] > 1 and 0 in rows[first:]
    if sums_rows or not set(columns[1:first]) <= {0, 1}:
        size, width = _SQUARE_TILE, min(columns[0], _SQUARE_TILE // min(rows[0], _SIDE) // LANES * LANES)
    else:
        size, width = _STREAMED_TILE, min(columns[0], _STREAMED_TILE)
    height = _SIDE if sums_rows else size // width // LANES * LANES or size // width
    starts = [sum(sums[:i]) if each else _STORED for i, each in enumerate(sums)]
    roles = [0 if is_read else _UNREAD for is_read in program.is_read] + [0] * len(program.numbers) + starts
    table = np.array([columns, rows, *(loop for loop in others if loop is not rows)], np.int64)
    tables, size = (table.T.copy(), np.array(roles), program.steps), size + LANES  # The margin spreads cache sets.
    if program.registers > MAX_REGISTERS:
        raise ValueError(f"A program may have {MAX_REGISTERS} registers, but this one has {program.registers}.")
    return _Plan(order, tables, (width, height, size, program.inputs), size * program.registers, starts, sum(sums))


@inline
def _copy_rows(source: Any, source_pitch: int, target: Any, target_pitch: int, columns: int, rows: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            value = load_first(source, row * source_pitch + column, columns - column)
            store_first(target, row * target_pitch + column, value, columns - column)
            fence()


@inline
def copy_tile(source: Any, step: int, pitch: int, columns: int, rows: int, tile: Any, width: int) -> None:
    """Copies values that are `step` apart, in rows that are `pitch` apart, to a tile whose rows are `width` apart."""
    if step == 1:
        _copy_rows(source, pitch, tile, width, columns, rows)
    elif step == 0:
        for row in range(rows):
            for column in range(0, columns, LANES):
                store_first(tile, row * width + column, splat(source[row * pitch]), columns - column)
                fence()
    elif pitch == 1 and rows >= LANES and columns >= LANES:
        for left in range(0, columns, LANES):
            column = min(left, columns - LANES)  # The last square overlaps the one before.
            for top in range(0, rows, LANES):
                row = min(top, rows - LANES)
                target = advance(tile, row * width + column)
                transpose_square(advance(source, column * step + row), step, target, width)
    else:
        for row in range(rows):
            for column in range(columns):
                tile[row * width + column] = source[row * pitch + column * step]
                fence()


@inline
def _sweep(instruction: int, arguments: Any) -> None:
    """Runs an instruction over tiles. An operand's mask is 0 if it is one vector for the whole tile."""
    size, target, a, b, c, mask_a, mask_b, mask_c = arguments
    for i in range(0, size, LANES):
        store(target, i, execute(instruction, load(a, i & mask_a), load(b, i & mask_b), load(c, i & mask_c)))
        fence()


@inline
def _add_up(tile: Any, columns: int, rows: int, totals: Any, step: int, pitch: int) -> None:
    """Adds a tile to `totals`. Sums within it are float32, and those across tiles float64, which bounds the error."""
    if pitch == 0 and (step or columns == 1):
        for column in range(0, columns, LANES):
            total = splat(0.0)
            for row in range(rows):
                total = total + load(tile, row * columns + column)
                fence()
            store_first(tile, column, total, columns - column)
        rows = 1
    for row in range(rows):
        if step == 0:
            total = splat(0.0)
            for column in range(0, columns, LANES):
                total = total + load_first(tile, row * columns + column, columns - column)
                fence()
            totals[row * pitch] += sum_lanes(total)
        else:
            for column in range(columns):
                totals[row * pitch + column * step] += tile[row * columns + column]
                fence()


@kernel
def _run(
    addresses: Array,
    loops: Array,
    roles: Array,
    steps: Array,
    width: int,
    height: int,
    register: int,
    inputs: int,
    scratch: Array,
    totals: Array,
) -> None:
    """`loops` has a column for each `Loop`: the tile's columns, its rows, and then those that are outside it."""
    table, depth, arrays, first = pointer(loops), loops.shape[1], len(roles), pointer(scratch)
    tiles, masks = local(first, MAX_REGISTERS), local(width, MAX_REGISTERS)
    offsets, fetched, matrices = local(width, MAX_REGISTERS), local(width, MAX_REGISTERS), 1
    for i in range(MAX_REGISTERS if len(scratch) > MAX_REGISTERS * register else len(scratch) // register):
        tiles[i], masks[i], fetched[i] = advance(first, i * register), -1, 0
        fence()
    for loop in range(2, depth):
        matrices *= table[loop]
        fence()
    across, down = (table[0] + width - 1) // width, (table[1] + height - 1) // height
    for number in range(matrices * down * across):
        left, top = number % across * width, number // across % down * height
        columns, rows = min(width, table[0] - left), min(height, table[1] - top)
        size = columns * rows
        for i in range(arrays):
            strides, tile = advance(table, (i + 1) * depth), advance(first, i * register)
            step, pitch, rest = strides[0], strides[1], number // (across * down)
            offset = left * step + top * pitch
            for loop in range(2, depth):
                offset += rest % table[loop] * strides[loop]
                rest //= table[loop]
                fence()
            place, tiles[i] = advance(pointer_at(addresses[i]), offset), tile
            is_packed = step == 1 and (rows == 1 or pitch == columns) and size % LANES == 0
            if is_packed and (i < inputs or roles[i] == _STORED):
                tiles[i], size_held = place, 0
            elif i >= inputs or roles[i] == _UNREAD or (fetched[i] == columns << 32 | rows and offsets[i] == offset):
                size_held = fetched[i]
            else:
                masks[i], size_held = -1 if step or pitch else 0, columns << 32 | rows
                copy_tile(place, step, pitch, columns if masks[i] else LANES, rows if masks[i] else 1, tile, columns)
            offsets[i], fetched[i] = offset, size_held
        for k in range(len(steps)):
            a, b, c = steps[k, 2], steps[k, 3], steps[k, 4]
            operands = size, tiles[steps[k, 1]], tiles[a], tiles[b], tiles[c], masks[a], masks[b], masks[c]
            specialized(_sweep, COUNT, steps[k, 0], operands)
        for i in range(inputs, arrays):
            step, pitch = table[(i + 1) * depth], table[(i + 1) * depth + 1]
            if roles[i] != _STORED:
                _add_up(tiles[i], columns, rows, advance(pointer(totals), roles[i] + offsets[i]), step, pitch)
            elif not (step == 1 and (rows == 1 or pitch == columns) and size % LANES == 0):
                _copy_rows(tiles[i], columns, advance(pointer_at(addresses[i]), offsets[i]), pitch, columns, rows)
