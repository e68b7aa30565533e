"""The steps of a stage's fit that need no Spark: choosing rows, gathering statistics, and building the network."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from distnn.data.arrow import Columns
from distnn.data.columns import DataError
from distnn.models.tabular import TabularNetwork
from distnn.nn.random import drawing_from
from distnn.tabular import text_forms
from distnn.tabular.columns import as_numbers, as_text, is_text, missing_rows
from distnn.tabular.encodings import EMPTY_SCALE, Category, CategoryOptions, Encoding, Number, Scale, Time
from distnn.tabular.model import TableEncoder
from distnn.tabular.statistics import CategorySketch, ColumnStatistics, NumberSketch
from distnn.tabular.text_forms import DATE_ORDERS, DATES, DECIMAL_MARKS, NUMBERS, count

_MAX_RAMPS, _MAX_RAMPS_IN_ALL = 64, 1024
_MAX_COPIES = 2**20  # The limit for one row keeps every count a whole number that a float64 holds exactly.
_NOT_DATES = {*text_forms.FORMS, "text"} - {*DATES, "nothing"}


@dataclass(frozen=True)
class TableRoles:
    """Says what a training table's columns are for."""

    features: Sequence[str]
    encodings: Mapping[str, Encoding]  # They are not fitted yet. A user's own network has none.
    label: str
    classifies: bool
    weight: str | None = None
    handle_invalid: str = "keep"
    zone: str = "UTC"
    origin: str | None = None  # A column of strings that name the rows in errors.
    categorical: frozenset[str] = frozenset()  # The columns that the user has listed in `categoricalCols`.

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.features, self.label, *filter(None, [self.weight, self.origin])]))

    def usable(self, columns: Columns) -> Columns:
        """Returns the rows to train on. A row with no label, no weight or the weight 0 is never among them."""
        absent = np.zeros(len(columns[self.label]), bool)
        for name in self.names:
            encoding = None if name == self.weight else self.encodings.get(name)
            if name == self.origin or (encoding and self.handle_invalid == "keep"):
                continue
            absent |= encoding.missing(columns[name]) if encoding else missing_rows(columns[name])
            if absent.any() and self.handle_invalid != "skip":
                raise DataError(
                    f"Column '{name}' holds a null, NaN or infinity. "
                    "Fill or drop such rows, or set handleInvalid='skip' to leave them out."
                )
        if self.weight:
            weights = as_numbers(self.weight, columns[self.weight])
            if (weights < 0).any():
                raise DataError(
                    f"Column '{self.weight}' holds the weight {np.nanmin(weights):g}. None may be negative."
                )
            absent |= weights == 0
        return {name: array.filter(pa.array(~absent)) for name, array in columns.items()} if absent.any() else columns

    def copies(self, columns: Columns) -> np.ndarray | None:
        """Returns how many rows each usable row counts as. That is at least one, as weights may be fractions of 1."""
        return as_numbers(self.weight, columns[self.weight]).round().clip(1, _MAX_COPIES) if self.weight else None

    def statistics(self, columns: Columns) -> ColumnStatistics:
        """Summarises the usable rows of one batch."""
        columns = self.usable(columns)
        labels, copies = columns[self.label], self.copies(columns)
        sketches = {name: encoding.sketch(columns[name], copies) for name, encoding in self.encodings.items()}
        if self.classifies:
            sketches[self.label] = CategorySketch.of(as_text(self.label, labels), is_text(labels.type), copies)
        else:
            sketches[self.label] = NumberSketch.of(as_numbers(self.label, labels), copies)
        example = {name: array.take(np.arange(min(len(labels), 1))) for name, array in columns.items()}
        total = len(labels) if copies is None else int(copies.sum())
        return ColumnStatistics(len(labels), total, sketches, self._class_weights(columns), example)

    def with_text_parsed(self, statistics: ColumnStatistics) -> TableRoles:
        """Gives other encodings to the text columns that hold numbers or times. They then need new statistics."""
        encodings = dict(self.encodings)
        for name, encoding in self.encodings.items():
            sketch = statistics.sketches[name]
            if isinstance(encoding, Category) and sketch.text and name not in self.categorical:
                encodings[name] = _encoding_of_text(name, sketch.seen, statistics.least_rows, self.zone)
        return replace(self, encodings=encodings)

    def _class_weights(self, columns: Columns) -> Counter[str]:
        """Sums each class's weights. It adds those of one exponent as integers, so that their order does not matter."""
        sums: Counter[Any] = Counter()
        if self.weight and self.classifies:
            mantissas, exponents = np.frexp(as_numbers(self.weight, columns[self.weight]))
            parts = {"label": as_text(self.label, columns[self.label]), "exponent": exponents}
            table = pa.table(parts | {"units": (mantissas * 2**24).astype(np.int64)})
            for row in table.group_by(list(parts), use_threads=False).aggregate([("units", "sum")]).to_pylist():
                sums[row["label"]] += row["units_sum"] * Fraction(2) ** (row["exponent"] - 24)
        return sums


def fit_encoder(
    roles: TableRoles, statistics: ColumnStatistics, max_categories: int, frequent: Mapping[str, Counter[str]]
) -> TableEncoder:
    """Fits each feature's encoding. `frequent` has the commonest values of the columns in `statistics.uncounted`."""
    numbers = {name: statistics.sketches[name].numbers for name in roles.features}
    number_count = max(1, sum(map(len, numbers.values())))
    ramps = max(2, min(_MAX_RAMPS, _MAX_RAMPS_IN_ALL // number_count, round((statistics.copies / 128) ** 0.75)))
    options = CategoryOptions(max_categories, frequent, remember_rare=roles.handle_invalid != "keep")
    encodings = []
    for name, encoding in roles.encodings.items():
        scales = [Scale.of(sketch, ramps) for sketch in numbers[name]]
        encodings.append(replace(encoding, scales=scales).fitted(statistics, options))
    return TableEncoder(encodings)


def build_network(
    encoder: TableEncoder, statistics: ColumnStatistics, widths: Sequence[int], dropout: float, outputs: int, seed: int
) -> TabularNetwork:
    if not (encoder.number_count or encoder.id_counts or encoder.wide_sizes):
        raise DataError(f"The features {encoder.names} are empty, or the same in every row. There is nothing to learn.")
    ramp_means = [
        scale.ramp_means(sketch)
        for encoding in encoder.encodings
        for scale, sketch in zip(encoding.scales, statistics.sketches[encoding.name].numbers)
    ]
    inputs = encoder.number_count, ramp_means, encoder.id_counts, encoder.wide_sizes
    with drawing_from(seed):
        return TabularNetwork(*inputs, widths, dropout, outputs)


def _encoding_of_text(name: str, counts: Counter[str], least_rows: int, zone: str) -> Encoding:
    """Chooses the encoding of a text column from the number of rows that have each value.

    Whole numbers may be codes, and so may numbers among words, so those are read both as numbers and as categories.
    """
    found = text_forms.tally(text_forms.clean(pa.array(list(counts), pa.string())), list(counts.values()))
    total, numbers, dates = count(found), count(found, NUMBERS), count(found, DATES)
    amounts = [form for form in ("with_unit", "worded") if form in found]
    has_fractions = any(form in found for form in NUMBERS if form not in ("whole", "real"))
    subject, otherwise = f"Column '{name}'", "or list it in categoricalCols to take it as categories."
    if 2 * dates >= total > 0:
        if strays := [found[form].example for form in found if form in _NOT_DATES]:
            raise DataError(f"{subject} looks like dates, but has {strays[0]!r:.80}. Make that null, {otherwise}")
        order = DATE_ORDERS.choose(found, None, subject, f"Convert it with to_date, {otherwise}")
        return Time(name, zone=zone, order=order)
    if 2 * numbers >= total > 0 and not (amounts and has_fractions):
        plain = "." if "point?" in found and "comma?" not in found else None
        mark = DECIMAL_MARKS.choose(found, plain, subject, f"Write bare numbers, {otherwise}")
        only_numbers = has_fractions and numbers == total
        return Number(name, mark=mark) if only_numbers else Category(name, [EMPTY_SCALE], mark=mark)
    rare_rows = sum(rows for rows in counts.values() if rows < least_rows)
    if amounts and 2 * (numbers + count(found, amounts)) >= total and 10 * rare_rows > total:
        raise DataError(
            f"{subject} looks like amounts, such as {found[amounts[0]].example!r:.80}, which are too varied to learn "
            f"from as categories. Write bare numbers, {otherwise}"
        )
    return Category(name)
