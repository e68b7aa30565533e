"""The Spark jobs over a stage's training rows: to gather statistics, count categories, encode rows and score them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from distnn.data.arrow import Columns, in_slices, name_rows
from distnn.data.columns import DataError, store
from distnn.data.summary import Packed, no_rows, pack, with_repeats, with_sample
from distnn.nn.module import Module
from distnn.spark.columns import columns_of
from distnn.spark.engine import Engine
from distnn.spark.frames import EncodedFrame
from distnn.spark.predict import pack as pack_model
from distnn.spark.predict import unpacked
from distnn.tabular.base_rates import BaseRates
from distnn.tabular.columns import as_categories, as_numbers
from distnn.tabular.fit import TableRoles
from distnn.tabular.model import Encoder, PlainColumns
from distnn.tabular.statistics import ColumnStatistics, count_values
from distnn.tabular.targets import Target, encode_labels

Outcome = ColumnStatistics | DataError | None


class StageRows:
    """A stage's training or validation rows, which are read from their source once for all passes over them."""

    def __init__(self, engine: Engine, df: DataFrame, roles: TableRoles) -> None:
        self.df, self.frame, self.run = df, engine.frame(df, roles.names, keep=True), engine.run


@contextmanager
def reading(engine: Engine, frames: Iterable[DataFrame | None], roles: TableRoles) -> Iterator[list[Any]]:
    """Yields the `StageRows` of each frame, or None for None, and afterwards frees the executors' disks."""
    opened = [None if df is None else StageRows(engine, df, roles) for df in frames]
    try:
        yield opened
    finally:
        with suppress(Exception):  # A stopped context must not hide the error that it caused.
            for rows in filter(None, opened):
                rows.frame.close()


def gather_statistics(rows: StageRows, roles: TableRoles, name: str) -> ColumnStatistics:
    """Runs one job. Its tasks return a `DataError` and do not raise it, so that Spark neither retries nor wraps it."""
    survey = partial(rows.frame.reduce, partial(_partition_statistics, roles), _merge)
    outcome = rows.run(f"surveying the {name} data", survey)
    if isinstance(outcome, DataError):
        raise outcome
    if outcome is None or not outcome.rows:
        raise no_rows(name)
    return outcome


def frequent_values(
    rows: StageRows, roles: TableRoles, statistics: ColumnStatistics, most: int
) -> dict[str, Counter[str]]:
    """Finds the commonest values of the categories that have too many to count in memory, with a shuffle."""
    names = statistics.uncounted
    frequent: dict[str, Counter[str]] = {name: Counter() for name in names}
    if names:
        counts = _map(rows.df, roles, partial(_count, roles, names), "place int, value string, rows long")
        counts = counts.groupBy("place", "value").agg(F.sum("rows").alias("rows"))
        rank = F.row_number().over(Window.partitionBy("place").orderBy(F.desc("rows"), "value"))
        top = counts.where(F.col("rows") >= statistics.least_rows)
        top = top.withColumn("rank", rank).where(F.col("rank") <= most)
        for place, value, count, _ in rows.run("counting categories", top.collect):
            frequent[names[place]][value] = count
    return frequent


def rows_checksum(run: Callable[..., Any], df: DataFrame, names: Sequence[str]) -> str:
    """Returns a checksum that does not depend on the order of the rows."""
    df = df.select(columns_of(df, names))
    cells = (F.to_json(F.struct(name)) if "map<" in kind else name for name, kind in df.dtypes)  # Spark hashes no map.
    total = df.select(F.sum(F.xxhash64(*cells).cast("decimal(38, 0)")))
    return str(run("identifying the data", total.collect)[0][0])


def predicted_rates(rows: StageRows, rates: BaseRates, network: Module) -> np.ndarray:
    """Returns the sum of `rates.predicted` over all the rows."""
    return rows.run("calibrating", partial(rows.frame.reduce, partial(_predicted, pack_model(network, rates)), np.add))


def encoded_rows(rows: StageRows, roles: TableRoles, encoder: Encoder, target: Target) -> EncodedFrame:
    """Returns the rows with the function that encodes them while a `SparkTrainer` shards them."""
    return EncodedFrame(rows.frame, partial(_encode, roles, encoder, target))


def _map(df: DataFrame, roles: TableRoles, function: Callable, schema: Any) -> DataFrame:
    def on_columns(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return function(dict(zip(roles.names, batch.columns)) for batch in batches)

    return df.select(columns_of(df, roles.names)).mapInArrow(on_columns, schema)


def _partition_statistics(roles: TableRoles, batches: Iterable[Columns]) -> Iterator[Outcome]:
    outcome: Outcome = None
    try:
        for columns in batches:
            outcome = _merge(outcome, roles.statistics(columns))
    except DataError as error:
        outcome = error
    yield outcome


def _merge(first: Outcome, second: Outcome) -> Outcome:
    if isinstance(first, ColumnStatistics) and isinstance(second, ColumnStatistics):
        try:
            return first.merge(second)
        except DataError as error:
            return error
    errors = [each for each in (first, second) if isinstance(each, DataError)]
    return min(errors, key=str) if errors else first or second


def _count(roles: TableRoles, names: list[str], batches: Iterable[Columns]) -> Iterator[pa.RecordBatch]:
    for columns in map(roles.usable, batches):
        for place, name in enumerate(names):
            values, rows = count_values(as_categories(name, roles.encodings[name].read(columns)), roles.copies(columns))
            places = pa.array(np.full(len(rows), place, np.int32))
            yield pa.record_batch([places, values, rows], names=["place", "value", "rows"])


def _predicted(package: bytes, batches: Iterable[Columns]) -> Iterator[np.ndarray]:
    with unpacked(package) as (network, rates):
        yield from (rates.predicted(network, columns) for columns in batches)


def _encode(
    roles: TableRoles, encoder: Encoder, target: Target, batches: Iterable[Columns], source: str
) -> Iterator[Packed]:
    if isinstance(encoder, PlainColumns):
        features, slices = encoder.with_origin(roles.origin).features, in_slices(map(roles.usable, batches))
    else:  # Encoding makes several calls for each column, so it is faster on whole batches.
        features, slices = (), in_slices(map(roles.usable, batches), math.inf)
    for first_row, columns in slices:
        label = store(f"Column '{', '.join(roles.labels)}'", encode_labels(target, columns))
        weight = roles.weight
        weights = store(f"Column '{weight}'", as_numbers(weight, columns[weight])) if weight else None
        packed = pack(encoder.read(columns), [label], weights, partial(name_rows, features, columns, first_row, source))
        yield packed if isinstance(encoder, PlainColumns) else with_sample(*with_repeats(*packed))
