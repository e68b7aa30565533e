"""Makes DataFrames of a fitted recommender's items and users, and moves small tables to the driver."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from distnn.data.arrow import Columns
from distnn.data.columns import plain_errors
from distnn.data.values import offsets_of, row_of_each
from distnn.kernels.memory import Array
from distnn.recommend.histories import Histories
from distnn.recommend.model import Arrays, FittedRecommender, user_factors
from distnn.spark.columns import columns_of
from distnn.spark.engine import Engine
from distnn.spark.ml.recommender.events import ITEM, ITEMS, PLACE, USER, VALUES
from distnn.spark.shipping import ship_distnn
from distnn.tabular.columns import list_array

FACTORS = T.ArrayType(T.FloatType())

_MOST_BROADCAST = 1_000_000  # Items, whose ids every executor's JVM then holds.


def mapped(df: DataFrame, function: Callable[[Iterable[Arrays]], Iterable[Arrays]], **types: T.DataType) -> DataFrame:
    """Applies `function` to each partition's batches of columns. `types` names the columns that it yields."""
    ship_distnn(df.sparkSession, check=False)
    schema = T.StructType([T.StructField(name, kind) for name, kind in types.items()])
    return df.mapInArrow(partial(_on_batches, function, list(types)), schema)


def _on_batches(function: Callable, names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    with plain_errors():
        for arrays in function(batch.columns for batch in batches if len(batch)):
            yield pa.record_batch(list(arrays), names=names)


def spark_type(ids: pa.Array) -> T.DataType:
    return from_arrow_type(ids.type, prefer_timestamp_ntz=True)


def as_matrix(factors: pa.Array) -> Array:
    """Converts lists of one length, none of which is null."""
    return factors.flatten().to_numpy().reshape(len(factors), -1)


def item_places(spark: Any, ids: pa.Array) -> DataFrame:
    """Returns each item's id with its place in the catalogue, to be joined with a table of any size."""
    places = mapped(spark.range(len(ids)), partial(_places, ids), **{ITEM: spark_type(ids), PLACE: T.IntegerType()})
    return F.broadcast(places) if len(ids) <= _MOST_BROADCAST else places


def _places(ids: pa.Array, batches: Iterable[Arrays]) -> Iterator[Arrays]:
    return ((ids.take(places), places.cast(pa.int32())) for (places,) in batches)


def item_table(spark: Any, model: FittedRecommender) -> DataFrame:
    rows = partial(_items, model.item_ids, model.item_factors)
    return mapped(spark.range(len(model.item_ids)), rows, id=spark_type(model.item_ids), features=FACTORS)


def _items(ids: pa.Array, factors: Array, batches: Iterable[Arrays]) -> Iterator[Arrays]:
    return ((ids.take(places), list_array(factors[places.to_numpy()])) for (places,) in batches)


def user_table(histories: DataFrame, model: FittedRecommender, features: Sequence[str]) -> DataFrame:
    """Returns the `id` and the `features`, as ALS calls the factors, of each of these users."""
    rows = histories.select(columns_of(histories, [USER, ITEMS, VALUES, *features]))
    return mapped(rows, partial(_users, model), id=histories.schema[USER].dataType, features=FACTORS)


def _users(model: FittedRecommender, batches: Iterable[Arrays]) -> Iterator[Arrays]:
    for ids, items, values, *features in batches:
        yield ids, list_array(user_factors(model, Histories.from_arrow(items, values), features))


def pinned_users(engine: Engine, users: DataFrame) -> DataFrame:
    """Computes the users' factors, which then stay as they are whatever happens to the log."""

    def compute() -> DataFrame:
        result = engine.pinned(users)
        result.count()
        return result

    return engine.run("computing the users' factors", compute)


def collected(engine: Engine, df: DataFrame, order: str, phase: str) -> Columns | None:
    """Returns the rows as Arrow arrays, sorted by one column, or None if there are none."""
    frame = engine.frame(df.repartition(1).sortWithinPartitions(order), df.columns)
    return engine.run(phase, partial(frame.reduce, _joined, lambda first, _: first))


def _joined(batches: Iterable[Columns]) -> Iterator[Columns]:
    if held := list(batches):
        yield {name: pa.concat_arrays([columns[name] for columns in held]) for name in held[0]}


def pairs_in(lists: pa.Array) -> tuple[Array, Array]:
    """Returns the row and the value of each element of lists of places. A list may be null."""
    rows = row_of_each(offsets_of(lists.value_lengths().fill_null(0).to_numpy()))
    return rows, lists.flatten().to_numpy().astype(np.int64)
