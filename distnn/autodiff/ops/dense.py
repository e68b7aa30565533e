"""The dense layer's op and ReLU. The dense layer and convolution share the code that adds a bias and fuses a ReLU."""

import math
from collections.abc import Callable, Sequence

from distnn.autodiff.field import (
    DifferentiableField,
    LinearMap,
    Operand,
    ShapeError,
    as_field,
    optional_field,
    symmetric_field,
)
from distnn.autodiff.fused import fused_field
from distnn.autodiff.tracing import traced
from distnn.kernels.layout import as_float
from distnn.kernels.memory import Array
from distnn.kernels.ops.activations import rectify, relu_and_bias_gradient, where_positive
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


@traced
def relu(input: Operand) -> DifferentiableField:
    x = as_field(input)
    y = rectify(as_float(x.forward))
    return symmetric_field(y, x, lambda change: where_positive(y, change))


@traced
def linear(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    relu: bool = False,
) -> DifferentiableField:
    """Returns `input @ weight.T + bias` over the last axis. With `relu`, a ReLU follows."""
    x, w, b = as_field(input), as_field(weight), optional_field(bias)
    shape, weights = x.shape, w.forward
    if weights.ndim != 2 or shape[-1:] != weights.shape[1:]:
        hint = " Is a Flatten missing before it?" if x.ndim > 2 else ""
        raise ShapeError(f"Expected an input of shape (..., {w.shape[-1]}), but got {shape}.{hint}")
    if len(shape) != 2:
        return linear(x.reshape(math.prod(shape[:-1]), shape[-1]), w, b, relu=relu).reshape(*shape[:-1], len(weights))
    check_bias(b, len(weights))
    rows = x.rows if isinstance(x, SparseField) else as_float(x.forward)

    def adjoints(gradient: Array) -> tuple[Array | None, Array | None]:
        return (
            dense_input_gradient(gradient, weights) if x.needs_gradient else None,
            dense_weight_gradient(rows, gradient, w.gradient_buffer()) if w.needs_gradient else None,
        )

    y = dense(rows, weights, None if b is None else b.forward, relu)
    return affine_field(y, x, w, b, (lambda t: dense(t, weights), lambda t: dense(rows, t)), adjoints, relu)


def check_bias(bias: DifferentiableField | None, outputs: int) -> None:
    if bias is not None and bias.forward.shape != (outputs,):
        raise ShapeError(f"Expected a bias of shape {(outputs,)}, but got {bias.forward.shape}.")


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

    def all_adjoints(gradient: Array) -> Sequence[Array | None]:
        if bias is None or not bias.needs_gradient:
            return adjoints(where_positive(y, gradient) if relu else gradient)
        passed, bias_gradient = relu_and_bias_gradient(y if relu else None, gradient, bias.gradient_buffer())
        return *adjoints(passed), bias_gradient

    def by_channel(tangent: Array) -> Array:
        return tangent.reshape(-1, *[1] * (y.ndim - 2))

    inputs = {"input": x, "weight": weight, "bias": bias}
    return fused_field(y, inputs, (*jacobians, by_channel), all_adjoints, relu)
