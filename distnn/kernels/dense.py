"""The dense layer's three products.

Activations have the batch innermost, so the weights are broadcast from where they lie and never repacked.
"""

import functools
import threading

import numpy as np

from distnn.kernels import tiles
from distnn.kernels.layout import memory_of
from distnn.kernels.memory import FLOAT, Array, Scratch, empty
from distnn.kernels.product import Groups, Part, Product, table
from distnn.kernels.sparse import SparseRows, sparse_linear, sparse_linear_weight_gradient

_ROWS, _COLUMNS = (0, 1), (1, 0)


class _Thread(threading.local):
    def __init__(self) -> None:
        (self.room,) = Scratch().for_input(tiles.ROOM)


thread = _Thread()


def dense(x: Array | SparseRows, weight: Array, bias: Array | None = None, relu: bool = False) -> Array:
    """`x @ weight.T + bias`, for two matrices."""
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
    """`a @ b + bias[:, None]`, in C order."""
    if a.dtype == np.float64 or b.dtype == np.float64 or not a.size or not b.size:
        c = a @ b if bias is None else a @ b + bias[:, None]
        return np.maximum(c, 0) if relu else c
    (rows, depth), columns, is_transposed = a.shape, b.shape[1], not a.flags.c_contiguous
    c = out if out is not None and out.flags.c_contiguous else empty((rows, columns))
    operands = memory_of(a, _COLUMNS if is_transposed else _ROWS), memory_of(b, _ROWS), c.ravel()
    bias = None if bias is None else np.ascontiguousarray(bias, FLOAT)
    _product(rows, depth, columns, is_transposed)(*operands, thread.room, bias, relu)
    return c


@functools.lru_cache(512)
def _product(rows: int, depth: int, columns: int, a_is_transposed: bool) -> Product:
    per_row, per_step = (1, rows) if a_is_transposed else (depth, 1)
    axes = (range(rows), per_row, columns), (range(depth), per_step, columns), (range(columns), 1, 1)
    return Product(tiles.LANES_ALONG_COLUMNS, [Part(*map(table, axes))], Groups(), bias_by_row=True)
