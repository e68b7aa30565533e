"""Ops that pick elements out. One that is picked twice gets the sum of both gradients."""

from typing import Any

import numpy as np

from distnn.autodiff.arithmetic import Operand
from distnn.autodiff.embedding import checked_ids
from distnn.autodiff.field import DifferentiableField, GradientPort, ShapeError, as_field
from distnn.autodiff.shaping import axis_of
from distnn.autodiff.tracing import traced
from distnn.kernels.memory import Array, empty_like


@traced
def index(x: Operand, /, key: Any) -> DifferentiableField:
    """`x[key]`, for any key that NumPy takes. Integer and boolean fields may be part of it."""
    x = as_field(x)
    parts = key if isinstance(key, tuple) else (key,)
    parts = tuple(part.forward if isinstance(part, DifferentiableField) else part for part in parts)

    def scatter(gradient: Array) -> Array:
        whole = empty_like(x.forward)
        whole.fill(0)
        if any(isinstance(part, (np.ndarray, list, tuple, range)) for part in parts):
            np.add.at(whole, parts, gradient)
        else:
            whole[parts] = gradient
        return whole

    return DifferentiableField(np.asarray(x.forward[parts]), input=GradientPort(x, lambda t: t[parts], scatter))


@traced
def gather(x: Operand, /, dim: int, index: Operand) -> DifferentiableField:
    """Picks along one axis: for dim=1, `y[i, j] = x[i, index[i, j]]`."""
    x, positions = as_field(x), np.asarray(index)
    axis = axis_of(x.shape, dim)
    if positions.ndim != x.ndim or any(positions.shape[k] > x.shape[k] for k in range(x.ndim) if k != axis):
        raise ShapeError(f"Indices of shape {positions.shape} do not fit an input of shape {x.shape} along dim {dim}.")
    key: list[Array] = list(np.indices(positions.shape, sparse=True))
    key[axis] = checked_ids(positions, x.shape[axis])
    return x[tuple(key)]
