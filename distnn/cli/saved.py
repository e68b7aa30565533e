"""Opens a saved model for the commands, and reads data in the way that its training data was read."""

import functools
import logging
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from distnn.cli import columns, images, output
from distnn.cli.options import Dialect, cached, start_spark
from distnn.cli.read import Source, read_table, spark_pattern
from distnn.data import DecodeImage
from distnn.interop import load_stage
from distnn.spark import NeuralClassifierModel, NeuralRegressorModel
from distnn.spark.columns import quoted
from distnn.tabular.bags import Text
from distnn.tabular.columns import listed, shown
from distnn.tabular.encodings import Category, Encoding, Number, Time, Vector
from distnn.tabular.model import Encoder, processing_of
from distnn.tabular.targets import Several
from distnn.tabular.text_forms import Forms, Tally

logger = logging.getLogger("distnn")

Rows = tuple[DataFrame, dict[str, str]]  # The rows, and the column that has each of the data's as the files have it.


class SavedModel:
    """Loads a model's folder before Spark starts."""

    def __init__(self, folder: str) -> None:
        self.stage, self.note, self._folder = load_stage(folder), output.load_note(folder), folder
        self._encoder, self.target = processing_of(self.stage).encoder, processing_of(self.stage).target
        if isinstance(self.target, Several):
            raise ValueError(
                f"The model predicts {listed(self.stage.label_col)}, but the command takes one label. Use it in Python."
            )

    def rows(self, source: Source, dialect: Dialect) -> Rows:
        return self._read_table(source, dialect) if source.is_table else self._read_images(source)

    def labelled_rows(self, source: Source, dialect: Dialect, label: str, weight: str | None) -> DataFrame:
        """Returns the features, the label as the model spells it, and the weight."""
        if weight and not source.is_table:
            raise ValueError("--weight does not apply to images.")
        if weight == label:
            raise ValueError(f"{label!r} cannot be both the label and the weight.")
        if source.is_table:
            rows, _ = self._read_table(source, dialect, label, weight)
            rows = cached(rows.select(*map(quoted, dict.fromkeys([*self.stage.features, label, weight or label]))))
        else:
            rows = self._read_images(source, labelled=True)[0].withColumnRenamed("label", label)
        rows = columns.labelled(rows, label, source.place)
        return columns.with_classes(rows, label, self.stage.labels, source.place) if self.stage.labels else rows

    def in_spark(self) -> Any:
        kind = NeuralRegressorModel if self.stage.labels is None else NeuralClassifierModel
        return kind.load(spark_pattern(self._folder))

    def _read_table(
        self, source: Source, dialect: Dialect, label: str | None = None, weight: str | None = None
    ) -> Rows:
        stage, note = self.stage, self.note
        encodings = whole_encodings(stage.features, self._encoder)
        wanted = {name: family_for(encodings.get(name)) for name in stage.features}
        if weight:
            wanted.setdefault(weight, "number")
        if label:
            wanted[label] = "text" if stage.labels and isinstance(stage.labels[0], str) else "number"
        orders = [note.columns, [name for name in note.columns if name != stage.label_col]] if note.columns else []
        width = next((each.size for each in encodings.values() if isinstance(each, Vector)), None)
        table = read_table(start_spark(), source, note.applied_to(dialect), list(wanted), width)
        table, typed = columns.as_in_training(table, wanted, orders, label)
        if categories := {name: each for name, each in encodings.items() if isinstance(each, Category) and each.values}:
            _warn_of_new_values(typed, categories)

        inputs = {name: typed.columns[name] for name in wanted}
        frame = typed.frame.select("*", *(F.col(column).alias(name) for name, column in inputs.items()))
        return frame, table.columns | table.exact

    def _read_images(self, source: Source, labelled: bool = False) -> Rows:
        [shape, *_] = self._encoder.shapes or [None]
        decodes = any(isinstance(step, DecodeImage) for step in self._encoder.transforms)
        if len(self.stage.features) > 1 or not (decodes or len(shape or ()) == 3):
            raise ValueError(f"{source.place} holds images, but the model takes {listed(self.stage.features)}.")
        frame = images.as_inputs(images.read_images(start_spark(), source, training=False, labelled=labelled), shape)
        own = {name: name for name in frame.columns if name != "features"}
        return frame.withColumnRenamed("features", self.stage.features[0]), own


def whole_encodings(names: list[str], encoder: Encoder) -> dict[str, Encoding]:
    """Returns the encodings of those of the encoder's columns, here called `names`, that it takes whole."""
    whole = {each.name: each for each in encoder.encodings if not each.source}
    return {name: whole[own] for name, own in zip(names, encoder.names) if own in whole}


def family_for(encoding: Encoding | None) -> str | None:
    if isinstance(encoding, Text):
        return "text"
    if isinstance(encoding, Category):
        return "text" if encoding.text else None
    return "number" if isinstance(encoding, Number) else "date" if isinstance(encoding, Time) else None


def _warn_of_new_values(typed: columns.Typed, categories: dict[str, Category]) -> None:
    """Warns of unknown categories, as one that has been renamed since training would otherwise go unnoticed."""
    checked = {name: typed.columns[name] for name in sorted(categories)}
    for name, found in columns.tally(typed.frame, checked, functools.partial(_new_values, categories)).items():
        for count, example in found.values():
            logger.warning(
                f"Column {name!r} has values that were rare or unseen in training, such as {shown(example)} "
                f"({count:,} rows)."
            )


def _new_values(categories: dict[str, Category], name: str, cells: pa.Array) -> Forms:
    new = cells.filter(pa.array(categories[name].invalid(cells))).drop_null()
    return {"new": Tally(len(new), str(pc.min(new).as_py()))} if len(new) else {}
