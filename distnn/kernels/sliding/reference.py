"""Defines convolution and pooling in plain NumPy. It is the reference for the fast kernels, and serves float64."""

from collections.abc import Iterator

import numpy as np

from distnn.kernels.memory import Array
from distnn.kernels.sliding.window import Window


def convolve(x: Array, weight: Array, window: Window, groups: int) -> Array:
    """Cross-correlates (N, C, H, W) with (out, C / groups, kh, kw)."""
    patches = _grouped(unfold(x, window, 0), 1, groups)
    output = np.einsum("ngchwyx,gochw->ngoyx", patches, _grouped(weight, 0, groups), optimize=True)
    return output.reshape(len(x), len(weight), *output.shape[-2:])


def convolve_input_gradient(
    gradient: Array, weight: Array, shape: tuple[int, ...], window: Window, groups: int
) -> Array:
    operands = _grouped(gradient, 1, groups), _grouped(weight, 0, groups)
    patches = np.einsum("ngoyx,gochw->ngchwyx", *operands, optimize=True)
    return _fold(patches.reshape(*shape[:2], *patches.shape[3:]), shape, window)


def convolve_weight_gradient(x: Array, gradient: Array, window: Window, groups: int) -> Array:
    operands = _grouped(gradient, 1, groups), _grouped(unfold(x, window, 0), 1, groups)
    return np.einsum("ngoyx,ngchwyx->gochw", *operands, optimize=True).reshape(gradient.shape[1], -1, *window.kernel)


def max_pool(x: Array, window: Window) -> Array:
    return unfold(x, window, -np.inf).max(axis=(2, 3))


def max_pool_tangent(x: Array, tangent: Array, window: Window) -> Array:
    return (unfold(tangent, window, 0) * _first_maxima(x, window)).sum(axis=(2, 3))


def max_pool_gradient(x: Array, gradient: Array, window: Window) -> Array:
    return _fold(gradient[:, :, None, None] * _first_maxima(x, window), x.shape, window)


def sum_pool(x: Array, window: Window) -> Array:
    return unfold(x, window, 0).sum(axis=(2, 3))


def sum_pool_gradient(gradient: Array, shape: tuple[int, ...], window: Window) -> Array:
    patches = np.broadcast_to(gradient[:, :, None, None], (*shape[:2], *window.kernel, *gradient.shape[2:]))
    return _fold(patches, shape, window)


def _first_maxima(x: Array, window: Window) -> Array:
    patches = unfold(x, window, -np.inf)
    taps = window.kernel[0] * window.kernel[1]
    first = patches.reshape(*x.shape[:2], taps, *patches.shape[-2:]).argmax(axis=2)
    return np.arange(taps).reshape(*window.kernel, 1, 1) == first[:, :, None, None]


def _grouped(array: Array, axis: int, groups: int) -> Array:
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def _taps(window: Window, size: tuple[int, ...]) -> Iterator[tuple[int, int, slice, slice]]:
    """Yields each position in the kernel, with the rows and columns of the padded image that it meets."""
    for tap in np.ndindex(*window.kernel):
        axes = zip(tap, window.dilation, window.stride, window.output_size(size))
        rows, columns = (slice(k * dilation, k * dilation + n * stride, stride) for k, dilation, stride, n in axes)
        yield tap[0], tap[1], rows, columns


def unfold(x: Array, window: Window, padding_value: float) -> Array:
    """Returns the patches of (N, C, H, W), as (N, C, kh, kw, output H, output W)."""
    padded = np.pad(x, ((0, 0), (0, 0), *window.padding), constant_values=padding_value)
    patches = np.empty((*x.shape[:2], *window.kernel, *window.output_size(x.shape[2:])), x.dtype)
    for i, j, rows, columns in _taps(window, x.shape[2:]):
        patches[:, :, i, j] = padded[:, :, rows, columns]
    return patches


def _fold(patches: Array, shape: tuple[int, ...], window: Window) -> Array:
    """Adds patches back into images. It is the adjoint of `unfold`."""
    padded = np.zeros((*shape[:2], *window.padded_size(shape[2:])), patches.dtype)
    for i, j, rows, columns in _taps(window, shape[2:]):
        padded[:, :, rows, columns] += patches[:, :, i, j]
    (top, _), (left, _) = window.padding
    return padded[:, :, top : top + shape[2], left : left + shape[3]]
