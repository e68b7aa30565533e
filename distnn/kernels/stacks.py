"""Products of stacks of matrices, read from where they lie: attention's heads are slices of a dense layer's output."""

import functools

from distnn.kernels import tiles
from distnn.kernels.dense import thread
from distnn.kernels.layout import Order, allocate, memory_of, strides_in
from distnn.kernels.memory import FLOAT, Array, axis_order
from distnn.kernels.product import Groups, Part, Product, table


def multiply_stacks(a: Array, b: Array, order: Order) -> Array:
    """`a @ b`, from (N, H, rows, depth) and (N, H, depth, columns). It lies in `order`, which must end in 3."""
    if a.dtype != FLOAT or b.dtype != FLOAT or not a.size or not b.size:
        return a @ b
    orders = axis_order(a), (*(axis for axis in axis_order(b) if axis != 3), 3), order
    c, memory = allocate((*a.shape[:3], b.shape[3]), order)
    _product(*a.shape, b.shape[3], orders)(memory_of(a, orders[0]), memory_of(b, orders[1]), memory, thread.room)
    return c


@functools.lru_cache(1024)
def _product(count: int, heads: int, rows: int, depth: int, columns: int, orders: tuple[Order, ...]) -> Product:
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
    return Product(tiles.LANES_ALONG_COLUMNS, parts, Groups(count, a[0], b[0], c[0]))
