"""Arithmetic and other element-wise ops, and `matmul`. Operands may be numbers or arrays, and broadcast as in NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.autodiff.chains import Formula, apply, broadcast_shape, numbers_of
from distnn.autodiff.field import (
    DifferentiableField,
    GradientPort,
    Operand,
    ShapeError,
    as_field,
    constant,
    symmetric_field,
)
from distnn.autodiff.fusion import with_residual
from distnn.autodiff.tracing import traced
from distnn.kernels.elementwise import broadcast_axes, combine
from distnn.kernels.instructions import (
    ABS,
    CLAMP,
    DIVIDE,
    EXP,
    EXPM1,
    IF_EQUAL,
    IF_GREATER,
    MAXIMUM,
    SELECT,
    SQRT,
    Expression,
)
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.ops.stacks import multiply_stacks


def _shared_by_ties(g: Expression, a: Expression, b: Expression) -> Expression:
    return Expression(IF_GREATER, a, b, g) + Expression(IF_EQUAL, a, b, g * 0.5)


_ADD = Formula(lambda a, b: a + b, lambda g, y, a, b: (g, g))
_SUBTRACT = Formula(lambda a, b: a - b, lambda g, y, a, b: (g, -g))
_MULTIPLY = Formula(lambda a, b: a * b, lambda g, y, a, b: (g * b, g * a))
_DIVIDE = Formula(lambda a, b: a / b, lambda g, y, a, b: (share := g / b, -share * y))
_EXP = Formula(lambda a: Expression(EXP, a), lambda g, y, a: [g * y])
_EXPM1 = Formula(lambda a: Expression(EXPM1, a), lambda g, y, a: [g * Expression(EXP, a)])
_SQRT = Formula(lambda a: Expression(SQRT, a), lambda g, y, a: [g / (y + y)])
_ABS = Formula(
    lambda a: Expression(ABS, a),
    lambda g, y, a: [Expression(IF_GREATER, a, 0.0, g) - Expression(IF_GREATER, 0.0, a, g)],
)
_CLAMP = Formula(lambda *each: Expression(CLAMP, *each), lambda g, y, a, low, high: [Expression(IF_EQUAL, y, a, g)])
_MAXIMUM = Formula(
    lambda a, b: Expression(MAXIMUM, a, b), lambda g, y, a, b: (_shared_by_ties(g, a, b), _shared_by_ties(g, b, a))
)
_WHERE = Formula(
    lambda *each: Expression(SELECT, *each),
    lambda g, y, mask, a, b: (None, Expression(SELECT, mask, g, 0.0), Expression(SELECT, mask, 0.0, g)),
)
_POWERS = {
    2: Formula(lambda a: a * a, lambda g, y, a: [g * (a + a)]),
    3: Formula(lambda a: a * a * a, lambda g, y, a: [g * (a * a * 3.0)]),
    0.5: _SQRT,
    -0.5: Formula(lambda a: Expression(DIVIDE, 1.0, Expression(SQRT, a)), lambda g, y, a: [g * (y * y * y * -0.5)]),
    -1: Formula(lambda a: Expression(DIVIDE, 1.0, a), lambda g, y, a: [-g * y * y]),
}


@traced
def add(left: Operand, right: Operand, /) -> DifferentiableField:
    fused = with_residual(left, right)
    return _arithmetic(_ADD, np.add, left, right) if fused is None else fused


@traced
def subtract(left: Operand, right: Operand, /) -> DifferentiableField:
    return _arithmetic(_SUBTRACT, np.subtract, left, right)


@traced
def multiply(left: Operand, right: Operand, /) -> DifferentiableField:
    return _arithmetic(_MULTIPLY, np.multiply, left, right)


@traced
def divide(left: Operand, right: Operand, /) -> DifferentiableField:
    """Returns `left / right`. Dividing by the number 0 is an error, but zeros in a field or array give infinities."""
    if isinstance(right, (int, float, np.number)) and right == 0:
        raise ValueError("Cannot divide a field by the constant 0.")
    return apply(_DIVIDE, left, right)


@traced
def maximum(left: Operand, right: Operand, /) -> DifferentiableField:
    """Returns the larger of each pair. Equal values share the gradient."""
    return _arithmetic(_MAXIMUM, np.maximum, left, right)


def minimum(left: Operand, right: Operand, /) -> DifferentiableField:
    return -maximum(negative(left), negative(right))


@traced
def where(condition: Operand, left: Operand, right: Operand, /) -> DifferentiableField:
    """Returns `left` where `condition` holds, and `right` elsewhere."""
    mask = np.asarray(condition.forward if isinstance(condition, DifferentiableField) else condition)
    if _holds_floats(left) or _holds_floats(right):
        return apply(_WHERE, DifferentiableField(mask if mask.dtype == bool else mask != 0), left, right)
    a, b = values_of(left, right)
    broadcast_shape(mask.shape, a.shape, b.shape)
    return DifferentiableField(np.where(mask, a, b))


def masked_fill(x: Operand, /, mask: Operand, value: Operand) -> DifferentiableField:
    """Returns `value` where `mask` holds, and `x` elsewhere."""
    x = as_field(x)
    return where(mask, value if x.dtype.kind == "f" else to(value, x.dtype), x)


@traced
def matmul(left: Operand, right: Operand, /) -> DifferentiableField:
    """Returns `left @ right`. Axes before the last two broadcast, and a vector counts as a row or a column."""
    a, b = values_of(left, right)
    shape, stack = _product_shapes(a.shape, b.shape)
    rows, columns = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    rows, columns = (each[(None,) * (len(stack) + 2 - each.ndim)] for each in (rows, columns))
    stacked_shape = (*stack, rows.shape[-2], columns.shape[-1])

    def product(first: Array, second: Array) -> Array:
        if not shape:  # One dot product would fill one lane of a vector.
            return np.asarray(first @ second)
        return multiply_stacks(first.reshape(rows.shape), second.reshape(columns.shape)).reshape(shape)

    def left_adjoint(g: Array) -> Array:
        shared = broadcast_axes(rows.shape[:-2], stack)
        return multiply_stacks(g.reshape(stacked_shape), columns.swapaxes(-1, -2), summed=shared).reshape(a.shape)

    def right_adjoint(g: Array) -> Array:
        shared = broadcast_axes(columns.shape[:-2], stack)
        return multiply_stacks(rows.swapaxes(-1, -2), g.reshape(stacked_shape), summed=shared).reshape(b.shape)

    ports = {}
    if isinstance(left, DifferentiableField):
        ports["left"] = GradientPort(left, lambda t: product(t, b), left_adjoint if shape else lambda g: g * b)
    if isinstance(right, DifferentiableField):
        ports["right"] = GradientPort(right, lambda t: product(a, t), right_adjoint if shape else lambda g: g * a)
    return DifferentiableField(product(a, b), **ports)


def negative(x: Operand, /) -> DifferentiableField:
    return multiply(x, -1)


@traced
def pow(x: Operand, /, n: Operand) -> DifferentiableField:
    """Returns `x ** n`. A number `n` must not be 0. A negative `x` gives NaN unless `n` is whole."""
    if not isinstance(n, (int, float, np.number)):
        return _power(x, n)
    if n == 0:
        raise ValueError("The exponent must not be 0: the result would not depend on the field.")
    return apply(_POWERS[n], x) if n in _POWERS else _power(x, float(n))  # type: ignore[index]


@np.errstate(all="ignore")
def _power(base: Operand, exponent: Operand) -> DifferentiableField:
    a, n = values_of(base, exponent, floats=True)
    shape = broadcast_shape(a.shape, n.shape)
    y = np.asarray(a**n)

    def port(x: DifferentiableField, slope: Callable[[], Array]) -> GradientPort:
        axes, scale = broadcast_axes(x.shape, shape), np.errstate(all="ignore")(lambda change: change * slope())
        return GradientPort(x, scale, lambda g: np.asarray(scale(g).sum(axes)).reshape(x.shape))

    slopes = {
        "input": (base, lambda: np.where(n == 0, 0, n * a ** (n - 1))),
        "exponent": (exponent, lambda: np.where(a == 0, 0, y * np.log(a))),
    }
    ports = {name: port(x, slope) for name, (x, slope) in slopes.items() if isinstance(x, DifferentiableField)}
    return DifferentiableField(y, **ports)


@traced
def exp(x: Operand, /) -> DifferentiableField:
    return apply(_EXP, x)


@traced
def expm1(x: Operand, /) -> DifferentiableField:
    return apply(_EXPM1, x)


@traced
def sqrt(x: Operand, /) -> DifferentiableField:
    return apply(_SQRT, x)


def rsqrt(x: Operand, /) -> DifferentiableField:
    return pow(x, -0.5)


def reciprocal(x: Operand, /) -> DifferentiableField:
    return pow(x, -1)


def square(x: Operand, /) -> DifferentiableField:
    return pow(x, 2) if _holds_floats(x) else multiply(x, x)


@traced
def abs(x: Operand, /) -> DifferentiableField:
    return _arithmetic(_ABS, np.abs, x)


def clamp(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> DifferentiableField:
    """Limits `x` to [min, max]. Gradient passes to `x` within the bounds, and else to a bound that is a field."""
    if min is None and max is None:
        raise ValueError("clamp needs a min, a max, or both.")
    if not (isinstance(min, DifferentiableField) or isinstance(max, DifferentiableField)):
        return clamp_to_numbers(x, min, max)
    y = as_field(x) if min is None else where(as_field(x) < min, min, x)
    return y if max is None else where(y > max, max, y)


@traced
def clamp_to_numbers(x: Operand, low: Any, high: Any) -> DifferentiableField:
    if not any(_holds_floats(each) for each in (x, low, high) if each is not None):
        return DifferentiableField(np.asarray(np.clip(np.asarray(x), low, high)))
    return apply(_CLAMP, x, -math.inf if low is None else low, math.inf if high is None else high)


@traced
def to(x: Operand, /, dtype: Any) -> DifferentiableField:
    """Converts to a NumPy type. Floats become whole numbers by dropping their fractions, and then have no gradient."""
    x, dtype = as_field(x), np.dtype(dtype)
    if dtype == (before := x.dtype):
        return x
    y = np.asarray(x.forward, dtype)
    if not dtype.kind == before.kind == "f":
        return DifferentiableField(y)
    return DifferentiableField(y, input=GradientPort(x, lambda t: t.astype(dtype), lambda g: g.astype(before)))


@traced
def detach(x: Operand, /) -> DifferentiableField:
    """Returns the same value as a constant, through which no gradient flows back."""
    return DifferentiableField(as_field(x).forward)


@traced
def logical(function: np.ufunc, *operands: Any) -> DifferentiableField:
    """Applies a comparison or a bitwise function. Its result has no derivative, so it is a constant."""
    return constant(function(*(x.forward if isinstance(x, DifferentiableField) else x for x in operands)))


def pointwise(x: Operand, y: Array, slope: Callable[[], Array | float]) -> DifferentiableField:
    """Returns the result `y` of an element-wise op on `x`. `slope` gives its derivative, and is called on demand."""
    y = np.asarray(y)
    dtype = y.dtype
    return symmetric_field(y, x, lambda change: times(np.asarray(change, dtype), np.asarray(slope(), dtype)))


def floats_of(x: Operand) -> Array:
    return values_of(x, floats=True)[0]


def values_of(*operands: Operand, floats: bool = False) -> list[Array]:
    """Returns the operands as arrays. If any holds floats, all become float32, or float64 if a field has that type."""
    arrays = [x.forward if isinstance(x, DifferentiableField) else numbers_of(x) for x in operands]
    if floats or any(array.dtype.kind == "f" for array in arrays):
        wide = any(isinstance(x, DifferentiableField) and x.dtype == np.float64 for x in operands)
        return [np.asarray(array, np.float64 if wide else FLOAT) for array in arrays]
    return arrays


def times(a: Array, b: Array) -> Array:
    return combine(np.multiply, a, b)


def _holds_floats(x: Operand) -> bool:
    return (x if isinstance(x, DifferentiableField) else numbers_of(x)).dtype.kind == "f"


def _arithmetic(formula: Formula, function: np.ufunc, *operands: Operand) -> DifferentiableField:
    """Applies `formula` if any operand holds floats. Whole numbers and booleans stay exact, through `function`."""
    if any(map(_holds_floats, operands)):
        return apply(formula, *operands)
    arrays = values_of(*operands)
    broadcast_shape(*(array.shape for array in arrays))
    return DifferentiableField(np.asarray(function(*arrays)))


@functools.lru_cache(1024)
def _product_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shape of a matrix product, and of its stack of matrices."""
    if a and b and a[-1] == b[-2:][0] and all(i == j or 1 in (i, j) for i, j in zip(a[-3::-1], b[-3::-1])):
        stack = np.broadcast_shapes(a[:-2], b[:-2])
        return (*stack, *a[-2:-1], *b[1:][-1:]), stack
    raise ShapeError(f"Cannot multiply matrices of shapes {a} and {b}.")
