"""The dense layer's op. It shares with convolution the code that adds a bias and fuses a ReLU."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from distnn.autodiff.field import (
    DifferentiableField,
    LinearMap,
    Operand,
    ShapeError,
    as_field,
    optional_field,
)
from distnn.autodiff.fused import fused_field
from distnn.autodiff.fusion import Product, deferred, is_fusing
from distnn.autodiff.tracing import traced
from distnn.kernels.elementwise import order_like
from distnn.kernels.layout import as_float
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.ops.bias import relu_and_bias_gradient, where_positive
from distnn.kernels.ops.dense import dense, dense_input_gradient, dense_weight_gradient
from distnn.kernels.sparse import SparseRows


class SparseField(DifferentiableField):
    """A constant batch of sparse rows. `linear` reads them as they are; any other op makes them dense."""

    def __init__(self, rows: SparseRows) -> None:
        self.rows = rows
        self.inputs = {}

    def __getattr__(self, name: str) -> Array:
        if name != "forward":
            raise AttributeError(name)
        self.forward = self.rows.toarray()
        return self.forward

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    dtype = property(lambda self: FLOAT)


@traced
def linear(input: Operand, weight: Operand, bias: Operand | None = None) -> DifferentiableField:
    """Returns `input @ weight.T + bias` over the last axis."""
    x, w, b = as_field(input), as_field(weight), optional_field(bias)
    shape, weights, shifts = x.shape, w.forward, None if b is None else b.forward
    if weights.ndim != 2 or shape[-1:] != weights.shape[1:]:
        hint = " Is a Flatten missing before it?" if x.ndim > 2 else ""
        raise ShapeError(f"Expected an input of shape (..., {w.shape[-1]}), but got {shape}.{hint}")
    check_bias(b, len(weights))
    order = None
    if len(shape) != 2:
        # The leading axes are joined in their memory order, which needs no copy.
        order = (*(axis for axis in order_like(shape, x.forward.strides) if axis < len(shape) - 1), len(shape) - 1)
        joined = [shape[axis] for axis in order[:-1]]
        x = x.permute(order).reshape(math.prod(joined), shape[-1])
    rows = x.rows if isinstance(x, SparseField) else as_float(x.forward)

    def adjoints(gradient: Array) -> tuple[Array | None, Array | None]:
        return (
            dense_input_gradient(gradient, weights) if x.needs_gradient else None,
            dense_weight_gradient(rows, gradient, w.gradient_buffer()) if w.needs_gradient else None,
        )

    def compute(relu: bool = False) -> DifferentiableField:
        jacobians = (lambda t: dense(t, weights), lambda t: dense(rows, t))
        y = affine_field(dense(rows, weights, shifts, relu), x, w, b, jacobians, adjoints, relu)
        if order is None:
            return y
        shaped = y.reshape(*joined, len(weights))
        result = shaped.permute([order.index(axis) for axis in range(len(order))])
        if is_fusing():
            y.release()
            shaped.release()
        return result

    return deferred(Product, (*shape[:-1], len(weights)), compute, (x, w, b))


def check_bias(bias: DifferentiableField | None, outputs: int) -> None:
    if bias is not None and bias.shape != (outputs,):
        raise ShapeError(f"Expected a bias of shape {(outputs,)}, but got {bias.shape}.")


def affine_field(
    y: Array,
    x: DifferentiableField,
    weight: DifferentiableField,
    bias: DifferentiableField | None,
    jacobians: tuple[LinearMap, LinearMap],
    adjoints: Callable[[Array], tuple[Array | None, Array | None]],
    relu: bool,
) -> DifferentiableField:
    """Returns the field for `y`: a product of `x` and `weight`, plus a bias per channel, then an optional ReLU.

    `jacobians` and `adjoints` are the derivatives of the product alone.
    """

    rectified, by_channel = y if relu else None, (-1,) + (1,) * (y.ndim - 2)
    gate = None if rectified is None else partial(where_positive, rectified)

    def all_adjoints(gradient: Array) -> Sequence[Array | None]:
        if bias is None or not bias.needs_gradient:
            return adjoints(gate(gradient) if gate else gradient)
        passed, bias_gradient = relu_and_bias_gradient(rectified, gradient, bias.gradient_buffer())
        return *adjoints(passed), bias_gradient

    inputs = {"input": x, "weight": weight, "bias": bias}
    return fused_field(y, inputs, (*jacobians, lambda tangent: tangent.reshape(by_channel)), all_adjoints, gate)
