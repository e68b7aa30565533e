"""Checks a column's values, stores them in one canonical form, and describes them.

A ragged column holds sequences of any length. Each of its rows is stored as `bytes`, so that it is moved and hashed as
an encoded image is: the letter "f" and float32 values if those are exact, and otherwise "i" and int64 values. Equal
rows thus have equal bytes. A fit pads each batch to its longest row.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from distnn.data.values import (
    WIDE,
    Values,
    lost_in_float32,
    offsets_of,
    row_of_each,
    scale_bytes,
    suits_sparse,
    to_dense,
    to_sparse,
)
from distnn.kernels.sparse import SparseRows

# Pixels are a byte source's records, scaled when a batch is made. Encoded values are bytes for a transform to decode.
Kind = Literal["float", "integer", "pixels", "encoded"]

ANY_LENGTH = -1  # As the first size of an input_shape, it allows sequences of any length.
LABEL_PADDING = -100  # The `ignore_index` that losses and metrics have by default.
RAGGED_FIX = "Pad or trim them all to one shape, or for sequences of any length start input_shape with -1."

_NEGATIVE_ZERO = np.iinfo(np.int32).min  # The bits of -0.0.
_CHUNK_VALUES = 2**17
_MAX_ROW_VALUES = 2**31 - 1  # Sparse indices are int32.
_ROW_TYPES: dict[int, np.dtype] = {ord("f"): np.dtype("<f4"), ord("i"): np.dtype("<i8")}


class DataError(ValueError):
    """The user's rows are bad, so no retry can help."""


@contextmanager
def plain_errors(name: str = "training") -> Iterator[None]:
    """Raises a `DataError` again as a ValueError that names the data set, without the reader's traceback."""
    try:
        yield
    except DataError as error:
        named = name == "training" or f"{name} data" in str(error)
        raise ValueError(str(error) if named else f"In the {name} data: {error}") from None


@dataclass(frozen=True, eq=False)
class Column:
    """Describes a column over some rows. Nothing in it depends on their order or on how they were stored."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    stored_size: int = 0  # Counts a wide float column's non-zeros, or an encoded or ragged column's bytes.
    # For labels and weights: the two least and the two greatest distinct values, and the least that is not whole.
    # Each end has two, because the outermost may be a loss's ignore_index.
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
        """Says whether a model gets this feature as `SparseRows`."""
        is_flat = len(self.shape) == 1 and not self.is_ragged
        return self.kind == "float" and is_flat and suits_sparse(self.size, self.stored_size, rows)

    def row_bytes(self, rows: int) -> int:
        """Returns the nominal size of a row, which is the same for equal values of any type."""
        if self.kind == "encoded" or self.is_ragged:
            return self.stored_size // rows
        if self.kind == "float" and suits_sparse(self.size, self.stored_size, rows):
            return 8 * self.stored_size // rows
        return 4 * self.size

    def merge(self, other: Column) -> Column:
        if (self.kind == "encoded") != (other.kind == "encoded"):
            raise DataError(f"{self.name} holds both bytes and numbers. Give every row the same type.")
        least, most = sorted((self, other), key=lambda column: column.size)
        if not least.size:  # Empty sequences say nothing of their type or their steps.
            least = replace(least, kind=most.kind, shape=(0, *most.shape[1:]))
        if least.shape[self.is_ragged :] != most.shape[self.is_ragged :]:
            raise mixed_shapes(self.name, self.shape, other.shape)
        kind = most.kind if most.kind == least.kind else "float"
        extremes = _extremes_of(np.concatenate([self.extremes, other.extremes]))
        shortest = None if self.shortest is None else min(self.shortest, other.shortest or 0)
        return Column(self.name, kind, most.shape, self.stored_size + other.stored_size, extremes, shortest)

    def for_batch(self, values: Values, sparse: bool, padding: int = 0) -> Values:
        """Converts stored values to the form that a batch holds."""
        dtype = np.float32 if self.kind == "float" else np.int64
        if self.is_ragged:
            return _padded(np.asarray(values), self.shape[1:], dtype, padding)
        if sparse:
            return to_sparse(values)
        array = to_dense(values, self.shape)
        if self.kind == "encoded":
            return array
        if self.kind == "pixels":
            return scale_bytes(array)
        return array.astype(dtype, copy=False)


Stored = tuple[Column, Values]


def mixed_shapes(name: str, *shapes: Sequence[int]) -> DataError:
    first, second = sorted(map(tuple, shapes))
    return DataError(f"{name} holds rows of shape {first} and of shape {second}. {RAGGED_FIX}")


def store(name: str, values: Values, shape: Sequence[int] | None = None) -> Stored:
    """Checks the values and puts them in canonical form, without a copy if they are in it already.

    Floats and booleans become float32. Integers keep their type. `shape` is the shape to give each row.
    """
    if isinstance(values, np.ndarray) and values.dtype == object:
        return _store_encoded(name, values, shape)
    shape = row_shape(name, values.shape[1:], shape)
    width, rows = math.prod(shape), values.shape[0]
    if isinstance(values, SparseRows):
        values = _canonical_sparse(name, values)
        stored_size = len(values.values)
    else:
        values = _canonical_numbers(name, values).reshape(rows, *shape)
        stored_size = int(np.count_nonzero(values)) if width >= WIDE else 0
        if values.dtype != np.float32:
            return Column(name, "integer", shape, stored_size), values
    column = Column(name, "float", shape, stored_size if width >= WIDE else 0)
    return column, to_sparse(values) if suits_sparse(width, stored_size, rows) else to_dense(values, shape)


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
        return replace(column, extremes=_extremes_of(np.append(values.values, 0))), values
    extremes = _extremes_of(values)
    if column.kind == "pixels":
        extremes = scale_bytes(extremes.astype(np.uint8)).astype(np.float64)
    return replace(column, extremes=extremes), values


def varies(shape: Any) -> bool:
    """Says whether an `input_shape`, of one feature or of several, allows rows of any length."""
    return isinstance(shape, list | tuple) and any(
        varies(each) or (isinstance(each, int | np.integer) and each == ANY_LENGTH) for each in shape
    )


def store_steps(name: str, steps: np.ndarray, lengths: np.ndarray, shape: Sequence[int] | None) -> Stored:
    """Stores a ragged column from its rows' `steps`, end to end. A feature has a `shape`, and its rows may be flat."""
    found = steps.shape[1:] if len(steps) else ()
    step_shape, sizes = found if shape is None else tuple(shape[1:]), lengths * math.prod(found)
    step = math.prod(step_shape)
    if not math.prod(found) or (found and math.prod(found) != step):
        wanted = "at least one value" if shape is None else f"{step}, as input_shape={tuple(shape)} says"
        raise DataError(f"{name} holds sequences whose steps have shape {found}, but each needs {wanted}.")
    if (uneven := sizes[sizes % step != 0]).size:
        raise DataError(f"{name} holds a row of {uneven[0]} values, which is not whole steps of shape {step_shape}.")
    values = _canonical_numbers(name, steps).ravel()
    rows = _to_byte_rows(values, offsets_of(sizes))
    kind: Kind = "float" if values.dtype.kind == "f" else "integer"
    shortest, longest = (int(size) // step for size in (sizes.min(), sizes.max()))
    return Column(name, kind, (longest, *step_shape), sum(map(len, rows)), _extremes_of(values), shortest), rows


def store_sequences(name: str, rows: Iterable[Any], shape: Sequence[int] | None) -> Stored:
    """Stores a ragged column from an array or a list for each row."""
    try:
        arrays = [np.asanyarray(row) for row in rows]
    except ValueError:
        raise DataError(f"{name} holds a row whose steps differ in shape. Only the first axis may vary.") from None
    if any(not array.ndim or np.ma.is_masked(array) for array in arrays):
        raise DataError(f"{name} holds a row that is not a sequence of numbers. Give each row as an array or a list.")
    filled = [array for array in arrays if len(array)] or [np.empty(0)]
    if other := next((array for array in filled if array.shape[1:] != filled[0].shape[1:]), np.empty(())).shape:
        raise mixed_shapes(name, filled[0].shape, other)
    return store_steps(name, np.concatenate(filled), np.array(list(map(len, arrays))), shape)


def as_sequences(label: Stored) -> Stored:
    """Stores a label as ragged. Beside a ragged feature all labels are, as a few rows cannot show if lengths vary."""
    column, values = label
    if column.is_ragged or column.kind == "encoded":
        return label
    length, *step_shape = column.shape or (1,)
    steps = to_dense(values, column.shape).reshape(-1, *step_shape)
    return store_steps(column.name, steps, np.full(len(values), length), None)


def sizes_of(rows: np.ndarray) -> np.ndarray:
    """Returns the number of values in each row of a ragged column."""
    return np.array([(len(row) - 1) // _ROW_TYPES[row[0]].itemsize for row in rows], np.int64)


def _extremes_of(values: np.ndarray) -> np.ndarray:
    if not values.size:
        return np.empty(0)
    if values.size > _CHUNK_VALUES:
        chunks = np.array_split(values.ravel(), 1 + values.size // _CHUNK_VALUES)
        return _extremes_of(np.concatenate(list(map(_extremes_of, chunks))))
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


def _canonical_numbers(name: str, array: np.ndarray) -> np.ndarray:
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
    """Sorts the indices, adds up repeated ones and drops stored zeros, so that equal rows have equal bytes."""
    count, width = sparse.shape
    rows, indices, values = row_of_each(sparse.offsets), sparse.indices, _canonical_numbers(name, sparse.values)
    outside = indices[(indices < 0) | (indices >= width)]
    if outside.size:
        raise DataError(f"{name} holds a sparse row of size {width} with the index {outside[0]}. Correct its size.")
    places = rows * width + indices
    if (np.diff(places) <= 0).any():
        places, repeats = np.unique(places, return_inverse=True)
        values = _canonical_numbers(name, np.bincount(repeats, values))
        rows, indices = np.divmod(places, width)
    kept = values != 0
    offsets = offsets_of(np.bincount(rows[kept], minlength=count))
    return SparseRows(offsets, indices[kept].astype(np.int32), values[kept].astype(np.float32, copy=False), width)


def _to_byte_rows(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Cuts flat integers or float32 at `offsets` into the rows of a ragged column."""
    floats = values.astype("<f4", copy=False)
    content = floats.tobytes()
    rows = np.array([b"f" + content[start:stop] for start, stop in itertools.pairwise((4 * offsets).tolist())], object)
    if values.dtype.kind != "f":
        inexact = np.flatnonzero(lost_in_float32(values, floats))
        for row in np.unique(np.searchsorted(offsets, inexact, "right") - 1):
            rows[row] = b"i" + values[offsets[row] : offsets[row + 1]].astype("<i8").tobytes()
    return rows


def _padded(rows: np.ndarray, step_shape: tuple[int, ...], dtype: type, padding: int) -> np.ndarray:
    """Returns ragged rows as (N, steps, *step_shape), with as many steps as the longest has, and at least one."""
    step = math.prod(step_shape)
    matrix: np.ndarray = np.full((len(rows), sizes_of(rows).max(initial=step)), padding, dtype)
    for target, row in zip(matrix, rows):
        values = np.frombuffer(row, _ROW_TYPES[row[0]], offset=1)
        target[: len(values)] = values
    return matrix.reshape(len(rows), matrix.shape[1] // step, *step_shape)
