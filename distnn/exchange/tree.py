"""The touched rows of sparse tables, which travel beside the flat gradient and are merged by id in the tree's order.

The one order in which replicas are added.

Replicas 0 and 1 are added, and 2 and 3, and so on; then those sums in pairs, up to the root. A sum without a partner
moves up as it is. Floating-point addition is not associative, so fixing this tree is what fixes the bits: whoever
holds a whole subtree may add it up, and the result does not depend on who does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, cycle, pairwise
from typing import TypeAlias

import numpy as np

from distnn.kernels.bfloat16 import compress, expand
from distnn.kernels.rows import Rows

CHUNK = 1 << 16  # Elements added at a time, so that intermediate sums stay in the cache.

Stream = Callable[[np.ndarray], np.ndarray]
"""Yields a term's next chunk. It is lent a float32 array of that length, which it may fill and return."""


def subtrees(hosted: Sequence[int], replicas: int) -> list[range]:
    """The largest whole subtrees within `hosted`, in order."""
    held = set(hosted)
    found: list[range] = []
    for first in sorted(held):
        if found and first in found[-1]:
            continue
        width = 1
        while first % (2 * width) == 0 and first + width < replicas:
            if not held.issuperset(range(first + width, min(first + 2 * width, replicas))):
                break
            width *= 2
        found.append(range(first, min(first + width, replicas)))
    return found


def additions(firsts: Sequence[int]) -> list[int]:
    """For the subtrees that begin at these replicas, pushed on a stack in turn: how many additions follow each."""
    counts = []
    open_levels: list[int] = []
    for first, following in pairwise(firsts):
        level = (first ^ following).bit_length()  # Of the node where the two meet.
        counts.append(sum(lower < level for lower in open_levels))
        open_levels = [higher for higher in open_levels if higher > level] + [level]
    return [*counts, len(open_levels)]


class Adder:
    """Adds the sums of disjoint subtrees in the tree's order. `firsts` holds each one's first replica, ascending.

    Its memory is one chunk for each level of the tree.
    """

    def __init__(self, firsts: Sequence[int], dtype: type = np.float32) -> None:
        self._additions = additions(firsts)
        depth = 1 + max(accumulate(1 - count for count in self._additions))
        self._scratch: np.ndarray = np.empty((depth, CHUNK), dtype)

    @np.errstate(all="ignore")  # The caller judges a total that is not finite.
    def add(self, terms: Sequence[np.ndarray | Stream], out: np.ndarray) -> np.ndarray:
        """Write the sum to `out`. Terms of uint16, and an `out` of uint16, are bfloat16; the additions are not."""
        compressed = out.dtype == np.uint16
        for start in range(0, len(out), CHUNK):
            result = out[start : start + CHUNK]
            places = list(self._scratch[:, : len(result)])
            if not compressed:
                places[0] = result
            stack: list[np.ndarray] = []
            for term, count in zip(terms, self._additions):
                spare = places[len(stack)]
                value = term[start : start + CHUNK] if isinstance(term, np.ndarray) else term(spare)
                if value.itemsize == 2:
                    value = expand(value, spare)
                for _ in range(count):
                    left = stack.pop()
                    value = np.add(left, value, places[len(stack)])
                stack.append(value)
            if compressed:
                compress(value, result)
            elif value is not result:
                result[:] = value
        return out


Touched: TypeAlias = Sequence[Rows]
"""The rows of each table, for a replica or a subtree."""


def merge(firsts: Sequence[int], terms: Sequence[Touched]) -> Touched:
    """The sum of disjoint subtrees. `firsts` holds each one's first replica, ascending."""
    stack: list[Touched] = []
    for term, count in zip(terms, additions(firsts)):
        for _ in range(count):
            term = [left + right for left, right in zip(stack.pop(), term)]
        stack.append(term)
    return stack[0]


def counts(terms: Iterable[Touched]) -> list[int]:
    """What goes ahead in a header, so that the other end can `allocate`."""
    return [len(rows.ids) for term in terms for rows in term]


def allocate(counts: np.ndarray, widths: Sequence[int]) -> list[Touched]:
    tables = [Rows.empty(int(count), width) for count, width in zip(counts.tolist(), cycle(widths))]
    return [tables[at : at + len(widths)] for at in range(0, len(tables), len(widths))]


def buffers(terms: Iterable[Touched]) -> list[np.ndarray]:
    return [array for term in terms for rows in term for array in (rows.ids, rows.values)]
