"""Runs a network, and the transforms before it, over any number of rows in bounded memory."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn.autodiff.field import no_gradient
from distnn.kernels.memory import Array, Pool
from distnn.kernels.sparse import SparseRows

Transform = Callable[[Any, np.random.Generator], Any]


def predict(
    network: Callable[..., Any], inputs: tuple[Any, ...], batch_size: int, transform: Sequence[Transform]
) -> Any:
    if len(inputs) == 1 and isinstance(inputs[0], tuple):
        inputs = inputs[0]
    columns = [_as_rows(column) for column in inputs]
    lengths = [len(column) for column in columns]
    if len(set(lengths)) != 1:
        raise ValueError(f"predict needs one or more inputs with equally many rows, but they have {lengths}.")
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")

    results: list[Any] = []
    rng = np.random.default_rng(0)
    with no_gradient(), Pool():
        # Even no rows make one batch, which gives the result its shape.
        for start in range(0, max(lengths[0], 1), batch_size):
            rows = slice(start, start + batch_size)
            features = tuple(_widened(column[rows]) for column in columns)
            if transform and lengths[0]:  # A transform may write to its input, so it gets copies.
                features = tuple(map(model_input, run_transforms(transform, copy.deepcopy(features), rng)))
            output = network(*features)
            output = list(output.values()) if isinstance(output, dict) else output
            several = isinstance(output, (tuple, list))
            values = [np.atleast_1d(np.asarray(field)) for field in (output if several else [output])]
            count = len(columns[0][rows])
            if shapes := [value.shape for value in values if value.shape[:1] != (count,)]:
                raise ValueError(f"predict needs one output for each row, but {count} rows gave shape {shapes[0]}.")
            results = results or [np.empty((lengths[0], *value.shape[1:]), value.dtype) for value in values]
            for result, value in zip(results, values):
                result[rows] = value
    return tuple(results) if several else results[0]


def run_transforms(transforms: Sequence[Transform], features: tuple, rng: np.random.Generator) -> tuple:
    """Each is `f(features, rng) -> features`, where `features` is one array, or a tuple for several inputs."""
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
    if isinstance(feature, SparseRows):
        return feature
    if feature.dtype == object:
        raise ValueError(
            "A feature holds bytes, which a model cannot take. For images, pass transform=[DecodeImage()]."
        )
    return np.asarray(feature, np.int64 if feature.dtype.kind in "iu" else np.float32)


def _as_rows(column: Any) -> Array | SparseRows:
    if isinstance(column, list | tuple) and column and isinstance(column[0], bytes):
        return np.array(column, object)  # NumPy's own type for bytes drops their trailing zeros.
    if hasattr(column, "tocsr"):  # SciPy's sparse matrices.
        matrix = column.tocsr()
        return SparseRows(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1])
    return column if isinstance(column, SparseRows) else np.asarray(column)


def _widened(batch: Array | SparseRows) -> Array | SparseRows:
    """The types that a fit gives the network: arithmetic on bytes would wrap around, and on booleans saturate."""
    return model_input(batch) if isinstance(batch, np.ndarray) and batch.dtype.kind in "fiub" else batch
