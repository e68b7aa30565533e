"""Ops that reduce axes. `dim` is an axis, several, or None for all; `keepdim` leaves them in, with size 1."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from distnn.autodiff.chains import summed
from distnn.autodiff.field import DifferentiableField, GradientPort, Operand, as_field
from distnn.autodiff.ops.arithmetic import floats_of, times, where
from distnn.autodiff.ops.indexing import gather
from distnn.autodiff.ops.shaping import along, axis_of, unbind
from distnn.autodiff.tracing import traced
from distnn.kernels.elementwise import blank_like, copy_into, sum_over
from distnn.kernels.memory import Array

Dims: TypeAlias = int | Sequence[int] | None


class Selected(NamedTuple):
    values: DifferentiableField
    indices: DifferentiableField


@traced
def sum(x: Operand, /, dim: Dims = None, keepdim: bool = False) -> DifferentiableField:
    x = as_field(x)
    axes = axes_of(x.shape, dim)
    if (fused := summed(x, axes)) is None:
        return _reduced(x, sum_over(axes, x.forward), axes, keepdim)
    return fused if keepdim else fused.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


@traced
def mean(x: Operand, /, dim: Dims = None, keepdim: bool = False) -> DifferentiableField:
    return _divided(sum(x, dim, keepdim), _count(as_field(x), dim))


@traced
def var(x: Operand, /, dim: Dims = None, *, correction: int = 1, keepdim: bool = False) -> DifferentiableField:
    """Returns the sum of squared deviations, divided by `count - correction`."""
    x = as_field(x)
    return _divided(sum((x - mean(x, dim, True)).square(), dim, keepdim), _count(x, dim) - correction)


def std(x: Operand, /, dim: Dims = None, *, correction: int = 1, keepdim: bool = False) -> DifferentiableField:
    return _root(var(x, dim, correction=correction, keepdim=keepdim), 2)


def norm(x: Operand, /, p: float = 2.0, dim: Dims = None, keepdim: bool = False) -> DifferentiableField:
    """Returns the `p`-norm of the vectors along `dim`, for a `p` above 0."""
    x = as_field(x)
    if p in (1, math.inf):
        return (sum if p == 1 else amax)(abs(x), dim, keepdim)
    return _root(sum(x.square() if p == 2 else abs(x) ** p, dim, keepdim), p)


def prod(x: Operand, /, dim: int, keepdim: bool = False) -> DifferentiableField:
    y = functools.reduce(operator.mul, unbind(x, dim))
    return y.unsqueeze(dim) if keepdim else y


@traced
def cumsum(x: Operand, /, dim: int) -> DifferentiableField:
    x = as_field(x)
    axis = axis_of(x.shape, dim)
    port = GradientPort(x, lambda t: t.cumsum(axis), lambda g: np.flip(np.flip(g, axis).cumsum(axis), axis))
    return DifferentiableField(x.forward.cumsum(axis), input=port)


def any(x: Operand, /, dim: Dims = None, keepdim: bool = False) -> DifferentiableField:
    return sum(as_field(x) != 0, dim, keepdim) > 0


def all(x: Operand, /, dim: Dims = None, keepdim: bool = False) -> DifferentiableField:
    return sum(as_field(x) == 0, dim, keepdim) == 0


@traced
def argmax(x: Operand, /, dim: int, keepdim: bool = False) -> DifferentiableField:
    """Returns the position of the first largest value."""
    a = as_field(x).forward
    return DifferentiableField(np.asarray(a.argmax(axis_of(a.shape, dim), keepdims=keepdim)))


def argmin(x: Operand, /, dim: int, keepdim: bool = False) -> DifferentiableField:
    return argmax(-as_field(x), dim, keepdim)


@traced
def argsort(x: Operand, /, dim: int = -1, descending: bool = False) -> DifferentiableField:
    """Returns the positions that sort `x`. Equal values stay in their order."""
    a = as_field(x).forward
    axis = axis_of(a.shape, dim)
    if not descending:
        return DifferentiableField(a.argsort(axis, kind="stable"))
    return DifferentiableField(a.shape[axis] - 1 - np.flip(np.flip(a, axis).argsort(axis, kind="stable"), axis))


def max(x: Operand, /, dim: int | None = None, keepdim: bool = False) -> DifferentiableField | Selected:
    """Returns the largest value, or with `dim` the largest values and their positions."""
    return amax(x) if dim is None else _selected(x, dim, argmax(x, dim, True), keepdim)


def min(x: Operand, /, dim: int | None = None, keepdim: bool = False) -> DifferentiableField | Selected:
    return amin(x) if dim is None else _selected(x, dim, argmin(x, dim, True), keepdim)


def sort(x: Operand, /, dim: int = -1, descending: bool = False) -> Selected:
    return _selected(x, dim, argsort(x, dim, descending), True)


def topk(x: Operand, /, k: int, dim: int = -1, largest: bool = True) -> Selected:
    return _selected(x, dim, along(argsort(x, dim, largest), dim, slice(k)), True)


@traced
def amax(x: Operand, /, dim: Dims = None, keepdim: bool = False) -> DifferentiableField:
    """Returns the largest value. Ties share its gradient equally."""
    return _extreme(np.max, as_field(x), dim, keepdim)


@traced
def amin(x: Operand, /, dim: Dims = None, keepdim: bool = False) -> DifferentiableField:
    """Returns the smallest value. Ties share its gradient equally."""
    return _extreme(np.min, as_field(x), dim, keepdim)


@traced
def logsumexp(x: Operand, /, dim: Dims = None, keepdim: bool = False) -> DifferentiableField:
    a = floats_of(x)
    axes = axes_of(a.shape, dim)
    peak = a.max(axes, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    y = peak + np.log(sum_over(axes, np.exp(a - peak)))
    return _reduced(x, y, axes, keepdim, lambda: np.exp(a - y))


def axes_of(shape: tuple[int, ...], dim: Dims) -> tuple[int, ...]:
    if dim is None:
        return tuple(range(len(shape)))
    return tuple(axis_of(shape, each) for each in (dim if isinstance(dim, Sequence) else [dim]))


def _count(x: DifferentiableField, dim: Dims) -> int:
    return math.prod([x.shape[axis] for axis in axes_of(x.shape, dim)])


def _divided(total: DifferentiableField, count: float) -> DifferentiableField:
    return total / count if count > 0 else total / np.zeros(())


def _root(x: DifferentiableField, degree: float) -> DifferentiableField:
    """Returns a root whose derivative at 0 is 0, as PyTorch's norms have it."""
    is_zero = x == 0
    return where(is_zero, 0.0, where(is_zero, 1.0, x) ** (1 / degree))


def _selected(x: Operand, dim: int, indices: DifferentiableField, keepdim: bool) -> Selected:
    pair = gather(x, dim, indices), indices
    return Selected(*(each if keepdim else each.squeeze(dim) for each in pair))


def _extreme(pick: Callable[..., Array], x: DifferentiableField, dim: Dims, keepdim: bool) -> DifferentiableField:
    a, axes = x.forward, axes_of(x.shape, dim)
    y = pick(a, axes, keepdims=True)

    def shares() -> Array:
        ties = a == y
        return ties / ties.sum(axes, a.dtype, keepdims=True)

    return _reduced(x, y, axes, keepdim, shares)


def _reduced(
    x: Operand, y: Array, axes: tuple[int, ...], keepdim: bool, slope: Callable[[], Array] | None = None
) -> DifferentiableField:
    """Returns a reduction's field. `y` still has the reduced axes, and `slope` is its derivative, unless that is 1."""
    field, kept = as_field(x), y.shape
    blank = blank_like(field.forward)

    def adjoint(gradient: Array) -> Array:
        gradient = np.asarray(gradient).reshape(kept)
        return times(np.asarray(slope()), gradient) if slope else copy_into(blank(), gradient)

    port = GradientPort(field, lambda t: (t * slope() if slope else t).sum(axes, keepdims=keepdim), adjoint)
    return DifferentiableField(np.asarray(y if keepdim else y.squeeze(axes)), input=port)
