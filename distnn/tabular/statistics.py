"""Statistics of a table's columns, gathered in one pass over its rows.

Each column is summarised by a sketch. A sketch has a bounded size, and sketches merge to the same bits in any order, so
the result does not depend on how the rows are partitioned.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_intdigest

from distnn.data.arrow import Columns
from distnn.data.columns import mixed_shapes
from distnn.data.values import Values
from distnn.kernels.sparse import SparseRows
from distnn.tabular.columns import as_matrix, as_numbers

SAMPLE_SIZE = 2048
MAX_COUNTED = 50_000
NARROW = 256  # Up to this size, a vector's elements are treated as columns of numbers.


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts rows by the leading bits of their float64 value. It keeps as many bits as `SAMPLE_SIZE` bins allow."""

    bins: np.ndarray
    counts: np.ndarray
    dropped_bits: int

    @classmethod
    def of(cls, bits: np.ndarray, counts: np.ndarray, dropped_bits: int = 0) -> Histogram:
        bins, places = np.unique(bits >> np.uint64(dropped_bits) << np.uint64(dropped_bits), return_inverse=True)
        counts = np.bincount(places, counts).astype(np.int64)
        if len(bins) <= SAMPLE_SIZE:
            return cls(bins, counts, dropped_bits)
        differences = np.sort(bins[1:] ^ bins[:-1])  # Two bins join once all bits in which they differ are dropped.
        return cls.of(bins, counts, int(differences[-SAMPLE_SIZE]).bit_length())

    def merge(self, other: Histogram) -> Histogram:
        bins, counts = np.concatenate([self.bins, other.bins]), np.concatenate([self.counts, other.counts])
        return Histogram.of(bins, counts, max(self.dropped_bits, other.dropped_bits))

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values, rounded towards zero and sorted, and how many rows have each."""
        values = self.bins.view(np.float64)
        order = np.argsort(values, kind="stable")
        return values[order], self.counts[order]


@dataclass(frozen=True, eq=False)
class NumberSketch:
    """Summarises numbers. `values` is a sorted sample of the distinct ones, chosen by hash so that it is repeatable.

    The sample may miss a value that most rows have, such as 0, so averages over rows come from the `histogram`.
    """

    values: np.ndarray
    histogram: Histogram
    least: float
    greatest: float
    missing: int

    @classmethod
    def of(cls, numbers: np.ndarray, copies: np.ndarray | None = None) -> NumberSketch:
        """`copies` says how many rows each number stands for."""
        known = ~np.isnan(numbers)
        present = numbers[known]
        if copies is None:
            values, counts = np.unique(present, return_counts=True)
        else:
            values, places = np.unique(present, return_inverse=True)
            counts = np.bincount(places, copies[known])
        ends = values.min(initial=np.inf), values.max(initial=-np.inf)
        return cls(_sampled(values), Histogram.of(values.view(np.uint64), counts), *ends, len(numbers) - len(present))

    def merge(self, other: NumberSketch) -> NumberSketch:
        values, histogram = _sampled(np.union1d(self.values, other.values)), self.histogram.merge(other.histogram)
        ends = min(self.least, other.least), max(self.greatest, other.greatest)
        return NumberSketch(values, histogram, *ends, self.missing + other.missing)

    @property
    def numbers(self) -> tuple[NumberSketch, ...]:
        return (self,)

    def moments(self) -> tuple[float, float]:
        """Returns the mean and the standard deviation of the rows."""
        if self.least == self.greatest:
            return float(self.least), 0.0
        values, counts = self.histogram.rows()
        mean = np.average(values, weights=counts)
        return float(mean), math.sqrt(np.average((values - mean) ** 2, weights=counts))


@dataclass(frozen=True)
class CategorySketch:
    """Counts each value exactly. Beyond `MAX_COUNTED` values, `counts` is None and only a `sample` is kept."""

    counts: Counter[str] | None
    text: bool  # False for a column of numbers or booleans.
    numbers: tuple[NumberSketch, ...] = ()  # It has one sketch if the values are also read as numbers.
    sample: tuple[str, ...] = ()

    @classmethod
    def of(cls, texts: pa.Array, text: bool, copies: np.ndarray | None, *numbers: NumberSketch) -> CategorySketch:
        values, counts = count_values(texts, copies)
        return cls(Counter(dict(zip(values.to_pylist(), counts.tolist()))), text, numbers)._bounded()

    def merge(self, other: CategorySketch) -> CategorySketch:
        text, numbers = self.text or other.text, tuple(map(NumberSketch.merge, self.numbers, other.numbers))
        if self.counts is None or other.counts is None:
            return CategorySketch(None, text, numbers, _sampled_texts({*self.seen, *other.seen}))
        return CategorySketch(self.counts + other.counts, text, numbers)._bounded()

    @property
    def seen(self) -> Counter[str]:
        """The counts if there are any, or else a count of one for each value of the sample."""
        return Counter(self.sample) if self.counts is None else self.counts

    def _bounded(self) -> CategorySketch:
        return self if len(self.seen) <= MAX_COUNTED else replace(self, counts=None, sample=_sampled_texts(self.seen))


def count_values(texts: pa.Array, copies: np.ndarray | None) -> tuple[pa.Array, np.ndarray]:
    """Returns the distinct values other than null, and how many rows have each."""
    encoded = texts.dictionary_encode()
    places = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
    counts = np.bincount(places, copies, len(encoded.dictionary) + 1)
    return encoded.dictionary, counts[:-1].astype(np.int64)


@dataclass(frozen=True, eq=False)
class VectorSketch:
    """Holds a sketch of each element of a narrow vector, or the range of each element of a wide one."""

    name: str
    nulls: int
    size: int | None = None  # It is unknown while every row has been null.
    elements: tuple[NumberSketch, ...] = ()
    ranges: np.ndarray | None = None  # The first row has the least values, and the second the greatest.

    @classmethod
    def of(cls, name: str, present: np.ndarray, rows: Values | None, copies: np.ndarray | None) -> VectorSketch:
        """`present` and `rows` are what `as_vectors` returns."""
        nulls = int(np.count_nonzero(~present))
        if rows is None:
            return cls(name, nulls)
        if rows.shape[1] > NARROW:
            return cls(name, nulls, rows.shape[1], ranges=_ranges(name, rows))
        copies = None if copies is None else copies[present]
        return cls(name, nulls, rows.shape[1], tuple(NumberSketch.of(each, copies) for each in as_matrix(name, rows).T))

    def merge(self, other: VectorSketch) -> VectorSketch:
        nulls = self.nulls + other.nulls
        if self.size is None or other.size is None:
            return replace(other if self.size is None else self, nulls=nulls)
        if self.size != other.size:
            raise mixed_shapes(f"Column '{self.name}'", (self.size,), (other.size,))
        if self.ranges is None or other.ranges is None:
            return replace(self, nulls=nulls, elements=tuple(map(NumberSketch.merge, self.elements, other.elements)))
        ranges = np.stack([np.fmin(self.ranges[0], other.ranges[0]), np.fmax(self.ranges[1], other.ranges[1])])
        return replace(self, nulls=nulls, ranges=ranges)

    @property
    def numbers(self) -> tuple[NumberSketch, ...]:
        return tuple(replace(each, missing=each.missing + self.nulls) for each in self.elements)


# Each has `merge`, and `numbers`, which holds a sketch for each number that the column gives the network.
Sketch = NumberSketch | CategorySketch | VectorSketch


@dataclass(frozen=True)
class ColumnStatistics:
    """Holds a sketch of the label and of each feature that is to be encoded.

    A row counts once in `rows`. In `copies` and in the sketches it counts as often as its weight says.
    """

    rows: int
    copies: int
    sketches: dict[str, Any]
    class_weights: Counter[str]  # The exact sum of each class's weights, as fractions.
    example: Columns  # Any one row.

    def merge(self, other: ColumnStatistics) -> ColumnStatistics:
        return ColumnStatistics(
            self.rows + other.rows,
            self.copies + other.copies,
            {name: sketch.merge(other.sketches[name]) for name, sketch in self.sketches.items()},
            self.class_weights + other.class_weights if len(self.class_weights) <= MAX_COUNTED else Counter(),
            self.example if self.rows else other.example,
        )

    @property
    def least_rows(self) -> int:
        """How many rows a category needs for an embedding of its own. With fewer, it would only memorise them."""
        return 2 if self.copies < 1000 else 5

    @property
    def uncounted(self) -> list[str]:
        """The categorical columns that have too many values for a sketch to count."""
        return [name for name, each in self.sketches.items() if isinstance(each, CategorySketch) and each.sample]


def _ranges(name: str, rows: Values) -> np.ndarray:
    if not isinstance(rows, SparseRows):
        matrix = as_matrix(name, rows)
        return np.stack([np.fmin.reduce(matrix), np.fmax.reduce(matrix)])
    count, size = rows.shape
    ranges = np.tile(np.where(np.bincount(rows.indices, minlength=size) < count, 0, np.nan), (2, 1))
    values = as_numbers(name, pa.array(rows.values))
    np.fmin.at(ranges[0], rows.indices, values)
    np.fmax.at(ranges[1], rows.indices, values)
    return ranges


def _sampled(values: np.ndarray) -> np.ndarray:
    if len(values) <= SAMPLE_SIZE:
        return values
    hashes = values.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)  # SplitMix64, which has no collisions.
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return values[np.sort(np.argpartition(hashes, SAMPLE_SIZE)[:SAMPLE_SIZE])]


def _sampled_texts(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(heapq.nsmallest(SAMPLE_SIZE, values, key=lambda value: xxh3_128_intdigest(value.encode())))
