"""A stage's passes over its training rows: surveying them, counting categories, and encoding."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from distnn.data.arrow import VECTOR_TYPE
from distnn.data.columns import DataError
from distnn.data.summary import no_rows
from distnn.data.values import Values
from distnn.kernels.sparse import SparseRows
from distnn.spark.job import run_job
from distnn.spark.ml.schema import columns_of
from distnn.spark.shipping import ship_distnn
from distnn.tabular import columns as cells
from distnn.tabular.columns import Columns
from distnn.tabular.encoder import Encoder, TableEncoder
from distnn.tabular.sketches import count_values
from distnn.tabular.statistics import Survey, TableRoles
from distnn.tabular.targets import Classes, Target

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


def encoded(df: DataFrame, roles: TableRoles, encoder: Encoder, target: Target) -> tuple[DataFrame, dict[str, Any]]:
    """Lazily, the rows as a `SparkTrainer` takes them, and the arguments that name their columns."""
    if isinstance(encoder, TableEncoder):
        kinds = [T.ArrayType(T.FloatType())] * bool(encoder.number_count)
        kinds += [T.ArrayType(T.LongType())] * bool(encoder.id_counts)
        types = [*kinds, *[from_arrow_type(VECTOR_TYPE)] * len(encoder.wide_sizes)]
        features = [f"input {index} of {roles.label}" for index in range(len(types))]
    else:
        features = list(encoder.names)
        types = [field.dataType for field in df.select(columns_of(df, features)).schema]
    weight = roles.weight and (
        f"{roles.weight} as a weight" if roles.weight in (*features, roles.label) else roles.weight
    )
    label = T.LongType() if isinstance(target, Classes) else T.FloatType()
    others = {roles.label: label, weight: T.DoubleType(), roles.origin: T.StringType()}
    named = [*zip(features, types), *((name, kind) for name, kind in others.items() if name)]
    schema = T.StructType([T.StructField(f"column{index}", kind) for index, (_, kind) in enumerate(named)])
    rows = _map(df, roles, partial(_encode, roles, encoder, target), schema).toDF(*(name for name, _ in named))
    return rows, {"features_col": features, "label_col": roles.label, "weight_col": weight}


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
    roles: TableRoles, encoder: Encoder, target: Target, batches: Iterable[Columns]
) -> Iterator[pa.RecordBatch]:
    for columns in map(roles.usable, batches):
        if isinstance(encoder, TableEncoder):
            inputs: list[Any] = encoder.encode(columns)
            narrow = len(inputs) - len(encoder.wide_sizes)
            arrays = [*map(cells.lists, inputs[:narrow]), *map(_vectors, inputs[narrow:])]
        else:
            arrays = [columns[name] for name in encoder.names]
        arrays.append(pa.array(target.encode(columns[roles.label])))
        arrays += [pa.array(cells.numbers(roles.weight, columns[roles.weight]))] if roles.weight else []
        arrays += [columns[roles.origin]] if roles.origin else []
        yield pa.record_batch(arrays, names=[f"column{index}" for index in range(len(arrays))])


def _vectors(rows: Values) -> pa.Array:
    count, size = rows.shape
    if isinstance(rows, SparseRows):
        offsets = pa.array(rows.offsets, pa.int32())
        lists = [pa.ListArray.from_arrays(offsets, each) for each in (rows.indices, rows.values.astype(np.float64))]
    else:
        lists = [cells.lists(np.empty((count, 0), np.int32)), cells.lists(rows.astype(np.float64))]
    heads = np.full(count, not isinstance(rows, SparseRows), np.int8), np.full(count, size, np.int32)
    return pa.StructArray.from_arrays([*heads, *lists], fields=list(VECTOR_TYPE))
