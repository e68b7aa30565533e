"""Normalisation within each row, which needs no running statistics."""

import math
from collections.abc import Sequence

import numpy as np

from distnn.autodiff.arithmetic import Operand, compute, times
from distnn.autodiff.composed import jacobians_of, optional_field
from distnn.autodiff.elementwise import floats_of
from distnn.autodiff.field import DifferentiableField, GradientPort, ShapeError, as_field
from distnn.autodiff.fused import fused_field
from distnn.autodiff.shaping import reshape, unflatten
from distnn.autodiff.tracing import traced
from distnn.kernels.layer_norm import MAX_FEATURES, normalize_rows
from distnn.kernels.memory import FLOAT, Array


@traced
def layer_norm(
    x: Operand,
    /,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> DifferentiableField:
    """Standardises over the last axes, which have `normalized_shape`, as `weight` and `bias` do."""
    x, shape = as_field(x), tuple(normalized_shape)
    if x.shape[-len(shape) :] != shape:
        raise ShapeError(f"Expected an input whose shape ends in {shape}, but got {x.shape}.")
    _check_affine(shape, weight, bias)
    inputs = {"input": x, "weight": optional_field(weight), "bias": optional_field(bias)}
    fields = [field for field in inputs.values() if field is not None]

    def composed(x: DifferentiableField, weight: Operand | None, bias: Operand | None) -> DifferentiableField:
        y = _standardize(x, x.ndim - len(shape), eps)
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    size = math.prod(shape)
    if not (all(field.dtype == FLOAT for field in fields) and x.forward.size and size <= MAX_FEATURES):
        return composed(x, weight, bias)
    gains = np.ones(size, FLOAT) if weight is None else as_field(weight).forward.ravel()
    shifts = np.zeros(size, FLOAT) if bias is None else as_field(bias).forward.ravel()
    y, backward = normalize_rows(x.forward.reshape(-1, size), gains, shifts, eps)

    def adjoints(gradient: Array) -> list[Array]:
        return list(map(np.reshape, backward(gradient.reshape(-1, size)), (x.shape, shape, shape)))

    return fused_field(y.reshape(x.shape), inputs, jacobians_of(composed, inputs), adjoints, relu=False)


@traced
def group_norm(
    x: Operand, /, num_groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> DifferentiableField:
    """Standardises each group of channels of an (N, C, ...) input. `weight` and `bias` have the shape (C,)."""
    x = as_field(x)
    if x.ndim < 2 or x.shape[1] % num_groups:
        raise ShapeError(f"Expected an input (N, C, ...) with C a multiple of {num_groups}, but got {x.shape}.")
    _check_affine(x.shape[1:2], weight, bias)
    per_channel = (x.shape[1],) + (1,) * (x.ndim - 2)
    y = reshape(_standardize(unflatten(x, 1, (num_groups, x.shape[1] // num_groups)), 2, eps), x.shape)
    y = y if weight is None else y * reshape(weight, per_channel)
    return y if bias is None else y + reshape(bias, per_channel)


def _check_affine(shape: tuple[int, ...], weight: Operand | None, bias: Operand | None) -> None:
    for name, values in ("weight", weight), ("bias", bias):
        if values is not None and as_field(values).shape != shape:
            raise ShapeError(f"Expected a {name} of shape {shape}, but got {as_field(values).shape}.")


def _standardize(x: DifferentiableField, first_axis: int, eps: float) -> DifferentiableField:
    a, axes = floats_of(x), tuple(range(first_axis, x.ndim))

    def mean(array: Array) -> Array:
        return array.mean(axes, keepdims=True)

    y = compute(np.subtract, a, mean(a))
    scale = 1 / np.sqrt(mean(times(y, y)) + float(eps))
    y *= scale

    def chain(change: Array) -> Array:  # the Jacobian is symmetric
        result = times(y, -mean(times(y, change)))
        result += change
        result -= mean(change)
        result *= scale
        return result

    return DifferentiableField(y, input=GradientPort(x, chain, chain))
