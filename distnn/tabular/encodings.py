"""One encoding for each kind of column. Its fields are JSON values, and are part of the saved stage's format.

How one number is shown to a network.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh32_intdigest

from distnn.data.columns import DataError
from distnn.data.values import Values, offsets_of, row_of_each
from distnn.kernels.sparse import SparseRows
from distnn.tabular import columns as cells
from distnn.tabular import text_forms
from distnn.tabular.sketches import NumberSketch, dense

_MAX_DEVIATIONS = 5


@dataclass(frozen=True)
class Scale:
    """A number becomes a standard score, for trends, and a position among `knots`, for steps and bends.

    The knots are quantiles of the distinct values, so that one very common value does not take them all. A missing
    number becomes the `median`, and sets a flag if training saw any such.
    """

    knots: list[float]
    median: float
    mean: float
    deviation: float
    flagged: bool

    @classmethod
    def of(cls, sketch: NumberSketch, ramps: int, nulls: int = 0) -> Scale:
        if not len(sketch.values):
            return cls([0.0], 0.0, 0.0, 0.0, False)
        distinct = np.union1d(sketch.values, [sketch.least, sketch.greatest])
        knots = np.unique(np.quantile(distinct, np.linspace(0, 1, ramps + 1), method="nearest"))
        values, counts = sketch.histogram.rows()
        median = values[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
        return cls(knots.tolist(), float(median), *moments(sketch), sketch.missing + nulls > 0)

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        """From 0 at the first knot, by one for each."""
        return np.interp(self._filled(numbers), self.knots, np.arange(len(self.knots)))

    def plain(self, numbers: np.ndarray) -> list[np.ndarray]:
        scores = (self._filled(numbers) - self.mean) / (self.deviation or math.inf)
        return [scores.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS), *([np.isnan(numbers)] if self.flagged else [])]

    def ramp_means(self, sketch: NumberSketch) -> np.ndarray:
        """How far up each ramp between two knots the average row is."""
        values, counts = sketch.histogram.rows()
        heights = (self.positions(values) - np.arange(len(self.knots) - 1)[:, None]).clip(0, 1)
        return (heights * counts).sum(axis=1) / max(1, counts.sum())

    def _filled(self, numbers: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(numbers), self.median, numbers)


def moments(sketch: NumberSketch) -> tuple[float, float]:
    """The mean and the standard deviation of the rows."""
    if sketch.least == sketch.greatest:
        return float(sketch.least), 0.0
    values, counts = sketch.histogram.rows()
    mean = np.average(values, weights=counts)
    return float(mean), math.sqrt(np.average((values - mean) ** 2, weights=counts))


_DAY_S = 86_400
_MOST_SECONDS = 1e15
_CALENDAR_IDS = [1 + 12, 1 + 7, 1 + 24]
_UNSEEN, _NULL = -1, 1


def _from_digits(numbers: np.ndarray) -> np.ndarray:
    whole = np.nan_to_num(numbers).clip(0, 1e8).astype(np.int64)
    months = ((whole // 10_000 - 1970) * 12 + whole // 100 % 100 - 1).astype("datetime64[M]")
    return months.astype("datetime64[s]").astype(np.int64) + (numbers % 100 - 1) * _DAY_S


# The ways in which a time is kept as a number, each with its conversion to seconds since 1970.
TIME_UNITS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "a spreadsheet's serial numbers": lambda days: np.round((days - 25_569) * _DAY_S, 3),
    "the digits YYYYMMDD": _from_digits,
    "Unix seconds": lambda seconds: seconds,
    "Unix milliseconds": lambda milliseconds: milliseconds / 1000,
}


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
    """`mark` is the decimal mark, if training saw text. With a `unit`, one of `TIME_UNITS`, it is a time as well."""

    mark: str | None = None
    unit: str | None = None

    @property
    def id_counts(self) -> list[int]:
        return _CALENDAR_IDS if self.unit else []

    def parts(self, array: pa.Array) -> Parts:
        numbers = cells.numbers(self.name, array, self.mark)
        return Parts([numbers], _calendar(TIME_UNITS[self.unit](numbers)) if self.unit else [])

    def invalid(self, array: pa.Array) -> np.ndarray:
        return np.isnan(cells.numbers(self.name, array, self.mark))

    def __str__(self) -> str:
        also = f", and a time in {self.unit}, with its month, weekday and hour" if self.unit else ""
        return f"a number, from {self.scales[0].knots[0]:g} to {self.scales[0].knots[-1]:g} in training{also}"


@dataclass(frozen=True)
class Time(Encoding):
    """A number, and the month, weekday and hour as categories.

    `zoned` says that training saw instants, and not dates or clock readings. If it saw text, `order` is that of its
    days and months.
    """

    zone: str
    zoned: bool = True
    order: str | None = None

    @property
    def id_counts(self) -> list[int]:
        return _CALENDAR_IDS

    def parts(self, array: pa.Array) -> Parts:
        seconds = cells.seconds(self.name, array, self.zone, self.order)
        return Parts([seconds], _calendar(seconds))

    def invalid(self, array: pa.Array) -> np.ndarray:
        return np.isnan(cells.seconds(self.name, array, self.zone, self.order))

    def __str__(self) -> str:
        return f"a time, with its month, weekday and hour in {self.zone}"


def _calendar(seconds: np.ndarray) -> list[np.ndarray]:
    whole = np.floor(np.nan_to_num(seconds).clip(-_MOST_SECONDS, _MOST_SECONDS)).astype(np.int64)
    months = whole.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
    calendar = months % 12, whole // _DAY_S % 7, whole % _DAY_S // 3600
    return [np.where(np.isnan(seconds), 0, 1 + part) for part in calendar]


@dataclass(frozen=True)
class Category(Encoding):
    """Each of `values` has an id. Id 0 is for all others, and 1 for null. A value in a new spelling gets the old id.

    The values that training saw too rarely are not kept. `rare` has their digests if `handleInvalid` needs them, and
    is None if there were too many for any value to be called unseen. With `scales`, a value is also read as a number.
    """

    values: list[str]
    rare: list[int] | None
    text: bool
    mark: str | None = None

    @classmethod
    def of(cls, name: str, counts: Counter[str], most: int, least_rows: int, **fields: Any) -> Category:
        """`counts` has at least the `most` commonest values."""
        commonest = sorted(counts, key=lambda value: (-counts[value], value))[:most]
        return cls(name, values=[value for value in commonest if counts[value] >= least_rows], rare=None, **fields)

    def with_rare(self, values: Iterable[str]) -> Category:
        """A copy to which these values are not unseen."""
        return replace(self, rare=digests(value for value in values if self._id(value) == _UNSEEN))

    @property
    def id_counts(self) -> list[int]:
        return [2 + len(self.values)]

    def parts(self, array: pa.Array) -> Parts:
        numbers = [cells.numbers_among_words(self.name, array, self.mark) for _ in self.scales]
        return Parts(numbers, [self.ids(array).clip(0)])

    def invalid(self, array: pa.Array) -> np.ndarray:
        ids = self.ids(array)
        return (ids == _NULL) | ((ids == _UNSEEN) & (self.rare is not None and not self.scales))

    def ids(self, array: pa.Array) -> np.ndarray:
        if self.text and not (cells.is_text(array.type) or cells.is_blank(array)):
            raise cells.wrong_type(self.name, array, "text")  # The code "007" cannot be told from 7.
        if pa.types.is_floating(array.type):
            self._check_not_rounded(array)
        encoded = cells.categories(self.name, array).dictionary_encode()
        ids = np.array([*map(self._id, encoded.dictionary.to_pylist()), _NULL])
        return ids[encoded.indices.fill_null(-1).to_numpy()]

    def _id(self, value: str) -> int:
        exact, folded, rare = self._tables
        if value in exact:
            return exact[value]
        if rare and _digest(value) in rare:
            return 0
        unseen = _NULL if value.strip() in text_forms.MISSING else _UNSEEN
        return exact.get(value.strip()) or folded.get(text_forms.fold(value), unseen)

    @cached_property
    def _tables(self) -> tuple[dict[str, int], dict[str, int], set[int]]:
        exact = {value: 2 + place for place, value in enumerate(self.values)}
        return exact, {text_forms.fold(value): exact[value] for value in reversed(self.values)}, set(self.rare or ())

    def _check_not_rounded(self, array: pa.Array) -> None:
        """pandas turns whole numbers into floats beside a null, and a float cannot hold a long id."""
        floats = array.to_numpy(zero_copy_only=False)
        long = floats[np.isfinite(floats) & (np.abs(floats) >= 2.0 ** (np.finfo(floats.dtype).nmant + 1))]
        ids = (int(value) for value in self.values if value.removeprefix("-").isdecimal())
        if len(long) and any(int(floats.dtype.type(each)) != each for each in ids):
            raise DataError(
                f"Column '{self.name}' holds floats such as {long[0]:.0f}, which have rounded the ids that training "
                "saw. pandas does that beside a null. Read the column as strings, or with the dtype 'Int64'."
            )

    def __str__(self) -> str:
        also = "a number, and " if self.scales else ""
        return f"{also}a category, with an embedding for each of {len(self.values):,} values and one for all others"


def digests(values: Iterable[str]) -> list[int]:
    return sorted(map(_digest, values))


def _digest(value: str) -> int:
    return xxh32_intdigest(value.encode())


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
