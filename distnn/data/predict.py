"""Turns users' arrays and Arrow columns into a model's inputs, and predicts on them.

`distnn.nn.predicting` does the chunking. Sequences are never padded here: each row runs at its own length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn.data.arrow import Columns, Feature, count_rows, is_binary, name_rows, sequence_lengths
from distnn.data.batch import MiniBatch, Transform, apply_transforms
from distnn.data.columns import DataError, Stored, plain_errors, sizes_of, varies
from distnn.data.readers import InputShape, as_values, input_shapes, store_array
from distnn.data.values import Values, flat, take
from distnn.nn.module import Module
from distnn.nn.predicting import by_length, in_chunks

_CHUNK_ROWS = 1024  # Arrow rows are converted this many at a time.
_ENCODED_CHUNK_ROWS = 64  # Images grow many times over when they are decoded.


def predict_arrays(model: Module, features: Any, input_shape: InputShape, transform: Sequence[Transform]) -> Any:
    """Returns the model's outputs for an array, or for a tuple of arrays."""

    def predict(arrays: Sequence[Any], shapes: Sequence[tuple[int, ...] | None]) -> Any:
        return model._predict(tuple(map(_reshaped, arrays, shapes)), transform)

    given = features if isinstance(features, tuple) else (features,)
    with plain_errors():
        shapes = input_shapes(input_shape, len(given))
        return _predict_sequences(given, shapes, predict) if varies(shapes) else predict(given, shapes)


def predict_columns(
    model: Module, columns: Columns, features: Sequence[Feature], transform: Sequence[Transform]
) -> Any:
    """Returns each row's outputs, flat, or a tuple of those. Rows of different sizes are objects."""

    def inputs(chunk: Columns) -> tuple[Any, ...]:
        arrays = tuple(as_input(feature.read(chunk)) for feature in features)
        has_files = any(feature.origin for feature in features)
        origins = np.array(name_rows(features, chunk, 0, "a batch"), object) if has_files else None
        return apply_transforms(MiniBatch(arrays, origins=origins), transform, (), np.random.default_rng(0)).features

    def predict(rows: np.ndarray) -> Any:
        return predict_encoded(model, {name: array.take(rows) for name, array in columns.items()}, inputs, count=count)

    count = len(model.output_names)
    lengths = [sequence_lengths(f"Column '{each.name}'", columns[each.name]) for each in features if varies(each.shape)]
    return (
        by_length(lengths, predict)
        if lengths and count_rows(columns)
        else predict_encoded(model, columns, inputs, count=count)
    )


def predict_encoded(
    model: Module, columns: Columns, encode: Callable[[Columns], tuple[Any, ...]], batch_size: int = 64, count: int = 0
) -> Any:
    """Returns a float32 matrix of each row's outputs, or with a `count` of outputs a tuple of such matrices.

    `encode` makes the model's inputs from a chunk of the rows.
    """

    def predict(rows: slice) -> Any:
        outputs = model._predict(encode({name: array[rows] for name, array in columns.items()}), (), batch_size)
        if (found := len(outputs) if isinstance(outputs, tuple) else 0) != count:
            raise ValueError(
                f"The model returns {found or 1} outputs, but {count or 1} were expected. Return one, or cat them. "
                "For a struct column from `predict`, set model.output_names to a name for each."
            )
        matrices = tuple(flat(each).astype(np.float32, copy=False) for each in (outputs if count else [outputs]))
        return matrices if count else matrices[0]

    chunk_rows = _ENCODED_CHUNK_ROWS if any(is_binary(array.type) for array in columns.values()) else _CHUNK_ROWS
    if total := count_rows(columns):
        return in_chunks(total, chunk_rows, predict)
    return (np.empty((0, 0), np.float32),) * count or np.empty((0, 0), np.float32)


def as_input(stored: Stored) -> Values:
    """Returns a copy of the rows in the form that a fit gives them. A transform may write to it, unlike to Arrow's."""
    column, values = stored
    return column.for_batch(take(values, np.arange(len(values))), column.is_sparse(len(values)))


def _reshaped(rows: Any, shape: tuple[int, ...] | None) -> Any:
    if shape is None:
        return rows
    if len(rows) and math.prod(np.shape(rows)[1:]) != math.prod(shape):
        raise ValueError(f"input_shape is {shape}, but each row has shape {np.shape(rows)[1:]}.")
    return np.reshape(rows, (len(rows), *shape))


def _predict_sequences(given: tuple, shapes: Sequence[tuple[int, ...] | None], predict: Callable[..., Any]) -> Any:
    """Calls `predict(arrays, shapes)` on the rows of each length in turn, as ordinary arrays."""
    values = [as_values(f"Feature {index}", each, varies(shapes[index])) for index, each in enumerate(given)]
    if len(counts := {len(each) for each in values}) > 1:
        raise DataError(f"predict needs inputs with equally many rows, but they have {sorted(counts)}.")
    if counts == {0}:
        return predict(values, [shape and (abs(shape[0]), *shape[1:]) for shape in shapes])
    stored = {i: store_array(f"Feature {i}", values[i], shape) for i, shape in enumerate(shapes) if varies(shape)}

    def column(index: int, rows: np.ndarray) -> Any:
        if index not in stored:
            return take(values[index], rows)
        return stored[index][0].for_batch(take(stored[index][1], rows), False)

    fixed = [None if varies(shape) else shape for shape in shapes]
    return by_length(
        [sizes_of(np.asarray(rows)) for _, rows in stored.values()],
        lambda rows: predict([column(index, rows) for index in range(len(values))], fixed),
    )
