"""Packs columns into a block, and summarises a data set for the driver, which never sees all of its rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from distnn.data.batch import MiniBatch
from distnn.data.blocks import Block, join, key_sum, rank_order, row_keys
from distnn.data.columns import LABEL_PADDING, Column, DataError, Stored, as_sequences, sizes_of, with_extremes
from distnn.data.hashing import hash_rows
from distnn.data.repeats import Repeats
from distnn.data.row_sample import RowSample
from distnn.data.values import Values, take

DISTINCT_ROWS = 8


def lengths_of(column: Column, block: Block, place: int) -> np.ndarray:
    """Returns the number of steps in each row of a ragged column."""
    return sizes_of(np.asarray(block.columns[place])) // math.prod(column.shape[1:])


@dataclass(frozen=True, eq=False)
class Summary:
    """Describes a data set's size, checksum and columns. It depends on the rows' values, and not on their order.

    A block's columns are the features, then the labels that are not also features, then the weights, if any, and last
    the rows' origins, if a feature is encoded.
    """

    rows: int
    key_sum: int
    features: tuple[Column, ...]
    labels: tuple[Column, ...]
    weights: Column | None
    label_places: tuple[int, ...]  # Which of a block's columns holds each label.
    first_rows: Block  # The few rows on which the driver tries a model. See `_choose_examples`.
    first_origins: np.ndarray  # The names of those rows for errors, if a feature is encoded or ragged.
    name: str = "training"
    repeats: Repeats | None = None  # Only for a table from which rows may be held out.
    sample: RowSample | None = None  # Only for a table whose model is to be explained.

    @property
    def example(self) -> MiniBatch:
        """Returns a tiny batch, for trying a model before any training."""
        return self.batch(self.first_rows, np.arange(len(self.first_rows)))

    @cached_property
    def row_bytes(self) -> int:
        return 16 + sum(column.row_bytes(self.rows) for column in (*self.features, *self.labels))

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-self.rows // batch_size)

    def shard_rows(self, replica: int, replicas: int) -> int:
        return len(range(replica, self.rows, replicas))

    def batch(self, block: Block, rows: np.ndarray, padding: Sequence[int] = ()) -> MiniBatch:
        """Returns the rows in fresh arrays that a transform may overwrite. `padding` has each feature's pad value."""
        if block.shrunk:
            block, rows = block.take(rows).restore(), np.arange(len(rows))
        stored = block.columns
        features: list[Any] = [
            column.for_batch(take(values, rows), sparse)
            for column, values, sparse in zip(self.features, stored, self._sparse)
        ]
        for place in [place for place, value in enumerate(padding) if value]:
            ends = lengths_of(self.features[place], block.take(rows), place).clip(1)  # An empty row keeps its zeros.
            features[place][np.arange(features[place].shape[1]) >= ends[:, None]] = padding[place]
        labels = [_labels(column, take(stored[place], rows)) for column, place in zip(self.labels, self.label_places)]
        origins: Any = take(stored[-1], rows) if self._encoded else None
        weights: Any = self.weights and self.weights.for_batch(take(stored[-1 - self._encoded], rows), False)
        return MiniBatch(tuple(features), tuple(labels), weights, origins)

    def merge(self, other: Summary) -> Summary:
        counts = sorted({(len(each.features), len(each.labels)) for each in (self, other)})
        if len(counts) > 1:
            raise mixed_counts(counts)
        features = tuple(map(Column.merge, self.features, other.features))
        labels = tuple(map(Column.merge, self.labels, other.labels))
        candidates = join([self.first_rows, other.first_rows])
        chosen = _choose_examples(candidates, features, dict(zip(self.label_places, labels)))
        return replace(
            self,
            rows=self.rows + other.rows,
            key_sum=self.key_sum + other.key_sum,
            features=features,
            labels=labels,
            weights=self.weights and other.weights and self.weights.merge(other.weights),
            first_rows=candidates.take(chosen),
            first_origins=np.concatenate([self.first_origins, other.first_origins])[chosen],
            repeats=self.repeats and other.repeats and self.repeats.merge(other.repeats),
            sample=self.sample and other.sample and self.sample.merge(other.sample),
        )

    @cached_property
    def _sparse(self) -> list[bool]:
        return [column.is_sparse(self.rows) for column in self.features]

    @cached_property
    def _encoded(self) -> bool:
        return any(column.kind == "encoded" for column in self.features)


Packed = tuple[Summary, Block]


def pack(
    features: Sequence[Stored],
    labels: Sequence[Stored],
    weights: Stored | None = None,
    origins: Callable[[], Sequence[str]] = tuple,
) -> Packed:
    """Returns the summary and the block of one or more rows. A label that is one of the features is stored once.

    `origins` names the rows for error messages. It is called only if a feature is encoded or ragged.
    """
    feature_columns = tuple(column for column, _ in features)
    is_ragged = any(column.is_ragged for column in feature_columns)
    if is_ragged:
        labels = list(map(as_sequences, labels))
    stored = list(features)
    label_places = []
    for label in labels:
        place = next((place for place, feature in enumerate(features) if feature is label), len(stored))
        if label[0].kind == "encoded" and place != 0:
            raise DataError(f"{label[0].name} holds bytes, but labels must be numbers, or the first feature itself.")
        label_places.append(place)
        if place == len(stored):
            stored.append(label)
    weighted = [] if weights is None else [_checked_weights(weights)]
    columns = [values for _, values in (*stored, *weighted)]
    is_encoded = any(column.kind == "encoded" for column in feature_columns)
    names = origins() if is_encoded or is_ragged else ()
    if is_encoded:
        columns.append(np.array(names, object))
    block = Block(tuple(columns), row_keys([*features, *labels, *weighted]))
    chosen = _choose_examples(block, feature_columns, {place: label[0] for place, label in zip(label_places, labels)})
    summary = Summary(
        rows=len(block),
        key_sum=key_sum(block.keys),
        features=feature_columns,
        labels=tuple(with_extremes(label)[0] for label in labels),
        weights=weighted[0][0] if weighted else None,
        label_places=tuple(label_places),
        first_rows=block.take(chosen),
        first_origins=np.array([names[row] if names else "A row" for row in chosen], object),
    )
    return summary, block


def with_repeats(summary: Summary, block: Block) -> Packed:
    """Adds `repeats` to the summary of a block of a table's rows."""
    weights, labels = block.columns[-1] if summary.weights else None, block.columns[summary.label_places[0]]
    repeats = Repeats.of(block.columns[: len(summary.features)], hash_rows([labels]), weights)
    return replace(summary, repeats=repeats), block


def with_sample(summary: Summary, block: Block) -> Packed:
    """Adds `sample` to the summary of a block of a table's rows."""
    weights = np.asarray(block.columns[-1]) if summary.weights else None
    return replace(summary, sample=RowSample.of(block, weights)), block


def finish(summary: Summary | None, name: str) -> Summary:
    """Makes the checks that need all the rows, and names the data set."""
    if summary is None:
        raise no_rows(name)
    if summary.weights and not summary.weights.extremes.any():
        raise DataError(f"{summary.weights.name} holds only zeros, so no row of the {name} data has any weight.")
    return replace(summary, name=name)


def no_rows(name: str) -> DataError:
    return DataError(f"The {name} data has no rows. Check the path, filter or split that made it.")


def mixed_counts(counts: Sequence[tuple[int, int]]) -> DataError:
    first, second = (f"{features} feature(s) and {labels} label(s)" for features, labels in counts[:2])
    return DataError(f"Some samples have {first}, and others {second}. Give every sample the same tensors.")


def _choose_examples(block: Block, features: Sequence[Column], labels: dict[int, Column]) -> np.ndarray:
    """Picks the lowest-ranked rows whose features differ, and then the rows of extreme lengths.

    Picking among the picks of several parts gives the same as picking among all their rows, so partitioning does not
    matter. `labels` is keyed by each label's place in the block.
    """
    high, rows = block.keys[:, 0], list(_first_distinct(block, features))
    inputs, targets = (
        [lengths_of(column, block, place) for place, column in columns if column.is_ragged]
        for columns in (enumerate(features), labels.items())
    )
    measures = [*inputs, *targets, *(target - each for target in targets for each in inputs)]
    filled = [np.where(lengths, lengths, np.inf) for lengths in inputs]
    for measure in (*measures, *map(np.negative, measures), *filled):
        least = np.flatnonzero(measure == measure.min())
        rows.append(least[high[least].argmin()])
    return np.array(list({high[row]: row for row in rows}.values()))


def _first_distinct(block: Block, features: Sequence[Column]) -> np.ndarray:
    def among(part: Block) -> np.ndarray:
        order = rank_order(part.keys)
        keys = row_keys(list(zip(features, part.columns)))[order, 0]
        return order[np.sort(np.unique(keys, return_index=True)[1])[:DISTINCT_ROWS]]

    high = block.keys[:, 0]
    for count in 2 * DISTINCT_ROWS, 256 * DISTINCT_ROWS:  # Hashing every row again is a last resort.
        if count < len(block):
            lowest = np.flatnonzero(high <= np.partition(high, count)[count])
            if len(found := among(block.take(lowest))) == DISTINCT_ROWS:
                return lowest[found]
    return among(block)


def _labels(column: Column, values: Values) -> Any:
    labels: Any = column.for_batch(values, False, LABEL_PADDING)
    return labels[:, 0] if column.shortest == 1 and column.shape == (1,) else labels


def _checked_weights(weights: Stored) -> Stored:
    column, values = with_extremes(weights)
    if column.kind == "encoded" or column.shape:
        raise DataError(f"{column.name} must hold one number a row to serve as weights.")
    if column.extremes[0] < 0:
        raise DataError(f"{column.name} holds the weight {column.extremes[0]:g}. Weights must be 0 or more.")
    return replace(column, kind="float"), np.asarray(values, np.float32)
