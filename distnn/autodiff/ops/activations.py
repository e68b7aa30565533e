"""Activation functions, with PyTorch's formulas. ReLU is in `dense`, beside the ops that fuse it."""

import numpy as np

from distnn.arguments import check_choice
from distnn.autodiff.field import DifferentiableField, GradientPort, Operand, as_field, symmetric_field
from distnn.autodiff.ops.arithmetic import floats_of, pointwise, times
from distnn.autodiff.ops.shaping import axis_of
from distnn.autodiff.tracing import traced
from distnn.kernels.memory import Array, empty_like
from distnn.kernels.ops import activations as kernels
from distnn.kernels.ops.softmax import probabilities, through_softmax


@traced
def tanh(x: Operand, /) -> DifferentiableField:
    return _smooth(kernels.TANH, x)


@traced
def sigmoid(x: Operand, /) -> DifferentiableField:
    return _smooth(kernels.SIGMOID, x)


@traced
def leaky_relu(x: Operand, /, negative_slope: float = 0.01) -> DifferentiableField:
    a = floats_of(x)

    def slope() -> Array:
        # Arithmetic on masks is faster than np.where, which branches on every element.
        slopes = np.multiply(a <= 0, a.dtype.type(negative_slope), out=empty_like(a))
        slopes += a > 0
        return slopes

    return pointwise(x, times(a, slope()), slope)


@traced
def elu(x: Operand, /, alpha: float = 1.0) -> DifferentiableField:
    a = floats_of(x)
    y = np.minimum(a, 0, out=empty_like(a))
    np.expm1(y, out=y)
    y *= alpha
    y += np.maximum(a, 0)
    return pointwise(x, y, lambda: (a > 0) + (a <= 0) * (y + float(alpha)))


@traced
def gelu(x: Operand, /, approximate: str = "none") -> DifferentiableField:
    """Multiplies `x` by the normal distribution function of `x`, or by that function's approximation with "tanh"."""
    check_choice("GELU's approximate", approximate, "none", "tanh")
    return _smooth(kernels.GELU if approximate == "none" else kernels.GELU_BY_TANH, x)


@traced
def silu(x: Operand, /) -> DifferentiableField:
    return _smooth(kernels.SILU, x)


@traced
def softplus(x: Operand, /, beta: float = 1.0, threshold: float = 20.0) -> DifferentiableField:
    """Returns `log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` is above `threshold`."""
    if beta == 0:
        raise ValueError("Softplus's beta must not be 0.")
    a = floats_of(x)
    z = a * float(beta)
    y = np.where(z > threshold, a, (np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))) / float(beta))
    return pointwise(x, y, lambda: np.maximum(kernels.apply(kernels.SIGMOID, z), z > threshold))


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


def _smooth(function: int, x: Operand) -> DifferentiableField:
    a = floats_of(x)
    return symmetric_field(kernels.apply(function, a), x, lambda change: kernels.times_slope(function, a, change))
