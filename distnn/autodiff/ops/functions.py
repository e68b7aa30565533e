"""Element-wise functions that NumPy computes: logarithms, trigonometry and rounding. They do not fuse."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distnn.autodiff.field import DifferentiableField, Operand, as_field
from distnn.autodiff.ops.arithmetic import floats_of, logical, pointwise, to, values_of, where
from distnn.autodiff.tracing import traced
from distnn.kernels.memory import Array, empty_like


def _op(
    name: str, function: np.ufunc, slope: Callable[[Array], Any] = lambda a: 0.0
) -> Callable[..., DifferentiableField]:
    def op(x: Operand, /) -> DifferentiableField:
        a = floats_of(x)
        return pointwise(x, function(a, out=empty_like(a)), lambda: slope(a))

    op.__name__ = op.__qualname__ = name
    return traced(op)


log = _op("log", np.log, lambda a: 1 / a)
log1p = _op("log1p", np.log1p, lambda a: 1 / (1 + a))
sin = _op("sin", np.sin, np.cos)
cos = _op("cos", np.cos, lambda a: -np.sin(a))
tan = _op("tan", np.tan, lambda a: 1 / np.cos(a) ** 2)
asin = _op("asin", np.arcsin, lambda a: 1 / np.sqrt(1 - a * a))
acos = _op("acos", np.arccos, lambda a: -1 / np.sqrt(1 - a * a))
atan = _op("atan", np.arctan, lambda a: 1 / (1 + a * a))
floor = _op("floor", np.floor)
ceil = _op("ceil", np.ceil)
round = _op("round", np.rint)
sign = _op("sign", np.sign)


def log2(x: Operand, /) -> DifferentiableField:
    return log(x) * (1 / math.log(2))


def log10(x: Operand, /) -> DifferentiableField:
    return log(x) * (1 / math.log(10))


def trunc(x: Operand, /) -> DifferentiableField:
    return where(as_field(x) < 0, ceil(x), floor(x))


@traced
def floor_divide(left: Operand, right: Operand, /) -> DifferentiableField:
    """Returns `left / right`, rounded down. It has no gradient."""
    return DifferentiableField(np.asarray(np.floor_divide(*values_of(left, right))))


def remainder(left: Operand, right: Operand, /) -> DifferentiableField:
    """Returns what `floor_divide` leaves over, which has the sign of `right`."""
    return left - floor_divide(left, right) * right


def isnan(x: Operand, /) -> DifferentiableField:
    return logical(np.not_equal, x, x)


def isinf(x: Operand, /) -> DifferentiableField:
    return abs(to(x, np.result_type(as_field(x).dtype, np.float32))) == math.inf


def isfinite(x: Operand, /) -> DifferentiableField:
    return ~(isnan(x) | isinf(x))
