"""A row's key: a 128-bit hash of its values, whatever their type and however they were stored.

Saved runs depend on these bytes: a change to them changes every shard, and so every trained model.

Rows packed by column: the unit in which they are moved, sorted and stored.
"""

from __future__ import annotations

import itertools
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from distnn.data.columns import Column, Stored
from distnn.data.values import (
    SPARSITY,
    WIDE,
    Values,
    concatenate,
    flat,
    offsets_of,
    scale_bytes,
    size_in_bytes,
    take,
    to_dense,
    to_sparse,
)
from distnn.kernels.sparse import SparseRows


@dataclass(eq=False)
class Block:
    """Some rows. A `Summary` says what the columns mean."""

    columns: tuple[Values, ...]
    keys: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + sum(map(size_in_bytes, self.columns))

    def take(self, rows: np.ndarray) -> Block:
        return Block(tuple(take(values, rows) for values in self.columns), self.keys.take(rows, axis=0))

    def cut(self, start: int, stop: int) -> Block:
        return Block(tuple(values[start:stop] for values in self.columns), self.keys[start:stop])

    def bounded(self, max_bytes: int) -> Iterator[Block]:
        """Views of the rows, each of about `max_bytes` at most."""
        step = self.rows_in(max_bytes)
        return (self.cut(start, start + step) for start in range(0, len(self), step))

    def rows_in(self, size_bytes: int) -> int:
        return max(1, size_bytes * len(self) // max(1, self.nbytes))

    def split(self, groups: np.ndarray) -> Iterator[tuple[int, Block]]:
        """Each group that has rows, with those rows. `groups` holds a small number for each row."""
        order = np.argsort(groups, kind="stable")
        counts = np.bincount(groups)
        offsets = offsets_of(counts)
        for group in np.flatnonzero(counts).tolist():
            yield group, self if counts[group] == len(self) else self.take(order[offsets[group] : offsets[group + 1]])


def join(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    columns = tuple(map(concatenate, zip(*(block.columns for block in blocks))))
    return Block(columns, np.concatenate([block.keys for block in blocks]))


def coalesce(blocks: Iterable[Block], min_bytes: int) -> Iterator[Block]:
    """The same rows, in blocks of at least `min_bytes` but for the last."""
    held: list[Block] = []
    held_bytes = 0
    for block in blocks:
        held.append(block)
        held_bytes += block.nbytes
        if held_bytes >= min_bytes:
            joined, held, held_bytes = join(held), [], 0
            yield joined
    if held:
        yield join(held)


class BlockFile:
    """Blocks set aside in a nameless file, which vanishes with its process."""

    def __init__(self, folder: str | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, block: Block) -> int:
        """Returns the offset to read it back from."""
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(block, self._file, protocol=5)
        return offset

    def read(self, offset: int) -> Block:
        self._file.seek(offset)
        return pickle.load(self._file)

    def close(self) -> None:
        self._file.close()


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
