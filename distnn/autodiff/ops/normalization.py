"""Batch, layer and group normalisation. Batch norm is fused with the residual and the ReLU that often follow it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn.autodiff.field import (
    DifferentiableField,
    Operand,
    ShapeError,
    as_field,
    optional_field,
    symmetric_field,
)
from distnn.autodiff.fused import fused_field, jacobians_of
from distnn.autodiff.ops.arithmetic import compute, floats_of, times
from distnn.autodiff.ops.shaping import reshape, unflatten
from distnn.autodiff.ops.sliding import through_axis, with_axis
from distnn.autodiff.tracing import traced
from distnn.kernels.layout import as_float, image_order, in_order
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.ops import batch_norm as kernels
from distnn.kernels.ops.batch_norm import Affine
from distnn.kernels.ops.layer_norm import MAX_FEATURES, normalize_rows


@traced
def batch_norm(
    input: Operand,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: DifferentiableField | None = None,
    relu: bool = False,
) -> DifferentiableField:
    """Normalises each channel of (N, C), (N, C, L) or (N, C, H, W), adds `residual`, and applies a ReLU if `relu`.

    Training uses the batch's statistics, and updates the running ones in place (Ioffe and Szegedy, 2015). A batch with
    fewer than two values per channel has no statistics, so it uses the running ones and leaves them alone.
    """
    x, w, b = as_field(input), optional_field(weight), optional_field(bias)
    _check_shapes(x, residual, running_mean, running_var, w, b)
    if x.ndim < 4:
        settings = running_mean, running_var, w, b, training, momentum, eps
        other = None if residual is None else with_axis(residual, 2)
        return through_axis(lambda x: batch_norm(x, *settings, residual=other, relu=relu), x, 2)

    images, count = in_order(as_float(x.forward), image_order(x.forward)), x.forward.size // x.shape[1]
    if running_mean is None or running_var is None:
        uses_batch, (mean, variance) = True, kernels.moments(images) if count else np.ones((2, x.shape[1]))
    elif uses_batch := training and count > 1:
        mean, variance = kernels.moments(images)
        running_mean += momentum * (mean - running_mean)
        running_var += momentum * (variance * (count / (count - 1)) - running_var)
    else:
        mean, variance = running_mean.astype(np.float64), running_var.astype(np.float64)
    inverse_deviation = 1 / np.sqrt(variance + eps)
    scale = inverse_deviation if w is None else inverse_deviation * w.forward
    affine = Affine(mean, scale, np.zeros_like(mean) if b is None else b.forward)
    y = kernels.normalize(images, affine, None if residual is None else residual.forward, relu)

    def through_normalization(gradient: Array, relu: bool, wanted: bool) -> Sequence[Array | None]:
        recomputes_relu = relu and residual is None
        passed, total, weighted = kernels.gradient_sums(
            images, y if relu and not recomputes_relu else None, gradient, affine, recomputes_relu
        )
        share = -scale / max(count, 1) * uses_batch
        correction = share * weighted * inverse_deviation**2, share * total
        x_gradient = kernels.input_gradient(images, passed, affine, recomputes_relu, *correction) if wanted else None
        return x_gradient, (weighted * inverse_deviation).astype(y.dtype), total.astype(y.dtype), passed

    jacobians: Sequence[Callable[[Array], Any]] = (
        lambda tangent: through_normalization(tangent, False, True)[0],  # The Jacobian is symmetric.
        lambda tangent: kernels.normalize(images, Affine(mean, inverse_deviation * tangent, 0 * mean), None, False),
        lambda tangent: tangent[:, None, None],
        lambda tangent: tangent,
    )
    inputs = {"input": x, "weight": w, "bias": b, "residual": residual}
    return fused_field(y, inputs, jacobians, lambda g: through_normalization(g, relu, x.needs_gradient), relu)


def _check_shapes(x: DifferentiableField, residual: DifferentiableField | None, *by_channel: Operand | None) -> None:
    if not 2 <= x.ndim <= 4:
        raise ShapeError(f"Expected an input of shape (N, C), (N, C, L) or (N, C, H, W), but got {x.shape}.")
    for values in by_channel:
        if values is not None and (shape := np.shape(getattr(values, "forward", values))) != x.shape[1:2]:
            raise ShapeError(f"Expected an input of shape (N, {', '.join(map(str, shape))}, ...), but got {x.shape}.")
    if residual is not None and residual.shape != x.shape:
        raise ShapeError(f"Expected a residual of the input's shape, {x.shape}, but got {residual.shape}.")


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

    def jacobian(change: Array) -> Array:
        result = times(y, -mean(times(y, change)))
        result += change
        result -= mean(change)
        result *= scale
        return result

    return symmetric_field(y, x, jacobian)
