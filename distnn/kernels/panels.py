"""A matrix product for other kernels to call. Its right operand is reused, so it is packed into panels beforehand.

It reads no tables and packs nothing as it goes, which makes it a fifth faster than `Product` on a recurrence's shapes.
"""

from distnn.kernels.jit import inline, kernel
from distnn.kernels.layout import memory_of
from distnn.kernels.memory import Array, empty
from distnn.kernels.product import add_outer_product
from distnn.kernels.vectors import (
    LANES,
    REGISTERS,
    advance,
    load,
    load_first,
    local,
    opaque,
    pointer,
    prefetch,
    splat,
    store,
    store_first,
)

PANEL = 2 * LANES
HEIGHT = 8 if REGISTERS == 32 else 4
_SUMS = 2 * HEIGHT
_ROW_BLOCK = 64  # These rows of a stay in cache while all the panels pass.


def in_panels(b: Array) -> Array:
    """Packs a (depth, columns) matrix as (panels, depth, PANEL), with zeros after the last column."""
    panels = empty((-(-b.shape[1] // PANEL), len(b), PANEL))
    _pack(memory_of(b, (0, 1)).reshape(b.shape), panels)
    return panels


@kernel
def _pack(b: Array, panels: Array) -> None:
    depth, columns = b.shape
    for top in range(0, depth, 8):
        for left in range(0, columns, PANEL):
            for k in range(top, min(top + 8, depth)):
                for n in range(0, PANEL, LANES):
                    values = load_first(pointer(b), k * columns + left + n, columns - left - n)
                    store(pointer(panels), left * depth + k * PANEL + n, values)


@kernel
def multiply_matrices(a: Array, panels: Array, c: Array, adds: bool) -> None:
    """Runs `multiply_panels` on any number of rows, one block at a time."""
    for top in range(0, len(a), _ROW_BLOCK):
        multiply_panels(a[top : top + _ROW_BLOCK], panels, c[top : top + _ROW_BLOCK], adds)


@inline
def multiply_panels(a: Array, panels: Array, c: Array, adds: bool) -> None:
    """Computes `c = a @ b` or `c += a @ b` for C-contiguous matrices. No row's rounding depends on other rows."""
    (rows, depth), columns = a.shape, c.shape[1]
    sums, factors, a_rows = local(splat(0.0), _SUMS), local(splat(0.0), 2), local(pointer(a), HEIGHT)
    for left in range(0, columns, PANEL):
        panel = advance(pointer(panels), left * depth)
        for top in range(0, rows, HEIGHT):
            for m in range(HEIGHT):
                a_rows[m] = advance(pointer(a), min(top + m, rows - 1) * depth)
                for n in range(2):
                    sums[2 * m + n] = splat(0.0)
                    prefetch(pointer(c), (top + m) * columns + left + n * LANES)
            for k in range(depth):
                factors[0], factors[1] = load(panel, k * PANEL), load(panel, k * PANEL + LANES)
                add_outer_product(sums, a_rows, opaque(k), HEIGHT, factors, 2)
            for m in range(HEIGHT):
                for n in range(2):
                    at, count = (top + m) * columns + left + n * LANES, columns - left - n * LANES
                    if top + m < rows:
                        total = sums[2 * m + n] + load_first(pointer(c), at, count) if adds else sums[2 * m + n]
                        store_first(pointer(c), at, total, count)
