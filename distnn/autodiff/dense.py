"""The dense layer's op, and the ReLU that it and the convolution can fuse."""

from collections.abc import Callable, Sequence

import numpy as np

from distnn.autodiff.backward import jointly
from distnn.autodiff.field import DifferentiableField, GradientPort, ShapeError, as_field
from distnn.kernels.batch_norm import channel_sums
from distnn.kernels.dense import dense, dense_input_gradient, dense_weight_gradient
from distnn.kernels.layout import as_float
from distnn.kernels.memory import Array
from distnn.kernels.relu import rectify, where_positive
from distnn.kernels.sparse import SparseRows, sparse_linear, sparse_linear_weight_gradient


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


def relu(input: DifferentiableField | Array) -> DifferentiableField:
    x = as_field(input)
    y = rectify(as_float(x.forward))

    def passed(change: Array) -> Array:
        return where_positive(y, change)

    return DifferentiableField(y, input=GradientPort(x, passed, passed))


def linear(
    input: DifferentiableField | Array,
    weight: DifferentiableField | Array,
    bias: DifferentiableField | Array | None = None,
    *,
    relu: bool = False,
) -> DifferentiableField:
    """`input @ weight.T + bias` over the last axis, and with `relu` the ReLU of that."""
    x, w, b = as_field(input), as_field(weight), None if bias is None else as_field(bias)
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        hint = " Is a Flatten missing before it?" if x.ndim > 2 else ""
        raise ShapeError(f"Expected an input of shape (..., {w.shape[-1]}), but got {x.shape}.{hint}")
    check_bias(b, len(w.forward))
    weights, biases, leading = w.forward, None if b is None else b.forward, x.shape[:-1]
    count = int(np.prod(leading)) if len(leading) != 1 else leading[0]

    def as_rows(array: Array) -> Array:
        return array if array.ndim == 2 else array.reshape(count, array.shape[-1])

    def as_given(matrix: Array) -> Array:
        return matrix if len(leading) == 1 else matrix.reshape(*leading, matrix.shape[1])

    rows = x.rows if isinstance(x, SparseField) else as_rows(as_float(x.forward))

    def times(matrix: Array, biases: Array | None = None, relu: bool = False) -> Array:
        if not isinstance(rows, SparseRows):
            return as_given(dense(rows, matrix, biases, relu))
        product = sparse_linear(rows, matrix) + (0 if biases is None else biases)
        return rectify(product) if relu else product

    def weight_gradient(gradient: Array) -> Array:
        out = w.gradient_buffer()
        if isinstance(rows, SparseRows):
            return sparse_linear_weight_gradient(rows, gradient, np.empty_like(weights) if out is None else out)
        return dense_weight_gradient(rows, gradient, out)

    def adjoints(gradient: Array) -> Sequence[Array | None]:
        gradient = as_rows(gradient)
        return (
            as_given(dense_input_gradient(gradient, weights)) if x.needs_gradient else None,
            weight_gradient(gradient) if w.needs_gradient else None,
            channel_sums(gradient[:, :, None, None]) if b is not None and b.needs_gradient else None,
        )

    jacobians = (lambda tangent: as_given(dense(as_rows(tangent), weights)), times, lambda tangent: tangent)
    return affine_field(times(weights, biases, relu), (x, w, b), jacobians, adjoints, relu)


def check_bias(bias: DifferentiableField | None, outputs: int) -> None:
    if bias is not None and bias.forward.shape != (outputs,):
        raise ShapeError(f"Expected a bias of shape {(outputs,)}, but got {bias.forward.shape}.")


def affine_field(
    y: Array,
    inputs: Sequence[DifferentiableField | None],
    jacobians: Sequence[Callable[[Array], Array]],
    adjoints: Callable[[Array], Sequence[Array | None]],
    relu: bool,
) -> DifferentiableField:
    """The result `y` of an op on (input, weight, bias), given the derivatives that it has before its ReLU, if any."""
    adjoint_of = jointly((lambda gradient: adjoints(where_positive(y, gradient))) if relu else adjoints)
    ports = {
        name: GradientPort(field, rectified(jacobian, y, relu), adjoint_of(position))
        for position, (name, field, jacobian) in enumerate(zip(("input", "weight", "bias"), inputs, jacobians))
        if field is not None
    }
    return DifferentiableField(y, **ports)


def rectified(jacobian: Callable[[Array], Array], y: Array, relu: bool) -> Callable[[Array], Array]:
    """`jacobian`, broadcast to the shape of `y` and carried through the ReLU that gave `y`, if there was one."""
    return lambda tangent: jacobian(tangent) * (y > 0) if relu else np.broadcast_to(jacobian(tangent), y.shape)
