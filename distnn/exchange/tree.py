"""The fixed binary tree in which the replicas' gradients are added.

Replicas 0 and 1 are added, and 2 and 3, and so on; then those sums in pairs, up to the root. A sum without a partner
moves up as it is. Floating-point addition is not associative, so fixing this order is what makes results reproducible:
any process that holds a whole subtree may add it up. The rows of sparse tables are merged by id in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, cycle, pairwise

import numpy as np

from distnn.kernels.bfloat16 import compress, expand
from distnn.kernels.rows import Rows

CHUNK = 1 << 16  # Elements added at a time, so that intermediate sums stay in the cache.

Stream = Callable[[np.ndarray], np.ndarray]
"""Returns a term's next chunk. It is given a spare float32 array of that length, which it may fill and return."""

Touched = Sequence[Rows]
"""The rows of each sparse table that have a gradient, for one replica or one subtree."""


def subtrees(hosted: Sequence[int], replicas: int) -> list[range]:
    """Returns the largest whole subtrees within `hosted`, in order."""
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
    """Returns how many additions follow each subtree, given by its first replica, as they are pushed on a stack."""
    counts = []
    open_levels: list[int] = []
    for first, following in pairwise(firsts):
        level = (first ^ following).bit_length()  # The height of the node where the two meet.
        counts.append(sum(lower < level for lower in open_levels))
        open_levels = [higher for higher in open_levels if higher > level] + [level]
    return [*counts, len(open_levels)]


class Adder:
    """Adds the sums of disjoint subtrees in the tree's order. `firsts` holds each one's first replica, ascending.

    It needs one chunk of memory for each level of the tree.
    """

    def __init__(self, firsts: Sequence[int], dtype: type = np.float32) -> None:
        self._additions = additions(firsts)
        depth = 1 + max(accumulate(1 - count for count in self._additions))
        self._scratch: np.ndarray = np.empty((depth, CHUNK), dtype)

    @np.errstate(all="ignore")  # The caller checks whether the total is finite.
    def add(self, terms: Sequence[np.ndarray | Stream], out: np.ndarray) -> np.ndarray:
        """Writes the sum to `out`. Arrays of uint16 hold bfloat16, but the additions are done in float32."""
        compressed = out.dtype == np.uint16
        if len(terms) == 2 and all(getattr(term, "dtype", None) == out.dtype for term in terms) and not compressed:
            return np.add(terms[0], terms[1], out)  # type: ignore[arg-type]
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


def merge(firsts: Sequence[int], terms: Sequence[Touched]) -> Touched:
    """Returns the sum of disjoint subtrees' sparse rows. `firsts` holds each one's first replica, ascending."""
    stack: list[Touched] = []
    for term, count in zip(terms, additions(firsts)):
        for _ in range(count):
            term = [left + right for left, right in zip(stack.pop(), term)]
        stack.append(term)
    return stack[0]


def counts(terms: Iterable[Touched]) -> list[int]:
    """Returns the number of rows of each table. A header carries them, so that the receiver can `allocate`."""
    return [len(rows.ids) for term in terms for rows in term]


def allocate(counts: np.ndarray, widths: Sequence[int]) -> list[Touched]:
    """Returns empty rows of the sizes that `counts` gave, to receive into."""
    tables = [Rows.empty(int(count), width) for count, width in zip(counts.tolist(), cycle(widths))]
    return [tables[at : at + len(widths)] for at in range(0, len(tables), len(widths))]


def buffers(terms: Iterable[Touched]) -> list[np.ndarray]:
    return [array for term in terms for rows in term for array in (rows.ids, rows.values)]
