"""Activation functions, with PyTorch's formulas. ReLU is in `dense`, beside the ops that fuse it."""

import math

import numpy as np

from distnn.autodiff.arithmetic import Operand, times
from distnn.autodiff.elementwise import floats_of, pointwise
from distnn.autodiff.field import DifferentiableField, GradientPort, as_field
from distnn.autodiff.shaping import axis_of
from distnn.autodiff.tracing import traced
from distnn.kernels.gaussian import normal_cdf
from distnn.kernels.memory import Array, empty_like


@traced
def tanh(x: Operand) -> DifferentiableField:
    a = floats_of(x)
    y = np.tanh(a, out=empty_like(a))

    def slope() -> Array:
        square = times(y, y)
        return np.subtract(1, square, out=square)

    return pointwise(x, y, slope)


@traced
def sigmoid(x: Operand) -> DifferentiableField:
    y = _logistic(floats_of(x))
    return pointwise(x, y, lambda: times(y, 1 - y))


@traced
def leaky_relu(x: Operand, negative_slope: float = 0.01) -> DifferentiableField:
    a = floats_of(x)

    def slope() -> Array:
        # Arithmetic on the masks, as np.where branches on every element.
        slopes = np.multiply(a <= 0, a.dtype.type(negative_slope), out=empty_like(a))
        slopes += a > 0
        return slopes

    return pointwise(x, times(a, slope()), slope)


@traced
def elu(x: Operand, alpha: float = 1.0) -> DifferentiableField:
    a = floats_of(x)
    y = np.minimum(a, 0, out=empty_like(a))
    np.expm1(y, out=y)
    y *= alpha
    y += np.maximum(a, 0)
    return pointwise(x, y, lambda: (a > 0) + (a <= 0) * (y + float(alpha)))


@traced
def gelu(x: Operand, approximate: str = "none") -> DifferentiableField:
    """`x` times the normal distribution function of `x`, or times its approximation by "tanh"."""
    a = floats_of(x)
    if approximate == "none":
        cdf = normal_cdf(a)
        return pointwise(x, times(a, cdf), lambda: cdf + a * np.exp(-0.5 * a * a) / math.sqrt(2 * math.pi))
    if approximate != "tanh":
        raise ValueError(f"GELU's approximate must be 'none' or 'tanh', but got {approximate!r}.")
    gain, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    gate = _logistic(gain * a * (1 + cubic * a * a))  # (1 + tanh(u)) / 2 is the logistic function of 2u
    return pointwise(x, times(a, gate), lambda: gate * (1 + a * (1 - gate) * gain * (1 + 3 * cubic * a * a)))


@traced
def silu(x: Operand) -> DifferentiableField:
    a = floats_of(x)
    gate = _logistic(a)
    y = times(a, gate)
    return pointwise(x, y, lambda: gate + y * (1 - gate))


@traced
def softplus(x: Operand, beta: float = 1.0, threshold: float = 20.0) -> DifferentiableField:
    """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` is above `threshold`."""
    if beta == 0:
        raise ValueError("Softplus's beta must not be 0.")
    a = floats_of(x)
    z = a * float(beta)
    y = np.where(z > threshold, a, (np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))) / float(beta))
    return pointwise(x, y, lambda: np.maximum(_logistic(z), z > threshold))


@traced
def softmax(x: Operand, dim: int = -1) -> DifferentiableField:
    y = _below_maximum(floats_of(x), dim)
    np.exp(y, out=y)
    y /= y.sum(dim, keepdims=True)

    def chain(change: Array) -> Array:  # the Jacobian is symmetric
        product = times(y, change)
        product -= times(y, product.sum(dim, keepdims=True))
        return product

    return DifferentiableField(y, input=GradientPort(as_field(x), chain, chain))


@traced
def log_softmax(x: Operand, dim: int = -1) -> DifferentiableField:
    y = _below_maximum(floats_of(x), dim)
    y -= np.log(np.exp(y).sum(dim, keepdims=True))
    port = GradientPort(
        as_field(x),
        lambda t: t - (np.exp(y) * t).sum(dim, keepdims=True),
        lambda g: g - np.exp(y) * g.sum(dim, keepdims=True),
    )
    return DifferentiableField(y, input=port)


def _logistic(a: Array) -> Array:
    y = np.negative(a, out=empty_like(a))
    with np.errstate(over="ignore"):
        np.exp(y, out=y)
    y += 1
    return np.divide(1, y, out=y)


def _below_maximum(a: Array, dim: int) -> Array:
    return np.subtract(a, a.max(axis_of(a.shape, dim), keepdims=True), out=empty_like(a))
