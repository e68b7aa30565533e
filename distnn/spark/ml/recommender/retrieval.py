"""Finds the best items for users, the best users for items, and similar items, as lazy DataFrames.

Every task has the items' factors, and the users stay where they are. No table of all pairs is ever made.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn.data.values import offsets_of
from distnn.kernels.memory import Array
from distnn.kernels.top_k import top_k
from distnn.recommend.model import Arrays
from distnn.spark.ml.recommender.events import ITEM, PLACE, USER
from distnn.spark.ml.recommender.factors import as_matrix, item_places, mapped, pairs_in, spark_type

_MOST_RESULTS = 2**20  # A task makes this many at a time.


def for_users(
    users: DataFrame, ids: pa.Array, factors: Array, k: int, barred: DataFrame | None, name: str
) -> DataFrame:
    """Returns each user's `id` and `recommendations`, in which the items are called `name`."""
    rows, lists = _with_barred(users, ids, barred), _lists_type(name, spark_type(ids))
    return mapped(
        rows, partial(_for_users, ids, factors, k, name), id=users.schema["id"].dataType, recommendations=lists
    )


def _for_users(ids: pa.Array, factors: Array, k: int, name: str, batches: Iterable[Arrays]) -> Iterator[Arrays]:
    for users, vectors, barred in batches:
        for rows, best in _search(as_matrix(vectors), factors, k, pairs_in(barred)):
            yield users[rows], _as_lists(ids, *best, name)


def for_items(
    users: DataFrame, ids: pa.Array, factors: Array, k: int, barred: DataFrame | None, name: str
) -> DataFrame:
    """Each partition gives its best users for every item, and Spark merges those. Of equals, the least id wins."""
    rows, lists = (
        _with_barred(users, ids, barred).sortWithinPartitions("id"),
        _lists_type("user", users.schema["id"].dataType),
    )
    found = mapped(rows, partial(_for_items, ids, factors, k), id=spark_type(ids), best=lists)
    keyed = F.transform("best", lambda each: F.struct((-each["rating"]).alias("cost"), each["user"].alias("user")))
    best = F.slice(F.sort_array(F.flatten(F.collect_list(keyed))), 1, min(k, 2**31 - 1))
    named = F.transform(best, lambda each: F.struct(each["user"].alias(name), (-each["cost"]).alias("rating")))
    return found.groupBy("id").agg(named.alias("recommendations"))


def _for_items(ids: pa.Array, factors: Array, k: int, batches: Iterable[Arrays]) -> Iterator[Arrays]:
    if held := list(batches):
        users, vectors, barred = map(pa.concat_arrays, zip(*held))
        for rows, best in _search(factors, as_matrix(vectors), k, pairs_in(barred)[::-1]):
            yield ids[rows], _as_lists(users, *best, "user")


def similar_items(spark: Any, ids: pa.Array, vectors: Array, k: int, name: str) -> DataFrame:
    """Ranks the other items by their cosine with each."""
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    kind = spark_type(ids)
    return mapped(
        spark.range(len(ids)), partial(_similar, ids, units, k, name), id=kind, recommendations=_lists_type(name, kind)
    )


def _similar(ids: pa.Array, units: Array, k: int, name: str, batches: Iterable[Arrays]) -> Iterator[Arrays]:
    for places in (arrays[0].to_numpy() for arrays in batches):
        for rows, best in _search(units[places], units, k, (np.arange(len(places)), places)):
            yield ids.take(places[rows]), _as_lists(ids, *best, name)


def _with_barred(users: DataFrame, ids: pa.Array, barred: DataFrame | None) -> DataFrame:
    """Adds the places of each user's barred items."""
    if barred is None:
        return users.select("id", "features", F.lit(None).cast("array<int>").alias("barred"))
    lists = (
        barred.join(item_places(users.sparkSession, ids), ITEM).groupBy(USER).agg(F.collect_set(PLACE).alias("barred"))
    )
    return users.join(lists, F.col("id") == F.col(USER), "left").select("id", "features", "barred")


def _search(
    queries: Array, candidates: Array, k: int, barred: tuple[Array, ...]
) -> Iterator[tuple[slice, tuple[Array, Array]]]:
    """Yields the result of `top_k` for one slice of the queries after another."""
    step = max(1, _MOST_RESULTS // min(k, len(candidates)))
    for start in range(0, len(queries), step):
        rows, own = slice(start, start + step), (start <= barred[0]) & (barred[0] < start + step)
        yield rows, top_k(queries[rows], candidates, k, (barred[0][own] - start, barred[1][own]))


def _lists_type(name: str, kind: T.DataType) -> T.DataType:
    return T.ArrayType(T.StructType([T.StructField(name, kind), T.StructField("rating", T.FloatType())]))


def _as_lists(ids: pa.Array, places: Array, scores: Array, name: str) -> pa.Array:
    found = places >= 0
    entries = pa.StructArray.from_arrays([ids.take(places[found]), pa.array(scores[found])], [name, "rating"])
    return pa.ListArray.from_arrays(pa.array(offsets_of(found.sum(1)), pa.int32()), entries)
