"""Max and average pooling. Either memory order is (planes, H, W, lanes), so one kernel serves both."""

from typing import Any

import numpy as np

from distnn.kernels import reference
from distnn.kernels.jit import inline, kernel
from distnn.kernels.layout import Order, allocate, image_order, memory_of
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.vectors import (
    LANES,
    advance,
    at_least,
    load_first,
    pointer,
    splat,
    store_first,
    where_equal,
)
from distnn.kernels.window import Window

_MAXIMUM = np.zeros(0, FLOAT)  # In place of an average's scales.


def max_pool(x: Array, window: Window) -> Array:
    return _pool(x, window, _MAXIMUM) if x.dtype == FLOAT else reference.max_pool(x, window)


def max_pool_gradient(x: Array, y: Array, gradient: Array, window: Window) -> Array:
    """Each output's gradient goes to the first of its window's maxima."""
    if x.dtype != FLOAT:
        return reference.max_pool_gradient(x, gradient, window)
    order = image_order(y)
    x_gradient, memory = allocate(x.shape, order)
    arrays = memory_of(x, order), memory_of(y, order), memory_of(gradient, order)
    _unpool(*arrays, memory, _MAXIMUM, _plan(x.shape, window, order))
    return x_gradient


def average_pool(x: Array, window: Window, scales: Array) -> Array:
    """Each window's sum times its entry in `scales`, which has the output's height and width."""
    if x.dtype != FLOAT:
        return reference.sum_pool(x, window) * scales
    return _pool(x, window, scales.astype(FLOAT).reshape(-1))


def average_pool_gradient(
    gradient: Array, shape: tuple[int, ...], window: Window, scales: Array, order: Order
) -> Array:
    if gradient.dtype != FLOAT:
        return reference.sum_pool_gradient(gradient * scales, shape, window)
    (x_gradient, memory), gradients = allocate(shape, order), memory_of(gradient, order)
    _unpool(memory, gradients, gradients, memory, scales.astype(FLOAT).reshape(-1), _plan(shape, window, order))
    return x_gradient


def _pool(x: Array, window: Window, scales: Array) -> Array:
    order = image_order(x)
    y, memory = allocate((*x.shape[:2], *window.output_size(x.shape[2:])), order)
    _reduce(memory_of(x, order), memory, scales, _plan(x.shape, window, order))
    return y


def _plan(shape: tuple[int, ...], window: Window, order: Order) -> tuple[int, ...]:
    (top, _), (left, _) = window.padding
    sizes = shape[order[0]], shape[order[3]], *shape[2:], *window.output_size(shape[2:])
    return *sizes, *window.kernel, *window.stride, top, left, *window.dilation


@inline
def _find_taps(taps: Any, row: int, column: int, plan: Any) -> int:
    """List the offsets of the pixels in an output's window that lie inside the image, and return how many."""
    _, lanes, height, width, _, _, kernel_h, kernel_w, stride_h, stride_w, top, left, dilation_h, dilation_w = plan
    count = 0
    for i in range(kernel_h):
        for j in range(kernel_w):
            y, x = row * stride_h - top + i * dilation_h, column * stride_w - left + j * dilation_w
            taps[count] = (y * width + x) * lanes
            count += (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return count


@kernel
def _reduce(x: Array, y: Array, scales: Array, plan: Any) -> None:
    planes, lanes, height, width, out_height, out_width, kernel_h, kernel_w = plan[:8]
    room = np.empty(kernel_h * kernel_w, np.int64)
    taps, target = pointer(room), pointer(y)
    for plane in range(planes):
        source = advance(pointer(x), plane * height * width * lanes)
        for row in range(out_height):
            for column in range(out_width):
                count = _find_taps(taps, row, column, plan)
                for lane in range(0, lanes, LANES):
                    total, result = splat(0.0), splat(-np.inf)
                    if len(scales):
                        for tap in range(count):
                            total = total + load_first(source, taps[tap] + lane, lanes - lane)
                        result = total * splat(pointer(scales)[row * out_width + column])
                    else:
                        for tap in range(count):
                            value = load_first(source, taps[tap] + lane, lanes - lane)
                            result = where_equal(value, value, at_least(result, value), value)  # NaN wins.
                    store_first(target, lane, result, lanes - lane)
                target = advance(target, lanes)
    room[0] = 0  # Keeps `room` alive while `taps` points into it.


@kernel
def _unpool(x: Array, y: Array, gradient: Array, x_gradient: Array, scales: Array, plan: Any) -> None:
    planes, lanes, height, width, out_height, out_width, kernel_h, kernel_w = plan[:8]
    room, zero, size = np.empty(kernel_h * kernel_w, np.int64), splat(0.0), height * width * lanes
    taps, at = pointer(room), 0
    for plane in range(planes):
        source, target = advance(pointer(x), plane * size), advance(pointer(x_gradient), plane * size)
        for i in range(size):
            target[i] = 0
        for row in range(out_height):
            for column in range(out_width):
                count = _find_taps(taps, row, column, plan)
                for lane in range(0, lanes, LANES):
                    left = lanes - lane
                    unsent, largest = (
                        load_first(pointer(gradient), at + lane, left),
                        load_first(pointer(y), at + lane, left),
                    )
                    share = unsent * splat(pointer(scales)[row * out_width + column]) if len(scales) else zero
                    for tap in range(count):
                        i = taps[tap] + lane
                        if not len(scales):
                            share = where_equal(load_first(source, i, left), largest, unsent, zero)
                            unsent = unsent - share
                        store_first(target, i, load_first(target, i, left) + share, left)
                at += lanes
    room[0] = 0  # Keeps `room` alive while `taps` points into it.
