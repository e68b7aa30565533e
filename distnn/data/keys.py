"""A row's key: a 128-bit hash of its values, whatever their type and however they were stored.

Saved runs depend on these bytes: a change to them changes every shard, and so every trained model.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from distnn.data.columns import Column, Stored
from distnn.data.values import SPARSITY, WIDE, Values, flat, scale_bytes, size_in_bytes, take, to_dense, to_sparse
from distnn.kernels.sparse import SparseRows

_NARROW = 16  # A column of up to this many values is spelled out in the row's bytes; a wider one is hashed first.
_CHUNK_BYTES = 2**20
_SPARSE_SEED, _INTEGER_SEED = 1, 2  # Keep the three spellings of a row apart.


def row_keys(columns: Sequence[Stored]) -> np.ndarray:
    """The keys, as uint64 of shape (rows, 2), high half first."""
    rows = columns[0][1].shape[0]
    step = max(1, _CHUNK_BYTES * rows // (16 * rows + sum(size_in_bytes(values) for _, values in columns)))
    chunks = [
        _digests(np.hstack([_canonical_bytes(column, values[start : start + step]) for column, values in columns]))
        for start in range(0, rows, step)
    ]
    return np.concatenate(chunks).view(">u8").astype(np.uint64)


def key_sum(keys: np.ndarray) -> int:
    """The keys' exact sum, which stands for the rows in any order."""
    upper, lower = (keys >> np.uint64(32)).sum(axis=0).tolist(), (keys & np.uint64(2**32 - 1)).sum(axis=0).tolist()
    return (upper[0] << 96) + (lower[0] << 64) + (upper[1] << 32) + lower[1]


def rank_order(keys: np.ndarray) -> np.ndarray:
    return np.lexsort((keys[:, 1], keys[:, 0]))


def key_range(keys: np.ndarray, ranges: int) -> np.ndarray:
    """Which of some equal, consecutive ranges each key lies in."""
    return (((keys[:, 0] >> np.uint64(32)) * np.uint64(ranges)) >> np.uint64(32)).astype(np.int64)


def _canonical_bytes(column: Column, values: Values) -> np.ndarray:
    """A fixed number of bytes for each row."""
    if isinstance(values, SparseRows):
        return _wide_digests(values, np.diff(values.offsets))
    if column.kind == "encoded" or column.is_ragged:
        return _digests(values)
    matrix = flat(scale_bytes(values) if column.kind == "pixels" else values)
    floats = matrix.astype("<f4", copy=False)
    if column.size <= _NARROW:
        return np.hstack([floats.view(np.uint8), _lost_in_float32(matrix, floats).view(np.uint8)])
    digests = _digests(floats) if column.size < WIDE else _wide_digests(floats, np.count_nonzero(floats, axis=1))
    if column.kind == "integer":
        inexact = _lost_in_float32(matrix, floats).any(axis=1)
        digests[inexact] = _digests(matrix[inexact].astype("<i8"), _INTEGER_SEED)
    return digests


def _lost_in_float32(matrix: np.ndarray, floats: np.ndarray) -> np.ndarray:
    """Zero for the integers that equal a float32, so that 1 and 1.0 are one value while large ids stay apart."""
    if matrix.dtype.kind == "f":
        return np.zeros(matrix.shape, "<i8")
    return (matrix - np.minimum(floats, np.float32(2**62)).astype(np.int64)).astype("<i8", copy=False)


def _wide_digests(values: Values, nonzeros: np.ndarray) -> np.ndarray:
    """A mostly zero row is spelled as (index, value) pairs, and any other in full."""
    width = values.shape[1]
    mostly_zero = nonzeros * SPARSITY <= width
    if not mostly_zero.any():
        return _digests(to_dense(values, (width,)))
    sparse = to_sparse(take(values, np.flatnonzero(mostly_zero)))
    pairs = np.column_stack([sparse.indices.astype("<i4"), sparse.values.view("<i4")])
    digests = np.empty((len(nonzeros), 16), np.uint8)
    digests[mostly_zero] = _digests(np.split(pairs, sparse.offsets[1:-1]), _SPARSE_SEED)
    digests[~mostly_zero] = _digests(to_dense(take(values, np.flatnonzero(~mostly_zero)), (width,)))
    return digests


def _digests(rows: Iterable[Any], seed: int = 0) -> np.ndarray:
    joined = bytearray().join(map(xxh3_128_digest, rows, itertools.repeat(seed)))
    return np.frombuffer(joined, np.uint8).reshape(-1, 16)
