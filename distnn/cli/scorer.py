"""A saved model, applied to data as the command reads it."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from distnn.cli import images
from distnn.cli.inputs import read_known
from distnn.cli.model_folder import encodings_of, load_note
from distnn.cli.names import listed, shown
from distnn.cli.options import Dialect
from distnn.cli.read import Source, spark_pattern
from distnn.cli.session import start_spark
from distnn.cli.typed import Typed
from distnn.data import DecodeImage
from distnn.interop import load_stage
from distnn.spark import NeuralClassifierModel, NeuralRegressorModel
from distnn.spark.shipping import ship_distnn
from distnn.tabular.encodings import Category, Number, Time, Vector
from distnn.tabular.model import processing_of

TRUTH, PREDICTION, PROBABILITIES = "_distnn_truth", "_distnn_prediction", "_distnn_probabilities"

logger = logging.getLogger("distnn")


class Scored(NamedTuple):
    """`written` says which of the frame's columns has each of the data's, as the files have it."""

    frame: DataFrame
    written: dict[str, str]


class Scorer:
    def __init__(self, folder: str) -> None:
        self.stage, self._note, self._folder = load_stage(folder), load_note(folder), folder
        self._encodings = encodings_of(self.stage)

    def score(self, source: Source, dialect: Dialect, label: str | None = None) -> Scored:
        """Adds `PREDICTION`, a classifier's `PROBABILITIES` as an array, and the column `label` as `TRUTH`."""
        spark = start_spark()
        rows = self._table(spark, source, dialect, label) if source.is_table else self._images(spark, source, label)
        if self.stage.labels is None:
            regressor = NeuralRegressorModel.load(spark_pattern(self._folder)).setPredictionCol(PREDICTION)
            return rows._replace(frame=regressor.transform(rows.frame))
        classifier = (
            NeuralClassifierModel.load(spark_pattern(self._folder)).setPredictionCol("").setRawPredictionCol("")
        )
        frame = classifier.setPredictedLabelCol(PREDICTION).setProbabilityCol(PROBABILITIES).transform(rows.frame)
        return rows._replace(frame=frame.withColumn(PROBABILITIES, vector_to_array(F.col(PROBABILITIES))))

    def _table(self, spark: SparkSession, source: Source, dialect: Dialect, label: str | None) -> Scored:
        stage, note = self.stage, self._note
        wanted = {name: _family(self._encodings.get(name)) for name in stage.features}
        if label:
            wanted[label] = "text" if stage.labels and isinstance(stage.labels[0], str) else "number"
        orders = [note.columns, [name for name in note.columns if name != stage.label_col]] if note.columns else []
        width = next((each.size for each in self._encodings.values() if isinstance(each, Vector)), None)
        dialect = replace(dialect, missing=(*dialect.missing, *note.missing), earlier_marks=tuple(note.decimal_marks))
        table, typed = read_known(spark, source, dialect, wanted, orders, width, label)
        self._warn_of_new_categories(typed)

        inputs = {name: typed.columns[name] for name in stage.features}
        inputs |= {TRUTH: typed.columns[label]} if label else {}
        frame = typed.frame.select("*", *(F.col(column).alias(name) for name, column in inputs.items()))
        return Scored(frame, table.columns | table.exact)

    def _images(self, spark: SparkSession, source: Source, label: str | None) -> Scored:
        encoder = processing_of(self.stage).encoder
        [shape, *_] = encoder.shapes or [None]
        decodes = any(isinstance(step, DecodeImage) for step in encoder.transforms)
        if len(self.stage.features) > 1 or not (decodes or len(shape or ()) == 3):
            raise ValueError(f"{source.place} holds images, but the model takes {listed(self.stage.features)}.")
        frame = images.as_pixels(images.read_images(spark, source, training=False, labelled=bool(label)), shape)
        own = {name: name for name in frame.columns if name != "features"}
        frame = frame.withColumn(TRUTH, F.col("label")) if label else frame
        return Scored(frame.withColumnRenamed("features", self.stage.features[0]), own)

    def _warn_of_new_categories(self, typed: Typed) -> None:
        """A category that has been renamed since training would otherwise go unnoticed."""
        known = {name: each for name, each in self._encodings.items() if isinstance(each, Category) and each.values}
        if not known:
            return
        ship_distnn(typed.frame.sparkSession)
        new = typed.frame.select(*(typed.columns[name] for name in known))
        new = new.mapInArrow(functools.partial(_new_values, known), "name string, cells long, example string")
        for name, count, example in sorted(new.groupBy("name").agg(F.sum("cells"), F.min("example")).collect()):
            logger.warning(
                f"Column {name!r} has values that were rare or unseen in training, such as {shown(example)} "
                f"({count:,} rows)."
            )


def _family(encoding: Any) -> str | None:
    if isinstance(encoding, Category):
        return "text" if encoding.text else None
    return "number" if isinstance(encoding, Number) else "date" if isinstance(encoding, Time) else None


def _new_values(encodings: dict[str, Category], batches: Any) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for (name, encoding), column in zip(encodings.items(), batch.columns):
            if len(new := column.filter(pa.array(encoding.invalid(column))).drop_null()):
                row = {"name": name, "cells": len(new), "example": str(pc.min(new).as_py())}
                yield pa.RecordBatch.from_pylist([row])
