"""Holds the events of some users, and converts them to and from the rows that a fit shards."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from distnn.data.values import SPARSITY, offsets_of, row_of_each
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.sparse import SparseRows

MOST_EVENTS = 10_000  # Of one user.
MOST_ITEMS = 2**24 - 1  # An item's number travels as a float32.


@dataclass(frozen=True)
class Histories:
    """User `i` has the events from `offsets[i]` up to `offsets[i + 1]`, the oldest first if they have an order.

    An event has its item's number in the catalogue, and a value: its rating, or else its count or strength.
    """

    offsets: Array
    items: Array
    values: Array

    @classmethod
    def from_arrow(cls, items: pa.Array, values: pa.Array) -> Histories:
        """Takes a list of each for every user."""
        offsets = offsets_of(items.value_lengths().to_numpy())
        return cls(offsets, items.flatten().to_numpy().astype(np.int64), values.flatten().to_numpy().astype(FLOAT))

    @classmethod
    def empty(cls, users: int) -> Histories:
        return cls(np.zeros(users + 1, np.int64), np.empty(0, np.int64), np.empty(0, FLOAT))

    @classmethod
    def from_rows(cls, items: SparseRows, values: SparseRows) -> Histories:
        filled = np.zeros(len(items.values), FLOAT)  # Sparse rows have dropped the values that are 0.
        filled[items.offsets[row_of_each(values.offsets)] + values.indices] = values.values
        return cls(items.offsets, items.values.astype(np.int64) - 1, filled)

    def to_rows(self) -> tuple[SparseRows, SparseRows]:
        """Returns the items and the values by position. The rows are so wide that they always count as sparse."""
        layout, width = (self.offsets, self.positions.astype(np.int32)), SPARSITY * MOST_EVENTS
        return SparseRows(*layout, (self.items + 1).astype(FLOAT), width), SparseRows(*layout, self.values, width)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    @cached_property
    def owners(self) -> Array:
        """The user of each event."""
        return row_of_each(self.offsets)

    @cached_property
    def positions(self) -> Array:
        """The place of each event in its user's history."""
        return np.arange(len(self.items)) - self.offsets[self.owners]

    def split(self, last: Array) -> tuple[Histories, Histories]:
        """Returns all but the `last` events of each user, and those."""
        is_early = self.positions < (self.lengths - last)[self.owners]
        early = Histories(offsets_of(self.lengths - last), self.items[is_early], self.values[is_early])
        return early, Histories(offsets_of(last), self.items[~is_early], self.values[~is_early])
