"""One pass over a table's rows, and the encoder that follows from it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from distnn.data.columns import DataError
from distnn.tabular import columns as cells
from distnn.tabular import text_forms
from distnn.tabular.columns import Columns, Kind
from distnn.tabular.encoder import TableEncoder
from distnn.tabular.encodings import TIME_UNITS, Category, Encoding, Number, Scale, Time, Vector, WideVector
from distnn.tabular.sketches import MAX_COUNTED, CategorySketch, NumberSketch, VectorSketch

_MAX_RAMPS, _MAX_RAMPS_IN_ALL = 64, 1024
_MAX_COPIES = 2**20  # Of one row. It keeps every count a whole number that a float64 holds exactly.
_NOT_DATES = {*text_forms.FORMS, "text"} - {*text_forms.DATES, "nothing"}
_YEAR_S = 365.25 * 86_400
_TIME_NAME = re.compile(r"date|datum|fecha|day|time|stamp|(\b|_)(at|on|ts|dt|dob|when|since)$|ed$", re.IGNORECASE)


@dataclass(frozen=True)
class TableRoles:
    """What a training table's columns are for. A feature of kind None goes to a user's network as it is."""

    features: Mapping[str, Kind | None]
    label: str
    label_kind: Kind
    weight: str | None = None
    handle_invalid: str = "keep"
    zone: str = "UTC"
    origin: str | None = None  # Strings that name the rows in errors.
    codes: frozenset[str] = frozenset()  # The columns that the user has called categories.
    styles: Mapping[str, str | None] = field(default_factory=dict)  # Of the text that holds numbers or times.

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.features, self.label, *filter(None, [self.weight, self.origin])]))

    def usable(self, columns: Columns) -> Columns:
        """The rows to train on. One with no label, no weight or the weight 0 is never among them."""
        encoded = [name for name, kind in self.features.items() if kind and name != self.weight]
        absent = np.zeros(len(columns[self.label]), bool)
        for name in self.names:
            if name == self.origin or (self.handle_invalid == "keep" and name in encoded):
                continue
            is_parsed = name in self.styles and self.features[name] != "code"
            absent |= np.isnan(self.numbers(name, columns[name])) if is_parsed else cells.missing(columns[name])
            if absent.any() and self.handle_invalid != "skip":
                raise DataError(
                    f"Column '{name}' holds a null, NaN or infinity. "
                    "Fill or drop such rows, or set handleInvalid='skip' to leave them out."
                )
        if self.weight:
            weights = cells.numbers(self.weight, columns[self.weight])
            if (weights < 0).any():
                raise DataError(
                    f"Column '{self.weight}' holds the weight {np.nanmin(weights):g}. None may be negative."
                )
            absent |= weights == 0
        return {name: array.filter(pa.array(~absent)) for name, array in columns.items()} if absent.any() else columns

    def copies(self, columns: Columns) -> np.ndarray | None:
        """How many rows each usable row counts as. A light row still counts as one, as weights may be shares."""
        return cells.numbers(self.weight, columns[self.weight]).round().clip(1, _MAX_COPIES) if self.weight else None

    def numbers(self, name: str, array: pa.Array) -> np.ndarray:
        kind, style = self.features.get(name), self.styles.get(name)
        if kind == "time":
            return cells.seconds(name, array, self.zone, style)
        return (cells.numbers_among_words if kind == "code" else cells.numbers)(name, array, style)


@dataclass(frozen=True)
class Survey:
    """A sketch of the label and of each feature that is to be encoded. `example` is any one row.

    A row counts once in `rows`, and by its weight in `copies` and in the sketches.
    """

    rows: int
    copies: int
    sketches: dict[str, Any]
    code_numbers: dict[str, NumberSketch]  # A feature of the kind "code" is sketched as a number too.
    class_weights: Counter[str]  # The exact sum of each class's weights, as fractions.
    example: Columns

    @classmethod
    def of(cls, columns: Columns, roles: TableRoles) -> Survey:
        columns = roles.usable(columns)
        rows, copies = len(columns[roles.label]), roles.copies(columns)
        kinds = {**roles.features, roles.label: roles.label_kind}
        sketches = {name: _sketch(name, kind, columns[name], copies, roles) for name, kind in kinds.items() if kind}
        codes = (name for name, kind in kinds.items() if kind == "code")
        return cls(
            rows,
            rows if copies is None else int(copies.sum()),
            sketches,
            {name: NumberSketch.of(roles.numbers(name, columns[name]), copies) for name in codes},
            _class_weights(columns, roles),
            {name: array.take(np.arange(min(rows, 1))) for name, array in columns.items()},
        )

    def merge(self, other: Survey) -> Survey:
        return Survey(
            self.rows + other.rows,
            self.copies + other.copies,
            {name: sketch.merge(other.sketches[name]) for name, sketch in self.sketches.items()},
            {name: sketch.merge(other.code_numbers[name]) for name, sketch in self.code_numbers.items()},
            self.class_weights + other.class_weights if len(self.class_weights) <= MAX_COUNTED else Counter(),
            self.example if self.rows else other.example,
        )

    def uncounted(self, roles: TableRoles) -> list[str]:
        """The categories with too many values for a sketch."""
        categories = (name for name, kind in roles.features.items() if kind in ("category", "code"))
        return [name for name in categories if self.sketches[name].counts is None]

    def with_text_read(self, roles: TableRoles) -> TableRoles:
        """The roles, with other kinds for the strings that hold numbers or times. Those need another survey."""
        features, styles = dict(roles.features), {}
        for name, kind in roles.features.items():
            is_text = kind == "category" and self.sketches[name].text and name not in roles.codes
            if is_text and (found := _kind_of_text(name, self.sketches[name].seen, self.least_rows)):
                features[name], styles[name] = found
        return replace(roles, features=features, styles=styles)

    @property
    def least_rows(self) -> int:
        """How many rows a category needs for an embedding of its own. With fewer, it would only memorise them."""
        return 2 if self.copies < 1000 else 5

    def encoder(
        self, roles: TableRoles, max_categories: int, frequent: Mapping[str, Counter[str]]
    ) -> tuple[TableEncoder, list[np.ndarray]]:
        """The encoder, and each number's `ramp_means`. `frequent` has the commonest values of the `uncounted`."""
        numbers = {name: _number_sketches(self.code_numbers.get(name, self.sketches[name])) for name in roles.features}
        count = max(1, sum(map(len, numbers.values())))
        ramps = max(2, min(_MAX_RAMPS, _MAX_RAMPS_IN_ALL // count, round((self.copies / 128) ** 0.75)))
        encodings: list[Encoding] = []
        means: list[np.ndarray] = []
        for name, kind in roles.features.items():
            sketch, style = self.sketches[name], roles.styles.get(name)
            scales = [Scale.of(each, ramps, sketch.nulls if kind == "vector" else 0) for each in numbers[name]]
            means += map(Scale.ramp_means, scales, numbers[name])
            if kind in ("category", "code"):
                encodings.append(self._category(name, scales, roles, max_categories, frequent))
            elif kind == "vector":
                encodings.append(Vector(name, scales, sketch.size) if sketch.ranges is None else _wide(sketch))
            elif kind == "time":
                zoned = getattr(self.example[name].type, "tz", None) is not None
                encodings.append(Time(name, scales, roles.zone, zoned, style))
            else:
                encodings.append(Number(name, scales, style, time_unit(name, sketch.least, sketch.greatest)))
        return TableEncoder(encodings), means

    def _category(
        self, name: str, scales: list[Scale], roles: TableRoles, most: int, frequent: Mapping[str, Counter[str]]
    ) -> Category:
        sketch = self.sketches[name]
        counts = frequent.get(name, Counter()) if sketch.counts is None else sketch.counts
        text = sketch.text and (not scales or any(re.match(r"0\d", value) for value in counts))
        fields = {"scales": scales, "text": text, "mark": roles.styles.get(name)}
        category = Category.of(name, counts, most, self.least_rows, **fields)
        if sketch.counts is None or len(counts) > most:
            return category
        return category.with_rare(() if roles.handle_invalid == "keep" else counts)


def time_unit(name: str, least: float, greatest: float) -> str | None:
    """Which of `TIME_UNITS` a column of numbers seems to be in. A wrong guess only adds useless inputs."""
    first, last = (1930, 2100) if _TIME_NAME.search(name) else (2000, 2040)
    for unit, to_seconds in TIME_UNITS.items() if least < greatest else ():
        years = 1970 + to_seconds(np.array([least, greatest])) / _YEAR_S
        if first <= years[0] and years[1] <= last and (years[0] >= 1980 or not unit.startswith("Unix")):
            return unit
    return None


def _kind_of_text(name: str, counts: Counter[str], least_rows: int) -> tuple[Kind, str | None] | None:
    """The kind and the style of strings that are mostly numbers or times, from each value's count of rows.

    Whole numbers may be codes, and so may numbers among words, so those are read both as numbers and as categories.
    """
    found = text_forms.tally(text_forms.clean(pa.array(list(counts), pa.string())), list(counts.values()))
    total, numbers, dates = (
        text_forms.count(found),
        text_forms.count(found, text_forms.NUMBERS),
        text_forms.count(found, text_forms.DATES),
    )
    amounts = [form for form in ("dressed", "worded") if form in found]
    has_fractions = any(form in found for form in text_forms.NUMBERS if form not in ("whole", "real"))
    subject, as_categories = f"Column '{name}'", "or list it in categoricalCols to take it as categories."
    if 2 * dates >= total > 0:
        if strays := [found[form].example for form in found if form in _NOT_DATES]:
            raise DataError(f"{subject} looks like dates, but has {strays[0]!r:.80}. Make that null, {as_categories}")
        return "time", text_forms.DATE_ORDERS.choose(found, None, subject, f"Convert it with to_date, {as_categories}")
    if 2 * numbers >= total > 0 and not (amounts and has_fractions):
        plain = "." if "point?" in found and "comma?" not in found else None
        mark = text_forms.DECIMAL_MARKS.choose(found, plain, subject, f"Write bare numbers, {as_categories}")
        return "number" if has_fractions and numbers == total else "code", mark
    rare_rows = sum(rows for rows in counts.values() if rows < least_rows)
    if amounts and 2 * (numbers + text_forms.count(found, amounts)) >= total and 10 * rare_rows > total:
        raise DataError(
            f"{subject} looks like amounts, such as {found[amounts[0]].example!r:.80}, which are too varied to learn "
            f"from as categories. Write bare numbers, {as_categories}"
        )
    return None


def _sketch(name: str, kind: Kind, array: pa.Array, copies: np.ndarray | None, roles: TableRoles) -> Any:
    if kind in ("category", "code"):
        read = cells.texts if name == roles.label else cells.categories
        return CategorySketch.of(read(name, array), cells.is_text(array.type), copies)
    if kind == "vector":
        return VectorSketch.of(name, array, copies)
    return NumberSketch.of(roles.numbers(name, array), copies)


def _class_weights(columns: Columns, roles: TableRoles) -> Counter[str]:
    """Sums of floats depend on their order. So the weights of one exponent are added as whole numbers."""
    sums: Counter[Any] = Counter()
    if roles.weight and roles.label_kind == "category":
        mantissas, exponents = np.frexp(cells.numbers(roles.weight, columns[roles.weight]))
        parts = {"label": cells.texts(roles.label, columns[roles.label]), "exponent": exponents}
        table = pa.table(parts | {"units": (mantissas * 2**24).astype(np.int64)})
        for row in table.group_by(list(parts), use_threads=False).aggregate([("units", "sum")]).to_pylist():
            sums[row["label"]] += row["units_sum"] * Fraction(2) ** (row["exponent"] - 24)
    return sums


def _number_sketches(sketch: Any) -> tuple[NumberSketch, ...]:
    return (sketch,) if isinstance(sketch, NumberSketch) else getattr(sketch, "elements", ())


def _wide(sketch: Any) -> WideVector:
    varying = np.flatnonzero(sketch.ranges[0] < sketch.ranges[1])
    return WideVector(sketch.name, [], sketch.size, varying.tolist(), *sketch.ranges[:, varying].tolist())
