"""One pass over a table's rows, and the encoder that follows from it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from distnn.data.columns import DataError
from distnn.data.table import cells
from distnn.data.table.cells import Columns, Kind
from distnn.data.table.encoder import TableEncoder
from distnn.data.table.encodings import Category, Encoding, Number, Time, Vector, WideVector
from distnn.data.table.scale import Scale
from distnn.data.table.sketches import CategorySketch, NumberSketch, VectorSketch

_MAX_RAMPS, _MAX_RAMPS_IN_ALL = 64, 1024
_NUMBER = re.compile(r"\s*[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?\s*")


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

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.features, self.label, *filter(None, [self.weight, self.origin])]))

    def usable(self, columns: Columns) -> Columns:
        """The rows to train on. One with no label or no weight is never among them."""
        encoded = [name for name, kind in self.features.items() if kind and name != self.weight]
        absent = np.zeros(len(columns[self.label]), bool)
        for name in self.names:
            if name == self.origin or (self.handle_invalid == "keep" and name in encoded):
                continue
            absent |= cells.missing(columns[name])
            if absent.any() and self.handle_invalid != "skip":
                raise DataError(
                    f"Column '{name}' holds a null, NaN or infinity. "
                    "Fill or drop such rows, or set handleInvalid='skip' to leave them out."
                )
        return {name: array.filter(pa.array(~absent)) for name, array in columns.items()} if absent.any() else columns


@dataclass(frozen=True)
class Survey:
    """A sketch of the label and of each feature that is to be encoded. `example` is any one row."""

    rows: int
    sketches: dict[str, Any]
    example: Columns

    @classmethod
    def of(cls, columns: Columns, roles: TableRoles) -> Survey:
        columns = roles.usable(columns)
        kinds = {**roles.features, roles.label: roles.label_kind}
        sketches = {name: _sketch(name, kind, columns[name], roles) for name, kind in kinds.items() if kind}
        rows = len(columns[roles.label])
        return cls(rows, sketches, {name: array.take(np.arange(min(rows, 1))) for name, array in columns.items()})

    def merge(self, other: Survey) -> Survey:
        sketches = {name: sketch.merge(other.sketches[name]) for name, sketch in self.sketches.items()}
        return Survey(self.rows + other.rows, sketches, self.example if self.rows else other.example)

    def uncounted(self, roles: TableRoles) -> list[str]:
        """The categories with too many values for a sketch."""
        categories = (name for name, kind in roles.features.items() if kind == "category")
        return [name for name in categories if self.sketches[name].counts is None]

    def numbers_as_text(self, roles: TableRoles) -> list[str]:
        """The string columns that were most likely meant to be numbers, as when a CSV is read with no schema."""
        texts = {name: self.sketches[name] for name, kind in roles.features.items() if kind == "category"}
        seen = {
            name: sketch.counts or self.example[name].drop_null().to_pylist()
            for name, sketch in texts.items()
            if sketch.text
        }
        return [name for name, values in seen.items() if values and all(map(_NUMBER.fullmatch, values))]

    @property
    def least_rows(self) -> int:
        """How many rows a category needs for an embedding of its own. With fewer, it would only memorise them."""
        return 2 if self.rows < 1000 else 5

    def encoder(
        self, roles: TableRoles, max_categories: int, frequent: Mapping[str, Counter[str]]
    ) -> tuple[TableEncoder, list[np.ndarray]]:
        """The encoder, and each number's `ramp_means`. `frequent` has the commonest values of the `uncounted`."""
        numbers = {name: _number_sketches(self.sketches[name]) for name in roles.features}
        count = max(1, sum(map(len, numbers.values())))
        ramps = max(2, min(_MAX_RAMPS, _MAX_RAMPS_IN_ALL // count, round((self.rows / 128) ** 0.75)))
        encodings: list[Encoding] = []
        means: list[np.ndarray] = []
        for name, kind in roles.features.items():
            sketch = self.sketches[name]
            scales = [Scale.of(each, ramps, sketch.nulls if kind == "vector" else 0) for each in numbers[name]]
            means += map(Scale.ramp_means, scales, numbers[name])
            if kind == "category":
                encodings.append(
                    Category.of(name, sketch, frequent.get(name, Counter()), max_categories, self.least_rows)
                )
            elif kind == "vector":
                encodings.append(Vector(name, scales, sketch.size) if sketch.ranges is None else _wide(sketch))
            else:
                encodings.append(Time(name, scales, roles.zone) if kind == "time" else Number(name, scales))
        return TableEncoder(encodings), means


def _sketch(name: str, kind: Kind, array: pa.Array, roles: TableRoles) -> Any:
    if kind == "category":
        read = cells.texts if name == roles.label else cells.categories
        return CategorySketch.of(read(name, array), cells.is_text(array.type))
    if kind == "vector":
        return VectorSketch.of(name, array)
    return NumberSketch.of(cells.seconds(name, array, roles.zone) if kind == "time" else cells.numbers(name, array))


def _number_sketches(sketch: Any) -> tuple[NumberSketch, ...]:
    return (sketch,) if isinstance(sketch, NumberSketch) else getattr(sketch, "elements", ())


def _wide(sketch: Any) -> WideVector:
    varying = np.flatnonzero(sketch.ranges[0] < sketch.ranges[1])
    return WideVector(sketch.name, [], sketch.size, varying.tolist(), *sketch.ranges[:, varying].tolist())
