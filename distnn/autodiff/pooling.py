"""Pooling ops, with PyTorch's arguments."""

import functools

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort, ShapeError, as_field
from distnn.autodiff.sliding import Size, check_images, sizes, through_axis, window_of
from distnn.autodiff.tracing import traced
from distnn.kernels import pooling, reference
from distnn.kernels.layout import as_float, image_order
from distnn.kernels.memory import Array
from distnn.kernels.window import Window

Field = DifferentiableField


@traced
def max_pool2d(
    input: Field | Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    *,
    relu: bool = False,
) -> Field:
    """With `relu`, the same as a ReLU before or after it."""
    x, floor = as_field(input), 0.0 if relu else -np.inf
    if x.ndim == 3:
        return through_axis(lambda x: max_pool2d(x, kernel_size, stride, padding, dilation, ceil_mode, relu=relu), x, 0)
    window = _fitted(pooling_window(kernel_size, stride, padding, dilation), x.shape, ceil_mode)
    images = as_float(x.forward)
    y = pooling.max_pool(images, window, floor)
    port = GradientPort(
        x,
        lambda tangent: reference.max_pool_tangent(images, tangent, window) * (y > floor),
        lambda gradient: pooling.max_pool_gradient(images, y, gradient, window, floor),
    )
    return Field(y, input=port)


@traced
def avg_pool2d(
    input: Field | Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Field:
    x = as_field(input)
    if x.ndim == 3:
        settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        return through_axis(lambda x: avg_pool2d(x, *settings), x, 0)
    window = _fitted(pooling_window(kernel_size, stride, padding), x.shape, ceil_mode)
    counts = window_counts(window, x.shape[2:], count_include_pad)
    scales = 1 / (counts if divisor_override is None else np.full_like(counts, divisor_override))
    shape, order = x.shape, image_order(x.forward)

    def average(images: Array) -> Array:
        return pooling.average_pool(images, window, scales)

    port = GradientPort(
        x, average, lambda gradient: pooling.average_pool_gradient(gradient, shape, window, scales, order)
    )
    return Field(average(as_float(x.forward)), input=port)


def global_avg_pool(input: Field | Array) -> Field:
    """(N, C, H, W) to (N, C, 1, 1)."""
    x = as_field(input)
    return avg_pool2d(x, x.shape[-2:])


def max_pool1d(
    input: Field | Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Field:
    dilations = (1, *sizes(dilation, "dilation", 1, 1))
    settings = *_as_image_settings(kernel_size, stride, padding), dilations, ceil_mode
    return through_axis(lambda x: max_pool2d(x, *settings), _sequences(input), -2)


def avg_pool1d(
    input: Field | Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Field:
    settings = *_as_image_settings(kernel_size, stride, padding), ceil_mode, count_include_pad
    return through_axis(lambda x: avg_pool2d(x, *settings), _sequences(input), -2)


def pooling_window(kernel_size: Size, stride: Size | None, padding: Size, dilation: Size = 1) -> Window:
    window = window_of(kernel_size, kernel_size if stride is None else stride, padding, dilation)
    if any(sides[0] > taps // 2 for sides, taps in zip(window.padding, window.kernel)):
        raise ValueError(f"padding {padding} must be at most half of kernel_size {kernel_size}.")
    return window


def _sequences(input: Field | Array) -> Field:
    x = as_field(input)
    if x.ndim not in (2, 3):
        raise ShapeError(f"Expected an input of shape (N, C, L), but got {x.shape}.")
    return x


def _as_image_settings(kernel_size: Size, stride: Size | None, padding: Size) -> tuple[Size, Size, Size]:
    kernel = (1, *sizes(kernel_size, "kernel_size", 1, 1))
    return (
        kernel,
        kernel if stride is None else (1, *sizes(stride, "stride", 1, 1)),
        (0, *sizes(padding, "padding", 0, 1)),
    )


@functools.lru_cache(1024)
def _fitted(window: Window, shape: tuple[int, ...], ceil_mode: bool) -> Window:
    window = with_ceiling(window, ceil_mode)
    check_images(shape, None, window)
    return window


def with_ceiling(window: Window, ceil_mode: bool) -> Window:
    """With `ceil_mode`, pad the far side for one more window, if that starts inside the image."""
    if ceil_mode:
        down, across = (
            (before, max(after, min(after + step - 1, spacing * (taps - 1))))
            for taps, step, (before, after), spacing in zip(*window)
        )
        window = window._replace(padding=(down, across))
    return window


@functools.lru_cache(256)
def window_counts(window: Window, size: tuple[int, ...], count_include_pad: bool) -> Array:
    """How many values each window averages. What `ceil_mode` adds to the padding never counts."""
    counts = []
    for length, outputs, taps, step, (padding, _), _ in zip(size, window.output_size(size), *window):
        starts, margin = np.arange(outputs) * step - padding, padding * count_include_pad
        counts.append(np.minimum(starts + taps, length + margin) - np.maximum(starts, -margin))
    return np.outer(*counts).astype(np.float64)
