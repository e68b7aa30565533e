"""Columns of sequences. A fit pads each batch to its longest row; a prediction runs each row at its own length."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distnn.data.columns import Column, DataError, Stored, canonical_numbers, extremes_of, ragged
from distnn.data.values import offsets_of, to_dense, to_rows

ANY_LENGTH = -1


def varies(shape: Any) -> bool:
    """Whether an `input_shape`, of one feature or of several, has rows of any length."""
    return isinstance(shape, list | tuple) and any(
        varies(each) or (isinstance(each, int | np.integer) and each == ANY_LENGTH) for each in shape
    )


def store_steps(name: str, steps: np.ndarray, lengths: np.ndarray, shape: Sequence[int] | None) -> Stored:
    """`steps` has all the rows end to end. A feature has a `shape`, and its rows may come flat."""
    found = steps.shape[1:] if len(steps) else ()
    step_shape, sizes = found if shape is None else tuple(shape[1:]), lengths * math.prod(found)
    step = math.prod(step_shape)
    if not math.prod(found) or (found and math.prod(found) != step):
        wanted = "at least one value" if shape is None else f"{step}, as input_shape={tuple(shape)} says"
        raise DataError(f"{name} holds sequences whose steps have shape {found}, but each needs {wanted}.")
    if (uneven := sizes[sizes % step != 0]).size:
        raise DataError(f"{name} holds a row of {uneven[0]} values, which is not whole steps of shape {step_shape}.")
    values = canonical_numbers(name, steps).ravel()
    rows, kind = to_rows(values, offsets_of(sizes)), "float" if values.dtype.kind == "f" else "integer"
    shortest, longest = (int(size) // step for size in (sizes.min(), sizes.max()))
    return Column(name, kind, (longest, *step_shape), sum(map(len, rows)), extremes_of(values), shortest), rows  # type: ignore[arg-type]


def store_sequences(name: str, rows: Iterable[Any], shape: Sequence[int] | None) -> Stored:
    """From an array or a list for each row."""
    try:
        arrays = [np.asanyarray(row) for row in rows]
    except ValueError:
        raise DataError(f"{name} holds a row whose steps differ in shape. Only the first axis may vary.") from None
    if any(not array.ndim or np.ma.is_masked(array) for array in arrays):
        raise DataError(f"{name} holds a row that is not a sequence of numbers. Give each row as an array or a list.")
    filled = [array for array in arrays if len(array)] or [np.empty(0)]
    if other := next((array for array in filled if array.shape[1:] != filled[0].shape[1:]), np.empty(())).shape:
        raise ragged(name, filled[0].shape, other)
    return store_steps(name, np.concatenate(filled), np.array(list(map(len, arrays))), shape)


def as_sequences(label: Stored) -> Stored:
    """Beside a ragged feature every label is stored so, since a few rows cannot tell whether its length varies."""
    column, values = label
    if column.is_ragged or column.kind == "encoded":
        return label
    length, *step_shape = column.shape or (1,)
    steps = to_dense(values, column.shape).reshape(-1, *step_shape)
    return store_steps(column.name, steps, np.full(len(values), length), None)
