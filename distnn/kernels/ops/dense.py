"""The three matrix products of a dense layer, and attention's products of stacks of matrices.

Activations are stored with the batch innermost, so the weights are read in place and never repacked.
"""

import functools
import threading

import numpy as np

from distnn.kernels.layout import Order, allocate, memory_of, strides_in
from distnn.kernels.memory import FLOAT, Array, Scratch, axis_order, empty
from distnn.kernels.product import LANES_ALONG_COLUMNS, WORKSPACE_FLOATS, Groups, Part, Product, table
from distnn.kernels.sparse import SparseRows, sparse_linear, sparse_linear_weight_gradient

_ROWS, _COLUMNS = (0, 1), (1, 0)


class _Thread(threading.local):
    def __init__(self) -> None:
        (self.workspace,) = Scratch().for_input(WORKSPACE_FLOATS)


_thread = _Thread()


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
    (rows, depth), columns, is_transposed = a.shape, b.shape[1], not a.flags.c_contiguous
    c = out if out is not None and out.flags.c_contiguous else empty((rows, columns))
    operands = memory_of(a, _COLUMNS if is_transposed else _ROWS), memory_of(b, _ROWS), c.ravel()
    bias = None if bias is None else np.ascontiguousarray(bias, FLOAT)
    _product(rows, depth, columns, is_transposed)(*operands, _thread.workspace, bias, relu)
    return c


@functools.lru_cache(512)
def _product(rows: int, depth: int, columns: int, a_is_transposed: bool) -> Product:
    per_row, per_step = (1, rows) if a_is_transposed else (depth, 1)
    axes = (range(rows), per_row, columns), (range(depth), per_step, columns), (range(columns), 1, 1)
    return Product(LANES_ALONG_COLUMNS, [Part(*map(table, axes))], Groups(), bias_by_row=True)


def multiply_stacks(a: Array, b: Array, order: Order) -> Array:
    """Returns `a @ b` for (N, H, rows, depth) and (N, H, depth, columns), stored in `order`, which must end in 3.

    The operands are read in place, because attention's heads are slices of a dense layer's output.
    """
    if a.dtype != FLOAT or b.dtype != FLOAT or not a.size or not b.size:
        return a @ b
    orders = axis_order(a), (*(axis for axis in axis_order(b) if axis != 3), 3), order
    c, memory = allocate((*a.shape[:3], b.shape[3]), order)
    _stacked_product(*a.shape, b.shape[3], orders)(
        memory_of(a, orders[0]), memory_of(b, orders[1]), memory, _thread.workspace
    )
    return c


@functools.lru_cache(1024)
def _stacked_product(count: int, heads: int, rows: int, depth: int, columns: int, orders: tuple[Order, ...]) -> Product:
    shapes = (rows, depth), (depth, columns), (rows, columns)
    a, b, c = (strides_in((count, heads, *shape), order) for shape, order in zip(shapes, orders))
    parts = [
        Part(
            table((range(head, head + 1), a[1], c[1]), (range(rows), a[2], c[2])),
            table((range(head, head + 1), 0, b[1]), (range(depth), a[3], b[2])),
            table((range(columns), 1, 1)),
        )
        for head in range(heads)
    ]
    return Product(LANES_ALONG_COLUMNS, parts, Groups(count, a[0], b[0], c[0]))
