"""Attention in one kernel each way, which never stores the weights. Arrays are (N, heads, positions, features).

It takes a panel of one head's queries at a time, one in each lane, so their scores stay in cache and masked keys at the
end of a sequence do not change the rounding. The backward pass computes the weights again. A causal panel skips the
keys that it cannot see. A name that starts with `d_` is a gradient.
"""

from typing import Any

import numpy as np

from distnn.kernels.elementwise import copy_tile
from distnn.kernels.instructions import exp_minus
from distnn.kernels.jit import inline, kernel, subroutine
from distnn.kernels.memory import FLOAT, Array, allocate, empty, workspace
from distnn.kernels.panels import HEIGHT, PANEL
from distnn.kernels.product import add_outer_product
from distnn.kernels.vectors import (
    LANES,
    advance,
    at_least,
    fence,
    fma,
    load,
    local,
    opaque,
    pointer,
    pointer_at,
    splat,
    store,
    uniform,
    where_equal,
    where_greater,
)

_ORDER = (1, 3, 0, 2)  # Positions innermost and features outermost, as dense layers take them.
_LOWEST = float(np.finfo(FLOAT).min)
_SUMS = 2 * HEIGHT
_QUERY, _KEY, _VALUE, _BIAS, _RESULT, _D_QUERY, _D_KEY, _D_VALUE = range(8)
_AREAS = 12


class Attention:
    """Computes `result`. `bias` broadcasts to (N, heads, queries, keys).

    Dropout zeroes the same weights as `drop` would with this `key`, if they were stored with the queries innermost.
    """

    def __init__(
        self, q: Array, k: Array, v: Array, bias: Array | None, is_causal: bool, scale: float, p: float, key: int
    ) -> None:
        self._inputs = [q, k, v, None if bias is None else np.broadcast_to(bias, (*q.shape[:3], k.shape[2]))]
        self._statistics = empty((*q.shape[:2], -(-q.shape[2] // PANEL), 2, PANEL))
        sizes = (*q.shape, *v.shape[2:])
        self._settings = sizes, bool(is_causal), float(scale), (p * 2.0**24, 1 / (1 - p) if p < 1 else 0.0, key)

    def result(self) -> Array:
        q, _, v, _ = self._inputs
        y = allocate((*q.shape[:3], v.shape[3]), _ORDER)[0]  # type: ignore[union-attr]
        self._launch(_forward, [y])
        return y

    def adjoints(self, gradient: Array) -> list[Array]:
        results = [allocate(each.shape, _ORDER)[0] for each in self._inputs[:3]]  # type: ignore[union-attr]
        self._launch(_backward, [np.require(gradient, FLOAT, "A"), *results])
        return results

    def _launch(self, function: Any, others: list[Array]) -> None:
        arrays = [
            (0,) * 5 if each is None else (each.ctypes.data, *(stride // FLOAT.itemsize for stride in each.strides))
            for each in (*self._inputs, *others)
        ]
        *_, features, keys, values = self._settings[0]
        area = (max(features, values) + PANEL) * (keys + 2 * PANEL) // LANES * LANES + LANES
        function(np.array(arrays), self._statistics, workspace(_AREAS * area), area, *self._settings)


@subroutine
def _multiply(a: Any, row_step: int, step: int, rows: int, depth: int, panel: Any, c: Any, adds: int) -> None:
    """Computes `c = a @ panel`, or adds that. Both have `PANEL` columns, and `c` has room for `HEIGHT` more rows."""
    sums, factors, a_rows = local(splat(0.0), _SUMS), local(splat(0.0), 2), local(a, HEIGHT)
    for top in range(0, rows, HEIGHT):
        for m in range(HEIGHT):
            a_rows[m] = advance(a, min(top + m, rows - 1) * row_step)
        for i in range(_SUMS):
            sums[i] = splat(0.0)
        for k in range(depth):
            factors[0], factors[1] = load(panel, k * PANEL), load(panel, k * PANEL + LANES)
            add_outer_product(sums, a_rows, opaque(k * step), HEIGHT, factors, 2)
        for i in range(_SUMS):
            at = top * PANEL + i * LANES
            if top + i // 2 < rows:
                store(c, at, sums[i] + load(c, at) if adds else sums[i])


@inline
def _place(arrays: Array, which: int, head: int, heads: int, position: int) -> Any:
    offset = head // heads * arrays[which, 1] + head % heads * arrays[which, 2] + position * arrays[which, 3]
    return advance(pointer_at(arrays[which, 0]), offset)


@subroutine
def _pack(
    arrays: Array, which: int, head: int, heads: int, first: int, count: int, rows: int, to: Any, pitch: int
) -> None:
    """Copies some positions of a head to a row for each feature."""
    copy_tile(_place(arrays, which, head, heads, first), arrays[which, 3], arrays[which, 4], count, rows, to, pitch)


@subroutine
def _unpack(tile: Any, step: int, pitch: int, count: int, rows: int, target: Any, target_pitch: int) -> None:
    copy_tile(tile, step, pitch, count, rows, target, target_pitch)


@inline
def _scaled_score(scores: Any, biases: Any, has_bias: bool, scale: float, key: int, lane: int, queries: Any) -> Any:
    """`queries` has each lane's position if the attention is causal, and otherwise infinity."""
    score = load(scores, key * PANEL + lane) * splat(scale)
    if has_bias:
        score = score + load(biases, key * PANEL + lane)
    return where_greater(splat(key), queries, splat(-np.inf), score)


@inline
def _positions(first: int, is_causal: bool) -> Any:
    lanes = local(np.float32(0), LANES)
    for lane in range(LANES):
        lanes[lane] = first + lane
    return load(lanes, 0) if is_causal else splat(np.inf)


@inline
def _kept(dropout: Any, index: int) -> Any:
    threshold, gain, key = dropout
    return where_greater(splat(threshold), uniform(key, index), splat(0.0), splat(gain)) if threshold else splat(1.0)


@kernel
def _forward(
    arrays: Array, statistics: Array, scratch: Array, area: int, sizes: Any, is_causal: bool, scale: float, dropout: Any
) -> None:
    rows, heads, queries, features, keys, values = sizes
    k, pitch, has_bias, zero = pointer(scratch), keys + LANES, arrays[_BIAS, 0] != 0, splat(0.0)
    v, q, scores, biases, y = (
        advance(k, area),
        advance(k, 2 * area),
        advance(k, 3 * area),
        advance(k, 4 * area),
        advance(k, 5 * area),
    )
    kept = pointer(statistics)
    for i in range(0, 3 * area, LANES):
        store(q, i, zero)  # Unused lanes must not hold subnormal numbers, which are slow.
    for head in range(rows * heads):
        _pack(arrays, _KEY, head, heads, 0, keys, features, k, pitch)
        _pack(arrays, _VALUE, head, heads, 0, keys, values, v, pitch)
        for first in range(0, queries, PANEL):
            count = min(PANEL, queries - first)
            seen = min(keys, first + count) if is_causal else keys
            _pack(arrays, _QUERY, head, heads, first, count, features, q, PANEL)
            if has_bias:
                _pack(arrays, _BIAS, head, heads, first, count, seen, biases, PANEL)
            _multiply(k, 1, pitch, seen, features, q, scores, 0)
            for lane in range(0, count, LANES):
                positions, peak, total = _positions(first + lane, is_causal), splat(_LOWEST), zero
                for key in range(seen):
                    score = _scaled_score(scores, biases, has_bias, scale, key, lane, positions)
                    store(scores, key * PANEL + lane, score)
                    peak = at_least(score, peak)
                    fence()
                for key in range(seen):
                    term = exp_minus(peak - load(scores, key * PANEL + lane))
                    total = total + term
                    store(
                        scores, key * PANEL + lane, term * _kept(dropout, (head * keys + key) * queries + first + lane)
                    )
                store(kept, lane, peak)
                store(kept, PANEL + lane, where_equal(total, zero, zero, splat(1.0) / total))
            _multiply(v, pitch, 1, values, seen, scores, y, 0)
            for lane in range(0, count, LANES):
                for feature in range(values):
                    store(y, feature * PANEL + lane, load(y, feature * PANEL + lane) * load(kept, PANEL + lane))
                    fence()
            _unpack(y, 1, PANEL, count, values, _place(arrays, _RESULT, head, heads, first), arrays[_RESULT, 4])
            kept = advance(kept, 2 * PANEL)


@kernel
def _backward(
    arrays: Array, statistics: Array, scratch: Array, area: int, sizes: Any, is_causal: bool, scale: float, dropout: Any
) -> None:
    rows, heads, queries, features, keys, values = sizes
    k, pitch, has_bias, zero = pointer(scratch), keys + LANES, arrays[_BIAS, 0] != 0, splat(0.0)
    v, q, scores, biases, d_y = (
        advance(k, area),
        advance(k, 2 * area),
        advance(k, 3 * area),
        advance(k, 4 * area),
        advance(k, 5 * area),
    )
    d_scores, d_q, turned, slopes = (
        advance(k, 6 * area),
        advance(k, 7 * area),
        advance(k, 8 * area),
        advance(k, 9 * area),
    )
    d_k, d_v, kept = advance(k, 10 * area), advance(k, 11 * area), pointer(statistics)
    for i in range(0, 7 * area, LANES):
        store(q, i, zero)
    for head in range(rows * heads):
        _pack(arrays, _KEY, head, heads, 0, keys, features, k, pitch)
        _pack(arrays, _VALUE, head, heads, 0, keys, values, v, pitch)
        for i in range(0, -(-max(features, values) // PANEL) * PANEL * keys, LANES):
            store(d_k, i, zero)
            store(d_v, i, zero)
        for first in range(0, queries, PANEL):
            count = min(PANEL, queries - first)
            seen = min(keys, first + count) if is_causal else keys
            _pack(arrays, _QUERY, head, heads, first, count, features, q, PANEL)
            _pack(arrays, _RESULT, head, heads, first, count, values, d_y, PANEL)
            if has_bias:
                _pack(arrays, _BIAS, head, heads, first, count, seen, biases, PANEL)
            _multiply(k, 1, pitch, seen, features, q, scores, 0)
            _multiply(v, 1, pitch, seen, values, d_y, d_scores, 0)
            for lane in range(0, count, LANES):
                positions, mean = _positions(first + lane, is_causal), zero
                for key in range(seen):
                    at, mask = key * PANEL + lane, _kept(dropout, (head * keys + key) * queries + first + lane)
                    score = _scaled_score(scores, biases, has_bias, scale, key, lane, positions)
                    weight, change = (
                        exp_minus(load(kept, lane) - score) * load(kept, PANEL + lane),
                        load(d_scores, at) * mask,
                    )
                    mean = fma(weight, change, mean)
                    store(scores, at, weight * mask)
                    store(slopes, at, weight * splat(scale))
                    store(d_scores, at, change)
                for at in range(lane, seen * PANEL, PANEL):
                    store(d_scores, at, load(slopes, at) * (load(d_scores, at) - mean))
                    fence()
            _multiply(k, pitch, 1, features, seen, d_scores, d_q, 0)
            _unpack(d_q, 1, PANEL, count, features, _place(arrays, _D_QUERY, head, heads, first), arrays[_D_QUERY, 4])
            # These two sum over the queries, so their lanes run along the features.
            for left in range(0, features, PANEL):
                _unpack(advance(q, left * PANEL), PANEL, 1, min(PANEL, features - left), count, turned, PANEL)
                _multiply(d_scores, PANEL, 1, seen, count, turned, advance(d_k, left * keys), 1)
            for left in range(0, values, PANEL):
                _unpack(advance(d_y, left * PANEL), PANEL, 1, min(PANEL, values - left), count, turned, PANEL)
                _multiply(scores, PANEL, 1, seen, count, turned, advance(d_v, left * keys), 1)
            kept = advance(kept, 2 * PANEL)
        for which in range(_D_KEY, _D_VALUE + 1):
            sums, width, step = (
                d_k if which == _D_KEY else d_v,
                features if which == _D_KEY else values,
                arrays[which, 4],
            )
            for left in range(0, width, PANEL):
                target = advance(_place(arrays, which, head, heads, 0), left * step)
                _unpack(advance(sums, left * keys), PANEL, 1, keys, min(PANEL, width - left), target, step)
