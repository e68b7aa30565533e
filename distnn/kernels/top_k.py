"""Finds each query's candidates with the greatest inner products, a block at a time, without storing all scores."""

import numpy as np

from distnn.kernels.jit import inline, kernel
from distnn.kernels.memory import FLOAT, Array, Pool
from distnn.kernels.ops.dense import multiply
from distnn.kernels.vectors import LANES, at_least, load, pointer, splat, sum_lanes, where_greater

_QUERIES, _CANDIDATES = 384, 512  # The scores of a block stay in the cache.
_RUN = 128  # So many scores are compared with the least of the best at once.


def top_k(queries: Array, candidates: Array, k: int, barred: tuple[Array, Array]) -> tuple[Array, Array]:
    """Returns the rows of each query's `k` best candidates, and their scores. Of equal scores, the first row wins.

    `barred` has the query and the candidate of each pair to leave out. Where fewer than `k` are left, a row is -1.
    """
    count, k = len(candidates), min(k, len(candidates))
    # For each query these are a heap, with the worst first.
    scores, places = np.full((len(queries), k), -np.inf, FLOAT), np.full((len(queries), k), -1, np.int64)
    pairs = np.sort(barred[0].astype(np.int64) * count + barred[1])
    with Pool():
        for top in range(0, len(queries) if k else 0, _QUERIES):
            rows = slice(top, top + _QUERIES)
            own = pairs[slice(*np.searchsorted(pairs, (top * count, rows.stop * count)))] - top * count
            for left in range(0, count, _CANDIDATES):
                block = multiply(queries[rows], candidates[left : left + _CANDIDATES].T)
                _offer(block, left, count, own, scores[rows], places[rows])
    order = np.lexsort((places, -scores))
    return np.take_along_axis(places, order, 1), np.take_along_axis(scores, order, 1)


@kernel
def _offer(block: Array, left: int, count: int, barred: Array, scores: Array, places: Array) -> None:
    width, values = block.shape[1], pointer(block)
    for row in range(len(block)):
        least = scores[row, 0]
        for start in range(0, width, _RUN):
            if start + _RUN <= width:
                peaks = splat(least)
                for at in range(0, _RUN, LANES):
                    peaks = at_least(load(values, row * width + start + at), peaks)
                if not sum_lanes(where_greater(peaks, splat(least), splat(1.0), splat(0.0))):
                    continue
            for at in range(start, min(start + _RUN, width)):
                if block[row, at] > least and not _contains(barred, row * count + left + at):
                    _replace_worst(scores[row], places[row], block[row, at], left + at)
                    least = scores[row, 0]


@inline
def _contains(ascending: Array, value: int) -> bool:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low < len(ascending) and ascending[low] == value


@inline
def _replace_worst(scores: Array, places: Array, score: float, place: int) -> None:
    at = 0
    while 2 * at + 1 < len(scores):
        child = 2 * at + 1
        if child + 1 < len(scores) and _is_worse(scores[child + 1], places[child + 1], scores[child], places[child]):
            child += 1
        if not _is_worse(scores[child], places[child], score, place):
            break
        scores[at], places[at], at = scores[child], places[child], child
    scores[at], places[at] = score, place


@inline
def _is_worse(score: float, place: int, other_score: float, other_place: int) -> bool:
    return score < other_score or (score == other_score and place > other_place)
