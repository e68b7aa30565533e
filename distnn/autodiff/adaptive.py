"""Pooling to a given output size. Window i of n covers floor(i * size / n) up to ceil((i + 1) * size / n)."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from distnn.autodiff.arithmetic import Operand, matmul
from distnn.autodiff.field import DifferentiableField, ShapeError, as_field
from distnn.autodiff.indexing import gather
from distnn.autodiff.pooling import global_avg_pool
from distnn.autodiff.shaping import stack
from distnn.autodiff.tracing import traced
from distnn.kernels.memory import Array

OutputSize: TypeAlias = int | Sequence[int | None]


@traced
def adaptive_avg_pool1d(x: Operand, /, output_size: OutputSize) -> DifferentiableField:
    x = as_field(x)
    return _means(x, -1, *_counts(x, output_size, 1))


@traced
def adaptive_avg_pool2d(x: Operand, /, output_size: OutputSize) -> DifferentiableField:
    x = as_field(x)
    rows, columns = _counts(x, output_size, 2)
    if rows == columns == 1:
        return global_avg_pool(x)
    return _means(_means(x, -1, columns), -2, rows)


@traced
def adaptive_max_pool1d(x: Operand, /, output_size: OutputSize) -> DifferentiableField:
    x = as_field(x)
    return _maxima(x, *_counts(x, output_size, 1))


@traced
def adaptive_max_pool2d(x: Operand, /, output_size: OutputSize) -> DifferentiableField:
    x = as_field(x)
    rows, columns = _counts(x, output_size, 2)
    # Along rows first, so that a tie goes to the first element in reading order, as in PyTorch.
    return _maxima(_maxima(x, columns).transpose(-1, -2), rows).transpose(-1, -2)


def output_sizes(output_size: OutputSize, axes: int) -> tuple[int | None, ...]:
    """One size for each pooled axis. None keeps the input's."""
    sizes = tuple(output_size) if isinstance(output_size, Sequence) else (output_size,) * axes
    if len(sizes) != axes or not all(
        size is None or (isinstance(size, int | np.integer) and size > 0) for size in sizes
    ):
        raise ValueError(f"output_size must be a whole number above 0, or {axes} of them, but got {output_size!r}.")
    return sizes


def _counts(x: DifferentiableField, output_size: OutputSize, axes: int) -> list[int]:
    if x.ndim - axes not in (1, 2) or 0 in x.shape[-axes:]:
        raise ShapeError(f"Expected an input of shape (N, C, {'L' if axes == 1 else 'H, W'}), but got {x.shape}.")
    return [count or size for count, size in zip(output_sizes(output_size, axes), x.shape[-axes:])]


def _windows(size: int, count: int) -> tuple[Array, Array]:
    """The starts and stops, as columns."""
    edges = np.arange(count + 1)[:, None] * size
    return edges[:-1] // count, -(-edges[1:] // count)


def _means(x: DifferentiableField, axis: int, count: int) -> DifferentiableField:
    """Along the last axis, or the one before it."""
    starts, stops = _windows(x.shape[axis], count)
    if np.isfinite(x.forward).all():  # The product is faster, but its zeros would carry a NaN to every window.
        places = np.arange(x.shape[axis])
        shares = ((starts <= places) & (places < stops)) / (stops - starts)
        return matmul(x, shares.T) if axis == -1 else matmul(shares, x)
    last = x.transpose(axis, -1)
    return stack([last[..., start:stop].mean(-1) for start, stop in zip(starts.flat, stops.flat)], -1).transpose(
        axis, -1
    )


def window_members(size: int, count: int) -> Array:
    starts, stops = _windows(size, count)
    return np.minimum(starts + np.arange((stops - starts).max()), stops - 1)  # a short window repeats its last


def _maxima(x: DifferentiableField, count: int) -> DifferentiableField:
    members = window_members(x.shape[-1], count)
    return gather(x, -1, members[:, 0] + x.forward[..., members].argmax(-1))
