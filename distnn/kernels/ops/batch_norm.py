"""Batch norm with a fused residual and ReLU, in two passes over memory each way, and sums per channel.

In either memory order, an (N, C, H, W) array consists of runs in which the channels repeat with a period. Channels
last, there is one run that cycles through all channels. Batch last, there is one run for each channel. A kernel first
repeats its per-channel values over one period, so that its inner loop only streams vectors.

The ReLU is given by its `ceiling`: infinity for a plain one, 6 for ReLU6, and 0 for none.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from distnn.kernels.jit import inline, kernel
from distnn.kernels.layout import CHANNELS_LAST, image_order, memory_of
from distnn.kernels.memory import FLOAT, Array, Order, allocate, empty
from distnn.kernels.vectors import (
    LANES,
    advance,
    at_least,
    fma,
    load,
    load_first,
    pointer,
    splat,
    store,
    store_first,
    where_greater,
)

_EMPTY = np.zeros(0, FLOAT)
_PERIODS_PER_FLUSH = 64  # Sums run in float32 for this long, and are then added up in float64.


class Affine(NamedTuple):
    """y = (x - center) * scale + shift, by channel."""

    center: Array
    scale: Array
    shift: Array


def channel_sums(x: Array) -> Array:
    if x.dtype != FLOAT or not x.size:
        return x.sum(axis=(0, 2, 3))
    order = image_order(x)
    return _sums(memory_of(x, order), np.zeros(x.shape[1], FLOAT), x.shape, order)[0].astype(FLOAT)


def moments(x: Array) -> tuple[Array, Array]:
    """Returns each channel's mean and biased variance, in float64."""
    if x.dtype != FLOAT:
        return x.mean(axis=(0, 2, 3)), x.var(axis=(0, 2, 3))
    # Measuring from a value in the middle of the data keeps a large mean from cancelling the variance's digits.
    origin, order = x[0, :, x.shape[2] // 2, x.shape[3] // 2].copy(), image_order(x)
    offset, square = _sums(memory_of(x, order), origin, x.shape, order) / (x.size // x.shape[1])
    return origin + offset, np.maximum(square - offset * offset, 0)


def normalize(x: Array, affine: Affine, residual: Array | None, ceiling: float) -> Array:
    if x.dtype != FLOAT or not x.size:
        center, scale, shift = (values[:, None, None] for values in affine)
        y = (x - center) * scale + shift + (0 if residual is None else residual)
        return np.clip(y, 0, ceiling) if ceiling else y
    order = image_order(x)
    y, memory = allocate(x.shape, order)
    others = _EMPTY if residual is None else memory_of(residual, order)
    _normalize(memory_of(x, order), others, memory, np.array(affine, FLOAT), float(ceiling), *_layout(x.shape, order))
    return y


def gradient_sums(
    x: Array, y: Array | None, gradient: Array, affine: Affine, ceiling: float
) -> tuple[Array, Array, Array]:
    """Returns a gradient, its sums per channel, and the sums of its product with (x - center).

    The sums are taken behind the ReLU, if any. If the ReLU followed a residual, pass its result `y`, and the gradient
    that is returned is the one behind it. Otherwise its mask is recomputed from `x`, which saves reading and writing an
    array.
    """
    if x.dtype != FLOAT:
        passed = gradient if y is None else np.where((y > 0) & (y < ceiling), gradient, 0)
        gated = _through_relu(x, passed, affine, ceiling if y is None else 0)
        return passed, gated.sum(axis=(0, 2, 3)), (gated * (x - affine.center[:, None, None])).sum(axis=(0, 2, 3))
    order, sums = image_order(x), np.zeros((2, x.shape[1]))
    passed, memory = (gradient, _EMPTY) if y is None else allocate(x.shape, order)
    arrays = memory_of(x, order), _EMPTY if y is None else memory_of(y, order), memory_of(gradient, order), memory
    _gradient_sums(*arrays, np.array(affine, FLOAT), float(ceiling), sums, *_layout(x.shape, order))
    return passed, sums[0], sums[1]


def input_gradient(x: Array, gradient: Array, affine: Affine, ceiling: float, slope: Array, offset: Array) -> Array:
    """Returns gradient * scale + (x - center) * slope + offset, where the ReLU's mask is recomputed from `x`."""
    if x.dtype != FLOAT:
        correction = normalize(x, Affine(affine.center, slope, offset), None, 0)
        return _through_relu(x, gradient, affine, ceiling) * affine.scale[:, None, None] + correction
    order, factors = image_order(x), np.array([*affine, slope, offset], FLOAT)
    x_gradient, memory = allocate(x.shape, order)
    _input_gradient(
        memory_of(x, order), memory_of(gradient, order), memory, factors, float(ceiling), *_layout(x.shape, order)
    )
    return x_gradient


def _through_relu(x: Array, gradient: Array, affine: Affine, ceiling: float) -> Array:
    y = normalize(x, affine, None, 0)
    return np.where((y > 0) & (y < ceiling), gradient, 0) if ceiling else gradient


def _sums(memory: Array, origin: Array, shape: tuple[int, ...], order: Order) -> Array:
    sums = np.zeros((2, shape[1]))
    _moment_sums(memory, origin[None], sums, *_layout(shape, order))
    return sums


def _layout(shape: tuple[int, ...], order: Order) -> tuple[Array, Array]:
    """Returns the channel of each place in each run's period, and scratch memory for five values per place."""
    channels = _channels(shape[1], order, math.prod(shape) // shape[1] < 1024)
    return channels, empty((5 * channels.shape[1],))


@functools.lru_cache(256)
def _channels(count: int, order: Order, is_small: bool) -> Array:
    if order != CHANNELS_LAST:
        return np.arange(count).repeat(period := LANES if is_small else 8 * LANES).reshape(count, period)
    period = math.lcm(count, LANES)
    return np.arange(period * -(-16 * LANES // period))[None] % count


@inline
def _repeat_over_period(values: Array, channels: Array, run: int, workspace: Array) -> Any:
    period = channels.shape[1]
    for kind in range(len(values)):
        for place in range(period):
            pointer(workspace)[kind * period + place] = values[kind, channels[run, place]]
    first = pointer(workspace)
    return (
        first,
        advance(first, period),
        advance(first, 2 * period),
        advance(first, 3 * period),
        advance(first, 4 * period),
    )


@inline
def _flush(first: Any, second: Any, channels: Array, run: int, sums: Array) -> None:
    for place in range(channels.shape[1]):
        sums[0, channels[run, place]] += first[place]
        sums[1, channels[run, place]] += second[place]


@inline
def _clear(first: Any, second: Any, period: int) -> None:
    for place in range(0, period, LANES):
        store(first, place, splat(0.0))
        store(second, place, splat(0.0))


@inline
def _passed(y: Any, ceiling: float, gradient: Any) -> Any:
    zero = splat(0.0)
    return where_greater(y, zero, where_greater(splat(ceiling), y, gradient, zero), zero)


@kernel
def _moment_sums(x: Array, origins: Array, sums: Array, channels: Array, workspace: Array) -> None:
    period, length = channels.shape[1], len(x) // len(channels)
    for run in range(len(channels)):
        (origin, total, squares, _, _), end = _repeat_over_period(origins, channels, run, workspace), (run + 1) * length
        for block in range(run * length, end, _PERIODS_PER_FLUSH * period):
            _clear(total, squares, period)
            for start in range(block, min(block + _PERIODS_PER_FLUSH * period, end), period):
                for place in range(0, min(period, end - start), LANES):
                    left = end - start - place
                    offset = load_first(pointer(x), start + place, left) - load_first(origin, place, left)
                    store(total, place, load(total, place) + offset)
                    store(squares, place, fma(offset, offset, load(squares, place)))
            _flush(total, squares, channels, run, sums)


@kernel
def _normalize(
    x: Array, residual: Array, y: Array, affine: Array, ceiling: float, channels: Array, workspace: Array
) -> None:
    period, length, floor = channels.shape[1], len(x) // len(channels), splat(0.0 if ceiling else -np.inf)
    top = splat(ceiling if ceiling else np.inf)
    for run in range(len(channels)):
        (center, scale, shift, _, _), end = _repeat_over_period(affine, channels, run, workspace), (run + 1) * length
        for start in range(run * length, end, period):
            for place in range(0, min(period, end - start), LANES):
                i, left = start + place, end - start - place
                value = fma(
                    load_first(pointer(x), i, left) - load(center, place), load(scale, place), load(shift, place)
                )
                if len(residual):
                    value = value + load_first(pointer(residual), i, left)
                store_first(pointer(y), i, where_greater(value, top, top, at_least(value, floor)), left)


@kernel
def _gradient_sums(
    x: Array,
    y: Array,
    gradient: Array,
    passed: Array,
    affine: Array,
    ceiling: float,
    sums: Array,
    channels: Array,
    workspace: Array,
) -> None:
    period, length = channels.shape[1], len(x) // len(channels)
    for run in range(len(channels)):
        (center, scale, shift, total, weighted), end = (
            _repeat_over_period(affine, channels, run, workspace),
            (run + 1) * length,
        )
        for block in range(run * length, end, _PERIODS_PER_FLUSH * period):
            _clear(total, weighted, period)
            for start in range(block, min(block + _PERIODS_PER_FLUSH * period, end), period):
                for place in range(0, min(period, end - start), LANES):
                    i, left = start + place, end - start - place
                    value = load_first(pointer(gradient), i, left)
                    centered = load_first(pointer(x), i, left) - load(center, place)
                    if len(y):
                        value = _passed(load_first(pointer(y), i, left), ceiling, value)
                        store_first(pointer(passed), i, value, left)
                    elif ceiling:
                        value = _passed(fma(centered, load(scale, place), load(shift, place)), ceiling, value)
                    store(total, place, load(total, place) + value)
                    store(weighted, place, fma(value, centered, load(weighted, place)))
            _flush(total, weighted, channels, run, sums)


@kernel
def _input_gradient(
    x: Array, gradient: Array, x_gradient: Array, factors: Array, ceiling: float, channels: Array, workspace: Array
) -> None:
    period, length = channels.shape[1], len(x) // len(channels)
    for run in range(len(channels)):
        (center, scale, shift, slope, offset), end = (
            _repeat_over_period(factors, channels, run, workspace),
            (run + 1) * length,
        )
        for start in range(run * length, end, period):
            for place in range(0, min(period, end - start), LANES):
                i, left = start + place, end - start - place
                value = load_first(pointer(gradient), i, left)
                centered = load_first(pointer(x), i, left) - load(center, place)
                if ceiling:
                    value = _passed(fma(centered, load(scale, place), load(shift, place)), ceiling, value)
                correction = fma(centered, load(slope, place), load(offset, place))
                store_first(pointer(x_gradient), i, fma(value, load(scale, place), correction), left)
