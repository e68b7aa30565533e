"""Rows of different lengths, each held as `bytes`, so that they are moved, stored and hashed as encoded rows are.

A row is a letter and its values: float32 if that holds them exactly, else int64. So equal rows have equal bytes.
"""

import itertools
import math

import numpy as np

LABEL_PADDING = -100  # The `ignore_index` that losses and metrics have by default.

_TYPES: dict[int, np.dtype] = {ord("f"): np.dtype("<f4"), ord("i"): np.dtype("<i8")}


def to_rows(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Cut flat integers or float32 at `offsets`."""
    floats = values.astype("<f4", copy=False)
    content = floats.tobytes()
    rows = np.array([b"f" + content[start:stop] for start, stop in itertools.pairwise((4 * offsets).tolist())], object)
    if values.dtype.kind != "f":
        inexact = np.flatnonzero(values != np.minimum(floats, np.float32(2**62)).astype(np.int64))
        for row in np.unique(np.searchsorted(offsets, inexact, "right") - 1):
            rows[row] = b"i" + values[offsets[row] : offsets[row + 1]].astype("<i8").tobytes()
    return rows


def sizes_of(rows: np.ndarray) -> np.ndarray:
    """How many values each row has."""
    return np.array([(len(row) - 1) // _TYPES[row[0]].itemsize for row in rows], np.int64)


def padded(rows: np.ndarray, step_shape: tuple[int, ...], dtype: type, padding: int) -> np.ndarray:
    """The rows as (N, steps, *step_shape), with the steps of the longest, and at least one."""
    step = math.prod(step_shape)
    matrix: np.ndarray = np.full((len(rows), sizes_of(rows).max(initial=step)), padding, dtype)
    for target, row in zip(matrix, rows):
        values = np.frombuffer(row, _TYPES[row[0]], offset=1)
        target[: len(values)] = values
    return matrix.reshape(len(rows), matrix.shape[1] // step, *step_shape)
