"""Activation functions, with PyTorch's formulas. `inplace` is accepted for code written for PyTorch, and is ignored."""

import math
from functools import partial

import numpy as np

from distnn.arguments import check_choice
from distnn.autodiff.chains import Formula, apply
from distnn.autodiff.field import DifferentiableField, GradientPort, Operand, ShapeError, as_field, symmetric_field
from distnn.autodiff.fusion import with_relu
from distnn.autodiff.ops.arithmetic import clamp, exp, floats_of, pointwise
from distnn.autodiff.ops.shaping import axis_of, chunk
from distnn.autodiff.tracing import traced
from distnn.kernels import instructions
from distnn.kernels.instructions import CLAMP, EXP, EXPM1, IF_GREATER, LEAK, TO_SLOPE, Expression
from distnn.kernels.memory import Order, axis_order, empty_like
from distnn.kernels.ops.dropout import drop
from distnn.kernels.ops.softmax import probabilities, through_softmax

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _smooth(instruction: int) -> Formula:
    return Formula(partial(Expression, instruction), lambda g, y, a: [Expression(instruction + TO_SLOPE, a, g)])


def _above_zero(a: Expression) -> Expression:
    return Expression(CLAMP, a, 0.0, math.inf)


def _below_zero(a: Expression) -> Expression:
    return Expression(CLAMP, a, -math.inf, 0.0)


_TANH, _SIGMOID = _smooth(instructions.TANH), _smooth(instructions.SIGMOID)
_SILU, _ERF = _smooth(instructions.SILU), _smooth(instructions.ERF)
_GELU = {"none": _smooth(instructions.GELU), "tanh": _smooth(instructions.GELU_BY_TANH)}
_RELU = Formula(_above_zero, lambda g, y, a: [Expression(IF_GREATER, a, 0.0, g)])
_HARDTANH = Formula(
    partial(Expression, CLAMP),
    lambda g, y, a, low, high: [Expression(IF_GREATER, high, a, Expression(IF_GREATER, a, low, g))],
)
_LEAKY_RELU = Formula(
    lambda a, slope: Expression(LEAK, a, slope, a),
    lambda g, y, a, slope: (Expression(LEAK, a, slope, g), _below_zero(a) * g),
)
_ELU = Formula(
    lambda a, alpha: Expression(EXPM1, _below_zero(a)) * alpha + _above_zero(a),
    lambda g, y, a, alpha: [Expression(LEAK, a, Expression(EXP, _below_zero(a)) * alpha, g)],
)


@traced
def relu(input: Operand, inplace: bool = False) -> DifferentiableField:
    return with_relu(input, partial(apply, _RELU))


@traced
def hardtanh(x: Operand, /, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> DifferentiableField:
    """Works like `clamp`, but passes no gradient at the bounds themselves."""

    def limited(x: Operand) -> DifferentiableField:
        return apply(_HARDTANH, x, min_val, max_val)

    return with_relu(x, limited, max_val) if min_val == 0 < max_val else limited(x)


def relu6(x: Operand, /, inplace: bool = False) -> DifferentiableField:
    return hardtanh(x, 0.0, 6.0)


def hardsigmoid(x: Operand, /, inplace: bool = False) -> DifferentiableField:
    return relu6(as_field(x) + 3.0) * (1 / 6)


def hardswish(x: Operand, /, inplace: bool = False) -> DifferentiableField:
    return as_field(x) * hardsigmoid(x)


@traced
def tanh(x: Operand, /) -> DifferentiableField:
    return apply(_TANH, x)


@traced
def sigmoid(x: Operand, /) -> DifferentiableField:
    return apply(_SIGMOID, x)


@traced
def erf(x: Operand, /) -> DifferentiableField:
    return apply(_ERF, x)


@traced
def leaky_relu(x: Operand, /, negative_slope: Operand = 0.01, inplace: bool = False) -> DifferentiableField:
    return apply(_LEAKY_RELU, x, negative_slope)


def prelu(x: Operand, /, weight: Operand) -> DifferentiableField:
    """Works like `leaky_relu`, with one learned slope, or one for each channel."""
    x, slopes = as_field(x), as_field(weight)
    if slopes.shape not in ((), (1,), x.shape[1:2]):
        raise ShapeError(f"Expected an input of shape (N, {len(slopes)}, ...), but got {x.shape}.")
    return leaky_relu(x, slopes.reshape(-1, *[1] * (x.ndim - 2)))


@traced
def elu(x: Operand, /, alpha: float = 1.0, inplace: bool = False) -> DifferentiableField:
    return apply(_ELU, x, alpha)


def selu(x: Operand, /, inplace: bool = False) -> DifferentiableField:
    return elu(x, _SELU_ALPHA) * _SELU_SCALE


@traced
def gelu(x: Operand, /, approximate: str = "none") -> DifferentiableField:
    """Multiplies `x` by the normal distribution function of `x`, or by that function's approximation with "tanh"."""
    check_choice("GELU's approximate", approximate, "none", "tanh")
    return apply(_GELU[approximate], x)


@traced
def silu(x: Operand, /, inplace: bool = False) -> DifferentiableField:
    return apply(_SILU, x)


def mish(x: Operand, /, inplace: bool = False) -> DifferentiableField:
    """Returns `x * tanh(softplus(x))`, from one exponential. Above 20 the second factor is 1."""
    rise = exp(clamp(x, max=20.0))
    odds = rise * (rise + 2.0)
    return odds / (odds + 2.0) * x


def glu(x: Operand, /, dim: int = -1) -> DifferentiableField:
    """Multiplies the first half of `x` by the sigmoid of the second."""
    x = as_field(x)
    if x.shape[axis_of(x.shape, dim)] % 2:
        raise ShapeError(f"Expected an even size along dim {dim}, but got an input of shape {x.shape}.")
    values, gates = chunk(x, 2, dim)
    return values * sigmoid(gates)


def logsigmoid(x: Operand, /) -> DifferentiableField:
    return -softplus(-as_field(x))


@traced
def softplus(x: Operand, /, beta: float = 1.0, threshold: float = 20.0) -> DifferentiableField:
    """Returns `log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` is above `threshold`."""
    if beta == 0:
        raise ValueError("Softplus's beta must not be 0.")
    a = floats_of(x)
    z = a * float(beta)
    y = np.where(z > threshold, a, (np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))) / float(beta))
    return pointwise(x, y, lambda: np.maximum(sigmoid(DifferentiableField(z)).forward, z > threshold))


@traced
def softmax(x: Operand, /, dim: int = -1) -> DifferentiableField:
    a = floats_of(x)
    axis = axis_of(a.shape, dim)
    y = probabilities(a, axis)
    return symmetric_field(y, x, lambda change: through_softmax(y, change, axis))


@traced
def log_softmax(x: Operand, /, dim: int = -1) -> DifferentiableField:
    a = floats_of(x)
    y = np.subtract(a, a.max(axis_of(a.shape, dim), keepdims=True), out=empty_like(a))
    y -= np.log(np.exp(y).sum(dim, keepdims=True))
    port = GradientPort(
        as_field(x),
        lambda t: t - (np.exp(y) * t).sum(dim, keepdims=True),
        lambda g: g - np.exp(y) * g.sum(dim, keepdims=True),
    )
    return DifferentiableField(y, input=port)


def dropped(x: Operand, p: float, seed: int, order: Order | None = None) -> DifferentiableField:
    """Zeroes a share `p` of `x`, by a hash of `seed` and the position in `order`, and divides the rest by `1 - p`."""
    a = floats_of(x)
    counted = order or axis_order(a)
    return symmetric_field(drop(a, counted, p, seed), x, lambda change: drop(change, counted, p, seed))
