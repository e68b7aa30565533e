"""The Spark ML model that `NeuralRecommender` returns."""

from __future__ import annotations

import operator
import uuid
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml import Model
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn.arguments import whole_number
from distnn.data.columns import plain_errors
from distnn.formats.envelope import DamagedError
from distnn.recommend import stage_format
from distnn.recommend.histories import Histories
from distnn.recommend.model import FittedRecommender, new_item_factors, user_factors, with_items
from distnn.spark.columns import arrow_type, column_of, columns_of, find_fields
from distnn.spark.engine import MAX_RESTARTS, TIMEOUT_S, Engine
from distnn.spark.ml.params import RecommenderParams
from distnn.spark.ml.persistence import StageReader, StageWriter
from distnn.spark.ml.recommender import retrieval
from distnn.spark.ml.recommender.events import ITEM, ITEMS, PLACE, USER, VALUES, Log, features_by, id_of, partitions_for
from distnn.spark.ml.recommender.factors import collected, item_places, item_table, pinned_users, spark_type, user_table
from distnn.spark.predict import with_scores
from distnn.spark.trainer import engine_of
from distnn.tabular.columns import ColumnFinder, listed
from distnn.tabular.stage_format import Part
from distnn.train.history import History

_EVENTS_PER_USER = 10  # A user's factors take about as much room as so many events.


class NeuralRecommenderModel(Model, RecommenderParams, MLReadable, MLWritable):
    """A fitted `NeuralRecommender`, with the methods and the schemas of MLlib's `ALSModel`.

    A score is the inner product of a user's factors and an item's. `exclude` is always a DataFrame of pairs that are
    not to be recommended, such as the training events.
    """

    def __init__(self, fitted: FittedRecommender, users: DataFrame, history: History) -> None:
        super().__init__()
        self._fitted, self._users, self._history = fitted, users, history

    @property
    def stage(self) -> FittedRecommender:
        """The items and the network, which recommend for one user's history and need no Spark."""
        return self._fitted

    @property
    def history(self) -> History:
        return self._history

    @property
    def userFactors(self) -> DataFrame:
        """Each user's `id`, and `features`, an array of floats."""
        return self._users

    @property
    def itemFactors(self) -> DataFrame:
        """Each item's `id`, and `features`, an array of floats."""
        return item_table(self._users.sparkSession, self._fitted)

    def recommendForAllUsers(self, numItems: int, exclude: DataFrame | None = None) -> DataFrame:
        """Returns each user's `recommendations`: the best items, each with its score as `rating`."""
        return self._for_users(self._users, numItems, exclude)

    def recommendForUserSubset(self, dataset: DataFrame, numItems: int, exclude: DataFrame | None = None) -> DataFrame:
        """Does the same for the users in `dataset`. An unknown one is left out, unless it has the user's features."""
        users = self._users.join(
            dataset.select(self._id(dataset, "user").alias(USER)), F.col("id") == F.col(USER), "semi"
        )
        if names := self._features(dataset, "user"):
            new = self._described(dataset, "user", names).join(self._users, F.col("id") == F.col(USER), "anti")
            no_events = {ITEMS: F.array().cast("array<int>"), VALUES: F.array().cast("array<float>")}
            users = users.union(user_table(new.withColumns(no_events), self._fitted, names))
        return self._for_users(users, numItems, exclude)

    def recommendForAllItems(self, numUsers: int, exclude: DataFrame | None = None) -> DataFrame:
        """Returns each item's `recommendations`: the users for whom it scores highest."""
        return self._for_items(slice(None), numUsers, exclude)

    def recommendForItemSubset(self, dataset: DataFrame, numUsers: int, exclude: DataFrame | None = None) -> DataFrame:
        """Does the same for the items in `dataset`. An unknown one is left out, unless it has the item's features."""
        model = self.withItems(dataset) if self._features(dataset, "item") else self
        wanted = dataset.select(self._id(dataset, "item").alias(ITEM)).distinct().join(model._places(), ITEM)
        found = collected(self._engine(), wanted.select(PLACE), PLACE, "finding the items")
        return model._for_items(found[PLACE].to_numpy() if found else slice(0), numUsers, exclude)

    def similarItems(self, numItems: int) -> DataFrame:
        """Returns each item's `recommendations`: the other items that are most like it, with a cosine as `rating`."""
        fitted, k, name = self._fitted, whole_number("numItems", numItems, 1), self.getItemCol()
        vectors = fitted.item_factors[:, : fitted.network.width]
        found = retrieval.similar_items(self._users.sparkSession, fitted.item_ids, vectors, k, name)
        return found.toDF(name, "recommendations")

    def withItems(self, dataset: DataFrame) -> NeuralRecommenderModel:
        """Returns a model that can also recommend the new items in `dataset`, by their features. It trains nothing."""
        if not self.getItemFeaturesCols():
            raise ValueError("The model was fitted without itemFeaturesCols, so it can tell nothing of a new item.")
        names, model = self._features(dataset, "item", required=True), self.copy()
        new = self._described(dataset, "item", names).join(self._places(), ITEM, "anti")
        if columns := collected(self._engine(), new, ITEM, "reading the new items"):
            ids, *features = columns.values()
            with plain_errors():
                model._fitted = with_items(self._fitted, ids, features)
        return model

    def withEvents(self, dataset: DataFrame) -> NeuralRecommenderModel:
        """Returns a model in which the users of `dataset`, new or known, have the factors of their events there.

        So it must have each such user's whole history. It trains nothing. New items are taken in as by `withItems` if
        `dataset` has their features, and are otherwise left out.
        """
        model = self.withItems(dataset) if self._features(dataset, "item") else self.copy()
        log, engine = Log.of(dataset, self, [self._id_type("user"), self._id_type("item")]), self._engine()
        if (log.has_ratings, "time" in log.columns) != (
            self._fitted.scoring.spread is not None,
            self._fitted.network.ordered,
        ):
            raise ValueError("ratingCol, implicitPrefs and timeCol must be set or unset as they were in the fit.")
        names, (rows, _) = self._features(dataset, "user", required=True), log.measure(engine)
        partitions = partitions_for(engine, rows + _EVENTS_PER_USER * self._users.count())
        histories = log.histories(log.events(partitions), model._places(), names, partitions)
        new = user_table(histories, model._fitted, names)
        others = self._users.join(histories.select(USER), F.col("id") == F.col(USER), "anti")
        model._users = pinned_users(engine, others.union(new).repartition(partitions, "id"))
        return model

    def _transform(self, dataset: DataFrame) -> DataFrame:
        output = self.getPredictionCol()
        if not hasattr(type(dataset), "sparkSession"):
            raise TypeError(f"transform takes a Spark DataFrame, not a {type(dataset).__name__}. See model.stage.")
        if output.lower() in map(str.lower, dataset.columns):
            raise ValueError(f"The DataFrame already has a column '{output}'. Drop it, or set predictionCol.")
        user, vector, item, place = (f"distnn_{uuid.uuid4().hex}" for _ in range(4))
        rows = dataset.join(self._users.toDF(user, vector), self._id(dataset, "user") == F.col(user), "left")
        rows = rows.join(self._places().toDF(item, place), self._id(dataset, "item") == F.col(item), "left")
        of_users, of_items = self._features(dataset, "user"), self._features(dataset, "item")
        is_new_user = F.isnull(user) & self._is_described(dataset, "user", of_users)
        is_new_item = F.isnull(item) & self._is_described(dataset, "item", of_items)
        inputs = [F.col(vector), F.col(place), is_new_user, is_new_item, *columns_of(dataset, [*of_users, *of_items])]
        score = partial(_score, self._fitted, len(of_users))
        scored = with_scores(rows, inputs, score, T.StructField(f"{item}_score", T.FloatType()))
        scores = F.col(f"{item}_score")
        if self.getColdStartStrategy() == "drop":  # Spark would push a filter down, and so score each row twice.
            scores = F.explode(F.filter(F.array(scores), lambda each: ~F.isnan(each)))
        return scored.select("*", scores.alias(output)).drop(user, vector, item, place, f"{item}_score")

    def _for_users(self, users: DataFrame, k: int, exclude: DataFrame | None) -> DataFrame:
        items, k = (self._fitted.item_ids, self._fitted.item_factors), whole_number("numItems", k, 1)
        found = retrieval.for_users(users, *items, k, self._pairs(exclude), self.getItemCol())
        return found.toDF(self.getUserCol(), "recommendations")

    def _for_items(self, places: Any, k: int, exclude: DataFrame | None) -> DataFrame:
        places, k = np.arange(len(self._fitted.item_ids))[places], whole_number("numUsers", k, 1)
        items = self._fitted.item_ids.take(places), self._fitted.item_factors[places]
        found = retrieval.for_items(self._users, *items, k, self._pairs(exclude), self.getUserCol())
        return found.toDF(self.getItemCol(), "recommendations")

    def _pairs(self, exclude: DataFrame | None) -> DataFrame | None:
        if exclude is None:
            return None
        if not hasattr(type(exclude), "sparkSession"):
            raise TypeError(f"exclude takes a DataFrame of users and items, not a {type(exclude).__name__}.")
        return exclude.select(self._id(exclude, "user").alias(USER), self._id(exclude, "item").alias(ITEM))

    def _id_type(self, role: str) -> T.DataType:
        return self._users.schema["id"].dataType if role == "user" else spark_type(self._fitted.item_ids)

    def _id(self, df: DataFrame, role: str) -> Column:
        return id_of(df, self._value(f"{role}Col"), f"{role}Col", self._id_type(role))

    def _features(self, df: DataFrame, role: str, required: bool = False) -> list[str]:
        """Returns the columns of the users' or the items' features, or none if `df` has none of them."""
        param, finder = f"{role}FeaturesCols", ColumnFinder(df.columns)
        names, encoder = self._value(param), getattr(self._fitted, f"{role}_encoder")
        if len(names) != len(fitted := encoder.names if encoder else []):
            raise ValueError(f"The model was fitted to the {role} features [{listed(fitted)}], but {param} is {names}.")
        absent = [name for name in names if not finder.find_path(name)[0]]
        if absent == names and not (required and names):
            return []
        if absent:
            fix = "Add them" if required else "Add them, or to use only known ids drop the others"
            raise ValueError(f"Of {param}, the DataFrame lacks {listed(absent)}. {fix}.")
        fields = find_fields(df, names, param)
        with plain_errors():
            encoder.check_types([arrow_type(field.dataType) for field in fields])
        return [field.name for field in fields]

    def _is_described(self, df: DataFrame, role: str, names: list[str]) -> Column:
        """Tells which rows have an id and a value for some feature."""
        values = (column_of(field).isNotNull() for field in find_fields(df, names, f"{role}FeaturesCols"))
        return self._id(df, role).isNotNull() & reduce(operator.or_, values, F.lit(False))

    def _described(self, df: DataFrame, role: str, names: list[str]) -> DataFrame:
        rows = df.where(self._is_described(df, role, names))
        return features_by(rows, self._id(df, role), USER if role == "user" else ITEM, names)

    def _places(self) -> DataFrame:
        return item_places(self._users.sparkSession, self._fitted.item_ids)

    def _engine(self) -> Engine:
        return engine_of(self._users.sparkSession, TIMEOUT_S, MAX_RESTARTS, False)

    def write(self) -> StageWriter:
        run = {"replicas": self.history.replicas, "restart_causes": self.history.restart_causes}
        parts = stage_format.parts_of(self._fitted, run=run, users=self._users.count())
        return StageWriter(self, parts, users=self._users)

    @classmethod
    def read(cls) -> StageReader:
        return StageReader(cls, cls._from_parts, has_users=True)

    @classmethod
    def _from_parts(cls, parts: list[Part], users: DataFrame) -> NeuralRecommenderModel:
        fitted, saved = stage_format.recommender_from(parts)
        if (count := users.count()) != saved["users"]:
            raise DamagedError(f"it is damaged (it has {count:,} users, where {saved['users']:,} were saved)")
        return cls(fitted, users, History(saved["history"], **saved["run"]))

    def __repr__(self) -> str:
        items, rank = self._fitted.item_factors.shape
        return f"{type(self).__name__}: uid={self.uid}, rank={rank}, items={items}"


def _score(model: FittedRecommender, user_features: int, arrays: Sequence[pa.Array]) -> pa.Array:
    """`arrays` has the users' factors and the items' places, which are null if unknown, then whether each of the two is
    new and has features, and then those.
    """
    vectors, places, *features = arrays
    users, items = np.full((2, len(places), model.item_factors.shape[1]), np.nan, np.float32)
    masks = vectors.is_valid(), places.is_valid(), features.pop(0), features.pop(0)
    has_user, has_item, is_new_user, is_new_item = (each.to_numpy(zero_copy_only=False) for each in masks)
    users[has_user] = vectors.flatten().to_numpy().reshape(-1, users.shape[1])
    items[has_item] = model.item_factors[places.drop_null().to_numpy()]
    with plain_errors():
        if is_new_user.any():
            own = [each.filter(is_new_user) for each in features[:user_features]]
            users[is_new_user] = user_factors(model, Histories.empty(len(own[0])), own)
        if is_new_item.any():
            items[is_new_item] = new_item_factors(
                model, [each.filter(is_new_item) for each in features[user_features:]]
            )
    return pa.array((users * items).sum(1))
