"""Batch normalisation (Ioffe and Szegedy, 2015), fused with the sum and the ReLU that often follow it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distnn.autodiff.field import DifferentiableField, ShapeError, as_field
from distnn.autodiff.fused import fused_field
from distnn.autodiff.sliding import through_axis, with_axis
from distnn.autodiff.tracing import traced
from distnn.kernels import batch_norm as kernels
from distnn.kernels.batch_norm import Affine
from distnn.kernels.layout import as_float, image_order, in_order
from distnn.kernels.memory import Array

Field = DifferentiableField


@traced
def batch_norm(
    input: Field | Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Field | Array | None = None,
    bias: Field | Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Field | None = None,
    relu: bool = False,
) -> Field:
    """Normalise each channel of (N, C), (N, C, L) or (N, C, H, W); then add `residual`; then take the ReLU.

    Training uses the batch's statistics and moves the running ones towards them, in place. A batch with fewer than two
    values per channel has no statistics, so it uses the running ones and leaves them alone.
    """
    x, w, b = as_field(input), None if weight is None else as_field(weight), None if bias is None else as_field(bias)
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
        gates = relu and residual is None
        passed, total, weighted = kernels.gradient_sums(
            images, y if relu and not gates else None, gradient, affine, gates
        )
        share = -scale / max(count, 1) * uses_batch
        correction = share * weighted * inverse_deviation**2, share * total
        x_gradient = kernels.input_gradient(images, passed, affine, gates, *correction) if wanted else None
        return x_gradient, (weighted * inverse_deviation).astype(y.dtype), total.astype(y.dtype), passed

    jacobians: Sequence[Callable[[Array], Any]] = (
        lambda tangent: through_normalization(tangent, False, True)[0],  # The Jacobian is symmetric.
        lambda tangent: kernels.normalize(images, Affine(mean, inverse_deviation * tangent, 0 * mean), None, False),
        lambda tangent: tangent[:, None, None],
        lambda tangent: tangent,
    )
    inputs = {"input": x, "weight": w, "bias": b, "residual": residual}
    return fused_field(y, inputs, jacobians, lambda g: through_normalization(g, relu, x.needs_gradient), relu)


def _check_shapes(x: Field, residual: Field | None, *by_channel: Field | Array | None) -> None:
    if not 2 <= x.ndim <= 4:
        raise ShapeError(f"Expected an input of shape (N, C), (N, C, L) or (N, C, H, W), but got {x.shape}.")
    for values in by_channel:
        if values is not None and (shape := np.shape(getattr(values, "forward", values))) != x.shape[1:2]:
            raise ShapeError(f"Expected an input of shape (N, {', '.join(map(str, shape))}, ...), but got {x.shape}.")
    if residual is not None and residual.shape != x.shape:
        raise ShapeError(f"Expected a residual of the input's shape, {x.shape}, but got {residual.shape}.")
