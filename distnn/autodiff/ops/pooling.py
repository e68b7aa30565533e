"""Pooling ops, with PyTorch's arguments. The adaptive ones take the size of their output instead of a window."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort, Operand, ShapeError, as_field
from distnn.autodiff.fusion import Rectified
from distnn.autodiff.ops.arithmetic import matmul
from distnn.autodiff.ops.indexing import gather
from distnn.autodiff.ops.shaping import stack
from distnn.autodiff.ops.sliding import Size, check_images, sizes, through_axis, window_of
from distnn.autodiff.tracing import traced
from distnn.kernels.layout import as_float, image_order
from distnn.kernels.memory import Array
from distnn.kernels.sliding import pooling, reference
from distnn.kernels.sliding.window import Window

OutputSize: TypeAlias = int | Sequence[int | None]


@traced
def max_pool2d(
    input: Operand,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> DifferentiableField:
    """Takes the maximum of each window."""
    x, floor = as_field(input), -np.inf
    if x.ndim == 3:
        return through_axis(lambda x: max_pool2d(x, kernel_size, stride, padding, dilation, ceil_mode), x, 0)
    window = _window_for_input(pooling_window(kernel_size, stride, padding, dilation), x.shape, ceil_mode)
    if isinstance(x, Rectified) and x.is_open():
        x, floor = x.skipped(), 0.0
    images = as_float(x.forward)
    y = pooling.max_pool(images, window, floor)
    port = GradientPort(
        x,
        lambda tangent: reference.max_pool_tangent(images, tangent, window) * (y > floor),
        lambda gradient: pooling.max_pool_gradient(images, y, gradient, window, floor),
    )
    return DifferentiableField(y, input=port)


@traced
def avg_pool2d(
    input: Operand,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> DifferentiableField:
    x = as_field(input)
    if x.ndim == 3:
        settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        return through_axis(lambda x: avg_pool2d(x, *settings), x, 0)
    window = _window_for_input(pooling_window(kernel_size, stride, padding), x.shape, ceil_mode)
    counts = window_counts(window, x.shape[2:], count_include_pad)
    scales = 1 / (counts if divisor_override is None else np.full_like(counts, divisor_override))
    shape, order = x.shape, image_order(x.forward)

    def average(images: Array) -> Array:
        return pooling.average_pool(images, window, scales)

    port = GradientPort(
        x, average, lambda gradient: pooling.average_pool_gradient(gradient, shape, window, scales, order)
    )
    return DifferentiableField(average(as_float(x.forward)), input=port)


def global_avg_pool(input: Operand) -> DifferentiableField:
    """Averages each channel of (N, C, H, W), which gives (N, C, 1, 1)."""
    x = as_field(input)
    return avg_pool2d(x, x.shape[-2:])


def max_pool1d(
    input: Operand,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> DifferentiableField:
    dilations = (1, *sizes(dilation, "dilation", 1, 1))
    settings = *_as_image_settings(kernel_size, stride, padding), dilations, ceil_mode
    return through_axis(lambda x: max_pool2d(x, *settings), _sequences(input), -2)


def avg_pool1d(
    input: Operand,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> DifferentiableField:
    settings = *_as_image_settings(kernel_size, stride, padding), ceil_mode, count_include_pad
    return through_axis(lambda x: avg_pool2d(x, *settings), _sequences(input), -2)


def pooling_window(kernel_size: Size, stride: Size | None, padding: Size, dilation: Size = 1) -> Window:
    window = window_of(kernel_size, kernel_size if stride is None else stride, padding, dilation)
    if any(sides[0] > taps // 2 for sides, taps in zip(window.padding, window.kernel)):
        raise ValueError(f"padding {padding} must be at most half of kernel_size {kernel_size}.")
    return window


def _sequences(input: Operand) -> DifferentiableField:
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
def _window_for_input(window: Window, shape: tuple[int, ...], ceil_mode: bool) -> Window:
    window = with_ceiling(window, ceil_mode)
    check_images(shape, None, window)
    return window


def with_ceiling(window: Window, ceil_mode: bool) -> Window:
    """Pads the far side for one more window, if `ceil_mode` is set and that window starts inside the image."""
    if ceil_mode:
        down, across = (
            (before, max(after, min(after + step - 1, spacing * (taps - 1))))
            for taps, step, (before, after), spacing in zip(*window)
        )
        window = window._replace(padding=(down, across))
    return window


@functools.lru_cache(256)
def window_counts(window: Window, size: tuple[int, ...], count_include_pad: bool) -> Array:
    """Returns how many values each window averages. The padding that `ceil_mode` adds never counts."""
    counts = []
    for length, outputs, taps, step, (padding, _), _ in zip(size, window.output_size(size), *window):
        starts, margin = np.arange(outputs) * step - padding, padding * count_include_pad
        counts.append(np.minimum(starts + taps, length + margin) - np.maximum(starts, -margin))
    return np.outer(*counts).astype(np.float64)


@traced
def adaptive_avg_pool1d(x: Operand, /, output_size: OutputSize) -> DifferentiableField:
    x = as_field(x)
    return _means(x, -1, *_output_counts(x, output_size, 1))


@traced
def adaptive_avg_pool2d(x: Operand, /, output_size: OutputSize) -> DifferentiableField:
    x = as_field(x)
    rows, columns = _output_counts(x, output_size, 2)
    if rows == columns == 1:
        return global_avg_pool(x)
    return _means(_means(x, -1, columns), -2, rows)


@traced
def adaptive_max_pool1d(x: Operand, /, output_size: OutputSize) -> DifferentiableField:
    x = as_field(x)
    return _maxima(x, *_output_counts(x, output_size, 1))


@traced
def adaptive_max_pool2d(x: Operand, /, output_size: OutputSize) -> DifferentiableField:
    x = as_field(x)
    rows, columns = _output_counts(x, output_size, 2)
    # Along rows first, so that a tie goes to the first element in reading order, as in PyTorch.
    return _maxima(_maxima(x, columns).transpose(-1, -2), rows).transpose(-1, -2)


def output_sizes(output_size: OutputSize, axes: int) -> tuple[int | None, ...]:
    """Returns one size for each pooled axis. None stands for the input's size."""
    sizes = tuple(output_size) if isinstance(output_size, Sequence) else (output_size,) * axes
    if len(sizes) != axes or not all(
        size is None or (isinstance(size, int | np.integer) and size > 0) for size in sizes
    ):
        raise ValueError(f"output_size must be a whole number above 0, or {axes} of them, but got {output_size!r}.")
    return sizes


def _output_counts(x: DifferentiableField, output_size: OutputSize, axes: int) -> list[int]:
    if x.ndim - axes not in (1, 2) or 0 in x.shape[-axes:]:
        raise ShapeError(f"Expected an input of shape (N, C, {'L' if axes == 1 else 'H, W'}), but got {x.shape}.")
    return [count or size for count, size in zip(output_sizes(output_size, axes), x.shape[-axes:])]


def _windows(size: int, count: int) -> tuple[Array, Array]:
    """Returns starts and stops as columns. Window i spans floor(i * size / count) to ceil((i + 1) * size / count)."""
    edges = np.arange(count + 1)[:, None] * size
    return edges[:-1] // count, -(-edges[1:] // count)


def _means(x: DifferentiableField, axis: int, count: int) -> DifferentiableField:
    """Averages `count` adaptive windows along the last axis, or the one before it."""
    starts, stops = _windows(x.shape[axis], count)
    if np.isfinite(x.forward).all():  # The product is faster, but its zeros would carry a NaN to every window.
        places = np.arange(x.shape[axis])
        shares = ((starts <= places) & (places < stops)) / (stops - starts)
        return matmul(x, shares.T) if axis == -1 else matmul(shares, x)
    last = x.transpose(axis, -1)
    means = [last[..., start:stop].mean(-1) for start, stop in zip(starts.flat, stops.flat)]
    return stack(means, -1).transpose(axis, -1)


def window_members(size: int, count: int) -> Array:
    starts, stops = _windows(size, count)
    return np.minimum(starts + np.arange((stops - starts).max()), stops - 1)  # Short windows repeat an index.


def _maxima(x: DifferentiableField, count: int) -> DifferentiableField:
    members = window_members(x.shape[-1], count)
    return gather(x, -1, members[:, 0] + x.forward[..., members].argmax(-1))
