"""The three matrix products of a dense layer.

Activations are stored with the batch innermost, so the weights are read in place and never repacked.
"""

import functools

import numpy as np

from distnn.kernels.layout import memory_of
from distnn.kernels.memory import FLOAT, Array, Order, empty, strides_in, workspace
from distnn.kernels.product import LANES_ALONG_COLUMNS, WORKSPACE_FLOATS, Groups, Part, Product, table
from distnn.kernels.sparse import SparseRows, sparse_linear, sparse_linear_weight_gradient

_ROWS, _COLUMNS = (0, 1), (1, 0)


def dense(x: Array | SparseRows, weight: Array, bias: Array | None = None, relu: bool = False) -> Array:
    """Returns `x @ weight.T + bias` for two matrices, and with `relu` the ReLU of that."""
    if isinstance(x, SparseRows):
        y = sparse_linear(x, weight) + (0 if bias is None else bias)
        return np.maximum(y, 0) if relu else y
    return multiply(weight, x.T, bias, relu).T


def dense_input_gradient(gradient: Array, weight: Array) -> Array:
    return multiply(weight.T, gradient.T).T


def dense_weight_gradient(x: Array | SparseRows, gradient: Array, out: Array | None = None) -> Array:
    if isinstance(x, SparseRows):
        return sparse_linear_weight_gradient(x, gradient, empty((gradient.shape[1], x.width)) if out is None else out)
    return multiply(gradient.T, x, out=out)


def multiply(a: Array, b: Array, bias: Array | None = None, relu: bool = False, out: Array | None = None) -> Array:
    """Returns `a @ b + bias[:, None]`, in C order."""
    if a.dtype == np.float64 or b.dtype == np.float64 or not a.size or not b.size:
        c = a @ b if bias is None else a @ b + bias[:, None]
        return np.maximum(c, 0) if relu else c
    (rows, depth), columns = a.shape, b.shape[1]
    a_order, b_order = _order_of(a), _order_of(b)
    c = out if out is not None and out.flags.c_contiguous else empty((rows, columns))
    operands = memory_of(a, a_order), memory_of(b, b_order), c.ravel()
    bias = None if bias is None else np.ascontiguousarray(bias, FLOAT)
    _product(rows, depth, columns, a_order, b_order)(*operands, workspace(WORKSPACE_FLOATS), bias, relu)
    return c


def _order_of(matrix: Array) -> Order:
    return _ROWS if matrix.flags.c_contiguous or matrix.strides[0] > matrix.strides[1] else _COLUMNS


@functools.lru_cache(512)
def _product(rows: int, depth: int, columns: int, a_order: Order, b_order: Order) -> Product:
    a, b = strides_in((rows, depth), a_order), strides_in((depth, columns), b_order)
    axes = (range(rows), a[0], columns), (range(depth), a[1], b[0]), (range(columns), b[1], 1)
    return Product(LANES_ALONG_COLUMNS, [Part(*map(table, axes))], Groups(), bias_by_row=True, b_step=b[1])
