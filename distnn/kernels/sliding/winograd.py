"""3x3 convolution with stride 1 by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), which needs 4x fewer products.

Arrays are flat memory, channels last, with channel counts that are multiples of LANES. A block of 4x4 output tiles is
transformed into 36 planes, multiplied by the weights in each plane, and transformed back while it is in cache. The
backward pass is the adjoint of each step. The products are small, so `Product`'s tables would cost too much.

Each of the six transforms is written for one dimension, and is applied to a square's columns and then to its rows, as
unrolled vector code.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from distnn.kernels.jit import inline, intrinsic, kernel
from distnn.kernels.memory import Array, Scratch
from distnn.kernels.product import add_outer_product
from distnn.kernels.sliding.window import Geometry
from distnn.kernels.vectors import (
    LANES,
    REGISTERS,
    VECTOR,
    advance,
    emit_at_least,
    emit_load,
    emit_store,
    load,
    local,
    opaque,
    pointer,
    prefetch,
    splat,
    store,
    vector,
)

# Added to pitches that would otherwise be powers of two, and so fall into the same cache sets.
_SKEW = 16
# From this size the two gradients take turns, so that they need room for one transformed weight, not two.
_LARGE_WEIGHT = 9 * 256 * 256

_PANEL = 2 * LANES
_ROW_MULTIPLE = 4
_LINE = 16
_TALL = 6 if REGISTERS == 16 else 8
_TALL_GROUP = 12 if REGISTERS == 16 else 8  # The fewest rows that tall and short tiles both divide.
# The interpolation points are 0, ±A, ±B and infinity. They have half the rounding error of the usual ±1 and ±2.
A, B = 0.75, 1.5
_PRODUCT, _SUM = A**2 * B**2, A**2 + B**2
_AT_0, _AT_A, _AT_B = 1 / _PRODUCT, 1 / (2 * A**2 * (A**2 - B**2)), 1 / (2 * B**2 * (B**2 - A**2))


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
    """Writes the gradients that are not None. The input's needs the weight, with its input channels innermost."""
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
    block = _round_up(-(-tiles // -(-tiles // largest_block)), _ROW_MULTIPLE)
    (top, _), (left, _) = geometry.window.padding
    plan = tiles, block, down, across, top, left, height, width, inputs, out_height, out_width, outputs
    rooms = (36 * _pitches.py_func(block, channels)[0] for channels in (inputs, outputs))  # type: ignore[attr-defined]
    return plan, next(rooms), next(rooms), 2 * max(inputs, outputs)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _weight_room(depth: int, columns: int) -> int:
    return 36 * (depth * _round_up(columns, _PANEL) + _SKEW)


@inline
def _pitches(block: int, channels: int) -> tuple[int, int]:
    """Returns the strides from plane to plane and from tile to tile, in a transformed block."""
    row = channels + _SKEW if channels % 128 == 0 else channels
    return (block * row + _SKEW) | _SKEW, row


@inline
def _whole_tiles(rows: int) -> int:
    return -(-rows // _ROW_MULTIPLE) * _ROW_MULTIPLE


@inline
def _weight_operand(weights: Array, depth: int) -> Any:
    return pointer(weights), len(weights) // 36, _PANEL, depth * _PANEL


@inline
def _point_at(table: Any, side: int, image: Any, top: int, left: int, size: Any, outside: Any) -> None:
    """Fills `table` with the addresses of a square's pixels. Those beyond the image get `outside`."""
    height, width, channels = size
    for i in range(side):
        row, is_inside = advance(image, ((top + i) * width + left) * channels), 0 <= top + i < height
        for j in range(side):
            table[i * side + j] = (
                advance(row, j * channels) if is_inside & (left + j >= 0) & (left + j < width) else outside
            )


@inline
def _locate_tile(tile: int, down: int, across: int) -> tuple[int, int, int]:
    """Returns a tile's image, and its first output row and column."""
    band = np.uint32(tile) // np.uint32(across)
    image = np.uint32(band) // np.uint32(down)
    return np.int64(image), 4 * (np.int64(band) - np.int64(image) * down), 4 * (tile - np.int64(band) * across)  # type: ignore[return-value]


@inline
def _prefetch_range(images: Array, first: int, count: int, tiles: int, overhang: int) -> Any:
    """Returns roughly where `count` tiles from `first` lie in `images`, or a length of 0 if they overflow the cache."""
    per_tile = len(images) // tiles
    return advance(pointer(images), first * per_tile + overhang), count * per_tile if count * per_tile <= 1 << 16 else 0


@kernel
def _transform_weights(weight: Array, weights: Array, depth: int, columns: int, is_adjoint: bool) -> None:
    """Transforms (3, 3, depth, columns) to 36 planes of panels, or back for a gradient."""
    taps, (planes, pitch, _, panel_pitch) = local(pointer(weight), 9), _weight_operand(weights, depth)
    for tap in range(9):
        taps[tap] = advance(pointer(weight), tap * depth * columns)
    for front in range(0, depth, LANES):
        for left in range(0, columns, _PANEL):
            for k in range(front, front + LANES):
                for column in range(left, min(left + _PANEL, columns), LANES):
                    plane = advance(planes, left // _PANEL * panel_pitch + k * _PANEL + column - left)
                    if is_adjoint:
                        write_weight_gradient(plane, pitch, taps, k * columns + column, splat(0.0), splat(-np.inf))
                    else:
                        transform_weight(taps, k * columns + column, plane, pitch)


@kernel
def _transform_images(x: Any, planes: Any, zeros: Any, first: int, count: int, plan: Any) -> None:
    _, block, down, across, top, left, height, width, channels = plan[:9]
    table, (pitch, row_pitch) = local(x, 36), _pitches(block, channels)
    for row in range(count):
        image, y, x_first = _locate_tile(first + row, down, across)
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
            (pointer(products), pitch, row_pitch, np.int64(_PANEL)),
        )
        upcoming = (
            _prefetch_range(y, first, count, tiles, 0),
            _prefetch_range(x, first + count, block, tiles, plan[7] * inputs),
        )
        _multiply_planes(
            _whole_tiles(count), inputs, outputs, a, _weight_operand(weights, inputs), c, count < 0, upcoming
        )
        for row in range(count):
            image, top, left = _locate_tile(first + row, down, across)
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
    zero, cleared, one, panel = splat(0.0), 0, np.int64(1), np.int64(_PANEL)
    for channel in range(0, len(edge), LANES):
        store(zeros, channel, zero)
    for first in range(0, tiles, block):
        count = min(block, tiles - first)
        for row in range(count):
            image, y, x_first = _locate_tile(first + row, down, across)
            pixels = advance(pointer(gradient), image * out_height * out_width * outputs)
            _point_at(table, 4, pixels, y, x_first, (out_height, out_width, outputs), zeros)
            for channel in range(0, outputs, LANES):
                transform_output_gradient(table, channel, advance(pointer(products), row * row_pitch + channel), pitch)

        if len(sums):
            _transform_images(pointer(x), pointer(images), zeros, first, count, plan)
            a, b = (pointer(images), image_pitch, one, image_row), (pointer(products), pitch, row_pitch, panel)
            after = first + count
            upcoming = (
                _prefetch_range(gradient, after, block, tiles, 0),
                _prefetch_range(x, after, block, tiles, width * inputs),
            )
            _multiply_planes(inputs, count, outputs, a, b, _weight_operand(sums, inputs), first > 0, upcoming)

        if len(x_gradient):
            a, c = (pointer(products), pitch, row_pitch, one), (pointer(images), image_pitch, image_row, panel)
            upcoming = _prefetch_range(x_gradient, first, count, tiles, width * inputs), (zeros, np.int64(0))
            _multiply_planes(
                _whole_tiles(count), outputs, inputs, a, _weight_operand(weights, outputs), c, count < 0, upcoming
            )
            for row in range(count):
                image, y, x_first = _locate_tile(first + row, down, across)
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


def _strip(height: int, width: int) -> Callable[..., None]:
    size = height * width

    @inline
    def multiply_strip(top: int, bottom: int, depth: int, a: Any, b: Any, c: Any, ahead: Any, adds: bool) -> None:
        (a_first, a_row, a_step), (b_first, b_step), (c_first, c_row) = a, b, c
        sums, factors, a_rows = local(splat(0.0), size), local(splat(0.0), width), local(a_first, height)
        for row in range(top, bottom, height):
            right, out = b_first, advance(c_first, row * c_row)
            for m in range(height):
                a_rows[m] = advance(a_first, (row + m) * a_row)
            for i in range(size):
                sums[i] = splat(0.0)
            for k in range(depth):
                prefetch(ahead, 0)
                for n in range(width):
                    factors[n] = load(right, n * LANES)
                add_outer_product(sums, a_rows, opaque(k * a_step), height, factors, width)
                right, ahead = advance(right, b_step), advance(ahead, 4)
            if adds:
                for i in range(size):
                    sums[i] = sums[i] + load(out, i // width * c_row + i % width * LANES)
            for i in range(size):
                store(out, i // width * c_row + i % width * LANES, sums[i])

    return multiply_strip


_tall_wide, _short_wide, _tall_narrow, _short_narrow = _strip(_TALL, 2), _strip(4, 2), _strip(_TALL, 1), _strip(4, 1)


@kernel
def _multiply_planes(rows: int, depth: int, columns: int, a: Any, b: Any, c: Any, adds: bool, upcoming: Any) -> None:
    """Computes 36 products c (+)= a @ b. `rows` is a multiple of _ROW_MULTIPLE, and `columns` of LANES.

    a is (pointer, plane pitch, row pitch, step); b and c are (pointer, plane pitch, row pitch, panel pitch), where a
    panel is _PANEL adjacent columns. The next panel of the weights (or of their gradient) is fetched meanwhile,
    and so are the two ranges of memory in `upcoming`, each (pointer, length), which the next transforms will stream.
    """
    tall_rows = rows // _TALL_GROUP * _TALL_GROUP
    for plane in range(36):
        for stretch, length in upcoming:
            share = length // (36 * _LINE) + 1
            for line in range(plane * share, (plane + 1) * share):
                prefetch(stretch, line * _LINE)
        left = advance(a[0], plane * a[1]), a[2], a[3]
        for panel in range((columns + _PANEL - 1) // _PANEL):
            right = advance(b[0], plane * b[1] + panel * b[3]), b[2]
            out = advance(c[0], plane * c[1] + panel * c[3]), c[2]
            ahead = advance(out[0], 16 * _PANEL) if c[2] == _PANEL and adds else advance(right[0], b[3])
            if (panel + 1) * _PANEL <= columns:
                _tall_wide(0, tall_rows, depth, left, right, out, ahead, adds)
                _short_wide(tall_rows, rows, depth, left, right, out, ahead, adds)
            else:
                _tall_narrow(0, tall_rows, depth, left, right, out, ahead, adds)
                _short_narrow(tall_rows, rows, depth, left, right, out, ahead, adds)


class _Term:
    """A vector in the code being generated, so that a transform reads as arithmetic."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: "_Term") -> "_Term":
        return _Term(self.builder, self.builder.fadd(self.value, other.value, flags=["contract"]))

    def __sub__(self, other: "_Term") -> "_Term":
        return _Term(self.builder, self.builder.fsub(self.value, other.value, flags=["contract"]))

    def __rmul__(self, factor: float) -> "_Term":
        return _Term(self.builder, self.builder.fmul(VECTOR([factor] * LANES), self.value, flags=["contract"]))


_Rule = Callable[..., tuple[_Term, ...]]


def _image(d0: _Term, d1: _Term, d2: _Term, d3: _Term, d4: _Term, d5: _Term) -> tuple[_Term, ...]:
    even_a, odd_a, even_b, odd_b = d4 - B**2 * d2, d3 - B**2 * d1, d4 - A**2 * d2, d3 - A**2 * d1
    first, last = d4 - _SUM * d2 + _PRODUCT * d0, d5 - _SUM * d3 + _PRODUCT * d1
    return first, even_a + A * odd_a, even_a - A * odd_a, even_b + B * odd_b, even_b - B * odd_b, last


def _image_adjoint(m0: _Term, m1: _Term, m2: _Term, m3: _Term, m4: _Term, m5: _Term) -> tuple[_Term, ...]:
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return (
        _PRODUCT * m0,
        _PRODUCT * m5 - A * B**2 * odd_a - B * A**2 * odd_b,
        -_SUM * m0 - B**2 * even_a - A**2 * even_b,
        A * odd_a + B * odd_b - _SUM * m5,
        m0 + even_a + even_b,
        m5,
    )


def _weight(g0: _Term, g1: _Term, g2: _Term) -> tuple[_Term, ...]:
    even_a, even_b = _AT_A * (g0 + A**2 * g2), _AT_B * (g0 + B**2 * g2)
    odd_a, odd_b = _AT_A * A * g1, _AT_B * B * g1
    return _AT_0 * g0, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g2


def _weight_adjoint(m0: _Term, m1: _Term, m2: _Term, m3: _Term, m4: _Term, m5: _Term) -> tuple[_Term, ...]:
    even_a, even_b = m1 + m2, m3 + m4
    return (
        _AT_0 * m0 + _AT_A * even_a + _AT_B * even_b,
        _AT_A * A * (m1 - m2) + _AT_B * B * (m3 - m4),
        m5 + _AT_A * A**2 * even_a + _AT_B * B**2 * even_b,
    )


def _output(m0: _Term, m1: _Term, m2: _Term, m3: _Term, m4: _Term, m5: _Term) -> tuple[_Term, ...]:
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return m0 + even_a + even_b, A * odd_a + B * odd_b, A**2 * even_a + B**2 * even_b, m5 + A**3 * odd_a + B**3 * odd_b


def _output_adjoint(y0: _Term, y1: _Term, y2: _Term, y3: _Term) -> tuple[_Term, ...]:
    even_a, odd_a, even_b, odd_b = y0 + A**2 * y2, y1 + A**2 * y3, y0 + B**2 * y2, y1 + B**2 * y3
    return y0, even_a + A * odd_a, even_a - A * odd_a, even_b + B * odd_b, even_b - B * odd_b, y3


def _emit(builder: Any, rule: _Rule, read: Callable[[int], Any], write: Callable[[int, Any], None]) -> None:
    side = len(inspect.signature(rule).parameters)
    columns = [
        rule(*(_Term(builder, emit_load(builder, read(row * side + column))) for row in range(side)))
        for column in range(side)
    ]
    for row, terms in enumerate(zip(*columns)):
        for column, term in enumerate(rule(*terms)):
            write(row * len(columns[0]) + column, term.value)


def _in_table(builder: Any, table: Any, channel: Any) -> Callable[[int], Any]:
    return lambda index: builder.gep(builder.load(builder.gep(table, [channel.type(index)])), [channel])


def _in_planes(builder: Any, first: Any, pitch: Any) -> Callable[[int], Any]:
    return lambda index: builder.gep(first, [builder.mul(pitch, pitch.type(index))])


def _to_planes(rule: _Rule) -> Any:
    """Makes a transform from a square, given as a table of pointers, at `channel`, to 36 planes `pitch` apart."""

    @intrinsic
    def transform(_: Any, table: Any, channel: Any, planes: Any, pitch: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            target = _in_planes(builder, *args[2:])
            _emit(builder, rule, _in_table(builder, *args[:2]), lambda i, value: emit_store(builder, target(i), value))

        return types.void(table, types.intp, planes, types.intp), emit

    return transform


def _from_planes(rule: _Rule, finish: Callable[..., Any]) -> Any:
    """Makes a transform from 36 planes to a square. It stores `finish(builder, address, value, bias, floor)`."""

    @intrinsic
    def transform(_: Any, planes: Any, pitch: Any, table: Any, channel: Any, bias: Any, floor: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            def write(index: int, value: Any) -> None:
                address = _in_table(builder, *args[2:4])(index)
                emit_store(builder, address, finish(builder, address, value, *args[4:]))

            _emit(builder, rule, _in_planes(builder, *args[:2]), write)

        return types.void(planes, types.intp, table, types.intp, vector, vector), emit

    return transform


def _biased(builder: Any, address: Any, value: Any, bias: Any, floor: Any) -> Any:
    return emit_at_least(builder, builder.fadd(value, bias), floor)


def _added(builder: Any, address: Any, value: Any, bias: Any, floor: Any) -> Any:
    return builder.fadd(value, emit_load(builder, address))


transform_image, add_image_gradient = _to_planes(_image), _from_planes(_image_adjoint, _added)
transform_weight, write_weight_gradient = _to_planes(_weight), _from_planes(_weight_adjoint, _biased)
transform_output_gradient, write_output = _to_planes(_output_adjoint), _from_planes(_output, _biased)
