"""The steps of a stage's fit that need no Spark: choosing rows, gathering statistics, and building the network."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from distnn.data.arrow import Columns, count_rows
from distnn.data.columns import DataError
from distnn.data.repeats import copies_of
from distnn.models.ensemble import TableInputs, TabularEnsemble
from distnn.nn.random import drawing_from
from distnn.tabular import defaults
from distnn.tabular.bags import Text
from distnn.tabular.choice import Chooser
from distnn.tabular.columns import as_numbers, as_text, is_text, listed, missing_rows
from distnn.tabular.encodings import CategoryOptions, Encoding, Scale
from distnn.tabular.model import TableEncoder
from distnn.tabular.statistics import CategorySketch, ColumnStatistics, NumberSketch
from distnn.tabular.targets import Classes, Target, heads

logger = logging.getLogger("distnn")

_MAX_RAMPS, _MAX_RAMPS_IN_ALL, _RAMP_ROWS = 128, 1024, 32


@dataclass(frozen=True)
class TableRoles:
    """Says what a training table's columns are for."""

    features: Sequence[str]
    encodings: Mapping[str, Encoding]  # They are not fitted yet. A user's own network has none.
    labels: Sequence[str]
    classifies: bool
    weight: str | None = None
    handle_invalid: str = "keep"
    zone: str = "UTC"
    origin: str | None = None  # A column of strings that name the rows in errors.
    categorical: frozenset[str] = frozenset()  # The columns that the user has listed in `categoricalCols`.
    text: frozenset[str] = frozenset()  # Those in `textCols`.
    settled: frozenset[str] = field(default=frozenset(), compare=False)  # The encodings whose values have been seen.

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.features, *self.labels, *filter(None, [self.weight, self.origin])]))

    def usable(self, columns: Columns) -> Columns:
        """Returns the rows to train on. A row with no label, no weight or the weight 0 is never among them."""
        absent = np.zeros(count_rows(columns), bool)
        plain = [name for name in self.names if name != self.origin]
        if self.encodings:
            plain = [*self.labels, *filter(None, [self.weight])]
        checked = [each for each in self.encodings.values() if each.is_required and self.handle_invalid != "keep"]
        found = [(each.name, each.missing(each.read(columns))) for each in checked]
        for name, missing in [*found, *((name, missing_rows(columns[name])) for name in plain)]:
            absent |= missing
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
        return copies_of(as_numbers(self.weight, columns[self.weight])).astype(np.float64) if self.weight else None

    def statistics(self, columns: Columns) -> ColumnStatistics:
        """Summarises the usable rows of one batch."""
        columns = self.usable(columns)
        rows, copies = count_rows(columns), self.copies(columns)
        sketches = {name: each.sketch(each.read(columns), copies) for name, each in self.encodings.items()}
        for name in self.labels:
            if self.classifies:
                sketches[name] = CategorySketch.of(as_text(name, columns[name]), is_text(columns[name].type), copies)
            else:
                sketches[name] = NumberSketch.of(as_numbers(name, columns[name]), copies)
        first = pa.array(np.arange(min(rows, 1)))
        example = {name: array.take(first) for name, array in columns.items()}
        total = rows if copies is None else int(copies.sum())
        class_weights = {name: self._class_weights(name, columns) for name in self.labels}
        return ColumnStatistics(rows, total, sketches, class_weights, example)

    def category_options(self, most: int, frequent: Mapping[str, Counter[str]]) -> CategoryOptions:
        return CategoryOptions(most, frequent, remember_rare=self.handle_invalid != "keep")

    def with_types(self, kinds: Mapping[str, pa.DataType]) -> TableRoles:
        """Chooses the encodings of the features, which have these types."""
        return self._with(each for name in self.features for each in self._chooser.by_type(name, kinds[name]))

    def with_values(self, statistics: ColumnStatistics) -> TableRoles:
        """Chooses better encodings where the values call for them. If any changes, they need new statistics.

        Strings may hold numbers, times or free text, arrays may vary in length, and maps may have common keys.
        """
        if not self.encodings:
            return self
        found = [
            [each] if name in self.settled else self._chooser.by_values(each, statistics)
            for name, each in self.encodings.items()
        ]
        return replace(self._with(each for own in found for each in own), settled=frozenset(self.encodings))

    @property
    def _chooser(self) -> Chooser:
        return Chooser(self.zone, self.categorical, self.text)

    def _with(self, chosen: Iterable[Encoding]) -> TableRoles:
        """Gives each encoding a name of its own. A struct's field that is the label or the weight is left out."""
        encodings: dict[str, Encoding] = {}
        taken = set(self.names)
        for each in chosen:
            if each.source and each.name in (*self.labels, self.weight):
                continue
            while each.name in encodings or (each.name in taken and each.name != each.column):
                each = replace(each, name=f"{each.name}'")
            encodings[each.name] = each
        if unread := set(self.features) - {each.column for each in encodings.values()}:
            raise DataError(f"Column '{min(unread)}' has no field to learn from. Leave it out of featuresCol.")
        return replace(self, encodings=encodings)

    def _class_weights(self, label: str, columns: Columns) -> Counter[str]:
        """Sums each class's weights. It adds those of one exponent as integers, so that their order does not matter."""
        sums: Counter[Any] = Counter()
        if self.weight and self.classifies:
            mantissas, exponents = np.frexp(as_numbers(self.weight, columns[self.weight]))
            parts = {"label": as_text(label, columns[label]), "exponent": exponents}
            table = pa.table(parts | {"units": (mantissas * 2**24).astype(np.int64)})
            for row in table.group_by(list(parts), use_threads=False).aggregate([("units", "sum")]).to_pylist():
                sums[row["label"]] += row["units_sum"] * Fraction(2) ** (row["exponent"] - 24)
        return sums


def fit_encoder(roles: TableRoles, statistics: ColumnStatistics, options: CategoryOptions) -> TableEncoder:
    """Fits each feature's encoding."""
    numbers = {name: statistics.sketches[name].numbers for name in roles.encodings}
    number_count = max(1, sum(map(len, numbers.values())))
    ramps = max(2, min(_MAX_RAMPS, _MAX_RAMPS_IN_ALL // number_count, _affordable_ramps(roles, statistics)))
    encodings = []
    for name, encoding in roles.encodings.items():
        scales = [Scale.of(sketch, ramps) for sketch in numbers[name]]
        encodings.append(replace(encoding, scales=scales).fitted(statistics, options))
    if found := [each.name for each in encodings if isinstance(each, Text) and each.name not in roles.text]:
        logger.info("Reading as free text: %s. For whole categories, use categoricalCols.", listed(found))
    _warn_of_useless(encodings, statistics)
    return TableEncoder(encodings)


def _affordable_ramps(roles: TableRoles, statistics: ColumnStatistics) -> int:
    """Returns how many ramps the labels can shape. Where nearly all rows are of one class, the others count."""
    rows = statistics.copies
    if roles.classifies:
        rows = min(rows, 4 * max(rows - statistics.sketches[name].rows.max() for name in roles.labels))
    return round((rows / _RAMP_ROWS) ** 0.75)


def _warn_of_useless(encodings: Sequence[Encoding], statistics: ColumnStatistics) -> None:
    faults: dict[str, list[str | None]] = {}
    for each in encodings:
        faults.setdefault(each.field_name, []).append(each.fault(statistics))
    columns: dict[str | None, list[str]] = {}
    for name, own in faults.items():
        if all(own):
            columns.setdefault(own[0], []).append(name)
    for fault, names in columns.items():
        logger.warning("The network learns nothing from %s, where %s.", listed(names), fault)


def table_inputs(encoder: TableEncoder, statistics: ColumnStatistics) -> TableInputs:
    if not (encoder.number_count or encoder.id_counts or encoder.wide_sizes or encoder.bag_sizes):
        raise DataError(f"The features {encoder.names} are empty, or the same in every row. There is nothing to learn.")
    ramp_means = [
        scale.ramp_means(sketch)
        for encoding in encoder.encodings
        for scale, sketch in zip(encoding.scales, statistics.sketches[encoding.name].numbers)
    ]
    return TableInputs(encoder.number_count, ramp_means, encoder.id_counts, encoder.wide_sizes, encoder.bag_sizes)


def build_network(
    encoder: TableEncoder, statistics: ColumnStatistics, target: Target, settings: defaults.Settings
) -> TabularEnsemble:
    inputs = table_inputs(encoder, statistics)
    classes = [each for each, _, _ in heads(target) if isinstance(each, Classes)]
    shape = defaults.shape(settings, statistics.rows, bool(classes))
    with drawing_from(settings.seed):
        network = TabularEnsemble(inputs, *shape, target.outputs, bool(classes))
    if len(classes) > 1:
        network.class_counts = tuple(each.outputs for each in classes)
    if classes and network.head.bias is not None:
        # Starting from the classes' shares spares the hidden layers from learning a rare class's rate.
        network.head.bias.data = np.log(
            np.concatenate([each.shares(settings.class_weight, statistics) for each in classes])
        )
    return network
