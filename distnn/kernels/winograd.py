"""3x3 convolution with stride 1 by Winograd's F(4x4, 3x3): a quarter of the multiplications.

Arrays are flat memory, channels last, with channel counts that are multiples of LANES. A block of 4x4 output tiles goes
through transform, 36 matrix products and back while it is in cache. The backward pass is the adjoint of each step.
"""

import functools
from typing import Any

import numpy as np

from distnn.kernels.direct import Geometry
from distnn.kernels.jit import inline, kernel
from distnn.kernels.memory import Array, Scratch
from distnn.kernels.vectors import LANES, advance, load, local, pointer, splat, store
from distnn.kernels.winograd_product import PANEL, ROW_MULTIPLE, multiply_planes
from distnn.kernels.winograd_transforms import (
    add_image_gradient,
    transform_image,
    transform_output_gradient,
    transform_weight,
    write_output,
    write_weight_gradient,
)

# Added to pitches that would otherwise be powers of two, and so fall into the same cache sets.
_SKEW = 16
# From this size the two gradients take turns, so that they need room for one transformed weight, not two.
_LARGE_WEIGHT = 9 * 256 * 256


def forward(x: Array, weight: Array, bias: Array, y: Array, relu: bool, geometry: Geometry, scratch: Scratch) -> None:
    plan, image_room, output_room, edge_room = _plan(geometry)
    inputs, outputs = geometry.input_shape[1], geometry.out_channels
    weights, images, products, edge = scratch.for_input(
        _weight_room(inputs, outputs), image_room, output_room, edge_room
    )
    _transform_weights(weight, weights, inputs, outputs, False)
    _forward(x, weights, bias, y, images, products, edge, plan, 0.0 if relu else -np.inf)


def backward(
    x: Array,
    transposed_weight: Array | None,
    gradient: Array,
    x_gradient: Array | None,
    weight_gradient: Array | None,
    geometry: Geometry,
    scratch: Scratch,
) -> None:
    """Write whichever gradients are given room. The input's needs the weight, with its input channels innermost."""
    if x_gradient is not None and weight_gradient is not None and weight_gradient.size >= _LARGE_WEIGHT:
        backward(x, None, gradient, None, weight_gradient, geometry, scratch)
        weight_gradient = None
    plan, image_room, output_room, edge_room = _plan(geometry)
    inputs, outputs = geometry.input_shape[1], geometry.out_channels
    weight_room = _weight_room(inputs, outputs) if x_gradient is None else _weight_room(outputs, inputs)
    weights, images, products, edge = scratch.for_input(weight_room, image_room, output_room, edge_room)
    if x_gradient is None:
        sums = weights
    else:
        (sums,) = scratch.for_gradient(0 if weight_gradient is None else _weight_room(inputs, outputs))
    if transposed_weight is not None:
        _transform_weights(transposed_weight, weights, outputs, inputs, False)
    _backward(x, weights, gradient, edge[:0] if x_gradient is None else x_gradient, sums, images, products, edge, plan)
    if weight_gradient is not None:
        _transform_weights(weight_gradient, sums, inputs, outputs, True)


@functools.lru_cache(256)
def _plan(geometry: Geometry) -> tuple[tuple[int, ...], int, int, int]:
    (count, inputs, height, width), (_, outputs, out_height, out_width) = geometry.input_shape, geometry.output_shape
    down, across = -(-out_height // 4), -(-out_width // 4)
    tiles = count * down * across
    # Small weights stay cached, and leave room for a small block. Large ones must be used on many tiles per fetch.
    largest_block = 24 if inputs * outputs <= 64 * 64 else 48 if inputs * outputs <= 128 * 128 else 132
    block = _round_up(-(-tiles // -(-tiles // largest_block)), ROW_MULTIPLE)
    (top, _), (left, _) = geometry.window.padding
    plan = tiles, block, down, across, top, left, height, width, inputs, out_height, out_width, outputs
    rooms = (36 * _pitches.py_func(block, channels)[0] for channels in (inputs, outputs))  # type: ignore[attr-defined]
    return plan, next(rooms), next(rooms), 2 * max(inputs, outputs)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _weight_room(depth: int, columns: int) -> int:
    return 36 * (depth * _round_up(columns, PANEL) + _SKEW)


@inline
def _pitches(block: int, channels: int) -> tuple[int, int]:
    """From plane to plane and from tile to tile, in a transformed block."""
    row = channels + _SKEW if channels % 128 == 0 else channels
    return (block * row + _SKEW) | _SKEW, row


@inline
def _whole_tiles(rows: int) -> int:
    return -(-rows // ROW_MULTIPLE) * ROW_MULTIPLE


@inline
def _weight_operand(weights: Array, depth: int) -> Any:
    return pointer(weights), len(weights) // 36, PANEL, depth * PANEL


@inline
def _point_at(table: Any, side: int, image: Any, top: int, left: int, size: Any, outside: Any) -> None:
    """Fill `table` with the addresses of a square's pixels. Those beyond the image get `outside`."""
    height, width, channels = size
    for i in range(side):
        row, is_inside = advance(image, ((top + i) * width + left) * channels), 0 <= top + i < height
        for j in range(side):
            table[i * side + j] = (
                advance(row, j * channels) if is_inside & (left + j >= 0) & (left + j < width) else outside
            )


@inline
def _place(tile: int, down: int, across: int) -> tuple[int, int, int]:
    """A tile's image, and its first output row and column."""
    band = np.uint32(tile) // np.uint32(across)
    image = np.uint32(band) // np.uint32(down)
    return np.int64(image), 4 * (np.int64(band) - np.int64(image) * down), 4 * (tile - np.int64(band) * across)  # type: ignore[return-value]


@inline
def _stretch(images: Array, first: int, count: int, tiles: int, overhang: int) -> Any:
    """About where `count` tiles from `first` lie in `images`. Too much for the cache is not worth fetching ahead."""
    per_tile = len(images) // tiles
    return advance(pointer(images), first * per_tile + overhang), count * per_tile if count * per_tile <= 1 << 16 else 0


@kernel
def _transform_weights(weight: Array, weights: Array, depth: int, columns: int, is_adjoint: bool) -> None:
    """From (3, 3, depth, columns) to 36 planes of panels, or back for a gradient."""
    taps, (planes, pitch, _, panel_pitch) = local(pointer(weight), 9), _weight_operand(weights, depth)
    for tap in range(9):
        taps[tap] = advance(pointer(weight), tap * depth * columns)
    for front in range(0, depth, LANES):
        for left in range(0, columns, PANEL):
            for k in range(front, front + LANES):
                for column in range(left, min(left + PANEL, columns), LANES):
                    plane = advance(planes, left // PANEL * panel_pitch + k * PANEL + column - left)
                    if is_adjoint:
                        write_weight_gradient(plane, pitch, taps, k * columns + column, splat(0.0), splat(-np.inf))
                    else:
                        transform_weight(taps, k * columns + column, plane, pitch)


@kernel
def _transform_images(x: Any, planes: Any, zeros: Any, first: int, count: int, plan: Any) -> None:
    _, block, down, across, top, left, height, width, channels = plan[:9]
    table, (pitch, row_pitch) = local(x, 36), _pitches(block, channels)
    for row in range(count):
        image, y, x_first = _place(first + row, down, across)
        pixels = advance(x, image * height * width * channels)
        _point_at(table, 6, pixels, y - top, x_first - left, (height, width, channels), zeros)
        for channel in range(0, channels, LANES):
            transform_image(table, channel, advance(planes, row * row_pitch + channel), pitch)


@kernel
def _forward(
    x: Array,
    weights: Array,
    bias: Array,
    y: Array,
    images: Array,
    products: Array,
    edge: Array,
    plan: Any,
    floor: float,
) -> None:
    tiles, block, down, across, _, _, _, _, inputs, height, width, outputs = plan
    (image_pitch, image_row), (pitch, row_pitch) = _pitches(block, inputs), _pitches(block, outputs)
    table, zeros, discard = local(pointer(y), 36), pointer(edge), advance(pointer(edge), len(edge) // 2)
    for channel in range(0, len(edge), LANES):
        store(zeros, channel, splat(0.0))
    for first in range(0, tiles, block):
        count = min(block, tiles - first)
        _transform_images(pointer(x), pointer(images), zeros, first, count, plan)
        a, c = (
            (pointer(images), image_pitch, image_row, np.int64(1)),
            (pointer(products), pitch, row_pitch, np.int64(PANEL)),
        )
        soon = _stretch(y, first, count, tiles, 0), _stretch(x, first + count, block, tiles, plan[7] * inputs)
        multiply_planes(_whole_tiles(count), inputs, outputs, a, _weight_operand(weights, inputs), c, count < 0, soon)
        for row in range(count):
            image, top, left = _place(first + row, down, across)
            pixels = advance(pointer(y), image * height * width * outputs)
            _point_at(table, 4, pixels, top, left, (height, width, outputs), discard)
            for channel in range(0, outputs, LANES):
                plane = advance(pointer(products), row * row_pitch + channel)
                write_output(plane, pitch, table, channel, load(pointer(bias), channel), splat(floor))


@kernel
def _backward(
    x: Array,
    weights: Array,
    gradient: Array,
    x_gradient: Array,
    sums: Array,
    images: Array,
    products: Array,
    edge: Array,
    plan: Any,
) -> None:
    tiles, block, down, across, top, left, height, width, inputs, out_height, out_width, outputs = plan
    (image_pitch, image_row), (pitch, row_pitch) = _pitches(block, inputs), _pitches(block, outputs)
    table, zeros, discard = local(pointer(x), 36), pointer(edge), advance(pointer(edge), len(edge) // 2)
    zero, cleared, one, panel = splat(0.0), 0, np.int64(1), np.int64(PANEL)
    for channel in range(0, len(edge), LANES):
        store(zeros, channel, zero)
    for first in range(0, tiles, block):
        count = min(block, tiles - first)
        for row in range(count):
            image, y, x_first = _place(first + row, down, across)
            pixels = advance(pointer(gradient), image * out_height * out_width * outputs)
            _point_at(table, 4, pixels, y, x_first, (out_height, out_width, outputs), zeros)
            for channel in range(0, outputs, LANES):
                transform_output_gradient(table, channel, advance(pointer(products), row * row_pitch + channel), pitch)

        if len(sums):
            _transform_images(pointer(x), pointer(images), zeros, first, count, plan)
            a, b = (pointer(images), image_pitch, one, image_row), (pointer(products), pitch, row_pitch, panel)
            after = first + count
            soon = _stretch(gradient, after, block, tiles, 0), _stretch(x, after, block, tiles, width * inputs)
            multiply_planes(inputs, count, outputs, a, b, _weight_operand(sums, inputs), first > 0, soon)

        if len(x_gradient):
            a, c = (pointer(products), pitch, row_pitch, one), (pointer(images), image_pitch, image_row, panel)
            soon = _stretch(x_gradient, first, count, tiles, width * inputs), (zeros, np.int64(0))
            multiply_planes(
                _whole_tiles(count), outputs, inputs, a, _weight_operand(weights, outputs), c, count < 0, soon
            )
            for row in range(count):
                image, y, x_first = _place(first + row, down, across)
                # Tiles overlap, so they add up. Rows are zeroed just before their first use, which keeps them cached.
                needed = (image * height + min(y - top + 6, height)) * width * inputs
                while cleared < needed:
                    store(pointer(x_gradient), cleared, zero)
                    cleared += LANES
                pixels = advance(pointer(x_gradient), image * height * width * inputs)
                _point_at(table, 6, pixels, y - top, x_first - left, (height, width, inputs), discard)
                for channel in range(0, inputs, LANES):
                    plane = advance(pointer(images), row * image_row + channel)
                    add_image_gradient(plane, image_pitch, table, channel, zero, zero)
