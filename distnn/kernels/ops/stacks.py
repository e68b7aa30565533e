"""Products of stacks of matrices, for `matmul` and attention.

Each value of the result is summed along the depth in order, whichever axis the vectors run along. So a row has the same
bits in any batch, and the choice of that axis is free to follow the operands' shapes and memory orders.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from distnn.kernels.elementwise import Layout, Shape, merged, order_like
from distnn.kernels.layout import memory_of
from distnn.kernels.memory import FLOAT, Array, Order, allocate, strides_in, workspace
from distnn.kernels.product import LANES_ALONG_COLUMNS, WORKSPACE_FLOATS, Groups, Part, Product, table
from distnn.kernels.vectors import LANES

_COPY_COST = 1.0  # Moving a value to another memory order takes about as long as one step of one vector.


class _Loop(NamedTuple):
    """An axis of a stack, with its strides through both operands and the result. A stride of 0 broadcasts or sums."""

    length: int
    a: int
    b: int
    out: int


class _Plan(NamedTuple):
    """A product, and the memory orders in which it reads and writes. If it swaps, it computes `(b.T @ a.T).T`."""

    product: Product
    swaps: bool
    a_order: Order
    b_order: Order
    shape: Shape
    order: Order


def multiply_stacks(a: Array, b: Array, order: Order | None = None, summed: tuple[int, ...] = ()) -> Array:
    """Returns `(a @ b).sum(summed, keepdims=True)` for arrays with as many axes, of which all but two may broadcast.

    Both must have the full length of a summed axis. The result is stored in `order`, which must end in the last axis,
    or by default in whichever order is quickest.
    """
    if a.dtype != FLOAT or b.dtype != FLOAT or not a.size or not b.size:
        return _reference(a, b, summed)
    plan = _plan((a.shape, a.strides), (b.shape, b.strides), order, summed)
    if plan.swaps:
        a, b = b.swapaxes(-1, -2), a.swapaxes(-1, -2)
    c, memory = allocate(plan.shape, plan.order)
    plan.product(memory_of(a, plan.a_order), memory_of(b, plan.b_order), memory, workspace(WORKSPACE_FLOATS))
    return c.swapaxes(-1, -2) if plan.swaps else c


def _reference(a: Array, b: Array, summed: tuple[int, ...]) -> Array:
    for axis in summed:  # It joins the depth, so that the matrices to be summed are never stored.
        a, b = np.expand_dims(a, -2).swapaxes(axis, -2), np.expand_dims(b, -3).swapaxes(axis, -3)
        depth = a.shape[-2] * a.shape[-1]
        a, b = a.reshape(*a.shape[:-2], depth), b.reshape(*b.shape[:-3], depth, b.shape[-1])
    return a @ b


@functools.lru_cache(1024)
def _plan(a: Layout, b: Layout, order: Order | None, summed: tuple[int, ...]) -> _Plan:
    if len(a[0]) != len(b[0]) or a[0][-1] != b[0][-2]:
        raise ValueError(f"Cannot multiply stacks of shapes {a[0]} and {b[0]}.")
    stack = np.broadcast_shapes(a[0][:-2], b[0][:-2])
    swaps = order is None and _cost(stack, _swapped(b), _swapped(a)) < _cost(stack, a, b)
    if swaps:
        a, b = _swapped(b), _swapped(a)
    shape = (*(1 if axis in summed else length for axis, length in enumerate(stack)), a[0][-2], b[0][-1])
    a_order, b_order = _orders(a, b)
    if not summed and shape[-1] > 1 and _varying(b[0], order_like(*b))[-1] == len(stack):
        b_order = order_like(*b)  # Its depth is contiguous, so the product transposes it as it goes.
    # The result follows the larger operand, whose neighbours in a network are likely to share its order.
    order = order or _with_last(a_order if math.prod(a[0]) >= math.prod(b[0]) else b_order, len(shape) - 1)
    strides = _strides(a[0], a_order), _strides(b[0], b_order), _strides(shape, order)
    return _Plan(_product(stack, a[0][-2], a[0][-1], b[0][-1], *strides), swaps, a_order, b_order, shape, order)


def _swapped(layout: Layout) -> Layout:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in layout)
    return shape, strides


def _with_last(order: Order, axis: int) -> Order:
    return (*(other for other in order if other != axis), axis)


def _varying(shape: Shape, order: Order) -> Order:
    return tuple(axis for axis in order if shape[axis] > 1)


def _orders(a: Layout, b: Layout) -> tuple[Order, Order]:
    """Returns the operands' own orders, changed only so that rows of b are contiguous and a's matrices lie apart."""
    a_order, last = order_like(*a), len(a[0]) - 1
    within_matrix = [axis for axis in _varying(a[0], a_order) if axis >= last - 1]
    return _with_last(a_order, [last, *within_matrix][-1]), _with_last(order_like(*b), last)


def _cost(stack: Shape, a: Layout, b: Layout) -> float:
    cost = float(math.prod((*stack, *a[0][-2:], -(-b[0][-1] // LANES))))
    for layout, order in zip((a, b), _orders(a, b)):
        if _varying(layout[0], order) != _varying(layout[0], order_like(*layout)):
            cost += _COPY_COST * math.prod(layout[0])
    return cost


def _strides(shape: Shape, order: Order) -> list[int]:
    return [stride if length > 1 else 0 for length, stride in zip(shape, strides_in(shape, order))]


def _product(stack: Shape, rows: int, depth: int, columns: int, a: list[int], b: list[int], c: list[int]) -> Product:
    """Folds a stack's axes into the depth if they are summed, and into the rows or columns if an operand is shared."""
    loops = [_Loop(*each) for each in merged(list(zip(stack, a, b, c))[::-1])[::-1]]
    deeper = [(range(loop.length), loop.a, loop.b) for loop in loops if not loop.out]
    taller = [(range(loop.length), loop.a, loop.out) for loop in loops if loop.out and not loop.b]
    wider = [(range(loop.length), loop.b, loop.out) for loop in loops if loop.out and not loop.a]
    *others, longest = sorted(loop for loop in loops if all(loop)) or [_Loop(1, 0, 0, 0)]
    row_table = table(*taller, (range(rows), a[-2], c[-2]))
    depth_table = table(*deeper, (range(depth), a[-1], b[-2]))
    column_table = table(*wider, (range(columns), b[-1], 1))
    parts = []
    for indices in itertools.product(*(range(loop.length) for loop in others)):
        at_a, at_b, at_c = (sum(index * loop[i] for index, loop in zip(indices, others)) for i in (1, 2, 3))
        parts.append(Part(row_table + np.array([[at_a], [at_c]]), depth_table + np.array([[0], [at_b]]), column_table))
    return Product(LANES_ALONG_COLUMNS, parts, Groups(*longest), b_step=b[-1] or 1)
