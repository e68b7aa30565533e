"""A stage's passes over its training rows: surveying them, counting categories, and encoding."""

from __future__ import annotations

import math
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from distnn.data.arrow import in_slices, name_rows
from distnn.data.columns import DataError, store
from distnn.data.summary import Packed, no_rows, pack
from distnn.spark.columns import EncodedFrame, columns_of
from distnn.spark.job import run_job
from distnn.spark.shipping import ship_distnn
from distnn.tabular import columns as cells
from distnn.tabular.columns import Columns
from distnn.tabular.encoder import Encoder, PlainColumns
from distnn.tabular.sketches import count_values
from distnn.tabular.statistics import Survey, TableRoles
from distnn.tabular.targets import Target

Outcome = Survey | DataError | None


def survey(df: DataFrame, roles: TableRoles, name: str) -> Survey:
    """One job. A fault in the rows travels in the survey's place, so that Spark neither retries nor wraps it."""

    def run() -> Outcome:
        ship_distnn(df.sparkSession)
        outcomes = _map(df, roles, partial(_survey_partition, roles), "outcome binary").rdd
        return outcomes.map(lambda row: pickle.loads(row[0])).treeAggregate(None, _merge, _merge)

    outcome = run_job(df.sparkSession.sparkContext, f"distnn: surveying the {name} data", run)
    if isinstance(outcome, DataError):
        raise outcome
    if outcome is None or not outcome.rows:
        raise no_rows(name)
    return outcome


def frequent_values(df: DataFrame, roles: TableRoles, found: Survey, most: int) -> dict[str, Counter[str]]:
    """The commonest values of the categories that have too many to count in memory. Spark's shuffle counts them."""
    names = found.uncounted(roles)
    frequent: dict[str, Counter[str]] = {name: Counter() for name in names}
    if names:
        counts = _map(df, roles, partial(_count, roles, names), "place int, value string, rows long")
        counts = counts.groupBy("place", "value").agg(F.sum("rows").alias("rows"))
        rank = F.row_number().over(Window.partitionBy("place").orderBy(F.desc("rows"), "value"))
        top = counts.where(F.col("rows") >= found.least_rows).withColumn("rank", rank).where(F.col("rank") <= most)
        for place, value, rows, _ in run_job(df.sparkSession.sparkContext, "distnn: counting categories", top.collect):
            frequent[names[place]][value] = rows
    return frequent


def checksum(df: DataFrame, roles: TableRoles) -> str:
    """Of the rows, in any order."""
    rows = df.select(columns_of(df, roles.names))
    total = rows.select(F.sum(F.xxhash64(*rows.columns).cast("decimal(38, 0)")))
    return str(run_job(df.sparkSession.sparkContext, "distnn: identifying the data", total.collect)[0][0])


def encoded(df: DataFrame, roles: TableRoles, encoder: Encoder, target: Target) -> EncodedFrame:
    """Returns the rows with the function that encodes them while a `SparkTrainer` shards them."""
    return EncodedFrame(df, roles.names, partial(_encode, roles, encoder, target))


def _map(df: DataFrame, roles: TableRoles, function: Callable, schema: Any) -> DataFrame:
    def on_columns(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return function(dict(zip(roles.names, batch.columns)) for batch in batches)

    return df.select(columns_of(df, roles.names)).mapInArrow(on_columns, schema)


def _survey_partition(roles: TableRoles, batches: Iterable[Columns]) -> Iterator[pa.RecordBatch]:
    outcome: Outcome = None
    try:
        for columns in batches:
            outcome = _merge(outcome, Survey.of(columns, roles))
    except DataError as error:
        outcome = error
    yield pa.record_batch([pa.array([pickle.dumps(outcome)])], names=["outcome"])


def _merge(first: Outcome, second: Outcome) -> Outcome:
    if errors := [each for each in (first, second) if isinstance(each, DataError)]:
        return min(errors, key=str)
    try:
        return first.merge(second) if isinstance(first, Survey) and isinstance(second, Survey) else first or second
    except DataError as error:
        return error


def _count(roles: TableRoles, names: list[str], batches: Iterable[Columns]) -> Iterator[pa.RecordBatch]:
    for columns in map(roles.usable, batches):
        for place, name in enumerate(names):
            values, rows = count_values(cells.categories(name, columns[name]), roles.copies(columns))
            places = pa.array(np.full(len(rows), place, np.int32))
            yield pa.record_batch([places, values, rows], names=["place", "value", "rows"])


def _encode(
    roles: TableRoles, encoder: Encoder, target: Target, batches: Iterable[Columns], source: str
) -> Iterator[Packed]:
    if isinstance(encoder, PlainColumns):
        features, slices = encoder.with_origin(roles.origin).features, in_slices(map(roles.usable, batches))
    else:  # Encoding makes several calls for each column, so it is faster on whole batches.
        features, slices = (), in_slices(map(roles.usable, batches), math.inf)
    for first_row, columns in slices:
        label = store(f"Column '{roles.label}'", target.encode(columns[roles.label]))
        weight = roles.weight
        weights = store(f"Column '{weight}'", cells.numbers(weight, columns[weight])) if weight else None
        yield pack(encoder.read(columns), [label], weights, partial(name_rows, features, columns, first_row, source))
