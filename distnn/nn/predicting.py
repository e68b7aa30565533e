"""Runs a network over any number of rows in bounded memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.autodiff.field import no_gradient
from distnn.kernels.memory import Array, Pool
from distnn.kernels.sparse import SparseRows


def predict(network: Callable[..., Any], inputs: tuple[Any, ...], batch_size: int) -> Any:
    if len(inputs) == 1 and isinstance(inputs[0], tuple):
        inputs = inputs[0]
    columns = [_as_rows(column) for column in inputs]
    lengths = [len(column) for column in columns]
    if len(set(lengths)) != 1:
        raise ValueError(f"predict needs one or more inputs with equally many rows, but they have {lengths}.")
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")

    results: list[Any] = []
    with no_gradient(), Pool():
        # Even no rows make one batch, which gives the result its shape.
        for start in range(0, max(lengths[0], 1), batch_size):
            rows = slice(start, start + batch_size)
            output = network(*(_widened(column[rows]) for column in columns))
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


def _as_rows(column: Any) -> Array | SparseRows:
    if hasattr(column, "tocsr"):  # SciPy's sparse matrices.
        matrix = column.tocsr()
        return SparseRows(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1])
    return column if isinstance(column, SparseRows) else np.asarray(column)


def _widened(batch: Array | SparseRows) -> Array | SparseRows:
    """The types that a fit gives the network: arithmetic on bytes would wrap around, and on booleans saturate."""
    if isinstance(batch, SparseRows) or batch.dtype.kind not in "iub":
        return batch
    return batch.astype(np.float32 if batch.dtype.kind == "b" else np.int64, copy=False)
