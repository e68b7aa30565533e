"""Matrix products whose rows, columns and depth are given by tables of offsets rather than by strides:

    c[row_c[m] + column_c[n]] = sum over k of a[row_a[m] + depth_a[k]] * b[depth_b[k] + column_b[n]]

Dense layers and convolutions with any stride, padding, dilation, grouping and memory order differ only in their tables,
so a few compiled kernels serve all of them, and nothing is unfolded or padded in memory.

Each kernel keeps a tile of sums in registers while it runs along the depth. All take flat `inputs` (a, b, bias) and
`outputs` (c, scratch memory), the `layout` that `Product` made, a `mode` that says what to do with c and the bias, and
a `floor` for the result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distnn.kernels.jit import inline, kernel
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.vectors import (
    LANES,
    REGISTERS,
    advance,
    at_least,
    fence,
    fma,
    load,
    load_first,
    local,
    opaque,
    pointer,
    prefetch,
    settle,
    splat,
    store,
    store_first,
    sum_lanes,
    transpose_square,
)

_NO_BIAS = np.zeros(0, FLOAT)
# From this many floats between the steps of a sum, the lines of `a` crowd into too few cache sets.
_FAR = 128

OVERWRITE, ADD, BIAS_BY_ROW, BIAS_BY_COLUMN = range(4)
# Block sizes set the order of summation, so they depend on nothing but the CPU type.
_DEPTH_BLOCK = 256 if LANES < 16 else 128  # A panel of b stays in the first-level cache,
_ROW_BLOCK = 384  # and a block of a in the second.
_A_PITCH = _ROW_BLOCK + 16
_PANEL_FLOATS, _BIAS_FLOATS = _DEPTH_BLOCK * 4 * LANES, 8 * LANES
WORKSPACE_FLOATS = _PANEL_FLOATS + _BIAS_FLOATS + _DEPTH_BLOCK * _A_PITCH
_FEW_REGISTERS = REGISTERS == 16


class Part(NamedTuple):
    """One product. Each table has two rows of offsets: rows into (a, c), depth into (a, b), columns into (b, c)."""

    rows: Array
    depth: Array
    columns: Array


class Groups(NamedTuple):
    """Repeats every part `count` times, moving this far along each array each time."""

    count: int = 1  # type: ignore[assignment]
    a: int = 0
    b: int = 0
    c: int = 0
    bias: int = 0


class Kind(NamedTuple):
    """A family of kernels, and the (rows, columns) of the tiles that fit this CPU's registers."""

    compile: Callable[[int, int], Callable[..., None]]
    shapes: tuple[tuple[int, int], ...]


def table(*axes: tuple[Array | range, int, int]) -> Array:
    """Returns offsets into two arrays for every combination of indices. An axis is (indices, stride, stride)."""
    offsets = np.zeros((2, 1), np.int64)
    for indices, *strides in axes:
        offsets = (offsets[:, :, None] + np.outer(strides, np.asarray(indices, np.int64))[:, None, :]).reshape(2, -1)
    return offsets


class Product:
    """Runs `parts` with the tile shape that wastes least on them. It is made once per shape, and is thread-safe.

    `b_step` is the distance between neighbouring columns of b. If it is not 1, b's depth must be contiguous instead,
    and `LANES_ALONG_COLUMNS` transposes each piece as it packs it. It then takes no bias by column.
    """

    def __init__(
        self, kind: Kind, parts: Sequence[Part], groups: Groups, bias_by_row: bool = False, b_step: int = 1
    ) -> None:
        self._extents = [max((_extents(part, kind, groups)[array] for part in parts), default=0) for array in range(3)]
        if kind is LANES_ALONG_DEPTH:
            parts = [part._replace(depth=_whole_first(_vectors(part.depth))) for part in parts]
        else:
            parts = [part._replace(columns=_vectors(part.columns, b_step)) for part in parts]
        shape = min(kind.shapes, key=lambda shape: sum(_cycles(part, *shape) for part in parts))
        self._kernel = kind.compile(*shape)
        self._bias_mode = BIAS_BY_ROW if bias_by_row else BIAS_BY_COLUMN

        entries, layouts, start = [np.zeros((3, 0), np.int64)], [], 0
        for part in parts:
            is_far = part.depth.shape[1] > 1 and abs(part.depth[0, 1] - part.depth[0, 0]) >= _FAR
            layout = [int(is_far and part.columns.shape[1] > shape[1])]
            for offsets in part:
                entries.append(_padded(offsets, max(shape)))
                layout += [start, offsets.shape[1]]
                start += entries[-1].shape[1]
            layouts.append(layout)
        self._tables = (
            np.array(layouts, np.int64).reshape(-1, 7),
            np.concatenate(entries, axis=1),
            np.array([*groups, b_step]),
        )

    def __call__(
        self,
        a: Array,
        b: Array,
        c: Array,
        workspace: Array,
        bias: Array | None = None,
        relu: bool = False,
        add: bool = False,
    ) -> None:
        """Writes to flat `c`, or with `add` adds to it. `workspace` is scratch memory of `WORKSPACE_FLOATS` floats."""
        if a.size < self._extents[0] or b.size < self._extents[1] or c.size < self._extents[2]:
            raise ValueError(f"A product needs arrays of {self._extents} values, but got {[a.size, b.size, c.size]}.")
        mode = ADD if add else OVERWRITE if bias is None else self._bias_mode
        inputs = a, b, _NO_BIAS if bias is None else bias
        self._kernel(inputs, (c, workspace), self._tables, mode, 0.0 if relu else -math.inf)


def _vectors(offsets: Array, first_step: int = 1) -> Array:
    """Groups entries that are neighbours in both arrays into vectors. A third row says how many lanes each fills."""
    entries = np.arange(offsets.shape[1])
    starts_run = np.r_[True, (np.diff(offsets) != [[first_step], [1]]).any(axis=0)][: len(entries)]
    starts = entries[(entries - np.maximum.accumulate(entries * starts_run)) % LANES == 0]
    return np.vstack([offsets[:, starts], np.diff(starts, append=len(entries))])


def _whole_first(vectors: Array) -> Array:
    return vectors[:, np.argsort(vectors[2] < LANES, kind="stable")]


def _padded(offsets: Array, extra: int) -> Array:
    """Pads a table with valid offsets and empty vectors, so that a tile may run past its end."""
    padded = np.zeros((3, offsets.shape[1] + extra), np.int64)
    padded[: len(offsets), : offsets.shape[1]] = offsets
    padded[:2, offsets.shape[1] :] = offsets[:2, -1:] if offsets.size else 0
    return padded


def _cycles(part: Part, height: int, width: int) -> float:
    tile_count = math.ceil(part.rows.shape[1] / height) * math.ceil(part.columns.shape[1] / width)
    return tile_count * (part.depth.shape[1] + 1) * (max(height * width, 1.4 * (height + width)) + (height + width) / 4)


def _extents(part: Part, kind: Kind, groups: Groups) -> tuple[int, int, int]:
    """Returns how many values of a, b and c the part reaches."""
    rows, depth, columns = (offsets.max(axis=1) if offsets.size else np.zeros(2, int) for offsets in part)
    a = rows[0] + depth[0] + (columns[0] if kind is CHANNELWISE else 0) + (groups.count - 1) * groups.a + 1
    b = depth[1] + columns[0] + (groups.count - 1) * groups.b + 1
    c = rows[1] + columns[1] + (groups.count - 1) * groups.c + 1
    return (int(a), int(b), int(c)) if part.depth.size else (0, 0, int(c))


@inline
def add_outer_product(sums: Any, rows: Any, step: int, height: int, factors: Any, width: int) -> None:
    """Takes one step of a tile: sums[m, n] += rows[m][step] * factors[n]. The sizes must be constants."""
    for m in range(height):
        factor = splat(rows[m][step])
        for n in range(width):
            sums[m * width + n] = fma(factor, factors[n], sums[m * width + n])
            settle(sums[m * width + n])
        fence()


@inline
def _section(parts: Array, tables: Array, part: int, which: int) -> Any:
    """Returns the length, both offset tables and lane counts of a part's rows (0), depth (1) or columns (2)."""
    first, pitch = advance(pointer(tables), parts[part, 2 * which + 1]), tables.shape[1]
    return parts[part, 2 * which + 2], first, advance(first, pitch), advance(first, 2 * pitch)


@inline
def _pack_rows(a: Any, row_a: Any, rows: int, depth_a: Any, depth: int, packed: Any) -> None:
    for k in range(depth):
        source, target = advance(a, depth_a[k]), advance(packed, k * _A_PITCH)
        for m in range(0, rows, LANES):
            prefetch(a, depth_a[k + 4] + row_a[m])
            if m + LANES <= rows and row_a[m + LANES - 1] - row_a[m] == LANES - 1:
                store(target, m, load(source, row_a[m]))
            else:
                for row in range(m, min(m + LANES, rows)):
                    target[row] = source[row_a[row]]


@inline
def _pack_columns(b_columns: Any, lanes: Any, width: int, depth_b: Any, depth: int, panel: Any) -> None:
    for k in range(depth):
        for n in range(width):
            store(panel, (k * width + n) * LANES, load_first(b_columns[n], depth_b[k], lanes[n]))
    for n in range(width):
        b_columns[n] = advance(panel, n * LANES)


@inline
def _pack_transposed(b_columns: Any, lanes: Any, width: int, step: int, first: int, depth: int, panel: Any) -> None:
    for n in range(opaque(width)):  # One copy of this loop is enough, and compiles sooner.
        source, target, done = advance(b_columns[n], first), advance(panel, n * LANES), 0
        while lanes[n] == LANES and done + LANES <= depth:
            transpose_square(advance(source, done), step, advance(target, done * width * LANES), width * LANES)
            done += LANES
        for k in range(done, depth):
            store(target, k * width * LANES, splat(0.0))
            for lane in range(lanes[n]):
                target[k * width * LANES + lane] = source[lane * step + k]
                fence()
        b_columns[n] = target


@inline
def _finish(c: Any, at: int, count: int, total: Any, adds: bool, lowest: Any) -> None:
    if count:
        store_first(c, at, at_least(total + load_first(c, at, count) if adds else total, lowest), count)


@functools.cache
def _lanes_along_columns(height: int, width: int) -> Callable[..., None]:
    size = height * width

    @kernel
    def multiply(inputs: Any, outputs: Any, layout: Any, mode: int, floor: float) -> None:
        parts, tables, groups = layout
        panel = pointer(outputs[1])
        # The bias and the floor wait in memory, as the tile needs every register.
        column_bias, packed_a = advance(panel, _PANEL_FLOATS), advance(panel, _PANEL_FLOATS + _BIAS_FLOATS)
        sums, edge, lowest = local(splat(0.0), size), local(splat(0.0), size), advance(column_bias, width * LANES)
        a_rows, b_columns, factors = local(panel, height), local(panel, width), local(splat(0.0), width)
        panel_steps, packed_a_steps = local(mode, _DEPTH_BLOCK), local(mode, _DEPTH_BLOCK)
        for k in range(_DEPTH_BLOCK):
            panel_steps[k], packed_a_steps[k] = k * width * LANES, k * _A_PITCH

        for job in range(groups[0] * len(parts)):
            group, part = job // len(parts), job % len(parts)
            a, b = advance(pointer(inputs[0]), group * groups[1]), advance(pointer(inputs[1]), group * groups[2])
            c, bias = advance(pointer(outputs[0]), group * groups[3]), advance(pointer(inputs[2]), group * groups[4])
            (rows, row_a, row_c, _), packs_a = _section(parts, tables, part, 0), parts[part, 0]
            depth, depth_a, depth_b, _ = _section(parts, tables, part, 1)
            columns, column_b, column_c, lanes = _section(parts, tables, part, 2)

            for top in range(0, rows, _ROW_BLOCK):
                bottom = min(top + _ROW_BLOCK, rows)
                for front in range(0, max(depth, 1), _DEPTH_BLOCK):
                    steps, a_steps = min(_DEPTH_BLOCK, depth - front), advance(depth_a, front)
                    adds = mode == ADD or front > 0
                    store(lowest, 0, splat(floor if front + steps == depth else -np.inf))
                    is_near = steps < 2 or depth_a[front + 1] - depth_a[front] == 1
                    if packs_a:
                        _pack_rows(a, advance(row_a, top), bottom - top, a_steps, steps, packed_a)
                        a_steps = packed_a_steps

                    for left in range(0, columns, width):
                        is_whole, b_steps = True, advance(depth_b, front)
                        for n in range(width):
                            is_whole &= lanes[left + n] == LANES
                            b_columns[n], values = advance(b, column_b[left + n]), splat(0.0)
                            if mode == BIAS_BY_COLUMN and not adds:
                                values = load_first(bias, column_b[left + n], lanes[left + n])
                            store(column_bias, n * LANES, values)
                        if groups[5] != 1:
                            _pack_transposed(
                                b_columns, advance(lanes, left), width, groups[5], b_steps[0], steps, panel
                            )
                            b_steps = panel_steps
                        elif not is_whole or bottom - top > 4 * height:
                            _pack_columns(b_columns, advance(lanes, left), width, b_steps, steps, panel)
                            b_steps = panel_steps

                        next_left, next_front = (left + width, front) if left + width < columns else (0, front + steps)
                        next_steps = min(_DEPTH_BLOCK, depth - next_front)
                        fetched, share = 0, -(-next_steps * height // (bottom - top))
                        for row in range(top, bottom, height):
                            for m in range(height):
                                a_rows[m] = advance(packed_a, row - top + m) if packs_a else advance(a, row_a[row + m])
                            if mode == BIAS_BY_ROW and not adds:
                                for i in range(size):
                                    sums[i] = splat(bias[min(row + i // width, rows - 1)])
                            else:
                                for i in range(size):
                                    sums[i] = load(column_bias, i % width * LANES)

                            # While this tile is summed, memory delivers its part of c, the next tile's rows of a, and
                            # a share of the next panel of b.
                            for m in range(height):
                                for n in range(width):
                                    prefetch(c, row_c[row + m] + column_c[left + n])
                            if left == 0 and not packs_a and row + height < rows and is_near:
                                for k in range(0, steps, LANES):
                                    for m in range(height):
                                        prefetch(a, row_a[row + height + m] + a_steps[k])
                            for k in range(fetched, min(fetched + share, next_steps)):
                                at = depth_b[next_front + k]
                                if groups[5] != 1:
                                    at = depth_b[next_front] + k % LANES * groups[5] + k // LANES * LANES
                                for n in range(width):
                                    prefetch(b, column_b[next_left + n] + at)
                            fetched += share

                            for k in range(steps):
                                for n in range(width):
                                    factors[n] = load(b_columns[n], b_steps[k])
                                add_outer_product(sums, a_rows, a_steps[k], height, factors, width)

                            if is_whole and row + height <= bottom:
                                if adds:
                                    for i in range(size):
                                        sums[i] = sums[i] + load(
                                            c, row_c[row + i // width] + column_c[left + i % width]
                                        )
                                for i in range(size):
                                    sums[i] = at_least(sums[i], load(lowest, 0))
                                for i in range(size):
                                    store(c, row_c[row + i // width] + column_c[left + i % width], sums[i])
                                continue
                            # Indexing `sums` by a variable would move it from registers to memory.
                            for i in range(size):
                                edge[i] = sums[i]
                            for m in range(min(height, bottom - row)):
                                for n in range(width):
                                    at = row_c[row + m] + column_c[left + n]
                                    _finish(c, at, lanes[left + n], edge[m * width + n], adds, load(lowest, 0))

    return multiply


@functools.cache
def _lanes_along_depth(height: int, width: int) -> Callable[..., None]:
    size = height * width

    @kernel
    def add_dot_products(inputs: Any, outputs: Any, layout: Any, mode: int, floor: float) -> None:
        parts, tables, groups = layout
        sums, totals = local(splat(0.0), size), local(np.float32(0), size)
        a_rows, b_columns = local(pointer(outputs[1]), height), local(pointer(outputs[1]), width)
        for job in range(groups[0] * len(parts)):
            group, part = job // len(parts), job % len(parts)
            a, b = advance(pointer(inputs[0]), group * groups[1]), advance(pointer(inputs[1]), group * groups[2])
            c = advance(pointer(outputs[0]), group * groups[3])
            rows, row_a, row_c, _ = _section(parts, tables, part, 0)
            depth, depth_a, depth_b, lanes = _section(parts, tables, part, 1)
            columns, column_b, column_c, _ = _section(parts, tables, part, 2)

            for front in range(0, depth, _DEPTH_BLOCK):
                back, whole = min(front + _DEPTH_BLOCK, depth), front
                while whole < back and lanes[whole] == LANES:  # The table lists the whole vectors first.
                    whole += 1
                for left in range(0, columns, width):
                    for n in range(width):
                        b_columns[n] = advance(b, column_b[left + n])
                    for row in range(0, rows, height):
                        for m in range(height):
                            a_rows[m] = advance(a, row_a[row + m])
                        for i in range(size):
                            sums[i] = splat(0.0)
                        for k in range(front, whole):
                            for i in range(size):
                                # The shorter side's vectors stay in registers while the longer side's pass by.
                                m, n = (i // width, i % width) if width <= height else (i % height, i // height)
                                factors = load(a_rows[m], depth_a[k]), load(b_columns[n], depth_b[k])
                                sums[m * width + n] = fma(factors[0], factors[1], sums[m * width + n])
                            fence()
                        for k in range(whole, back):
                            for i in range(size):
                                factor = load_first(a_rows[i // width], depth_a[k], min(lanes[k], LANES - 1))
                                other = load_first(b_columns[i % width], depth_b[k], min(lanes[k], LANES - 1))
                                sums[i] = fma(factor, other, sums[i])
                        for i in range(size):
                            totals[i] = sum_lanes(sums[i])
                        for m in range(min(height, rows - row)):
                            for n in range(min(width, columns - left)):
                                c[row_c[row + m] + column_c[left + n]] += totals[m * width + n]

    return add_dot_products


@functools.cache
def _channelwise(height: int, width: int) -> Callable[..., None]:
    @kernel
    def multiply(inputs: Any, outputs: Any, layout: Any, mode: int, floor: float) -> None:
        parts, tables, _ = layout
        a, b, c, bias = pointer(inputs[0]), pointer(inputs[1]), pointer(outputs[0]), pointer(inputs[2])
        sums, a_rows = local(splat(0.0), height), local(a, height)
        for part in range(len(parts)):
            rows, row_a, row_c, _ = _section(parts, tables, part, 0)
            depth, depth_a, depth_b, _ = _section(parts, tables, part, 1)
            columns, channels, _, lanes = _section(parts, tables, part, 2)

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
                                _finish(c, row_c[row + m] + channel, count, sums[m], adds, lowest)

    return multiply


# Vectors run along the columns, and each value of a is broadcast: the ordinary matrix product.
LANES_ALONG_COLUMNS = Kind(
    _lanes_along_columns, ((6, 2), (4, 3), (8, 1)) if _FEW_REGISTERS else ((6, 4), (8, 2), (8, 1))
)
# Vectors run along the depth, and the lanes are summed last. It always adds to c, and takes no bias.
LANES_ALONG_DEPTH = Kind(_lanes_along_depth, ((4, 3), (3, 4), (5, 2)) if _FEW_REGISTERS else ((5, 3), (5, 4)))
# Each column is a channel with its own values of a, at the same offset in all three arrays: depthwise convolution.
CHANNELWISE = Kind(_channelwise, ((6, 1), (9, 1)))
