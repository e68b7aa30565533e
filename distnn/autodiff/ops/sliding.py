"""Reads and checks the arguments of convolution and pooling, which both slide a window over images."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort, ShapeError
from distnn.autodiff.tracing import traced
from distnn.kernels.sliding.window import Pair, Window

Size = int | Sequence[int]


def sizes(value: Size, name: str, least: int, axes: int = 2) -> tuple[int, ...]:
    """Returns one whole number of at least `least` for each axis. A single number stands for all axes."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, axes) or not all(isinstance(v, (int, np.integer)) and v >= least for v in values):
        raise ValueError(f"{name} must be a whole number of at least {least}, or {axes} of them, not {value!r}.")
    return tuple(map(operator.index, values * (axes // len(values))))


def window_of(kernel_size: Size, stride: Size, padding: Size | str, dilation: Size) -> Window:
    arguments = (
        tuple(value) if isinstance(value, list) else value for value in (kernel_size, stride, padding, dilation)
    )
    return _window_of(*arguments)


@functools.lru_cache(1024)
def _window_of(kernel_size: Size, stride: Size, padding: Size | str, dilation: Size) -> Window:
    kernel, strides = _pair(kernel_size, "kernel_size", 1), _pair(stride, "stride", 1)
    dilations = _pair(dilation, "dilation", 1)
    if padding == "same" and strides == (1, 1):
        totals = [step * (size - 1) for step, size in zip(dilations, kernel)]
        down, across = ((total // 2, total - total // 2) for total in totals)
    elif isinstance(padding, str) and padding != "valid":
        raise ValueError(f"padding must be a number, 'valid', or with a stride of 1 'same'; not {padding!r}.")
    else:
        down, across = ((side, side) for side in _pair(0 if isinstance(padding, str) else padding, "padding", 0))
    return Window(kernel, strides, (down, across), dilations)


def _pair(value: Size, name: str, least: int) -> Pair:
    first, second = sizes(value, name, least)
    return first, second


def check_images(shape: tuple[int, ...], channels: int | None, window: Window | None = None) -> None:
    if len(shape) != 4 or channels not in (None, shape[1]):
        hint = " Images go channels first." if len(shape) == 4 and shape[3] == channels else ""
        raise ShapeError(f"Expected an input of shape (N, {channels or 'C'}, H, W), but got {shape}.{hint}")
    if window is not None and min(window.output_size(shape[2:])) < 1:
        raise ShapeError(
            f"An input of shape {shape} is too small for a {window.kernel} kernel with padding {window.padding} "
            f"and dilation {window.dilation}: the output would have size {window.output_size(shape[2:])}."
        )


def through_axis(
    op: Callable[[DifferentiableField], DifferentiableField], x: DifferentiableField, axis: int
) -> DifferentiableField:
    """Applies `op` to `x` with an extra axis of length 1, to treat one image as a batch or a sequence as an image."""
    return without_axis(op(with_axis(x, axis)), axis)


@traced
def with_axis(x: DifferentiableField, axis: int) -> DifferentiableField:
    port = GradientPort(x, lambda tangent: np.expand_dims(tangent, axis), lambda gradient: gradient.squeeze(axis))
    return DifferentiableField(np.expand_dims(x.forward, axis), input=port)


@traced
def without_axis(x: DifferentiableField, axis: int) -> DifferentiableField:
    port = GradientPort(x, lambda tangent: tangent.squeeze(axis), lambda gradient: np.expand_dims(gradient, axis))
    return DifferentiableField(x.forward.squeeze(axis), input=port)
