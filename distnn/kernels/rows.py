"""Holds and moves a few rows of a large table, such as the gradient of a sparse embedding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distnn.kernels.jit import kernel
from distnn.kernels.memory import FLOAT, Array


@dataclass(frozen=True)
class Rows:
    """Row `ids[i]` of a table is `values[i]`, and the others are zero. The ids ascend."""

    ids: Array
    values: Array

    @classmethod
    def empty(cls, count: int, width: int) -> Rows:
        return cls(np.empty(count, np.int64), np.empty((count, width), FLOAT))

    @classmethod
    def summed(cls, ids: Array, values: Array) -> Rows:
        """Makes rows from ids in any order. The values of a repeated id are added in the order given."""
        rows = cls.empty(*values.shape)
        count = _sum_in_order(ids, values, ids.argsort(kind="stable"), rows.ids, rows.values)
        return cls(rows.ids[:count], rows.values[:count])

    def __add__(self, other: Rows) -> Rows:
        # A stable sort merges two ascending runs in linear time.
        return Rows.summed(np.concatenate((self.ids, other.ids)), np.concatenate((self.values, other.values)))


@kernel
def add_rows(table: Array, ids: Array, rows: Array) -> None:
    """Does `np.add.at(table, ids, rows)`, for ids that are known to be in range."""
    for i in range(len(ids)):
        target, row = table[ids[i]], rows[i]
        for j in range(len(row)):
            target[j] += row[j]


@kernel
def take_rows(buffers: Array, start: int, ids: Array, width: int, out: Array) -> None:
    """Packs these rows of the table that begins at `start` in each flat buffer."""
    for k in range(len(buffers)):
        for i in range(len(ids)):
            source, target = buffers[k, start + ids[i] * width :], out[k, i * width :]
            for j in range(width):
                target[j] = source[j]


@kernel
def put_rows(buffers: Array, start: int, ids: Array, width: int, packed: Array) -> None:
    """Writes rows that `take_rows` packed back to their places."""
    for k in range(len(buffers)):
        for i in range(len(ids)):
            source, target = packed[k, i * width :], buffers[k, start + ids[i] * width :]
            for j in range(width):
                target[j] = source[j]


@kernel
def _sum_in_order(ids: Array, values: Array, order: Array, distinct: Array, sums: Array) -> int:
    count = 0
    for i in order:
        row = values[i]
        if count and distinct[count - 1] == ids[i]:
            total = sums[count - 1]
            for j in range(len(row)):
                total[j] += row[j]
        else:
            distinct[count], total = ids[i], sums[count]
            for j in range(len(row)):
                total[j] = row[j]
            count += 1
    return count
