"""Looks up rows of a table."""

import numpy as np

from distnn.autodiff.arithmetic import Operand
from distnn.autodiff.field import DifferentiableField, GradientPort, ShapeError, as_field
from distnn.kernels.embedding import add_rows
from distnn.kernels.memory import Array, empty_like

_EXACT_IN_FLOAT32 = 2**24


def embedding(ids: Operand, weight: Operand, padding_idx: int | None = None) -> DifferentiableField:
    """The rows of `weight` with these ids. Row `padding_idx` is not learned."""
    weight = as_field(weight)
    if weight.ndim != 2:
        raise ShapeError(f"An embedding table has the shape (ids, features), but got {weight.shape}.")
    rows = checked_ids(np.asarray(ids), weight.shape[0])

    def jacobian(tangent: Array) -> Array:
        return tangent[rows] if padding_idx is None else tangent[rows] * (rows != padding_idx % len(weight))[..., None]

    def adjoint(gradient: Array) -> Array:
        table = weight.gradient_buffer()
        table = empty_like(weight.forward) if table is None else table
        table.fill(0)
        add_rows(table, rows.ravel(), np.ascontiguousarray(gradient).reshape(rows.size, weight.shape[1]))
        if padding_idx is not None:
            table[padding_idx] = 0
        return table

    return DifferentiableField(weight.forward.take(rows, 0), weight=GradientPort(weight, jacobian, adjoint))


def checked_ids(values: Array, count: int) -> Array:
    if values.dtype.kind == "f":
        inexact = (values != np.floor(values)) | (np.abs(values) >= _EXACT_IN_FLOAT32)
        if inexact.any():
            raise ValueError(f"Got the id {values[inexact][0]}, which is not exactly whole. Store ids as integers.")
    if values.size and (values.min() < 0 or values.max() >= count):
        outside = values[(values < 0) | (values >= count)][0]
        raise ValueError(f"Got the id {outside}, but there are {count} entries, so ids run from 0 to {count - 1}.")
    return values.astype(np.int64, copy=False)
