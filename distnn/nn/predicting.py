"""Runs a network, and the transforms before it, over any number of rows in bounded memory."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn.autodiff.field import no_gradient
from distnn.autodiff.fusion import fusing
from distnn.kernels.memory import Array, Pool
from distnn.kernels.sparse import SparseRows

Transform = Callable[[Any, np.random.Generator], Any]


def predict(
    network: Callable[..., Any], inputs: tuple[Any, ...], batch_size: int, transform: Sequence[Transform]
) -> Any:
    """Returns the network's outputs for all rows of `inputs`: an array, or a tuple of arrays."""
    if len(inputs) == 1 and isinstance(inputs[0], tuple):
        inputs = inputs[0]
    columns = list(map(as_rows, inputs))
    lengths = list(map(len, columns))
    if len(set(lengths)) != 1:
        raise ValueError(f"predict needs one or more inputs with equally many rows, but they have {lengths}.")
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    rng = np.random.default_rng(0)

    def run(rows: slice) -> Any:
        features = tuple(_widened(column[rows]) for column in columns)
        if transform and lengths[0]:  # A transform may write to its input, so it gets copies.
            features = tuple(map(model_input, run_transforms(transform, copy.deepcopy(features), rng)))
        with fusing():
            output = network(*features)
        return list(output.values()) if isinstance(output, dict) else output

    with no_gradient(), Pool():
        return in_chunks(lengths[0], batch_size, run)


def names_of_outputs(output: Any) -> tuple[str, ...]:
    """Returns a name for each of several outputs, and none for a single one."""
    if isinstance(output, dict):
        return tuple(map(str, output))
    return tuple(f"output_{place}" for place in range(len(output))) if isinstance(output, tuple | list) else ()


def in_chunks(count: int, chunk_rows: int, run: Callable[[slice], Any]) -> Any:
    """Calls `run` on consecutive slices of `count` rows, and joins its outputs into an array, or a tuple of arrays."""
    results: list[Any] = []
    for start in range(0, max(count, 1), chunk_rows):  # Even no rows make one chunk, which gives the result its shape.
        stop = min(start + chunk_rows, count)
        output = run(slice(start, stop))
        several = isinstance(output, tuple | list)
        values = [np.atleast_1d(np.asarray(field)) for field in (output if several else [output])]
        results = results or [np.empty((count, *value.shape[1:]), value.dtype) for value in values]
        for result, value in zip(results, values):
            if len(value) != stop - start:
                raise ValueError(
                    f"predict needs one output for each row, but {stop - start} rows gave shape {value.shape}."
                )
            if value.shape[1:] != result.shape[1:]:
                raise ValueError(f"Some rows give outputs of shape {result.shape[1:]}, and others {value.shape[1:]}.")
            result[start:stop] = value
    return tuple(results) if several else results[0]


def by_length(lengths: Sequence[np.ndarray], run: Callable[[np.ndarray], Any]) -> Any:
    """Calls `run(rows)` for each group of rows that have the same `lengths`, so that no row needs padding.

    The outputs come back in the rows' order, as an array or a tuple of arrays. If their shapes differ, an array has
    an object for each row.
    """
    order = np.lexsort(lengths)
    groups = np.split(order, np.flatnonzero(np.diff(np.array(lengths)[:, order]).any(axis=0)) + 1)
    outputs, places = [run(rows) for rows in groups], np.argsort(order)

    def join(parts: Sequence[np.ndarray]) -> np.ndarray:
        if len({part.shape[1:] for part in parts}) == 1:
            return np.concatenate(parts)[places]
        return np.fromiter((row for part in parts for row in part), object)[places]

    return tuple(map(join, zip(*outputs))) if isinstance(outputs[0], tuple) else join(outputs)


def run_transforms(transforms: Sequence[Transform], features: tuple, rng: np.random.Generator) -> tuple:
    """Applies each `f(features, rng) -> features`, where `features` is one array, or a tuple for several inputs."""
    rows = features[0].shape[0]
    for transform in transforms:
        result = transform(features[0] if len(features) == 1 else features, rng)
        features = tuple(result) if isinstance(result, tuple | list) else (result,)
        if not features or any(getattr(feature, "shape", ())[:1] != (rows,) for feature in features):
            found = getattr(result, "shape", type(result).__name__)
            raise ValueError(
                f"The transform {transform!r} was given {rows} rows and returned {found}. "
                "It must return an array, or a tuple of arrays, with the same rows."
            )
    return features


def model_input(feature: Any) -> Array | SparseRows:
    """Converts a dense feature to int64 or float32."""
    if isinstance(feature, SparseRows):
        return feature
    if feature.dtype == object:
        raise ValueError(
            "A feature holds bytes, which a model cannot take. For images, pass transform=[DecodeImage()]."
        )
    return np.asarray(feature, np.int64 if feature.dtype.kind in "iu" else np.float32)


def as_rows(column: Any) -> Array | SparseRows:
    """Converts a user's array, list or SciPy matrix to an ndarray or to `SparseRows`."""
    if isinstance(column, list | tuple) and column and isinstance(column[0], bytes):
        return np.array(column, object)  # NumPy's own type for bytes drops their trailing zeros.
    if hasattr(column, "tocsr"):  # SciPy's sparse matrices.
        matrix = column.tocsr()
        return SparseRows(matrix.indptr.astype(np.int64), matrix.indices, matrix.data, matrix.shape[-1])
    return column[:] if isinstance(column, SparseRows) else np.asarray(column)


def _widened(batch: Array | SparseRows) -> Array | SparseRows:
    """Converts numbers as a fit does, since arithmetic on bytes would wrap around, and on booleans saturate."""
    return model_input(batch) if isinstance(batch, np.ndarray) and batch.dtype.kind in "fiub" else batch
