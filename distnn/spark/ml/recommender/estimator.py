"""The Spark ML estimator that learns to recommend from a log of events."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pyspark import keyword_only
from pyspark.ml import Estimator
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame

from distnn import storage
from distnn.spark.ml.params import RecommenderParams, TrainerParams
from distnn.spark.ml.persistence import StageReader, StageWriter
from distnn.spark.ml.recommender.fit import fit_recommender
from distnn.spark.ml.recommender.model import NeuralRecommenderModel
from distnn.tabular import stage_format
from distnn.tabular.model import naming_params


class NeuralRecommender(Estimator, RecommenderParams, TrainerParams, MLReadable, MLWritable):
    """Learns which items each user is likely to want, from a row for each event. It takes the place of MLlib's `ALS`.

    Ids may have any type. Rows are implicit feedback unless `ratingCol` is set. With `timeCol`, it predicts what comes
    next. `explainParams()` describes every argument.
    """

    _input_kwargs: dict[str, Any]

    @keyword_only
    def __init__(
        self,
        *,
        userCol: str = "user",
        itemCol: str = "item",
        ratingCol: str | None = None,
        timeCol: str | None = None,
        userFeaturesCols: Sequence[str] = (),
        itemFeaturesCols: Sequence[str] = (),
        implicitPrefs: bool = False,
        coldStartStrategy: str = "nan",
        rank: int | None = None,
        epochs: int | None = None,
        batchSize: int | None = None,
        learningRate: float | None = None,
        replicas: int | None = None,
        seed: int = 0,
        categoricalCols: Sequence[str] = (),
        textCols: Sequence[str] = (),
        maxCategories: int = 10_000,
        checkpointDir: storage.Location | None = None,
        trainerOptions: Mapping[str, Any] | None = None,
        predictionCol: str = "prediction",
    ) -> None:
        super().__init__()
        self.setParams(**self._input_kwargs)

    def setParams(self, **params: Any) -> Any:
        """Sets any of the constructor's arguments."""
        return self._set(**params)

    def _fit(self, dataset: DataFrame) -> NeuralRecommenderModel:
        with naming_params():
            model = NeuralRecommenderModel(*fit_recommender(self, dataset))
        return self._copyValues(model._resetUid(self.uid))

    def write(self) -> StageWriter:
        return StageWriter(self, stage_format.pack({}, None))

    @classmethod
    def read(cls) -> StageReader:
        return StageReader(cls, lambda parts: cls())
