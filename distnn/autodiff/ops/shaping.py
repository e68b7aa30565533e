"""Ops that rearrange elements. They return views where they can."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from distnn.autodiff.chains import unrepeated
from distnn.autodiff.field import DifferentiableField, GradientPort, Operand, ShapeError, as_field, symmetric_field
from distnn.autodiff.ops.arithmetic import values_of
from distnn.autodiff.tracing import traced
from distnn.kernels.elementwise import broadcast_axes, copy_into, order_like, sum_over
from distnn.kernels.layout import reshaped
from distnn.kernels.memory import FLOAT, Array, allocate

_NO_BYTES = np.dtype([])


def axis_of(shape: tuple[int, ...], dim: int, added: int = 0) -> int:
    """Returns `dim` counted from the front, in a result that has `added` more axes than `shape`."""
    count = len(shape) + added
    if not -count <= dim < count:
        raise ShapeError(f"dim={dim} is out of range for an input of shape {shape}.")
    return dim % count


@traced
def reshape(x: Operand, /, *shape: Any) -> DifferentiableField:
    """Gives `x` a new shape, from sizes that are passed one by one or as a tuple. One of them may be -1."""
    x = as_field(x)
    try:
        new_shape = np.empty(x.shape, _NO_BYTES).reshape(*shape).shape  # NumPy checks the sizes, and replaces a -1.
    except ValueError:
        raise ShapeError(f"Cannot reshape an input of shape {x.shape} to {_unpacked(shape)}.") from None
    y = reshaped(x.forward, new_shape)
    order = order_like(new_shape, y.strides)  # A gradient that has to be copied then arrives in the order of `x`.
    port = GradientPort(x, lambda t: t.reshape(new_shape), lambda g: reshaped(g, x.shape, order))
    return DifferentiableField(y, input=port)


def flatten(x: Operand, /, start_dim: int = 0, end_dim: int = -1) -> DifferentiableField:
    x = as_field(x)
    shape = x.shape or (1,)
    start, stop = axis_of(shape, start_dim), axis_of(shape, end_dim) + 1
    if start >= stop:
        raise ShapeError(f"start_dim={start_dim} comes after end_dim={end_dim} for an input of shape {shape}.")
    return reshape(x, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def unflatten(x: Operand, /, dim: int, sizes: Sequence[int]) -> DifferentiableField:
    x = as_field(x)
    axis = axis_of(x.shape, dim)
    return reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@traced
def squeeze(x: Operand, /, dim: int | None = None) -> DifferentiableField:
    """Drops axis `dim` if its size is 1, or by default every such axis."""
    x = as_field(x)
    axes = range(x.ndim) if dim is None else [axis_of(x.shape, dim)]
    return reshape(x, tuple(size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes))


def unsqueeze(x: Operand, /, dim: int) -> DifferentiableField:
    x = as_field(x)
    axis = axis_of(x.shape, dim, added=1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@traced
def permute(x: Operand, /, *dims: Any) -> DifferentiableField:
    x = as_field(x)
    order = [axis_of(x.shape, dim) for dim in _unpacked(dims)]
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"{_unpacked(dims)} must name each axis of shape {x.shape} once.")
    inverse = [order.index(axis) for axis in range(x.ndim)]
    port = GradientPort(x, lambda t: t.transpose(order), lambda g: g.transpose(inverse))
    return DifferentiableField(x.forward.transpose(order), input=port)


@traced
def transpose(x: Operand, /, dim0: int, dim1: int) -> DifferentiableField:
    x = as_field(x)
    first, second = axis_of(x.shape, dim0), axis_of(x.shape, dim1)
    return symmetric_field(x.forward.swapaxes(first, second), x, lambda change: change.swapaxes(first, second))


def movedim(x: Operand, /, source: int, destination: int) -> DifferentiableField:
    x = as_field(x)
    order = list(range(x.ndim))
    order.insert(axis_of(x.shape, destination), order.pop(axis_of(x.shape, source)))
    return permute(x, order)


@traced
def expand(x: Operand, /, *sizes: Any) -> DifferentiableField:
    """Broadcasts `x` to these sizes, without a copy. -1 keeps an axis's own."""
    x, sizes = as_field(x), _unpacked(sizes)
    padded = (1,) * (len(sizes) - x.ndim) + x.shape
    shape = tuple(own if size == -1 else size for size, own in zip(sizes, padded))
    if len(sizes) < x.ndim or any(own not in (1, size) or size < 0 for size, own in zip(shape, padded)):
        raise ShapeError(f"Cannot expand an input of shape {x.shape} to {sizes}.")
    axes = broadcast_axes(x.shape, shape)
    port = GradientPort(x, lambda t: np.broadcast_to(t, shape), lambda g: sum_over(axes, g).reshape(x.shape))
    # It is left writable, since numba would compile a kernel again for a read-only array.
    y = np.lib.stride_tricks.as_strided(x.forward, shape, np.broadcast_to(x.forward, shape).strides)
    return DifferentiableField(y, input=port)


def repeat(x: Operand, /, *counts: Any) -> DifferentiableField:
    """Joins `counts[i]` copies of `x` along each axis i."""
    x, counts = as_field(x), _unpacked(counts)
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    copies = expand(
        reshape(x, [each for _, size in pairs for each in (1, size)]), [each for pair in pairs for each in pair]
    )
    return reshape(copies, [count * size for count, size in pairs])


def repeat_interleave(x: Operand, /, repeats: int, dim: int | None = None) -> DifferentiableField:
    """Repeats each element `repeats` times along `dim`, or along the flattened input."""
    x = flatten(x) if dim is None else as_field(x)
    axis = axis_of(x.shape, dim or 0)
    return flatten(expand(unsqueeze(x, axis + 1), *x.shape[: axis + 1], repeats, *x.shape[axis + 1 :]), axis, axis + 1)


def along(x: Operand, /, dim: int, key: Any) -> DifferentiableField:
    """Indexes one axis."""
    x = as_field(x)
    return x[(slice(None),) * axis_of(x.shape, dim) + (key,)]


def narrow(x: Operand, /, dim: int, start: int, length: int) -> DifferentiableField:
    return along(x, dim, slice(start, None if start < 0 <= start + length else start + length))


def split(x: Operand, /, sizes: int | Sequence[int], dim: int = 0) -> tuple[DifferentiableField, ...]:
    """Cuts `x` into parts of these sizes, or of one size with a shorter last part."""
    x = as_field(x)
    length = x.shape[axis_of(x.shape, dim)]
    ends = [0, *accumulate(sizes)] if isinstance(sizes, Sequence) else [*range(0, length or 1, sizes or 1), length]
    if ends[-1] != length:
        raise ShapeError(f"Cannot split an input of shape {x.shape} into parts of sizes {sizes} along dim {dim}.")
    return tuple(along(x, dim, slice(start, stop)) for start, stop in pairwise(ends))


def chunk(x: Operand, /, chunks: int, dim: int = 0) -> tuple[DifferentiableField, ...]:
    x = as_field(x)
    return split(x, -(-x.shape[axis_of(x.shape, dim)] // chunks), dim)


def unbind(x: Operand, /, dim: int = 0) -> tuple[DifferentiableField, ...]:
    x = as_field(x)
    return tuple(along(x, dim, place) for place in range(x.shape[axis_of(x.shape, dim)]))


def flip(x: Operand, /, *dims: Any) -> DifferentiableField:
    x = as_field(x)
    axes = [axis_of(x.shape, dim) for dim in _unpacked(dims)]
    return x[tuple(slice(None, None, -1 if axis in axes else None) for axis in range(x.ndim))]


def roll(x: Operand, /, shifts: int | Sequence[int], dims: int | Sequence[int]) -> DifferentiableField:
    y = as_field(x)
    for shift, dim in zip(_unpacked((shifts,)), _unpacked((dims,)), strict=True):
        cut = -shift % (y.shape[axis_of(y.shape, dim)] or 1)
        y = cat([along(y, dim, slice(cut, None)), along(y, dim, slice(cut))], dim)
    return y


def unfold(x: Operand, /, dimension: int, size: int, step: int) -> DifferentiableField:
    """Returns the windows of `size` along an axis, `step` apart. A window's values go on a new last axis."""
    x = as_field(x)
    axis = axis_of(x.shape, dimension)
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    return movedim(along(x, axis, starts[:, None] + np.arange(size)), axis + 1, -1)


@traced
def cat(fields: Sequence[Operand], /, dim: int = 0) -> DifferentiableField:
    """Joins fields along an existing axis. The ports are named "0", "1" and so on."""
    arrays = _joinable(fields, "cat")
    axis = axis_of(arrays[0].shape, dim)
    if len({(a.ndim, a.shape[:axis], a.shape[axis + 1 :]) for a in arrays}) > 1:
        raise ShapeError(f"cat needs shapes that differ only in dim {dim}, but got {[a.shape for a in arrays]}.")
    y = _concatenated(arrays, axis)
    shape, dtype = y.shape, y.dtype

    def port(field: Operand, start: int, stop: int) -> GradientPort:
        part = (slice(None),) * axis + (slice(start, stop),)

        def place(tangent: Array) -> Array:
            whole = np.zeros(shape, dtype)
            whole[part] = tangent
            return whole

        return GradientPort(as_field(field), place, lambda g: g[part])

    ends = [0, *accumulate(a.shape[axis] for a in arrays)]
    return DifferentiableField(y, **{str(i): port(field, ends[i], ends[i + 1]) for i, field in enumerate(fields)})


@traced
def stack(fields: Sequence[Operand], /, dim: int = 0) -> DifferentiableField:
    """Joins fields of one shape along a new axis."""
    shapes = [a.shape for a in _joinable(fields, "stack")]
    if len(set(shapes)) > 1:
        raise ShapeError(f"stack needs equal shapes, but got {shapes}.")
    return cat([unsqueeze(field, dim) for field in fields], dim)


def _concatenated(arrays: list[Array], axis: int) -> Array:
    """Joins arrays in the memory order of the largest, so that the fewest values change order."""
    largest = max(arrays, key=lambda a: unrepeated(a).size)
    if largest.dtype != FLOAT:
        return np.concatenate(arrays, axis)
    shape = (*largest.shape[:axis], sum(a.shape[axis] for a in arrays), *largest.shape[axis + 1 :])
    y, start = allocate(shape, order_like(largest.shape, largest.strides))[0], 0
    for a in arrays:
        copy_into(y[(slice(None),) * axis + (slice(start, start + a.shape[axis]),)], a)
        start += a.shape[axis]
    return y


def _joinable(fields: Sequence[Operand], op: str) -> list[Array]:
    if not isinstance(fields, (list, tuple)) or not fields:
        raise ValueError(f"{op} takes a list of one or more fields, as in {op}([a, b], dim=1).")
    return values_of(*fields)


def _unpacked(numbers: tuple) -> tuple[int, ...]:
    return tuple(numbers[0]) if len(numbers) == 1 and isinstance(numbers[0], (tuple, list)) else numbers
