"""The two ways from a table's columns to a network's inputs: encoded, or as they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from distnn.data.arrow import name_rows, read_column
from distnn.data.batch import MiniBatch, Transform, apply_transforms
from distnn.data.columns import Stored, store
from distnn.data.values import Values, take
from distnn.tabular import columns as cells
from distnn.tabular.columns import Columns
from distnn.tabular.encodings import Encoding, WideVector

_CHUNK_ROWS = 1024  # Converted and predicted at a time.
_ENCODED_CHUNK_ROWS = 64  # Images grow many times over when they are decoded.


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

    def inputs(self, columns: Columns, origins: pa.Array | None = None) -> tuple[Any, ...]:
        return tuple(_for_batch(store("An encoded column", values)) for values in self.encode(columns))

    def invalid(self, columns: Columns) -> Iterator[tuple[str, np.ndarray]]:
        return ((encoding.name, encoding.invalid(columns[encoding.name])) for encoding in self.encodings)

    def describe(self) -> dict[str, str]:
        return {encoding.name: str(encoding) for encoding in self.encodings}


@dataclass(frozen=True)
class PlainColumns:
    """Gives a user's own network each column as one input, after `transforms`."""

    names: Sequence[str]
    shapes: Sequence[tuple[int, ...] | None]
    transforms: Sequence[Transform]
    encodings: ClassVar[Sequence[Encoding]] = ()

    def inputs(self, columns: Columns, origins: pa.Array | None = None) -> tuple[Any, ...]:
        """`origins` are the rows' files, by which an error names a bad image."""
        stored = [read_column(name, columns[name], shape) for name, shape in zip(self.names, self.shapes)]
        places = None if origins is None else np.array(name_rows(origins, range(len(origins)), "a batch"), object)
        batch = MiniBatch(tuple(map(_for_batch, stored)), origins=places)
        return apply_transforms(batch, self.transforms, (), np.random.default_rng(0)).features

    def invalid(self, columns: Columns) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, cells.missing(columns[name])) for name in self.names)

    def describe(self) -> dict[str, str]:
        steps = "".join(f", then {transform!r}" for transform in self.transforms)
        shaped = ("as it is" if shape is None else f"in the shape {shape}" for shape in self.shapes)
        return {name: f"{text}{steps}" for name, text in zip(self.names, shaped)}


Encoder = TableEncoder | PlainColumns


def chunks(columns: Columns) -> Iterator[Columns]:
    """The rows, as many at a time as are safe to make inputs of."""
    arrays = list(columns.values())
    encoded = any(pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type) for array in arrays)
    step = _ENCODED_CHUNK_ROWS if encoded else _CHUNK_ROWS
    for start in range(0, len(arrays[0]), step):
        yield {name: array.slice(start, step) for name, array in columns.items()}


def _for_batch(stored: Stored) -> Values:
    column, values = stored
    rows = np.arange(len(values))  # Taking them makes a copy that a transform may write to, as Arrow's is read-only.
    return column.for_batch(take(values, rows), column.is_sparse(len(rows)))
