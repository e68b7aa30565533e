"""Reads Arrow columns as NumPy arrays, a whole record batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from distnn.data.columns import DataError, Stored, mixed_shapes, store, store_steps, varies
from distnn.data.readers import READ_BYTES, InputShape, input_shapes
from distnn.data.summary import Packed, pack
from distnn.data.values import Values, offsets_of
from distnn.kernels.sparse import SparseRows

Columns = Mapping[str, pa.Array]

# Spark's vectors, where type 1 is dense and 0 is sparse.
VECTOR_TYPE = pa.struct(
    [("type", pa.int8()), ("size", pa.int32()), ("indices", pa.list_(pa.int32())), ("values", pa.list_(pa.float64()))]
)


@dataclass(frozen=True)
class Feature:
    """Describes a column that a model takes as one input."""

    name: str
    shape: tuple[int, ...] | None = None  # The shape to give each row. A first size of -1 allows any length.
    origin: str | None = None  # The column that holds each row's file, by which errors name a bad image.

    def read(self, columns: Columns) -> Stored:
        return read_column(self.name, columns[self.name], self.shape)


def features_of(names: Sequence[str], input_shape: InputShape, origin: str | None = None) -> tuple[Feature, ...]:
    """Describes the named columns, with the shapes that the user gave as `input_shape`."""
    return tuple(Feature(name, shape, origin) for name, shape in zip(names, input_shapes(input_shape, len(names))))


def name_rows(features: Sequence[Feature], columns: Columns, first_row: int, source: str) -> list[str]:
    """Names each row for errors: by its file if that is known, and otherwise as "Row 3 of <source>"."""
    places = [f"Row {first_row + row} of {source}" for row in range(count_rows(columns))]
    origin = next((feature.origin for feature in features if feature.origin), None)
    return [path or place for path, place in zip(columns[origin].to_pylist(), places)] if origin else places


@dataclass(frozen=True)
class ColumnRoles:
    """Says which of a table's columns are the features, the labels and the weights."""

    features: tuple[Feature, ...]
    labels: tuple[str, ...] = ()
    weights: str | None = None

    @property
    def names(self) -> list[str]:
        """Lists once each column that is read."""
        names, origins = zip(*((feature.name, feature.origin) for feature in self.features))
        return [name for name in dict.fromkeys((*names, *self.labels, self.weights, *origins)) if name is not None]

    def pack(self, batches: Iterable[Columns], source: str) -> Iterator[Packed]:
        """Packs the rows into blocks. `source` says where they are from, for errors."""
        may_vary = varies([feature.shape for feature in self.features])
        for first_row, columns in in_slices(batches):
            features = [feature.read(columns) for feature in self.features]
            as_feature = {feature.name: stored for feature, stored in zip(self.features, features)}
            labels = [as_feature.get(name) or _label(name, columns[name], may_vary) for name in self.labels]
            weights = None if self.weights is None else read_column(self.weights, columns[self.weights])
            yield pack(features, labels, weights, partial(name_rows, self.features, columns, first_row, source))


def count_rows(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def in_slices(batches: Iterable[Columns], max_bytes: float = READ_BYTES) -> Iterator[tuple[int, Columns]]:
    """Cuts batches into slices of about `max_bytes` at most, and yields each with the number of its first row."""
    seen = 0
    for columns in batches:
        rows, size = count_rows(columns), sum(array.nbytes for array in columns.values())
        step = max(1, int(rows * min(1, max_bytes / max(1, size))))
        for start in range(0, rows, step):
            yield seen + start, {name: array.slice(start, step) for name, array in columns.items()}
        seen += rows


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_binary(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def is_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == [field.name for field in VECTOR_TYPE]


def read_column(name: str, array: pa.Array, shape: Sequence[int] | None = None) -> Stored:
    """Reads numbers, bytes, Spark's vectors, or arrays of numbers nested to any depth. Nulls are an error."""
    title = f"Column '{name}'"
    return _sequences(title, array, shape) if varies(shape) else store(title, _values(title, array), shape)


def read_vectors(title: str, array: pa.StructArray) -> Values:
    """Reads Spark's vectors as a matrix if all are dense, and otherwise as sparse rows."""
    dense = array.field("type").to_numpy() == 1
    lengths = array.field("values").value_lengths().to_numpy()
    values = _elements(title, array.field("values")).to_numpy()
    if dense.all():
        return values.reshape(len(array), _common_length(title, lengths))
    width = _common_length(title, np.where(dense, lengths, array.field("size").fill_null(0).to_numpy()))
    indices = _elements(title, array.field("indices")).to_numpy()
    if dense.any():
        in_dense_row = np.repeat(dense, lengths)
        listed, indices = indices, np.empty(len(values), np.int32)
        indices[in_dense_row] = np.tile(np.arange(width, dtype=np.int32), np.count_nonzero(dense))
        indices[~in_dense_row] = listed
    return SparseRows(offsets_of(lengths), indices, values, width)


def unnest(title: str, array: pa.Array, allow_nulls: bool = False) -> tuple[list[int], pa.Array]:
    """Returns the shape that all rows of nested lists must share, and their innermost values end to end."""
    shape: list[int] = []
    while is_list(array.type) and len(array):
        lengths = array.value_lengths()  # `fill_null` imports pandas, which takes a new worker a fifth of a second.
        shape.append(_common_length(title, (lengths.fill_null(0) if array.null_count else lengths).to_numpy(), shape))
        array = array.flatten() if allow_nulls else _elements(title, array)
    return shape, array


def sequence_lengths(title: str, array: pa.Array) -> np.ndarray:
    _check_no_nulls(title, array)
    if not is_list(array.type):
        raise DataError(f"{title} is not a column of arrays, so its input_shape cannot start with -1.")
    return array.value_lengths().to_numpy().astype(np.int64)


def _label(name: str, array: pa.Array, may_vary: bool) -> Stored:
    is_sequence = may_vary and is_list(array.type)
    return _sequences(f"Column '{name}'", array, None) if is_sequence else read_column(name, array)


def _sequences(title: str, array: pa.Array, shape: Sequence[int] | None) -> Stored:
    lengths = sequence_lengths(title, array)
    return store_steps(title, np.asarray(_values(title, _elements(title, array))), lengths, shape)


def _check_no_nulls(title: str, array: pa.Array) -> None:
    if array.null_count:
        raise DataError(f"{title} holds a null. Drop such rows with df.dropna(subset=...), or fill them.")


def _values(title: str, array: pa.Array) -> Values:
    _check_no_nulls(title, array)
    if is_binary(array.type):
        return array.to_numpy(zero_copy_only=False)
    if is_vector(array.type):
        return read_vectors(title, array)
    shape, elements = unnest(title, array)
    return _numbers(title, elements).reshape(len(array), *shape)


def _common_length(title: str, lengths: np.ndarray, outer: Sequence[int] = ()) -> int:
    least, greatest = int(lengths.min()), int(lengths.max())
    if least != greatest:
        raise mixed_shapes(title, (*outer, least), (*outer, greatest))
    return least


def _elements(title: str, lists: pa.Array) -> pa.Array:
    elements = lists.flatten()
    if elements.null_count:
        raise DataError(f"{title} holds an array with a null element. Fill such elements, or drop their rows.")
    return elements


def _numbers(title: str, array: pa.Array) -> np.ndarray:
    kind = array.type
    if not len(array):
        return np.empty(0, np.float32)
    if pa.types.is_decimal(kind):
        try:
            array = array.cast(pa.float64() if kind.scale else pa.int64())
        except pa.ArrowInvalid:
            raise DataError(f"{title} holds whole numbers that do not fit in int64. Cast it to double.") from None
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise DataError(f"{title} holds values of type {kind}, not numbers. Encode them as numbers or ids.")
    return array.to_numpy(zero_copy_only=False)
