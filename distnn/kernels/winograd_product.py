"""The small strided matrix products between Winograd's transforms, where `Product`'s tables would cost too much."""

from collections.abc import Callable
from typing import Any

from distnn.kernels.jit import inline, kernel
from distnn.kernels.tiles import add_outer_product
from distnn.kernels.vectors import LANES, REGISTERS, advance, load, local, opaque, prefetch, splat, store

PANEL = 2 * LANES
ROW_MULTIPLE = 4
_LINE = 16
_TALL = 6 if REGISTERS == 16 else 8
_TALL_GROUP = 12 if REGISTERS == 16 else 8  # The fewest rows that tall and short tiles both divide.


def _strip(height: int, width: int) -> Callable[..., None]:
    size = height * width

    @inline
    def multiply_strip(top: int, bottom: int, depth: int, a: Any, b: Any, c: Any, ahead: Any, adds: bool) -> None:
        (a_first, a_row, a_step), (b_first, b_step), (c_first, c_row) = a, b, c
        sums, factors, a_rows = local(splat(0.0), size), local(splat(0.0), width), local(a_first, height)
        for row in range(top, bottom, height):
            right, out = b_first, advance(c_first, row * c_row)
            for m in range(height):
                a_rows[m] = advance(a_first, (row + m) * a_row)
            for i in range(size):
                sums[i] = splat(0.0)
            for k in range(depth):
                prefetch(ahead, 0)
                for n in range(width):
                    factors[n] = load(right, n * LANES)
                add_outer_product(sums, a_rows, opaque(k * a_step), height, factors, width)
                right, ahead = advance(right, b_step), advance(ahead, 4)
            if adds:
                for i in range(size):
                    sums[i] = sums[i] + load(out, i // width * c_row + i % width * LANES)
            for i in range(size):
                store(out, i // width * c_row + i % width * LANES, sums[i])

    return multiply_strip


_tall_wide, _short_wide, _tall_narrow, _short_narrow = _strip(_TALL, 2), _strip(4, 2), _strip(_TALL, 1), _strip(4, 1)


@kernel
def multiply_planes(rows: int, depth: int, columns: int, a: Any, b: Any, c: Any, adds: bool, soon: Any) -> None:
    """36 products c (+)= a @ b. `rows` is a multiple of ROW_MULTIPLE, and `columns` of LANES.

    a is (pointer, plane pitch, row pitch, step); b and c are (pointer, plane pitch, row pitch, panel pitch), where a
    panel is PANEL adjacent columns. The next panel of the weights (or of their gradient) is fetched meanwhile,
    and so are the two stretches of memory in `soon`, each (pointer, length), which the next transforms will stream.
    """
    tall_rows = rows // _TALL_GROUP * _TALL_GROUP
    for plane in range(36):
        for stretch, length in soon:
            share = length // (36 * _LINE) + 1
            for line in range(plane * share, (plane + 1) * share):
                prefetch(stretch, line * _LINE)
        left = advance(a[0], plane * a[1]), a[2], a[3]
        for panel in range((columns + PANEL - 1) // PANEL):
            right = advance(b[0], plane * b[1] + panel * b[3]), b[2]
            out = advance(c[0], plane * c[1] + panel * c[3]), c[2]
            ahead = advance(out[0], 16 * PANEL) if c[2] == PANEL and adds else advance(right[0], b[3])
            if (panel + 1) * PANEL <= columns:
                _tall_wide(0, tall_rows, depth, left, right, out, ahead, adds)
                _short_wide(tall_rows, rows, depth, left, right, out, ahead, adds)
            else:
                _tall_narrow(0, tall_rows, depth, left, right, out, ahead, adds)
                _short_narrow(tall_rows, rows, depth, left, right, out, ahead, adds)
