"""Matrix products whose rows, columns and depth are tables of offsets rather than strides:

    c[row_c[m] + column_c[n]] = sum over k of a[row_a[m] + depth_a[k]] * b[depth_b[k] + column_b[n]]

Dense layers and convolutions with any stride, padding, dilation, grouping and memory order differ only in their
tables, so a few compiled kernels serve all of them, and nothing is unfolded or padded in memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distnn.kernels import tiles
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.vectors import LANES

_NO_BIAS = np.zeros(0, FLOAT)
# From this many floats between the steps of a sum, the lines of `a` crowd into too few cache sets.
_FAR = 128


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


def table(*axes: tuple[Array | range, int, int]) -> Array:
    """Offsets into two arrays for every combination of indices. An axis is (indices, first stride, second stride)."""
    offsets = np.zeros((2, 1), np.int64)
    for indices, *strides in axes:
        offsets = (offsets[:, :, None] + np.outer(strides, np.asarray(indices, np.int64))[:, None, :]).reshape(2, -1)
    return offsets


class Product:
    """Parts, laid out for the tile that wastes least on them. Made once per shape, and shared between threads."""

    def __init__(self, kind: tiles.Kind, parts: Sequence[Part], groups: Groups, bias_by_row: bool = False) -> None:
        self._extents = [max((_extents(part, kind, groups)[array] for part in parts), default=0) for array in range(3)]
        if kind is tiles.LANES_ALONG_DEPTH:
            parts = [part._replace(depth=_whole_first(_vectors(part.depth))) for part in parts]
        else:
            parts = [part._replace(columns=_vectors(part.columns)) for part in parts]
        shape = min(kind.shapes, key=lambda shape: sum(_cycles(part, *shape) for part in parts))
        self._kernel = kind.compile(*shape)
        self._bias_mode = tiles.BIAS_BY_ROW if bias_by_row else tiles.BIAS_BY_COLUMN

        entries, layouts, start = [np.zeros((3, 0), np.int64)], [], 0
        for part in parts:
            is_far = part.depth.shape[1] > 1 and abs(part.depth[0, 1] - part.depth[0, 0]) >= _FAR
            layout = [int(is_far and part.columns.shape[1] > shape[1])]
            for offsets in part:
                entries.append(_padded(offsets, max(shape)))
                layout += [start, offsets.shape[1]]
                start += entries[-1].shape[1]
            layouts.append(layout)
        self._tables = np.array(layouts, np.int64).reshape(-1, 7), np.concatenate(entries, axis=1), np.array(groups)

    def __call__(
        self,
        a: Array,
        b: Array,
        c: Array,
        room: Array,
        bias: Array | None = None,
        relu: bool = False,
        add: bool = False,
    ) -> None:
        """Write to flat `c`, or with `add` add to it. `room` is scratch memory of `tiles.ROOM` floats."""
        if a.size < self._extents[0] or b.size < self._extents[1] or c.size < self._extents[2]:
            raise ValueError(f"A product needs arrays of {self._extents} values, but got {[a.size, b.size, c.size]}.")
        mode = tiles.ADD if add else tiles.OVERWRITE if bias is None else self._bias_mode
        inputs = a, b, _NO_BIAS if bias is None else bias
        self._kernel(inputs, (c, room), self._tables, mode, 0.0 if relu else -math.inf)


def _vectors(offsets: Array) -> Array:
    """Gather entries that are neighbours in both arrays into vectors. The third row says how many lanes each fills."""
    entries = np.arange(offsets.shape[1])
    starts_run = np.r_[True, (np.diff(offsets) != 1).any(axis=0)][: len(entries)]
    starts = entries[(entries - np.maximum.accumulate(entries * starts_run)) % LANES == 0]
    return np.vstack([offsets[:, starts], np.diff(starts, append=len(entries))])


def _whole_first(vectors: Array) -> Array:
    return vectors[:, np.argsort(vectors[2] < LANES, kind="stable")]


def _padded(offsets: Array, extra: int) -> Array:
    """Let a tile overhang the table's end: it finds valid offsets there, and vectors of no lanes."""
    padded = np.zeros((3, offsets.shape[1] + extra), np.int64)
    padded[: len(offsets), : offsets.shape[1]] = offsets
    padded[:2, offsets.shape[1] :] = offsets[:2, -1:] if offsets.size else 0
    return padded


def _cycles(part: Part, height: int, width: int) -> float:
    tile_count = math.ceil(part.rows.shape[1] / height) * math.ceil(part.columns.shape[1] / width)
    return tile_count * (part.depth.shape[1] + 1) * (max(height * width, 1.4 * (height + width)) + (height + width) / 4)


def _extents(part: Part, kind: tiles.Kind, groups: Groups) -> tuple[int, int, int]:
    """How many values of a, b and c the part reaches."""
    rows, depth, columns = (offsets.max(axis=1) if offsets.size else np.zeros(2, int) for offsets in part)
    a = rows[0] + depth[0] + (columns[0] if kind is tiles.CHANNELWISE else 0) + (groups.count - 1) * groups.a + 1
    b = depth[1] + columns[0] + (groups.count - 1) * groups.b + 1
    c = rows[1] + columns[1] + (groups.count - 1) * groups.c + 1
    return (int(a), int(b), int(c)) if part.depth.size else (0, 0, int(c))
