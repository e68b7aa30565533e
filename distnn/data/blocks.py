"""Stores rows by column in blocks, which are the unit in which rows are moved, sorted and spilled to disk.

Each row has a key: a 128-bit hash of its values, whatever their type and however they were stored. Keys decide the
shards, so a change to the hash changes every trained model, and saved runs could not be resumed.
"""

from __future__ import annotations

import itertools
import math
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
    FULL_SCALE,
    SPARSITY,
    WIDE,
    Values,
    concatenate,
    flat,
    lost_in_float32,
    offsets_of,
    scale_bytes,
    size_in_bytes,
    take,
    to_dense,
    to_sparse,
)
from distnn.kernels.sparse import SparseRows

_NARROW = 16  # A column of up to this many values goes into the key as it is. A wider one is hashed first.
_CHUNK_BYTES = 2**20
_MIN_PIXELS = 64
_SPARSE_SEED, _INTEGER_SEED = 1, 2  # These keep the hashes of dense, sparse and int64 rows apart.


@dataclass(eq=False)
class Block:
    """Holds the columns and the keys of some rows. A `Summary` says what the columns mean.

    The float columns whose places are in `shrunk` are stored as bytes, as `shrink` describes.
    """

    columns: tuple[Values, ...]
    keys: np.ndarray
    shrunk: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + sum(map(size_in_bytes, self.columns))

    def take(self, rows: np.ndarray) -> Block:
        return Block(tuple(take(values, rows) for values in self.columns), self.keys.take(rows, axis=0), self.shrunk)

    def cut(self, start: int, stop: int) -> Block:
        return Block(tuple(values[start:stop] for values in self.columns), self.keys[start:stop], self.shrunk)

    def shrink(self) -> Block:
        """Stores as bytes each wide column of floats that are all k / 255, as images are. No bit is lost."""
        found = {place: _as_bytes(values) for place, values in enumerate(self.columns)}
        found = {place: pixels for place, pixels in found.items() if pixels is not None}
        columns: Any = (found.get(place, values) for place, values in enumerate(self.columns))
        return Block(tuple(columns), self.keys, (*self.shrunk, *found))

    def restore(self) -> Block:
        """Undoes `shrink`."""
        columns = (
            scale_bytes(np.asarray(each)) if place in self.shrunk else each for place, each in enumerate(self.columns)
        )
        return Block(tuple(columns), self.keys)

    def bounded(self, max_bytes: int) -> Iterator[Block]:
        """Cuts the rows into views of about `max_bytes` at most."""
        step = self.rows_in(max_bytes)
        return (self.cut(start, start + step) for start in range(0, len(self), step))

    def rows_in(self, size_bytes: int) -> int:
        """Returns how many average rows fit in `size_bytes`, and at least one."""
        return max(1, size_bytes * len(self) // max(1, self.nbytes))

    def split(self, groups: np.ndarray) -> Iterator[tuple[int, Block]]:
        """Yields each group that has rows, with those rows. `groups` holds a small number for each row."""
        order = np.argsort(groups, kind="stable")
        counts = np.bincount(groups)
        offsets = offsets_of(counts)
        for group in np.flatnonzero(counts).tolist():
            yield group, self if counts[group] == len(self) else self.take(order[offsets[group] : offsets[group + 1]])


def join(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    if len({block.shrunk for block in blocks}) > 1:
        blocks = [block.restore() for block in blocks]
    columns = tuple(map(concatenate, zip(*(block.columns for block in blocks))))
    return Block(columns, np.concatenate([block.keys for block in blocks]), blocks[0].shrunk)


def coalesce(blocks: Iterable[Block], min_bytes: int) -> Iterator[Block]:
    """Joins blocks until each but the last has at least `min_bytes`."""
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
    """Keeps blocks in a temporary file without a name, which vanishes with its process."""

    def __init__(self, folder: str | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, block: Block) -> int:
        """Appends the block, and returns the offset to read it back from."""
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(block, self._file, protocol=5)
        return offset

    def read(self, offset: int) -> Block:
        self._file.seek(offset)
        return pickle.load(self._file)

    def close(self) -> None:
        self._file.close()


def row_keys(columns: Sequence[Stored]) -> np.ndarray:
    """Returns the rows' keys as uint64 of shape (rows, 2), with the high half first."""
    rows = columns[0][1].shape[0]
    step = max(1, _CHUNK_BYTES * rows // (16 * rows + sum(size_in_bytes(values) for _, values in columns)))
    chunks = [
        _digests(np.hstack([_canonical_bytes(column, values[start : start + step]) for column, values in columns]))
        for start in range(0, rows, step)
    ]
    return np.concatenate(chunks).view(">u8").astype(np.uint64)


def key_sum(keys: np.ndarray) -> int:
    """Returns the exact sum of the keys, which is a checksum of the rows in any order."""
    upper, lower = (keys >> np.uint64(32)).sum(axis=0).tolist(), (keys & np.uint64(2**32 - 1)).sum(axis=0).tolist()
    return (upper[0] << 96) + (lower[0] << 64) + (upper[1] << 32) + lower[1]


def rank_order(keys: np.ndarray) -> np.ndarray:
    return np.lexsort((keys[:, 1], keys[:, 0]))


def key_range(keys: np.ndarray, ranges: int) -> np.ndarray:
    """Cuts the space of keys into `ranges` equal parts, and returns the part that each key lies in."""
    return (((keys[:, 0] >> np.uint64(32)) * np.uint64(ranges)) >> np.uint64(32)).astype(np.int64)


def _as_bytes(values: Values) -> np.ndarray | None:
    if not isinstance(values, np.ndarray) or values.dtype != np.float32 or math.prod(values.shape[1:]) < _MIN_PIXELS:
        return None
    for rows in values[:1], values:  # The first row tells most other columns apart.
        with np.errstate(invalid="ignore", over="ignore"):
            pixels = (rows * np.float32(FULL_SCALE)).astype(np.uint8)
        if not np.array_equal(scale_bytes(pixels).view(np.int32), rows.view(np.int32)):
            return None
    return pixels


def _canonical_bytes(column: Column, values: Values) -> np.ndarray:
    """Returns a fixed number of bytes for each row, which are equal for equal values."""
    if isinstance(values, SparseRows):
        return _wide_digests(values, np.diff(values.offsets))
    if column.kind == "encoded" or column.is_ragged:
        return _digests(values)
    matrix = flat(scale_bytes(values) if column.kind == "pixels" else values)
    floats = matrix.astype("<f4", copy=False)
    if column.size <= _NARROW:
        return np.hstack([floats.view(np.uint8), lost_in_float32(matrix, floats).view(np.uint8)])
    digests = _digests(floats) if column.size < WIDE else _wide_digests(floats, np.count_nonzero(floats, axis=1))
    if column.kind == "integer":
        inexact = lost_in_float32(matrix, floats).any(axis=1)
        digests[inexact] = _digests(matrix[inexact].astype("<i8"), _INTEGER_SEED)
    return digests


def _wide_digests(values: Values, nonzeros: np.ndarray) -> np.ndarray:
    """Hashes a mostly zero row as (index, value) pairs, and any other row in full."""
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
