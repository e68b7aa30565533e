"""Turns a log's rows into the users' histories and the items' counts, with Spark SQL."""

from __future__ import annotations

import functools
import logging
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn.recommend.histories import MOST_EVENTS
from distnn.spark.columns import column_of, find_field, find_fields, plain_column
from distnn.spark.engine import Engine
from distnn.spark.ml.params import RecommenderParams
from distnn.spark.ml.schema import check_type

logger = logging.getLogger("distnn")

# These columns stand beside features, which keep their own names.
USER, ITEM, PLACE, ITEMS, VALUES, USERS, RATING = (
    f"distnn_{name}" for name in ("user", "item", "place", "items", "values", "users", "rating")
)

_EXACT, _LARGEST_RATING = "decimal(18, 6)", 1e12  # A sum of decimals is the same in any order.
_PARTITION_EVENTS = 1_000_000
_FLOATS = T.FloatType | T.DoubleType
_TIMES = T.NumericType | T.TimestampType | T.TimestampNTZType | T.DateType


def partitions_for(engine: Engine, events: int) -> int:
    """Spark does not merge the small partitions of a cached table, and each costs a Python task in every pass."""
    return max(engine.cores(), events // _PARTITION_EVENTS)


def id_of(df: DataFrame, name: str, param: str, like: T.DataType | None = None) -> Column:
    """Returns a column of ids, with null for NaN. They must be comparable with ids of the type `like`."""
    field = find_field(df, name, param)
    kind, column = field.dataType, column_of(field)
    if isinstance(kind, T.UserDefinedType) or any(word in kind.json() for word in ('"type":"map"', '"variant"')):
        raise TypeError(f"Column '{name}' has the type {kind.simpleString()}, which Spark cannot compare. Use to_json.")
    if like and not (_family(kind) == _family(like) or isinstance(kind, T.NullType)):
        raise TypeError(
            f"Column '{name}' has the type {kind.simpleString()}, but the model's ids are {like.simpleString()}. "
            "Cast it."
        )
    if isinstance(kind, _FLOATS) and like and not isinstance(like, _FLOATS):
        # Spark would compare both as floats, in which large ids are equal. Such a float has lost digits, and is no id.
        limit = 2 ** (24 if isinstance(kind, T.FloatType) else 53)
        return F.when((F.abs(column) < limit) & (column % 1 == 0), column.cast("long"))
    return F.nanvl(column, F.lit(None).cast(kind)) if isinstance(kind, _FLOATS) else column


def _family(kind: T.DataType) -> str:
    return "number" if isinstance(kind, T.NumericType) else kind.simpleString().partition(" collate")[0]


def features_by(df: DataFrame, key: Column, alias: str, names: Sequence[str], time: Column | None = None) -> DataFrame:
    """Returns one row of features for each id: the latest, and among those the one that says most."""
    fields = find_fields(df, names, "The features")
    features = F.struct(*(plain_column(field).alias(f"_{place}") for place, field in enumerate(fields)))
    text = F.to_json(features)
    order = F.struct(*([] if time is None else [time]), F.length(text), text)
    chosen = df.where(key.isNotNull()).groupBy(key.alias(alias)).agg(F.max_by(features, order).alias("features"))
    return chosen.select(alias, *(F.col(f"features._{place}").alias(each.name) for place, each in enumerate(fields)))


@dataclass(frozen=True)
class Log:
    """A DataFrame of events, with the columns that a stage's Params name. `columns` has them by their role."""

    df: DataFrame
    stage: RecommenderParams
    columns: dict[str, Column]

    @classmethod
    def of(cls, df: DataFrame, stage: RecommenderParams, ids: Sequence[T.DataType | None] = (None, None)) -> Log:
        """Checks the columns' types. `ids` has those of a fitted model's users and items."""
        columns = {
            "user": id_of(df, stage.getUserCol(), "userCol", ids[0]),
            "item": id_of(df, stage.getItemCol(), "itemCol", ids[1]),
        }
        if stage.getUserCol().lower() == stage.getItemCol().lower():
            raise ValueError(f"userCol and itemCol are both '{stage.getUserCol()}'. Each needs a column of its own.")
        if stage.getTimeCol():
            time = find_field(df, stage.getTimeCol(), "timeCol")
            check_type(time, "timeCol", _TIMES, "times, dates or numbers. Convert text with to_timestamp")
            columns["time"] = id_of(df, stage.getTimeCol(), "timeCol")
        if stage.getRatingCol():
            rating = find_field(df, stage.getRatingCol(), "ratingCol")
            check_type(rating, "ratingCol", T.NumericType | T.BooleanType, "numbers")
            columns["rating"] = F.nanvl(column_of(rating).cast("double"), F.lit(None))
        return cls(df, stage, columns)

    @property
    def has_ratings(self) -> bool:
        return "rating" in self.columns and not self.stage.getImplicitPrefs()

    def measure(self, engine: Engine) -> tuple[int, float | None]:
        """Returns the number of rows, and the ratings' standard deviation. It warns of rows that are left out."""
        rating = self.columns.get("rating", F.lit(1.0))
        counts = [F.count(each) for each in (F.lit(1), *self.columns.values())]
        totals = self.df.agg(F.max(F.abs(rating)), F.stddev_pop(F.when(self._is_usable, rating)), *counts)
        [(largest, spread, rows, *filled)] = engine.run("checking the events", totals.collect)
        for role, count in zip(self.columns, filled):
            name = self.stage._value(f"{role}Col")
            if rows and not count:
                raise ValueError(f"Column '{name}' has only nulls, so no row is an event. Check {role}Col.")
            if count < rows:
                logger.warning(f"Leaving out {rows - count:,} of {rows:,} rows, which have no value in '{name}'.")
        if (largest or 0) >= _LARGEST_RATING:
            raise ValueError(
                f"Column '{self.stage.getRatingCol()}' holds {largest:g}, and the limit is {_LARGEST_RATING:g}. Scale "
                "it down, or drop such rows."
            )
        # Its last bits depend on the rows' order, so it is rounded to a quarter of an octave.
        return rows, 2 ** (round(4 * math.log2(spread or 1)) / 4) if self.has_ratings else None

    def events(self, partitions: int) -> DataFrame:
        """Merges repeats, and keeps each user's `MOST_EVENTS`. Their `age` is 1 for the latest.

        Events without an order, or at one time, are ordered by a hash, from which nothing can be learned.
        """
        keys = [name for name in self.columns if name != "rating"]
        usable = self.df.where(self._is_usable).select(*(each.alias(name) for name, each in self.columns.items()))
        rating = F.col("rating").cast(_EXACT)
        value = F.count("*") if "rating" not in self.columns else F.avg(rating) if self.has_ratings else F.sum(rating)
        merged = usable.repartition(partitions, "user").groupBy(*keys).agg(value.alias("value"))
        order = [F.desc("time")] * ("time" in keys) + [F.xxhash64(*keys), F.col("item")]
        age = F.row_number().over(Window.partitionBy("user").orderBy(*order))
        aged = merged.select(F.col("user").alias(USER), F.col("item").alias(ITEM), "value", age.alias("age"))
        return aged.where(F.col("age") <= MOST_EVENTS)

    def features(self, role: str, names: Sequence[str]) -> DataFrame:
        key = USER if role == "user" else ITEM
        return features_by(self.df, self.columns[role], key, names, self.columns.get("time"))

    def items(self, events: DataFrame, features: Sequence[str]) -> DataFrame:
        """Returns each item's users, mean rating and features. A busy user counts for no more than another."""
        users = F.countDistinct(USER) if "time" in self.columns else F.count("*")
        rating = F.avg("value").cast("double") if self.has_ratings else F.lit(0.0)
        items = events.groupBy(ITEM).agg(users.alias(USERS), rating.alias(RATING))
        return items.join(self.features("item", features), ITEM, "left") if features else items

    def histories(self, events: DataFrame, places: DataFrame, features: Sequence[str], partitions: int) -> DataFrame:
        """Returns each user's items, by their `places` in the catalogue, with their values and the user's features."""
        event = F.struct("age", PLACE, F.col("value").cast("float").alias("value"))
        oldest_first = F.sort_array(F.collect_list(F.when(F.col(PLACE).isNotNull(), event)), asc=False)
        users = events.join(places, ITEM, "left").groupBy(USER).agg(oldest_first.alias("events"))
        users = users.select(USER, F.col("events")[PLACE].alias(ITEMS), F.col("events.value").alias(VALUES))
        return (
            users.join(self.features("user", features), USER, "left").repartition(partitions, USER)
            if features
            else users
        )

    @property
    def _is_usable(self) -> Column:
        conditions = [each.isNotNull() for each in self.columns.values()]
        if "rating" in self.columns and not self.has_ratings:
            conditions.append(self.columns["rating"] > 0)
        return functools.reduce(operator.and_, conditions)
