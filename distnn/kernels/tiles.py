"""The kernels behind `Product`. Each keeps a tile of sums in registers while it runs along the depth."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distnn.kernels.jit import inline, kernel
from distnn.kernels.memory import Array
from distnn.kernels.vectors import (
    LANES,
    REGISTERS,
    advance,
    at_least,
    fma,
    load,
    load_first,
    local,
    pointer,
    prefetch,
    splat,
    store,
    store_first,
    sum_lanes,
)

OVERWRITE, ADD, BIAS_BY_ROW, BIAS_BY_COLUMN = range(4)

# Block sizes set the order of summation, so they depend on nothing but the CPU type.
_DEPTH_BLOCK = 256 if LANES < 16 else 128  # A panel of b stays in the first-level cache,
_ROW_BLOCK = 192  # and a block of a in the second.
_A_PITCH = _ROW_BLOCK + 16
_PANEL_ROOM = _DEPTH_BLOCK * 4 * LANES
ROOM = _PANEL_ROOM + _DEPTH_BLOCK * _A_PITCH


class Kind(NamedTuple):
    """A family of kernels, and the (rows, columns) of the tiles that fit this CPU's registers."""

    compile: Callable[[int, int], Callable[..., None]]
    shapes: tuple[tuple[int, int], ...]


@inline
def _section(tables: Array, start: int) -> Any:
    first, length = advance(pointer(tables), start), tables.shape[1]
    return first, advance(first, length), advance(first, 2 * length)


@inline
def _pack_rows(a: Any, row_a: Any, rows: int, depth_a: Any, depth: int, packed: Any) -> None:
    for k in range(depth):
        source, target = advance(a, depth_a[k]), advance(packed, k * _A_PITCH)
        for m in range(0, rows, LANES):
            if m + LANES <= rows and row_a[m + LANES - 1] - row_a[m] == LANES - 1:
                store(target, m, load(source, row_a[m]))
            else:
                for row in range(m, min(m + LANES, rows)):
                    target[row] = source[row_a[row]]


@functools.cache
def _lanes_along_columns(height: int, width: int) -> Callable[..., None]:
    size = height * width

    @kernel
    def multiply(
        a_memory: Array,
        b_memory: Array,
        c_memory: Array,
        bias_memory: Array,
        room: Array,
        parts: Array,
        tables: Array,
        groups: Array,
        mode: int,
        floor: float,
    ) -> None:
        zero, panel, packed_a = splat(0.0), pointer(room), advance(pointer(room), _PANEL_ROOM)
        sums, edge, column_bias = local(zero, size), local(zero, size), local(zero, width)
        a_rows, b_columns = local(panel, height), local(panel, width)
        panel_steps, packed_a_steps = local(mode, _DEPTH_BLOCK), local(mode, _DEPTH_BLOCK)
        for k in range(_DEPTH_BLOCK):
            panel_steps[k], packed_a_steps[k] = k * width * LANES, k * _A_PITCH

        for job in range(groups[0] * len(parts)):
            group, part = job // len(parts), advance(pointer(parts), job % len(parts) * 7)
            a, b = advance(pointer(a_memory), group * groups[1]), advance(pointer(b_memory), group * groups[2])
            c, bias = advance(pointer(c_memory), group * groups[3]), advance(pointer(bias_memory), group * groups[4])
            packs_a, rows, depth, columns = part[0], part[2], part[4], part[6]
            row_a, row_c, _ = _section(tables, part[1])
            column_b, column_c, lanes = _section(tables, part[5])

            for top in range(0, rows, _ROW_BLOCK):
                bottom = min(top + _ROW_BLOCK, rows)
                for front in range(0, max(depth, 1), _DEPTH_BLOCK):
                    steps = min(_DEPTH_BLOCK, depth - front)
                    adds, lowest = mode == ADD or front > 0, splat(floor if front + steps == depth else -np.inf)
                    a_steps, depth_b, _ = _section(tables, part[3] + front)
                    if packs_a:
                        _pack_rows(a, advance(row_a, top), bottom - top, a_steps, steps, packed_a)
                        a_steps = packed_a_steps

                    for left in range(0, columns, width):
                        is_whole, b_steps = True, depth_b
                        for n in range(width):
                            is_whole &= lanes[left + n] == LANES
                            b_columns[n], column_bias[n] = advance(b, column_b[left + n]), zero
                            if mode == BIAS_BY_COLUMN and not adds:
                                column_bias[n] = load_first(bias, column_b[left + n], lanes[left + n])
                        if not is_whole or bottom - top > 4 * height:
                            for k in range(steps):
                                prefetch(b_columns[width - 1], depth_b[k] + width * LANES)
                                for n in range(width):
                                    values = load_first(b_columns[n], depth_b[k], lanes[left + n])
                                    store(panel, (k * width + n) * LANES, values)
                            for n in range(width):
                                b_columns[n] = advance(panel, n * LANES)
                            b_steps = panel_steps

                        for row in range(top, bottom, height):
                            for m in range(height):
                                a_rows[m] = advance(packed_a, row - top + m) if packs_a else advance(a, row_a[row + m])
                                for n in range(width):
                                    sums[m * width + n] = column_bias[n]
                            if mode == BIAS_BY_ROW and not adds:
                                for m in range(height):
                                    for n in range(width):
                                        sums[m * width + n] = splat(bias[min(row + m, rows - 1)])

                            for k in range(steps):
                                a_step, b_step = a_steps[k], b_steps[k]
                                for m in range(height):
                                    factor = splat(a_rows[m][a_step])
                                    for n in range(width):
                                        sums[m * width + n] = fma(
                                            factor, load(b_columns[n], b_step), sums[m * width + n]
                                        )

                            if is_whole and row + height <= bottom:
                                if adds:
                                    for i in range(size):
                                        sums[i] = sums[i] + load(
                                            c, row_c[row + i // width] + column_c[left + i % width]
                                        )
                                for i in range(size):
                                    store(
                                        c,
                                        row_c[row + i // width] + column_c[left + i % width],
                                        at_least(sums[i], lowest),
                                    )
                                continue
                            # Indexing `sums` by a variable would move it from registers to memory.
                            for i in range(size):
                                edge[i] = sums[i]
                            for i in range(min(height, bottom - row) * width):
                                at, count = (
                                    row_c[row + i // width] + column_c[left + i % width],
                                    lanes[left + i % width],
                                )
                                if count:
                                    total = edge[i] + load_first(c, at, count) if adds else edge[i]
                                    store_first(c, at, at_least(total, lowest), count)

    return multiply


@functools.cache
def _lanes_along_depth(height: int, width: int) -> Callable[..., None]:
    size = height * width

    @kernel
    def add_dot_products(
        a_memory: Array,
        b_memory: Array,
        c_memory: Array,
        bias_memory: Array,
        room: Array,
        parts: Array,
        tables: Array,
        groups: Array,
        mode: int,
        floor: float,
    ) -> None:
        sums, totals = local(splat(0.0), size), local(np.float32(0), size)
        a_rows, b_columns = local(pointer(room), height), local(pointer(room), width)
        for job in range(groups[0] * len(parts)):
            group, part = job // len(parts), advance(pointer(parts), job % len(parts) * 7)
            a, b = advance(pointer(a_memory), group * groups[1]), advance(pointer(b_memory), group * groups[2])
            c, rows, depth, columns = advance(pointer(c_memory), group * groups[3]), part[2], part[4], part[6]
            row_a, row_c, _ = _section(tables, part[1])
            depth_a, depth_b, lanes = _section(tables, part[3])
            column_b, column_c, _ = _section(tables, part[5])

            for front in range(0, depth, _DEPTH_BLOCK // 2):
                back = min(front + _DEPTH_BLOCK // 2, depth)
                for left in range(0, columns, width):
                    for n in range(width):
                        b_columns[n] = advance(b, column_b[left + n])
                    for row in range(0, rows, height):
                        for m in range(height):
                            a_rows[m] = advance(a, row_a[row + m])
                        for i in range(size):
                            sums[i] = splat(0.0)
                        for k in range(front, back):
                            a_step, b_step, count = depth_a[k], depth_b[k], lanes[k]
                            if count == LANES:
                                for i in range(size):
                                    sums[i] = fma(
                                        load(a_rows[i // width], a_step), load(b_columns[i % width], b_step), sums[i]
                                    )
                            elif count < LANES:
                                for m in range(height):
                                    factor = load_first(a_rows[m], a_step, count)
                                    for n in range(width):
                                        values = load_first(b_columns[n], b_step, count)
                                        sums[m * width + n] = fma(factor, values, sums[m * width + n])
                        for i in range(size):
                            totals[i] = sum_lanes(sums[i])
                        for m in range(min(height, rows - row)):
                            for n in range(min(width, columns - left)):
                                c[row_c[row + m] + column_c[left + n]] += totals[m * width + n]

    return add_dot_products


@functools.cache
def _channelwise(height: int, width: int) -> Callable[..., None]:
    @kernel
    def multiply(
        a_memory: Array,
        b_memory: Array,
        c_memory: Array,
        bias_memory: Array,
        room: Array,
        parts: Array,
        tables: Array,
        groups: Array,
        mode: int,
        floor: float,
    ) -> None:
        a, b, c, bias = pointer(a_memory), pointer(b_memory), pointer(c_memory), pointer(bias_memory)
        sums, a_rows = local(splat(0.0), height), local(a, height)
        for job in range(len(parts)):
            part = advance(pointer(parts), job * 7)
            rows, depth, columns = part[2], part[4], part[6]
            row_a, row_c, _ = _section(tables, part[1])
            depth_a, depth_b, _ = _section(tables, part[3])
            channels, _, lanes = _section(tables, part[5])

            for front in range(0, max(depth, 1), 64):
                back = min(front + 64, depth)
                adds, lowest = mode == ADD or front > 0, splat(floor if back == depth else -np.inf)
                for row in range(0, rows, height):
                    for column in range(columns):
                        channel, count = channels[column], lanes[column]
                        start = load_first(bias, channel, count) if mode == BIAS_BY_COLUMN and not adds else splat(0.0)
                        for m in range(height):
                            a_rows[m], sums[m] = advance(a, row_a[row + m] + channel), start
                        for k in range(front, back):
                            factor = load_first(b, depth_b[k] + channel, count)
                            for m in range(height):
                                sums[m] = fma(load_first(a_rows[m], depth_a[k], count), factor, sums[m])
                        for m in range(height):
                            if row + m < rows:
                                at = row_c[row + m] + channel
                                total = sums[m] + load_first(c, at, count) if adds else sums[m]
                                store_first(c, at, at_least(total, lowest), count)

    return multiply


# Vectors run along the columns, and each value of a is broadcast: the ordinary matrix product.
LANES_ALONG_COLUMNS = Kind(
    _lanes_along_columns, ((6, 2), (4, 3), (8, 1)) if REGISTERS == 16 else ((6, 4), (8, 2), (8, 1))
)
# Vectors run along the depth, and the lanes are summed last. It always adds to c, and takes no bias.
LANES_ALONG_DEPTH = Kind(_lanes_along_depth, ((4, 3), (3, 4)) if REGISTERS == 16 else ((5, 3), (5, 4)))
# Each column is a channel with its own values of a, at the same offset in all three arrays: depthwise convolution.
CHANNELWISE = Kind(_channelwise, ((6, 1),))
