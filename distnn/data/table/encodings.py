"""One encoding for each kind of column. Its fields are JSON values, and are part of the saved stage's format."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distnn.data.columns import DataError
from distnn.data.table import cells
from distnn.data.table.scale import Scale
from distnn.data.table.sketches import CategorySketch, dense
from distnn.data.values import Values, offsets_of, row_of_each
from distnn.kernels.sparse import SparseRows

_DAY_S = 86_400


@dataclass
class Parts:
    """What a column gives the network: numbers for its `scales`, ids below its `id_counts`, or wide rows."""

    numbers: list[np.ndarray] = field(default_factory=list)
    ids: list[np.ndarray] = field(default_factory=list)
    wide: list[Values] = field(default_factory=list)


@dataclass(frozen=True)
class Encoding:
    name: str
    scales: list[Scale]

    @property
    def id_counts(self) -> list[int]:
        return []

    def parts(self, array: pa.Array) -> Parts:
        raise NotImplementedError

    def invalid(self, array: pa.Array) -> np.ndarray:
        return cells.missing(array)


@dataclass(frozen=True)
class Number(Encoding):
    def parts(self, array: pa.Array) -> Parts:
        return Parts([cells.numbers(self.name, array)])

    def invalid(self, array: pa.Array) -> np.ndarray:
        return np.isnan(cells.numbers(self.name, array))

    def __str__(self) -> str:
        return f"a number, from {self.scales[0].knots[0]:g} to {self.scales[0].knots[-1]:g} in training"


@dataclass(frozen=True)
class Time(Encoding):
    """A number, and the month, weekday and hour as categories."""

    zone: str

    @property
    def id_counts(self) -> list[int]:
        return [1 + 12, 1 + 7, 1 + 24]

    def parts(self, array: pa.Array) -> Parts:
        seconds = cells.seconds(self.name, array, self.zone)
        whole = np.floor(np.nan_to_num(seconds)).astype(np.int64)
        months = whole.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
        calendar = months % 12, whole // _DAY_S % 7, whole % _DAY_S // 3600
        return Parts([seconds], [np.where(np.isnan(seconds), 0, 1 + part) for part in calendar])

    def invalid(self, array: pa.Array) -> np.ndarray:
        return np.isnan(cells.seconds(self.name, array, self.zone))

    def __str__(self) -> str:
        return f"a time, with its month, weekday and hour in {self.zone}"


@dataclass(frozen=True)
class Category(Encoding):
    """Id 0 is for rare and unseen values, and 1 for null. The first `learned` of `values` have an id each.

    The other `values` were too rare for one. If the list is not `complete`, no value can be called unseen.
    """

    values: list[str]
    learned: int
    complete: bool
    text: bool

    @classmethod
    def of(cls, name: str, sketch: CategorySketch, frequent: Counter[str], most: int, least_rows: int) -> Category:
        """`frequent` has at least the `most` commonest values, and is needed only if the sketch has lost count."""
        counts = frequent if sketch.counts is None else sketch.counts
        values = sorted(counts, key=lambda value: (-counts[value], value))[:most]
        learned = sum(counts[value] >= least_rows for value in values)
        complete = sketch.counts is not None and len(counts) <= most
        return cls(name, [], values if complete else values[:learned], learned, complete, sketch.text)

    @property
    def id_counts(self) -> list[int]:
        return [2 + self.learned]

    def parts(self, array: pa.Array) -> Parts:
        places, absent = self._places(array)
        return Parts(ids=[np.where(absent, 1, np.where((places >= 0) & (places < self.learned), 2 + places, 0))])

    def invalid(self, array: pa.Array) -> np.ndarray:
        places, absent = self._places(array)
        return places < 0 if self.complete else absent

    def _places(self, array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        if self.text and not (cells.is_text(array.type) or cells.is_blank(array)):
            raise cells.wrong_type(self.name, array, "text")  # The code "007" cannot be told from 7.
        values = cells.categories(self.name, array)
        places = pc.index_in(values, self._value_set).fill_null(-1)
        return places.to_numpy(), values.is_null().to_numpy(zero_copy_only=False)

    @cached_property
    def _value_set(self) -> pa.Array:
        return pa.array(self.values, pa.string())

    def __str__(self) -> str:
        return f"a category, with an embedding for each of {self.learned:,} values and one for all others"


@dataclass(frozen=True)
class Vector(Encoding):
    """Each element is a number."""

    size: int | None

    def parts(self, array: pa.Array) -> Parts:
        present, rows = self._rows(array)
        matrix = np.full((len(array), len(self.scales)), np.nan)
        if rows is not None and self.scales:
            matrix[present] = dense(self.name, rows)
        return Parts(list(matrix.T))

    def _rows(self, array: pa.Array) -> tuple[np.ndarray, Values | None]:
        present, rows = cells.vectors(self.name, array)
        if rows is not None and self.size not in (None, rows.shape[1]):
            raise DataError(
                f"Column '{self.name}' holds {rows.shape[1]} numbers a row, but had {self.size} in training."
            )
        return present, rows

    def __str__(self) -> str:
        return f"a vector of {self.size or 0:,} numbers"


@dataclass(frozen=True)
class WideVector(Vector):
    """The elements that varied in training, brought within [-1, 1] in a way that leaves a sparse row sparse."""

    varying: list[int]
    least: list[float]
    greatest: list[float]

    def parts(self, array: pa.Array) -> Parts:
        present, rows = self._rows(array)
        if not self.varying:
            return Parts()
        if not isinstance(rows, SparseRows):
            matrix = np.zeros((len(array), len(self.varying)), np.float32)
            if rows is not None:
                matrix[present] = self._scaled(dense(self.name, rows)[:, self._tables[0]], slice(None))
            return Parts(wide=[matrix])
        places = np.searchsorted(self._tables[0], rows.indices).clip(max=len(self.varying) - 1)
        kept = self._tables[0][places] == rows.indices
        values = self._scaled(cells.numbers(self.name, pa.array(rows.values[kept])), places[kept])
        lengths = np.bincount(np.flatnonzero(present)[row_of_each(rows.offsets)[kept]], minlength=len(array))
        return Parts(wide=[SparseRows(offsets_of(lengths), places[kept].astype(np.int32), values, len(self.varying))])

    def _scaled(self, values: np.ndarray, places: np.ndarray | slice) -> np.ndarray:
        least, greatest = self._tables[1][places], self._tables[2][places]
        origin = np.clip(0, least, greatest)
        scaled = (values.clip(least, greatest) - origin) / np.maximum(greatest - origin, origin - least)
        return np.nan_to_num(scaled).astype(np.float32)

    @cached_property
    def _tables(self) -> tuple[np.ndarray, ...]:
        return tuple(map(np.array, (self.varying, self.least, self.greatest)))

    def __str__(self) -> str:
        return f"{super().__str__()}, of which {len(self.varying):,} varied in training"


ENCODINGS = {kind.__name__: kind for kind in (Number, Time, Category, Vector, WideVector)}
