"""Functions of one number, applied to every element."""

from collections.abc import Callable

import numpy as np

from distnn.autodiff.arithmetic import Operand, values_of
from distnn.autodiff.field import DifferentiableField, GradientPort, as_field
from distnn.autodiff.tracing import traced
from distnn.kernels.memory import Array, empty_like


def pointwise(x: Operand, y: Array, slope: Callable[[], Array | float]) -> DifferentiableField:
    """The field with value `y`, each element of which depends on one of `x`. `slope` is called only if needed."""

    def chain(change: Array) -> Array:
        return np.multiply(change, slope(), out=empty_like(y))

    return DifferentiableField(np.asarray(y), input=GradientPort(as_field(x), chain, chain))


def floats_of(x: Operand) -> Array:
    return values_of(x, floats=True)[0]


@traced
def negative(x: Operand, /) -> DifferentiableField:
    (a,) = values_of(x)
    return pointwise(x, np.negative(a, out=empty_like(a)), lambda: -1)


@traced
def pow(x: Operand, /, n: float) -> DifferentiableField:
    """`x ** n` for a number `n` other than 0. A negative `x` gives NaN unless `n` is whole."""
    if not isinstance(n, (int, float, np.number)):
        raise TypeError(f"The exponent must be a number, but got a {type(n).__name__}. Write exp(n * log(x)) instead.")
    if n == 0:
        raise ValueError("The exponent must not be 0: the result would not depend on the field.")
    a, exponent = floats_of(x), float(n)

    def power(exponent: float) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return a**exponent

    return pointwise(x, power(exponent), lambda: exponent * power(exponent - 1))


@traced
def exp(x: Operand, /) -> DifferentiableField:
    a = floats_of(x)
    y = np.exp(a, out=empty_like(a))
    return pointwise(x, y, lambda: y)


@traced
def log(x: Operand, /) -> DifferentiableField:
    a = floats_of(x)
    return pointwise(x, np.log(a, out=empty_like(a)), lambda: 1 / a)


@traced
def sqrt(x: Operand, /) -> DifferentiableField:
    a = floats_of(x)
    y = np.sqrt(a, out=empty_like(a))
    return pointwise(x, y, lambda: 0.5 / y)


@traced
def abs(x: Operand, /) -> DifferentiableField:
    (a,) = values_of(x)
    return pointwise(x, np.abs(a, out=empty_like(a)), lambda: np.sign(a))


@traced
def clamp(x: Operand, /, min: float | None = None, max: float | None = None) -> DifferentiableField:
    """Limits `x` to [min, max]. The bounds are numbers; gradient passes where `x` was within them."""
    if min is None and max is None:
        raise ValueError("clamp needs a min, a max, or both.")
    if isinstance(min, DifferentiableField) or isinstance(max, DifferentiableField):
        raise TypeError("clamp's bounds must be numbers. For a bound that is a field, use where(x < bound, bound, x).")
    a = values_of(x, *(bound for bound in (min, max) if bound is not None))[0]
    y = np.clip(a, min, max, out=empty_like(a))
    return pointwise(x, y, lambda: y == a)
