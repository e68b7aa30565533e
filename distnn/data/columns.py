"""Checking one column's values, storing them in their one canonical form, and describing them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from distnn.data.values import (
    WIDE,
    Values,
    offsets_of,
    padded,
    row_of_each,
    scale_bytes,
    suits_sparse,
    to_dense,
    to_sparse,
)
from distnn.kernels.sparse import SparseRows

# Pixels are a byte source's records, scaled when a batch is made. Encoded values are bytes for a transform to decode.
Kind = Literal["float", "integer", "pixels", "encoded"]

RAGGED_FIX = "Pad or trim them all to one shape, or for sequences of any length start input_shape with -1."

_NEGATIVE_ZERO = np.iinfo(np.int32).min  # The bits of -0.0.
_CHUNK_VALUES = 2**17
_MAX_ROW_VALUES = 2**31 - 1  # Sparse indices are int32.


class DataError(ValueError):
    """A fault in the user's rows, which no retry can mend."""


@dataclass(frozen=True, eq=False)
class Column:
    """What is known of a column over some rows. Nothing in it depends on their order or on how they were stored."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    load: int = 0  # The non-zeros of a wide float column, or the bytes of an encoded or ragged one.
    # For labels and weights: the two least and two greatest distinct values, and the least that is not whole.
    # Two at each end, as the outermost may be a loss's ignore_index.
    extremes: np.ndarray = field(default_factory=lambda: np.empty(0))
    shortest: int | None = None  # Set for a ragged column, whose `shape` is that of its longest row.

    @property
    def is_ragged(self) -> bool:
        return self.shortest is not None

    @property
    def is_padded(self) -> bool:
        return self.is_ragged and self.shortest != max(self.shape[0], 1)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_sparse(self, rows: int) -> bool:
        """Whether a model gets this feature as `SparseRows`."""
        is_flat = len(self.shape) == 1 and not self.is_ragged
        return self.kind == "float" and is_flat and suits_sparse(self.size, self.load, rows)

    def row_bytes(self, rows: int) -> int:
        """The nominal size of a row, the same for equal values of any type."""
        if self.kind == "encoded" or self.is_ragged:
            return self.load // rows
        if self.kind == "float" and suits_sparse(self.size, self.load, rows):
            return 8 * self.load // rows
        return 4 * self.size

    def merge(self, other: Column) -> Column:
        if (self.kind == "encoded") != (other.kind == "encoded"):
            raise DataError(f"{self.name} holds both bytes and numbers. Give every row the same type.")
        least, most = sorted((self, other), key=lambda column: column.size)
        if not least.size:  # Empty sequences say nothing of their type or their steps.
            least = replace(least, kind=most.kind, shape=(0, *most.shape[1:]))
        if least.shape[self.is_ragged :] != most.shape[self.is_ragged :]:
            raise ragged(self.name, self.shape, other.shape)
        kind = most.kind if most.kind == least.kind else "float"
        extremes = extremes_of(np.concatenate([self.extremes, other.extremes]))
        shortest = None if self.shortest is None else min(self.shortest, other.shortest or 0)
        return Column(self.name, kind, most.shape, self.load + other.load, extremes, shortest)

    def for_batch(self, values: Values, sparse: bool, padding: int = 0) -> Values:
        """Stored values in the form that a batch holds."""
        if self.is_ragged:
            return padded(np.asarray(values), self.shape[1:], np.float32 if self.kind == "float" else np.int64, padding)
        if sparse:
            return to_sparse(values)
        array = to_dense(values, self.shape)
        if self.kind == "encoded":
            return array
        if self.kind == "pixels":
            return scale_bytes(array)
        return array.astype(np.float32 if self.kind == "float" else np.int64, copy=False)


Stored = tuple[Column, Values]


def ragged(name: str, *shapes: Sequence[int]) -> DataError:
    first, second = sorted(map(tuple, shapes))
    return DataError(f"{name} holds rows of shape {first} and of shape {second}. {RAGGED_FIX}")


def store(name: str, values: Values, shape: Sequence[int] | None = None) -> Stored:
    """Check the values, and put them in canonical form, without a copy if they are in it already.

    Floats and booleans become float32. Integers keep their type. `shape` is the shape to give each row.
    """
    if isinstance(values, np.ndarray) and values.dtype == object:
        return _store_encoded(name, values, shape)
    shape = row_shape(name, values.shape[1:], shape)
    width, rows = math.prod(shape), values.shape[0]
    if isinstance(values, SparseRows):
        values = _canonical_sparse(name, values)
        load = len(values.values)
    else:
        values = canonical_numbers(name, values).reshape(rows, *shape)
        load = int(np.count_nonzero(values)) if width >= WIDE else 0
        if values.dtype != np.float32:
            return Column(name, "integer", shape, load), values
    column = Column(name, "float", shape, load if width >= WIDE else 0)
    return column, to_sparse(values) if suits_sparse(width, load, rows) else to_dense(values, shape)


def row_shape(name: str, found: Sequence[int], wanted: Sequence[int] | None) -> tuple[int, ...]:
    size = math.prod(found)
    if size == 0:
        raise DataError(f"{name} holds rows with no values, of shape {tuple(found)}. Fill or drop them.")
    if size > _MAX_ROW_VALUES:
        raise DataError(f"{name} holds {size:,} values a row, past the limit of {_MAX_ROW_VALUES:,}. Hash it to fewer.")
    if wanted is not None and math.prod(wanted) != size:
        raise DataError(
            f"{name} holds {size} values a row, but input_shape={tuple(wanted)} needs {math.prod(wanted)}. "
            "Give the shape of one row, without the batch axis."
        )
    return tuple(found if wanted is None else wanted)


def with_extremes(stored: Stored) -> Stored:
    column, values = stored
    if column.kind == "encoded" or column.is_ragged:
        return stored
    if isinstance(values, SparseRows):
        return replace(column, extremes=extremes_of(np.append(values.values, 0))), values
    extremes = extremes_of(values)
    if column.kind == "pixels":
        extremes = scale_bytes(extremes.astype(np.uint8)).astype(np.float64)
    return replace(column, extremes=extremes), values


def extremes_of(values: np.ndarray) -> np.ndarray:
    if not values.size:
        return np.empty(0)
    if values.size > _CHUNK_VALUES:
        chunks = np.array_split(values.ravel(), 1 + values.size // _CHUNK_VALUES)
        return extremes_of(np.concatenate(list(map(extremes_of, chunks))))
    least, greatest = values.min(), values.max()
    found = [least, np.where(values > least, values, greatest).min()]
    found += [greatest, np.where(values < greatest, values, least).max()]
    if values.dtype.kind == "f":
        found.append(np.where(values != np.floor(values), values, greatest).min())
    return np.unique(np.array(found, np.float64))


def _store_encoded(name: str, values: np.ndarray, shape: Sequence[int] | None) -> Stored:
    if values.ndim != 1 or set(map(type, values)) - {bytes}:
        found = next((type(value).__name__ for value in values if type(value) is not bytes), "bytes")
        raise DataError(f"{name} holds objects of type {found}. Give one numeric array, with rows of one shape.")
    if shape is not None:
        raise DataError(f"{name} holds bytes, so input_shape={tuple(shape)} does not apply. A transform shapes them.")
    return Column(name, "encoded", (), sum(map(len, values))), values


def canonical_numbers(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "iu":
        if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
            raise DataError(f"{name} holds {array.max()}, which does not fit in int64. Renumber the ids.")
        return np.ascontiguousarray(array, np.int64 if array.dtype == np.uint64 else array.dtype.newbyteorder("="))
    if array.dtype.kind not in "fb":
        raise DataError(f"{name} holds values of type {array.dtype}, not numbers. Encode them as numbers or ids.")
    with np.errstate(over="ignore"):
        floats = np.ascontiguousarray(array, np.float32)
    if not floats.size:
        return floats
    if not (np.isfinite(floats.min()) and np.isfinite(floats.max())):
        value: Any = array[~np.isfinite(floats)][0]
        raise DataError(f"{name} holds {value}, which is not a finite float32. Fill, clip or drop such rows.")
    return floats + np.float32(0) if floats.view(np.int32).min() == _NEGATIVE_ZERO else floats


def _canonical_sparse(name: str, sparse: SparseRows) -> SparseRows:
    """Sorted indices, no repeats and no stored zeros, so that equal rows have equal bytes."""
    count, width = sparse.shape
    rows, indices, values = row_of_each(sparse.offsets), sparse.indices, canonical_numbers(name, sparse.values)
    outside = indices[(indices < 0) | (indices >= width)]
    if outside.size:
        raise DataError(f"{name} holds a sparse row of size {width} with the index {outside[0]}. Correct its size.")
    places = rows * width + indices
    if (np.diff(places) <= 0).any():
        places, repeats = np.unique(places, return_inverse=True)
        values = canonical_numbers(name, np.bincount(repeats, values))
        rows, indices = np.divmod(places, width)
    kept = values != 0
    offsets = offsets_of(np.bincount(rows[kept], minlength=count))
    return SparseRows(offsets, indices[kept].astype(np.int32), values[kept].astype(np.float32, copy=False), width)
