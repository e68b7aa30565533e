"""Takes, joins and converts a column's values, which are either an array with a row for each index, or sparse rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from distnn.kernels.sparse import SparseRows

Values = np.ndarray | SparseRows

WIDE = 2048  # Narrower rows are always dense.
SPARSITY = 16  # Wide rows are sparse when at most one value in this many is not zero.
FULL_SCALE = 255.0


def suits_sparse(width: int, nonzeros: int, rows: int) -> bool:
    return width >= WIDE and nonzeros * SPARSITY <= width * rows


def offsets_of(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Returns where each of consecutive runs starts, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def row_of_each(offsets: np.ndarray) -> np.ndarray:
    """Returns the row of each entry, given the rows' offsets."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), math.prod(array.shape[1:]))


def take(values: Values, rows: np.ndarray) -> Values:
    """Returns a copy of the given rows."""
    if isinstance(values, np.ndarray):
        return values.take(rows, axis=0)
    starts = values.offsets[rows]
    lengths = values.offsets[rows + 1] - starts
    offsets = offsets_of(lengths)
    entries = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return SparseRows(offsets, values.indices[entries], values.values[entries], values.shape[1])


def concatenate(parts: Sequence[Values]) -> Values:
    """Joins the parts. If some are sparse and some dense, the share of non-zeros decides the result's form."""
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts):
        return np.concatenate(arrays)
    if arrays:
        nonzeros = sum(len(part.values) for part in parts if isinstance(part, SparseRows))
        nonzeros += int(sum(map(np.count_nonzero, arrays)))
        if not suits_sparse(math.prod(arrays[0].shape[1:]), nonzeros, sum(map(len, parts))):
            return np.concatenate([to_dense(part, arrays[0].shape[1:]) for part in parts])
    sparse = [to_sparse(part) for part in parts]
    return SparseRows(
        offsets_of(np.concatenate([np.diff(part.offsets) for part in sparse])),
        np.concatenate([part.indices for part in sparse]),
        np.concatenate([part.values for part in sparse]),
        sparse[0].shape[1],
    )


def to_sparse(values: Values) -> SparseRows:
    if isinstance(values, SparseRows):
        return values
    matrix = flat(values)
    rows, indices = np.nonzero(matrix)
    offsets = offsets_of(np.bincount(rows, minlength=len(matrix)))
    return SparseRows(offsets, indices.astype(np.int32), matrix[rows, indices].astype(np.float32), matrix.shape[1])


def to_dense(values: Values, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Returns the rows as an array. Sparse rows are given `shape`."""
    if isinstance(values, np.ndarray):
        return values
    matrix: np.ndarray = np.zeros(values.shape, dtype)
    matrix[row_of_each(values.offsets), values.indices] = values.values
    return matrix.reshape(len(matrix), *shape)


def size_in_bytes(values: Values) -> int:
    if isinstance(values, SparseRows):
        return values.offsets.nbytes + values.indices.nbytes + values.values.nbytes
    return values.nbytes + (sum(map(len, values)) if values.dtype == object else 0)


def scale_bytes(values: np.ndarray) -> np.ndarray:
    """Converts unsigned bytes to pixels: C-contiguous float32 in [0, 1]."""
    return np.divide(values, np.float32(FULL_SCALE), dtype=np.float32, order="C")


def lost_in_float32(numbers: np.ndarray, floats: np.ndarray) -> np.ndarray:
    """Returns what each number lost in `floats`. With it, 1 and 1.0 are one value while large ids stay apart."""
    if numbers.dtype.kind == "f":
        return np.zeros(numbers.shape, "<i8")
    return (numbers - np.minimum(floats, np.float32(2**62)).astype(np.int64)).astype("<i8", copy=False)
