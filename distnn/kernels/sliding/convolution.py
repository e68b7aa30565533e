"""Convolves (N, C, H, W) arrays in any memory order. It picks an algorithm and an order from the shapes alone."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from distnn.kernels.layout import BATCH_LAST, CHANNELS_LAST, is_in_order, memory_of, zero_padded
from distnn.kernels.memory import FLOAT, Array, Scratch, allocate
from distnn.kernels.product import WORKSPACE_FLOATS
from distnn.kernels.sliding import direct, reference, winograd
from distnn.kernels.sliding.window import INPUTS_LAST, OUTPUTS_LAST, Geometry, Window
from distnn.kernels.vectors import LANES

# Channels last, the batch is taken this many pixels at a time, which bounds the offset tables.
_CHUNK_PIXELS = 16384
_DEPTHWISE_FLOATS = 1 << 17  # It waits on memory, so a chunk is small enough for all its regions to find it in cache.


@functools.lru_cache(1024)
def geometry_of(input_shape: tuple[int, ...], out_channels: int, window: Window, groups: int) -> Geometry:
    """Picks the memory order. Vectors run along the channels, unless those are too few and the batch is not."""
    geometry = Geometry(input_shape, out_channels, window, groups, CHANNELS_LAST)
    inputs, outputs = input_shape[1] // groups, out_channels // groups
    if geometry.is_depthwise:
        inputs = outputs = groups
    fewer, is_stem = min(inputs, outputs), inputs <= 4 and outputs >= 16
    # If one side has many channels, its neighbour wants them last, so converting pays only if the other has very few.
    is_narrow = fewer < 16 if max(inputs, outputs) < 32 else fewer < 6 and window.kernel != (1, 1)
    batch_run = input_shape[0] * (geometry.output_shape[3] // 2 if window.stride[1] == 1 else 1)
    if is_narrow and not is_stem and batch_run > min(fewer, LANES - 1):
        return geometry._replace(order=BATCH_LAST)
    return geometry


def convolve(x: Array, weight: Array, bias: Array | None, relu: bool, geometry: Geometry, scratch: Scratch) -> Array:
    if _needs_reference(x, weight):
        shift = 0 if bias is None else bias[:, None, None]
        y = reference.convolve(x, weight, geometry.window, geometry.groups) + shift
        return np.maximum(y, 0) if relu else y
    forward = _winograd_forward if _suits_winograd(geometry) else _direct_forward
    with scratch.in_use:
        return forward(x, weight, bias, relu, geometry, scratch)


def convolve_gradients(
    x: Array | None,
    weight: Array | None,
    gradient: Array,
    geometry: Geometry,
    scratch: Scratch,
    out: Array | None = None,
) -> tuple[Array | None, Array | None]:
    """Returns the input's gradient if `weight` is given, and the weight's if `x` is, which may go into `out`."""
    window, groups = geometry.window, geometry.groups
    if _needs_reference(gradient, *(array for array in (x, weight) if array is not None)):
        shape = geometry.input_shape
        return (
            None if weight is None else reference.convolve_input_gradient(gradient, weight, shape, window, groups),
            None if x is None else reference.convolve_weight_gradient(x, gradient, window, groups),
        )
    backward = _winograd_backward if _suits_winograd(geometry) else _direct_backward
    with scratch.in_use:
        return backward(x, weight, gradient, geometry, scratch, out)


def _direct_forward(
    x: Array, weight: Array, bias: Array | None, relu: bool, geometry: Geometry, scratch: Scratch
) -> Array:
    y, y_memory = allocate(geometry.output_shape, geometry.order)
    weights, (workspace,) = memory_of(weight, OUTPUTS_LAST), scratch.for_input(WORKSPACE_FLOATS)
    bias = None if bias is None else np.ascontiguousarray(bias, FLOAT)
    for chunk, source, target in _chunks(geometry, memory_of(x, geometry.order), y_memory):
        operands = (source, weights) if geometry.order == CHANNELS_LAST else (weights, source)
        direct.forward(chunk)(*operands, target, workspace, bias, relu)
    return y


def _direct_backward(
    x: Array | None, weight: Array | None, gradient: Array, geometry: Geometry, scratch: Scratch, out: Array | None
) -> tuple[Array | None, Array | None]:
    x_gradient = weight_gradient = None
    gradients, (workspace,) = memory_of(gradient, geometry.order), scratch.for_gradient(WORKSPACE_FLOATS)
    if x is not None:
        weight_gradient, sums = _weight_gradient_buffer(geometry, out)
        sums.fill(0)
        for chunk, source, target in _chunks(geometry, memory_of(x, geometry.order), gradients):
            direct.weight_gradient(chunk)(source, target, sums, workspace, add=True)
    if weight is not None:
        x_gradient, x_memory = allocate(geometry.input_shape, geometry.order)
        weights = memory_of(weight, geometry.backward_weight_order)
        for chunk, target, source in _chunks(geometry, x_memory, gradients):
            operands = (source, weights) if geometry.order == CHANNELS_LAST else (weights, source)
            direct.input_gradient(chunk)(*operands, target, workspace)
    return x_gradient, weight_gradient


def _needs_reference(*arrays: Array) -> bool:
    return any(array.dtype == np.float64 or not array.size for array in arrays)


def _chunks(geometry: Geometry, inputs: Array, outputs: Array) -> Iterator[tuple[Geometry, Array, Array]]:
    count, *image = geometry.input_shape
    pixels = _DEPTHWISE_FLOATS // image[0] if geometry.is_depthwise else _CHUNK_PIXELS
    step = max(1, pixels // (image[1] * image[2])) if geometry.order == CHANNELS_LAST else count
    if step >= count:
        yield geometry, inputs, outputs
        return
    for first in range(0, count, step):
        chunk = geometry._replace(input_shape=(min(step, count - first), *image))
        yield chunk, inputs[first * (inputs.size // count) :], outputs[first * (outputs.size // count) :]


def _weight_gradient_buffer(geometry: Geometry, out: Array | None) -> tuple[Array, Array]:
    if out is not None and out.shape == geometry.weight_shape and is_in_order(out, OUTPUTS_LAST):
        return out, memory_of(out, OUTPUTS_LAST)
    return allocate(geometry.weight_shape, OUTPUTS_LAST)


@functools.lru_cache(1024)
def _suits_winograd(geometry: Geometry) -> bool:
    """Returns whether Winograd is faster. It ignores the batch size, so that a row's rounding does not depend on it."""
    window, (height, width) = geometry.window, geometry.output_shape[2:]
    is_plain_3x3 = (window.kernel, window.stride, window.dilation, geometry.groups) == ((3, 3), (1, 1), (1, 1), 1)
    products = 36 * math.ceil(height / 4) * math.ceil(width / 4)
    return is_plain_3x3 and min(geometry.weight_shape[:2]) >= 16 and 2 * products < 9 * height * width


def _winograd_forward(
    x: Array, weight: Array, bias: Array | None, relu: bool, geometry: Geometry, scratch: Scratch
) -> Array:
    padded = _with_whole_vectors(geometry)
    y, y_memory = allocate(padded.output_shape, CHANNELS_LAST)
    biases = np.zeros(padded.out_channels, FLOAT)
    if bias is not None:
        biases[: len(bias)] = bias
    images, weights = _padded(x, padded.input_shape, CHANNELS_LAST), _padded(weight, padded.weight_shape, OUTPUTS_LAST)
    winograd.forward(images, weights, biases, y_memory, relu, padded, scratch)
    return y[:, : geometry.out_channels]


def _winograd_backward(
    x: Array | None, weight: Array | None, gradient: Array, geometry: Geometry, scratch: Scratch, out: Array | None
) -> tuple[Array | None, Array | None]:
    padded, (outputs, inputs) = _with_whole_vectors(geometry), geometry.weight_shape[:2]
    images = gradients = _padded(gradient, padded.output_shape, CHANNELS_LAST)
    x_gradient = x_memory = weight_gradient = sums = weights = None
    if x is not None:
        images = _padded(x, padded.input_shape, CHANNELS_LAST)
        weight_gradient, sums = _weight_gradient_buffer(padded, out)
        if padded is not geometry:
            weight_gradient = weight_gradient[:outputs, :inputs]
    if weight is not None:
        weights = _padded(weight, padded.weight_shape, INPUTS_LAST)
        x_gradient, x_memory = allocate(padded.input_shape, CHANNELS_LAST)
        x_gradient = x_gradient[:, :inputs]
    winograd.backward(images, weights, gradients, x_memory, sums, padded, scratch)
    return x_gradient, weight_gradient


def _with_whole_vectors(geometry: Geometry) -> Geometry:
    count, inputs, height, width = geometry.input_shape
    if inputs % LANES == geometry.out_channels % LANES == 0:
        return geometry
    inputs, outputs = (math.ceil(channels / LANES) * LANES for channels in (inputs, geometry.out_channels))
    return geometry._replace(input_shape=(count, inputs, height, width), out_channels=outputs)


def _padded(array: Array, shape: tuple[int, ...], order: tuple[int, ...]) -> Array:
    return memory_of(zero_padded(array, shape, order), order)
