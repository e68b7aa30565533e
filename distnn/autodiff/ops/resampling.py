"""Ops that change the size of images and sequences, with PyTorch's arguments: padding, interpolation and shuffles."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.arguments import check_choice
from distnn.autodiff.field import DifferentiableField, Operand, ShapeError, as_field
from distnn.autodiff.ops.arithmetic import matmul
from distnn.autodiff.ops.shaping import along, cat, expand, flip
from distnn.kernels.memory import Array

_MODES = "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic"
_CUBIC = -0.75  # PyTorch's parameter of Keys's cubic kernel.


def pad(x: Operand, /, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> DifferentiableField:
    """Pads the last axes, by a (before, after) pair for each from the last one back. A negative amount crops."""
    check_choice("The padding's mode", mode, "constant", "reflect", "replicate", "circular")
    y = as_field(x)
    if len(pad) % 2 or len(pad) > 2 * y.ndim:
        raise ShapeError(f"Expected a pair of amounts for some of the axes of shape {y.shape}, but got {tuple(pad)}.")
    for axis, before, after in zip(range(y.ndim - 1, -1, -1), pad[::2], pad[1::2]):
        leading = [_margin(y, axis, before, mode, value, True)] if before > 0 else []
        trailing = [_margin(y, axis, after, mode, value, False)] if after > 0 else []
        y = cat([*leading, y, *trailing], axis) if leading or trailing else y
        if min(before, after) < 0:
            y = along(y, axis, slice(max(-before, 0), y.shape[axis] + min(after, 0)))
    return y


def _margin(x: DifferentiableField, axis: int, width: int, mode: str, value: Any, leads: bool) -> DifferentiableField:
    size, shape = x.shape[axis], (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode == "constant":
        return expand(DifferentiableField(np.asarray(value or 0, x.dtype)), shape)
    if mode == "replicate":
        return expand(along(x, axis, slice(1) if leads else slice(-1, None)), shape)
    if width > size - (mode == "reflect"):
        raise ShapeError(f"An input of shape {x.shape} is too small for {mode!r} padding of {width} along axis {axis}.")
    if mode == "circular":
        return along(x, axis, slice(size - width, None) if leads else slice(width))
    return flip(along(x, axis, slice(1, width + 1) if leads else slice(size - 1 - width, size - 1)), axis)


def interpolate(
    x: Operand,
    /,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> DifferentiableField:
    """Resizes the axes of (N, C, ...) after the channels, to `size` or by `scale_factor`."""
    check_choice("The interpolation's mode", mode, *_MODES)
    x = as_field(x)
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate needs either a size or a scale_factor.")
    given: Any = scale_factor if size is None else size
    given, old = list(given) if isinstance(given, Sequence) else [given] * (x.ndim - 2), x.shape[2:]
    if x.ndim < 3 or len(given) != len(old):
        raise ShapeError(f"Expected an input of shape (N, C) and then {len(given) or 'more'} axes, but got {x.shape}.")
    new = [math.floor(length * factor) for length, factor in zip(old, given)] if size is None else given
    steps = [1 / factor for factor in given] if size is None else [a / b for a, b in zip(old, new)]
    if mode.startswith("nearest") and all(b % a == 0 and step == a / b for a, b, step in zip(old, new, steps)):
        spaced = x.reshape(*x.shape[:2], *(each for length in old for each in (length, 1)))
        repeated = expand(spaced, -1, -1, *(each for a, b in zip(old, new) for each in (a, b // a)))
        return repeated.reshape(*x.shape[:2], *new)
    y = x.movedim(1, -1)  # The products' vectors then run along the channels.
    for axis, (length, count, step) in enumerate(zip(old, new, steps), 1):
        before, after = y.shape[:axis], y.shape[axis + 1 :]
        shares = _shares(length, count, step, mode, bool(align_corners))
        y = matmul(shares, y.reshape(math.prod(before), length, math.prod(after))).reshape(*before, count, *after)
    return y.movedim(-1, 1)


@functools.lru_cache(256)
def _shares(length: int, count: int, step: float, mode: str, align_corners: bool) -> Array:
    """Returns the (count, length) matrix that resamples one axis. An output is `step` inputs wide."""
    outputs, shares = np.arange(count), np.zeros((count, length))
    if mode.startswith("nearest"):
        # PyTorch rounds down in float32, which decides where a product is nearly whole.
        places = (outputs + (mode != "nearest") / 2).astype(np.float32) * np.float32(step)
        shares[outputs, np.minimum(places.astype(int), length - 1)] = 1
        return shares
    places = outputs * (length - 1) / max(count - 1, 1) if align_corners else (outputs + 0.5) * step - 0.5
    for offset in range(-1, 3):
        sources = np.floor(places).astype(int) + offset
        gap = np.abs(places - sources)
        near, far = ((_CUBIC + 2) * gap - _CUBIC - 3) * gap**2 + 1, _CUBIC * (((gap - 5) * gap + 8) * gap - 4)
        weights = np.where(gap <= 1, near, far) if mode == "bicubic" else np.maximum(1 - gap, 0)
        shares[outputs, sources.clip(0, length - 1)] += weights
    return shares


def pixel_shuffle(x: Operand, /, upscale_factor: int) -> DifferentiableField:
    """Rearranges (..., C * r * r, H, W) to (..., C, H * r, W * r)."""
    x, r = as_field(x), upscale_factor
    *others, channels, height, width = x.shape
    blocks = x.reshape(*others, channels // (r * r), r, r, height, width).movedim(-4, -2).movedim(-4, -1)
    return blocks.reshape(*others, channels // (r * r), height * r, width * r)
