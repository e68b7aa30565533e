"""Batch, layer, RMS and group normalisation, and vectors of unit length."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn.autodiff.chains import broadcast_shape
from distnn.autodiff.field import DifferentiableField, Operand, ShapeError, as_field, optional_field, recording
from distnn.autodiff.fused import fused_field, jacobians_of
from distnn.autodiff.fusion import Convolved, Normalized, deferred, is_open
from distnn.autodiff.ops.reductions import Dims, norm
from distnn.autodiff.ops.shaping import axis_of, expand, reshape
from distnn.autodiff.tracing import traced
from distnn.kernels.elementwise import order_like
from distnn.kernels.layout import as_float, image_order, in_order, reshaped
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
) -> DifferentiableField:
    """Normalises each channel of (N, C, ...).

    Training uses the batch's statistics, and updates the running ones in place (Ioffe and Szegedy, 2015). A batch with
    fewer than two values per channel has no statistics, so it uses the running ones and leaves them alone.
    """
    x, w, b = as_field(input), optional_field(weight), optional_field(bias)
    _check_channels(x, running_mean, running_var, w, b)
    shape, count = x.shape, math.prod(x.shape[:1] + x.shape[2:])
    if x.ndim > 4:
        merged = x.flatten(2, -2)
        return batch_norm(merged, running_mean, running_var, w, b, training, momentum, eps).reshape(shape)
    uses_batch = running_mean is None or running_var is None or (training and count > 1)
    # In inference, a convolution that is yet to run takes the scale and the shift into its weights.
    folds: Any = not (uses_batch or recording.enabled) and is_open(x, Convolved) and x.compute
    images = None if folds else _as_images(x.forward)
    if not uses_batch:
        mean, variance = np.array([running_mean, running_var], np.float64)
    else:
        mean, variance = kernels.moments(images) if count else np.ones((2, shape[1]))  # type: ignore[arg-type]
        if running_mean is not None and running_var is not None:
            running_mean += momentum * (mean - running_mean)
            running_var += momentum * (variance * (count / (count - 1)) - running_var)
    inverse_deviation = 1 / np.sqrt(variance + eps)
    scale = inverse_deviation if w is None else inverse_deviation * w.forward
    affine = Affine(mean, scale, np.zeros_like(mean) if b is None else b.forward)

    def compute(residual: tuple[Any, Any] = (None, None), ceiling: float = 0) -> DifferentiableField:
        if folds and residual[0] is None and ceiling in (0, math.inf):
            return folds(bool(ceiling), scale.astype(FLOAT), affine.shift - mean * scale)
        values = _as_images(folds().forward) if images is None else images
        inputs = {"input": x, "weight": w, "bias": b, "residual": residual[0]}
        return _normalized(values, affine, inverse_deviation, uses_batch, inputs, residual[1], ceiling)

    return deferred(Normalized, shape, compute, (x, w, b))


def _normalized(
    images: Array,
    affine: Affine,
    inverse_deviation: Array,
    uses_batch: bool,
    inputs: dict[str, Any],
    residual: Array | None,
    ceiling: float,
) -> DifferentiableField:
    """Returns batch norm's field, with `residual` added, and then limited to [0, ceiling] unless `ceiling` is 0."""
    x, dtype = inputs["input"], images.dtype
    shape, share = x.shape, -affine.scale * images.shape[1] / max(images.size, 1) * uses_batch
    y = kernels.normalize(images, affine, None if residual is None else _with_four_axes(residual), ceiling)
    rectified = y if ceiling and residual is not None else None  # Otherwise the ReLU's mask is recomputed.

    def adjoints(gradient: Array, ceiling: float = ceiling) -> Sequence[Array | None]:
        mask = rectified if ceiling else None
        passed, total, weighted = kernels.gradient_sums(images, mask, _with_four_axes(gradient), affine, ceiling)
        x_gradient, correction = None, (share * weighted * inverse_deviation**2, share * total)
        if x.needs_gradient:
            x_gradient = kernels.input_gradient(images, passed, affine, ceiling if mask is None else 0, *correction)
            x_gradient = x_gradient.reshape(shape)
        return x_gradient, (weighted * inverse_deviation).astype(dtype), total.astype(dtype), passed.reshape(shape)

    def by_weight(tangent: Array) -> Array:
        scaled = Affine(affine.center, inverse_deviation * tangent, 0 * affine.center)
        return kernels.normalize(images, scaled, None, 0).reshape(shape)

    def gate(change: Array) -> Array:
        result = (kernels.normalize(images, affine, None, 0) if rectified is None else rectified).reshape(shape)
        return change * ((result > 0) & (result < ceiling))

    jacobians: Sequence[Callable[[Array], Any]] = (
        lambda tangent: adjoints(tangent, 0)[0],  # The Jacobian is symmetric.
        by_weight,
        lambda tangent: tangent.reshape(-1, *[1] * (len(shape) - 2)),
        lambda tangent: tangent,
    )
    return fused_field(y.reshape(shape), inputs, jacobians, adjoints, gate if ceiling else None)


def _with_four_axes(array: Array) -> Array:
    return array[(slice(None),) * 2 + (None,) * (4 - array.ndim)]


def _as_images(array: Array) -> Array:
    images = _with_four_axes(as_float(array))
    return in_order(images, image_order(images))


def _check_channels(x: DifferentiableField, *by_channel: Any) -> None:
    if x.ndim < 2:
        raise ShapeError(f"Expected an input of shape (N, C, ...), but got {x.shape}.")
    for values in by_channel:
        if values is not None and (shape := values.shape) != x.shape[1:2]:
            raise ShapeError(f"Expected an input of shape (N, {', '.join(map(str, shape))}, ...), but got {x.shape}.")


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
    _check_trailing(x, shape)
    _check_affine(shape, weight, bias)
    inputs = {"input": x, "weight": optional_field(weight), "bias": optional_field(bias)}
    fields = [field for field in inputs.values() if field is not None]

    def composed(x: DifferentiableField, weight: Operand | None, bias: Operand | None) -> DifferentiableField:
        axes = tuple(range(-len(shape), 0))
        center = x.mean(axes, keepdim=True)
        y = (x - center) * ((x - center).square().mean(axes, keepdim=True) + eps).rsqrt()
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    size = math.prod(shape)
    if not (all(field.dtype == FLOAT for field in fields) and x.forward.size and size <= MAX_FEATURES):
        return composed(x, weight, bias)
    gains = np.ones(size, FLOAT) if weight is None else as_field(weight).forward.ravel()
    shifts = np.zeros(size, FLOAT) if bias is None else as_field(bias).forward.ravel()
    leading = [axis for axis in order_like(x.shape, x.forward.strides) if axis < x.ndim - len(shape)]
    order = [*leading, *range(len(leading), x.ndim)]  # The leading axes are joined in their memory order.
    joined, inverse = [x.shape[axis] for axis in order], np.argsort(order).tolist()

    def as_rows(array: Array) -> Array:
        return reshaped(array.transpose(order), (math.prod(joined) // size, size))

    y, backward = normalize_rows(as_rows(x.forward), gains, shifts, eps)

    def adjoints(gradient: Array) -> list[Array]:
        d_input, d_gain, d_shift = backward(as_rows(gradient))
        return [d_input.reshape(joined).transpose(inverse), d_gain.reshape(shape), d_shift.reshape(shape)]

    return fused_field(y.reshape(joined).transpose(inverse), inputs, jacobians_of(composed, inputs), adjoints)


def rms_norm(
    x: Operand, /, normalized_shape: Sequence[int], weight: Operand | None = None, eps: float | None = None
) -> DifferentiableField:
    """Divides by the root mean square over the last axes, which have `normalized_shape`, as `weight` does."""
    x, shape = as_field(x), tuple(normalized_shape)
    _check_trailing(x, shape)
    _check_affine(shape, weight, None)
    squares = x.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    y = x * (squares + (float(np.finfo(squares.dtype).eps) if eps is None else eps)).rsqrt()
    return y if weight is None else y * weight


@traced
def group_norm(
    x: Operand, /, num_groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> DifferentiableField:
    """Standardises each group of channels of an (N, C, ...) input. `weight` and `bias` have the shape (C,)."""
    x = as_field(x)
    if x.ndim < 2 or x.shape[1] % num_groups:
        raise ShapeError(f"Expected an input (N, C, ...) with C a multiple of {num_groups}, but got {x.shape}.")
    _check_affine(x.shape[1:2], weight, bias)
    pixels, members = tuple(range(2, x.ndim)), x.shape[1] // num_groups

    def group_means(values: DifferentiableField) -> DifferentiableField:
        """Averages by channel first, as the vectors run along whole rows of channels."""
        means = values.mean(pixels).reshape(len(x), num_groups, members).mean(2, keepdim=True)
        return means.expand(-1, -1, members).reshape(*x.shape[:2], *[1] * len(pixels))

    center = group_means(x)
    scale = (group_means((x - center).square()) + eps).rsqrt()
    per_channel = (x.shape[1],) + (1,) * len(pixels)
    y = (x - center) * (scale if weight is None else scale * reshape(weight, per_channel))
    return y if bias is None else y + reshape(bias, per_channel)


def instance_norm(
    x: Operand, /, *, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> DifferentiableField:
    """Standardises each channel of each row of an (N, C, ...) input. It keeps no running statistics."""
    x = as_field(x)
    return group_norm(x, x.shape[axis_of(x.shape, 1)], weight, bias, eps)


def normalize(x: Operand, /, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> DifferentiableField:
    """Scales the vectors along `dim` to a `p`-norm of 1."""
    return x / norm(x, p, dim, keepdim=True).clamp(min=eps)


def cosine_similarity(a: Operand, b: Operand, /, dim: int = 1, eps: float = 1e-8) -> DifferentiableField:
    shape = broadcast_shape(as_field(a).shape, as_field(b).shape)
    return (normalize(expand(a, shape), 2, dim, eps) * normalize(expand(b, shape), 2, dim, eps)).sum(dim)


def _check_trailing(x: DifferentiableField, shape: tuple[int, ...]) -> None:
    if x.shape[-len(shape) :] != shape:
        raise ShapeError(f"Expected an input whose shape ends in {shape}, but got {x.shape}.")


def _check_affine(shape: tuple[int, ...], weight: Operand | None, bias: Operand | None) -> None:
    for name, values in ("weight", weight), ("bias", bias):
        if values is not None and as_field(values).shape != shape:
            raise ShapeError(f"Expected a {name} of shape {shape}, but got {as_field(values).shape}.")
