"""The touched rows of sparse tables, which travel beside the flat gradient and are merged by id in the tree's order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import TypeAlias

import numpy as np

from distnn.exchange.tree import additions
from distnn.kernels.rows import Rows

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
