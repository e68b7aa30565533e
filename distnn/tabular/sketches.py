"""What is kept of a column while its rows go by. A sketch is bounded, and merges to the same bits in any order."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_intdigest

from distnn.data.columns import mixed_shapes
from distnn.data.values import Values, to_dense
from distnn.kernels.sparse import SparseRows
from distnn.tabular import columns as cells

SAMPLE_SIZE = 2048
MAX_COUNTED = 50_000
NARROW = 256  # Up to this size, a vector's elements are treated as columns of numbers.


@dataclass(frozen=True, eq=False)
class Histogram:
    """Every row's count, by the leading bits of its float64: as many of them as `SAMPLE_SIZE` bins allow."""

    bins: np.ndarray
    counts: np.ndarray
    dropped_bits: int

    @classmethod
    def of(cls, bits: np.ndarray, counts: np.ndarray, dropped_bits: int = 0) -> Histogram:
        bins, places = np.unique(bits >> np.uint64(dropped_bits) << np.uint64(dropped_bits), return_inverse=True)
        counts = np.bincount(places, counts).astype(np.int64)
        if len(bins) <= SAMPLE_SIZE:
            return cls(bins, counts, dropped_bits)
        differences = np.sort(bins[1:] ^ bins[:-1])  # Neighbours join when the last bit that parts them is dropped.
        return cls.of(bins, counts, int(differences[-SAMPLE_SIZE]).bit_length())

    def merge(self, other: Histogram) -> Histogram:
        bins, counts = np.concatenate([self.bins, other.bins]), np.concatenate([self.counts, other.counts])
        return Histogram.of(bins, counts, max(self.dropped_bits, other.dropped_bits))

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The values, rounded towards zero and sorted, and how many rows have each."""
        values = self.bins.view(np.float64)
        order = np.argsort(values, kind="stable")
        return values[order], self.counts[order]


@dataclass(frozen=True, eq=False)
class NumberSketch:
    """`values` are the distinct ones with the least hashes, sorted: a fair sample of them, with no randomness.

    It may miss a value that most rows have, such as 0, so averages over rows come from the `histogram`.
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


@dataclass(frozen=True)
class CategorySketch:
    """Exact counts, or past `MAX_COUNTED` values only a `sample` of them. `text` is False for numbers and booleans."""

    counts: Counter[str] | None
    missing: int
    text: bool
    sample: tuple[str, ...] = ()

    @classmethod
    def of(cls, texts: pa.Array, text: bool, copies: np.ndarray | None = None) -> CategorySketch:
        values, counts = count_values(texts, copies)
        return cls._bounded(Counter(dict(zip(values.to_pylist(), counts.tolist()))), texts.null_count, text)

    def merge(self, other: CategorySketch) -> CategorySketch:
        facts = self.missing + other.missing, self.text or other.text
        if self.counts is None or other.counts is None:
            return CategorySketch(None, *facts, _sampled_texts({*self.seen, *other.seen}))
        return self._bounded(self.counts + other.counts, *facts)

    @property
    def seen(self) -> Counter[str]:
        """The counts, or else each value of the sample once."""
        return Counter(self.sample) if self.counts is None else self.counts

    @classmethod
    def _bounded(cls, counts: Counter[str], missing: int, text: bool) -> CategorySketch:
        fits = len(counts) <= MAX_COUNTED
        return cls(counts, missing, text) if fits else cls(None, missing, text, _sampled_texts(counts))


def count_values(texts: pa.Array, copies: np.ndarray | None) -> tuple[pa.Array, np.ndarray]:
    """The distinct values but null, and how many rows have each."""
    encoded = texts.dictionary_encode()
    places = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
    counts = np.bincount(places, copies, len(encoded.dictionary) + 1)
    return encoded.dictionary, counts[:-1].astype(np.int64)


@dataclass(frozen=True, eq=False)
class VectorSketch:
    """A sketch of each element of a narrow vector, or the range of each element of a wide one."""

    name: str
    size: int | None = None  # Unknown while every row has been null.
    elements: tuple[NumberSketch, ...] = ()
    ranges: np.ndarray | None = None  # The least values, then the greatest.
    nulls: int = 0

    @classmethod
    def of(cls, name: str, array: pa.Array, copies: np.ndarray | None = None) -> VectorSketch:
        present, rows = cells.vectors(name, array)
        if rows is None:
            return cls(name, nulls=array.null_count)
        size = rows.shape[1]
        if size > NARROW:
            return cls(name, size, ranges=_ranges(name, rows), nulls=array.null_count)
        copies = None if copies is None else copies[present]
        return cls(
            name, size, tuple(NumberSketch.of(each, copies) for each in dense(name, rows).T), nulls=array.null_count
        )

    def merge(self, other: VectorSketch) -> VectorSketch:
        nulls = self.nulls + other.nulls
        if self.size is None or other.size is None:
            known = other if self.size is None else self
            return VectorSketch(self.name, known.size, known.elements, known.ranges, nulls)
        if self.size != other.size:
            raise mixed_shapes(f"Column '{self.name}'", (self.size,), (other.size,))
        if self.ranges is None or other.ranges is None:
            elements = tuple(map(NumberSketch.merge, self.elements, other.elements))
            return VectorSketch(self.name, self.size, elements, nulls=nulls)
        ranges = np.stack([np.fmin(self.ranges[0], other.ranges[0]), np.fmax(self.ranges[1], other.ranges[1])])
        return VectorSketch(self.name, self.size, ranges=ranges, nulls=nulls)


def dense(name: str, rows: Values) -> np.ndarray:
    """Vectors as float64, with NaN for what is missing."""
    matrix = to_dense(rows, rows.shape[1:], np.float64)
    return cells.numbers(name, pa.array(matrix.ravel())).reshape(matrix.shape)


def _ranges(name: str, rows: Values) -> np.ndarray:
    if not isinstance(rows, SparseRows):
        matrix = dense(name, rows)
        return np.stack([np.fmin.reduce(matrix), np.fmax.reduce(matrix)])
    count, size = rows.shape
    ranges = np.tile(np.where(np.bincount(rows.indices, minlength=size) < count, 0, np.nan), (2, 1))
    values = cells.numbers(name, pa.array(rows.values))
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
