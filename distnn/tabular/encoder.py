"""The two ways from a table's columns to a network's inputs: encoded, or as they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from distnn.data.arrow import Feature
from distnn.data.batch import Transform
from distnn.data.columns import Stored, store
from distnn.data.predict import as_input, predict_columns, predict_encoded
from distnn.data.values import Values
from distnn.nn.module import Module
from distnn.tabular import columns as cells
from distnn.tabular.columns import Columns
from distnn.tabular.encodings import Encoding, WideVector

_BATCH_ROWS = 512  # A built network's rows are small, so it predicts on many at a time.


@dataclass(frozen=True)
class TableEncoder:
    """Gives a `TabularNetwork` its inputs: the numbers, the ids and each wide vector, as far as there are any."""

    encodings: list[Encoding]
    shapes: ClassVar[Sequence[tuple[int, ...] | None]] = ()
    transforms: ClassVar[Sequence[Transform]] = ()

    @property
    def names(self) -> list[str]:
        return [encoding.name for encoding in self.encodings]

    @property
    def number_count(self) -> int:
        return sum(2 + scale.flagged for encoding in self.encodings for scale in encoding.scales)

    @property
    def id_counts(self) -> list[int]:
        return [count for encoding in self.encodings for count in encoding.id_counts]

    @property
    def wide_sizes(self) -> list[int]:
        return [len(each.varying) for each in self.encodings if isinstance(each, WideVector) and each.varying]

    def encode(self, columns: Columns) -> list[Values]:
        """The numbers are the positions, then the standard scores and flags. The ids are rows of one shared table."""
        parts = [encoding.parts(columns[encoding.name]) for encoding in self.encodings]
        scaled = [pair for encoding, own in zip(self.encodings, parts) for pair in zip(encoding.scales, own.numbers)]
        numbers = [scale.positions(values) for scale, values in scaled]
        numbers += [plain for scale, values in scaled for plain in scale.plain(values)]
        starts = accumulate(self.id_counts, initial=0)
        ids = [next(starts) + each for own in parts for each in own.ids]
        stacked = [np.stack(group, 1, dtype=kind) for group, kind in ((numbers, np.float32), (ids, np.int64)) if group]
        return [*stacked, *(rows for own in parts for rows in own.wide)]

    def inputs(self, columns: Columns) -> tuple[Any, ...]:
        return tuple(map(as_input, self.read(columns)))

    def read(self, columns: Columns) -> list[Stored]:
        return [store("An encoded column", values) for values in self.encode(columns)]

    def predict(self, network: Module, columns: Columns) -> np.ndarray:
        return predict_encoded(network, columns, self.inputs, _BATCH_ROWS)

    def invalid(self, columns: Columns) -> Iterator[tuple[str, np.ndarray]]:
        return ((encoding.name, encoding.invalid(columns[encoding.name])) for encoding in self.encodings)

    def describe(self) -> dict[str, str]:
        return {encoding.name: str(encoding) for encoding in self.encodings}


@dataclass(frozen=True)
class PlainColumns:
    """Gives a user's own network each column as one input, after `transforms`."""

    features: tuple[Feature, ...]
    transforms: Sequence[Transform]
    encodings: ClassVar[Sequence[Encoding]] = ()

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def shapes(self) -> list[tuple[int, ...] | None]:
        return [feature.shape for feature in self.features]

    def with_origin(self, origin: str | None) -> PlainColumns:
        """Returns a copy that names a bad image by its file, which is in the column `origin`."""
        return replace(self, features=tuple(replace(feature, origin=origin) for feature in self.features))

    def read(self, columns: Columns) -> list[Stored]:
        return [feature.read(columns) for feature in self.features]

    def predict(self, network: Module, columns: Columns) -> np.ndarray:
        return predict_columns(network, columns, self.features, self.transforms)

    def invalid(self, columns: Columns) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, cells.missing(columns[name])) for name in self.names)

    def describe(self) -> dict[str, str]:
        steps = "".join(f", then {transform!r}" for transform in self.transforms)
        shaped = ("as it is" if shape is None else f"in the shape {shape}" for shape in self.shapes)
        return {name: f"{text}{steps}" for name, text in zip(self.names, shaped)}


Encoder = TableEncoder | PlainColumns
