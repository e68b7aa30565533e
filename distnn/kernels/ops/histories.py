"""The loops of a recommender's network: fading sums along histories, and the products of chosen pairs of rows."""

from typing import Any

from distnn.kernels.jit import inline, kernel
from distnn.kernels.memory import Array
from distnn.kernels.vectors import LANES, fma, load_first, pointer, splat, store_first, sum_lanes

_LEAST_FACTOR = 1e-12  # A gradient that has faded further would soon be subnormal, which is slow.


@kernel
def fading_sums(
    table: Array, rows: Array, weights: Array, starts: Array, stops: Array, decays: Array, out: Array
) -> None:
    """Writes to `out[i, k]` the sum of `weights[j] * table[rows[j]] * decays[k] ** (stops[i] - 1 - j)`.

    `j` runs from `starts[i]` up to `stops[i]`. A span that has the start of the one before goes on from its sum.
    """
    width, source, target = table.shape[1], pointer(table), pointer(out)
    for i in range(len(stops)):
        goes_on = i > 0 and starts[i] == starts[i - 1]
        for k in range(len(decays)):
            decay, at = splat(decays[k]), (i * len(decays) + k) * width
            for left in range(0, width, LANES):
                count = width - left
                total = load_first(target, at - len(decays) * width + left, count) if goes_on else splat(0.0)
                for j in range(stops[i - 1] if goes_on else starts[i], stops[i]):
                    total = fma(total, decay, load_first(source, rows[j] * width + left, count) * splat(weights[j]))
                store_first(target, at + left, total, count)


@kernel
def fading_sums_adjoint(
    gradient: Array, rows: Array, weights: Array, starts: Array, stops: Array, decays: Array, table: Array
) -> None:
    """Adds to `table`, and overwrites `gradient`."""
    width, source, target = table.shape[1], pointer(gradient), pointer(table)
    for i in range(len(stops) - 1, -1, -1):
        goes_on = i > 0 and starts[i] == starts[i - 1]
        for k in range(len(decays)):
            at, factor = (i * len(decays) + k) * width, 1.0
            for j in range(stops[i] - 1, (stops[i - 1] if goes_on else starts[i]) - 1, -1):
                _add_scaled(source, at, factor * weights[j], target, rows[j] * width, width)
                factor *= decays[k]
                if factor < _LEAST_FACTOR:
                    break
            if goes_on and factor >= _LEAST_FACTOR:
                _add_scaled(source, at, factor, source, at - len(decays) * width, width)


@inline
def _add_scaled(source: Any, start: int, scale: float, target: Any, at: int, width: int) -> None:
    for left in range(0, width, LANES):
        count = width - left
        added = fma(load_first(source, start + left, count), splat(scale), load_first(target, at + left, count))
        store_first(target, at + left, added, count)


@kernel
def pair_products(left: Array, left_rows: Array, right: Array, right_rows: Array, out: Array) -> None:
    """Writes `left[left_rows[i]] @ right[right_rows[i]]` to `out[i]`."""
    width = left.shape[1]
    for i in range(len(out)):
        total = splat(0.0)
        for at in range(0, width, LANES):
            first = load_first(pointer(left), left_rows[i] * width + at, width - at)
            total = fma(first, load_first(pointer(right), right_rows[i] * width + at, width - at), total)
        out[i] = sum_lanes(total)
