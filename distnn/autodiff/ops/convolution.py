"""Convolution ops, with PyTorch's arguments. `scratch` is working memory for the kernels, which a layer keeps."""

import numpy as np

from distnn.autodiff.field import DifferentiableField, Operand, ShapeError, as_field, optional_field
from distnn.autodiff.fusion import Convolved, deferred
from distnn.autodiff.ops.dense import affine_field, check_bias
from distnn.autodiff.ops.sliding import Size, check_images, sizes, through_axis, window_of, with_axis
from distnn.autodiff.tracing import traced
from distnn.kernels.layout import as_float
from distnn.kernels.memory import Array, Scratch, empty_like
from distnn.kernels.sliding.convolution import convolve, convolve_gradients, geometry_of


@traced
def conv2d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    scratch: Scratch | None = None,
) -> DifferentiableField:
    """Cross-correlates (N, C, H, W) or (C, H, W) with (out, C / groups, kh, kw)."""
    x, w, b = as_field(input), as_field(weight), optional_field(bias)
    _check_weight(w.forward.shape, 4, groups)
    check_bias(b, w.shape[0])
    if x.ndim == 3 and x.shape[0] == w.shape[1] * groups:
        return through_axis(lambda x: conv2d(x, w, b, stride, padding, dilation, groups, scratch=scratch), x, 0)
    window = window_of(w.shape[2:], stride, padding, dilation)
    check_images(x.shape, w.shape[1] * groups, window)
    geometry, scratch = geometry_of(x.shape, w.shape[0], window, groups), scratch or Scratch()
    images, weights = geometry.arrange(as_float(x.forward)), w.forward

    def adjoints(gradient: Array) -> tuple[Array | None, Array | None]:
        operands = images if w.needs_gradient else None, weights if x.needs_gradient else None, gradient
        return convolve_gradients(*operands, geometry, scratch, w.gradient_buffer())

    jacobians = (
        lambda tangent: convolve(tangent, weights, None, False, geometry, scratch),
        lambda tangent: convolve(images, tangent, None, False, geometry, scratch),
    )
    biases = None if b is None else b.forward

    def compute(relu: bool = False, scale: Array | None = None, shift: Array | None = None) -> DifferentiableField:
        if scale is None:
            return affine_field(
                convolve(images, weights, biases, relu, geometry, scratch), x, w, b, jacobians, adjoints, relu
            )
        scaled = np.multiply(weights, scale[:, None, None, None], out=empty_like(weights))
        shift = shift if biases is None else shift + biases * scale
        return DifferentiableField(convolve(images, scaled, shift, relu, geometry, scratch))

    return deferred(Convolved, geometry.output_shape, compute, (x, w, b))


def conv1d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    scratch: Scratch | None = None,
) -> DifferentiableField:
    """Cross-correlates (N, C, L) or (C, L) with (out, C / groups, k)."""
    x, w = as_field(input), as_field(weight)
    _check_weight(w.shape, 3, groups)
    if x.ndim not in (2, 3) or x.shape[-2] != w.shape[1] * groups:
        raise ShapeError(f"Expected an input of shape (N, {w.shape[1] * groups}, L), but got {x.shape}.")
    strides, dilations = (1, *sizes(stride, "stride", 1, 1)), (1, *sizes(dilation, "dilation", 1, 1))
    paddings = padding if isinstance(padding, str) else (0, *sizes(padding, "padding", 0, 1))
    settings = with_axis(w, -2), bias, strides, paddings, dilations, groups
    return through_axis(lambda x: conv2d(x, *settings, scratch=scratch), x, -2)


@traced
def conv_transpose2d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    scratch: Scratch | None = None,
) -> DifferentiableField:
    """Applies the adjoint of `conv2d` with the same settings. The weight is (C, out / groups, kh, kw)."""
    x, w, b = as_field(input), as_field(weight), optional_field(bias)
    _check_weight(w.forward.shape, 4, groups)
    check_bias(b, w.shape[1] * groups)
    if x.ndim == 3 and x.shape[0] == w.shape[0]:
        settings = w, b, stride, padding, output_padding, groups, dilation
        return through_axis(lambda x: conv_transpose2d(x, *settings, scratch=scratch), x, 0)
    check_images(x.shape, w.shape[0])
    window, extra = window_of(w.shape[2:], stride, padding, dilation), sizes(output_padding, "output_padding", 0)
    if any(added >= step for added, step in zip(extra, window.stride)):
        raise ValueError(f"output_padding {extra} must be less than the stride, {window.stride}.")
    size = tuple(
        (length - 1) * step - sum(sides) + spacing * (taps - 1) + added + 1
        for length, added, taps, step, sides, spacing in zip(x.shape[2:], extra, *window)
    )
    if min(size) < 1:
        raise ShapeError(f"An input of shape {x.shape} is too small for padding {padding}: the output would be {size}.")
    geometry = geometry_of((x.shape[0], w.shape[1] * groups, *size), w.shape[0], window, groups)
    images, weights, scratch = geometry.arrange(as_float(x.forward)), w.forward, scratch or Scratch()

    def transposed(images: Array, weights: Array) -> Array:
        return convolve_gradients(None, weights, images, geometry, scratch)[0]  # type: ignore[return-value]

    def adjoints(gradient: Array) -> tuple[Array | None, Array | None]:
        gradient = geometry.arrange(gradient)
        return (
            convolve(gradient, weights, None, False, geometry, scratch) if x.needs_gradient else None,
            convolve_gradients(gradient, None, images, geometry, scratch, w.gradient_buffer())[1]
            if w.needs_gradient
            else None,
        )

    jacobians = (lambda t: transposed(t, weights), lambda t: transposed(images, t))
    y = affine_field(transposed(images, weights), x, w, None, jacobians, adjoints, False)
    return y if b is None else y + b.reshape(-1, 1, 1)  # The sum fuses with the activation that follows.


def conv_transpose1d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    scratch: Scratch | None = None,
) -> DifferentiableField:
    """Applies the adjoint of `conv1d` with the same settings. The weight is (C, out / groups, k)."""
    x, w = as_field(input), as_field(weight)
    _check_weight(w.shape, 3, groups)
    if x.ndim not in (2, 3) or x.shape[-2] != w.shape[0]:
        raise ShapeError(f"Expected an input of shape (N, {w.shape[0]}, L), but got {x.shape}.")
    strides, dilations = (1, *sizes(stride, "stride", 1, 1)), (1, *sizes(dilation, "dilation", 1, 1))
    paddings, extra = (0, *sizes(padding, "padding", 0, 1)), (0, *sizes(output_padding, "output_padding", 0, 1))
    settings = with_axis(w, -2), bias, strides, paddings, extra, groups, dilations
    return through_axis(lambda x: conv_transpose2d(x, *settings, scratch=scratch), x, -2)


def _check_weight(shape: tuple[int, ...], ndim: int, groups: int) -> None:
    if len(shape) != ndim or groups < 1 or shape[0] % groups:
        raise ShapeError(f"Expected a weight of {ndim} axes whose first divides into {groups} groups, but got {shape}.")
