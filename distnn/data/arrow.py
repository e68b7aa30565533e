"""Reading Arrow columns as NumPy arrays, a whole batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distnn.data.columns import DataError, Stored, ragged, store
from distnn.data.ragged import by_length, store_steps, varies
from distnn.data.readers import READ_BYTES
from distnn.data.summary import Packed, pack
from distnn.data.values import Values, offsets_of
from distnn.kernels.sparse import SparseRows

_LISTS = pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray
# Spark's vectors, where type 1 is dense and 0 is sparse.
VECTOR_TYPE = pa.struct(
    [("type", pa.int8()), ("size", pa.int32()), ("indices", pa.list_(pa.int32())), ("values", pa.list_(pa.float64()))]
)


@dataclass(frozen=True)
class ColumnRoles:
    """What a table's columns are for. Its batches hold them in the order of `names`."""

    features: tuple[str, ...]
    shapes: Sequence[tuple[int, ...] | None]
    labels: tuple[str, ...] = ()
    weights: str | None = None
    origin: str | None = None  # Strings that name the rows in errors.

    @property
    def names(self) -> list[str]:
        used = (*self.features, *self.labels, self.weights, self.origin)
        return [name for name in dict.fromkeys(used) if name is not None]


def pack_batches(batches: Iterable[pa.RecordBatch], roles: ColumnRoles, source: str) -> Iterator[Packed]:
    """Pack a table's rows, a bounded number at a time. `source` completes "Row 3 of ..."."""
    seen = 0
    for batch in batches:
        step = max(1, READ_BYTES * len(batch) // max(1, batch.nbytes))
        for start in range(0, len(batch), step):
            yield _pack(dict(zip(roles.names, batch.slice(start, step).columns)), roles, seen + start, source)
        seen += len(batch)


def read_column(name: str, array: pa.Array, shape: Sequence[int] | None = None) -> Stored:
    """Read numbers, bytes, Spark's vectors, or arrays of numbers nested to any depth. Nulls are an error."""
    title = f"Column '{name}'"
    if varies(shape):
        return _sequences(title, array, shape)
    return store(title, _values(title, array), shape)


def run_by_length(
    columns: dict[str, pa.Array],
    shapes: dict[str, tuple[int, ...] | None],
    run: Callable[[dict[str, pa.Array]], np.ndarray],
) -> np.ndarray:
    """`run(columns)`, on the rows of each length in turn if a feature is ragged. See `by_length`."""
    lengths = [_lengths(f"Column '{name}'", columns[name]) for name, shape in shapes.items() if varies(shape)]
    if not lengths or not len(lengths[0]):
        return run(columns)
    return by_length(lengths, lambda rows: run({name: array.take(rows) for name, array in columns.items()}))


def name_rows(paths: pa.Array | None, rows: Iterable[int], source: str) -> list[str]:
    """Each row's file if it has one, else its place."""
    places = [f"Row {row} of {source}" for row in rows]
    return places if paths is None else [path or place for path, place in zip(paths.to_pylist(), places)]


def _pack(arrays: dict[str, pa.Array], roles: ColumnRoles, first_row: int, source: str) -> Packed:
    features = [read_column(name, arrays[name], shape) for name, shape in zip(roles.features, roles.shapes)]
    as_feature = dict(zip(roles.features, features))
    labels = [as_feature.get(name) or _label(name, arrays[name], varies(roles.shapes)) for name in roles.labels]
    weights = None if roles.weights is None else read_column(roles.weights, arrays[roles.weights])
    paths = None if roles.origin is None else arrays[roles.origin]
    rows = range(first_row, first_row + len(features[0][1]))
    return pack(features, labels, weights, lambda: name_rows(paths, rows, source))


def _label(name: str, array: pa.Array, may_vary: bool) -> Stored:
    is_sequence = may_vary and isinstance(array, _LISTS)
    return _sequences(f"Column '{name}'", array, None) if is_sequence else read_column(name, array)


def _sequences(title: str, array: pa.Array, shape: Sequence[int] | None) -> Stored:
    lengths = _lengths(title, array)
    return store_steps(title, np.asarray(_values(title, _elements(title, array))), lengths, shape)


def _lengths(title: str, array: pa.Array) -> np.ndarray:
    _check_no_nulls(title, array)
    if not isinstance(array, _LISTS):
        raise DataError(f"{title} is not a column of arrays, so its input_shape cannot start with -1.")
    return array.value_lengths().to_numpy().astype(np.int64)


def _check_no_nulls(title: str, array: pa.Array) -> None:
    if array.null_count:
        raise DataError(f"{title} holds a null. Drop such rows with df.dropna(subset=...), or fill them.")


def _values(title: str, array: pa.Array) -> Values:
    _check_no_nulls(title, array)
    if pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type):
        return array.to_numpy(zero_copy_only=False)
    if is_vector(array.type):
        return read_vectors(title, array)
    shape: list[int] = []
    rows = len(array)
    while isinstance(array, _LISTS) and len(array):
        lengths = array.value_lengths().to_numpy()
        shape.append(_common_length(title, lengths, shape))
        array = _elements(title, array)
    return _numbers(title, array).reshape(rows, *shape)


def _common_length(title: str, lengths: np.ndarray, outer: Sequence[int] = ()) -> int:
    least, greatest = int(lengths.min()), int(lengths.max())
    if least != greatest:
        raise ragged(title, (*outer, least), (*outer, greatest))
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


def is_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == [field.name for field in VECTOR_TYPE]


def read_vectors(title: str, array: pa.StructArray) -> Values:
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
