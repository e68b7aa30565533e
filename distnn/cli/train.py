"""Chooses a table's features, label and task, or a network for images, and fits a stage, for `distnn train`."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import click
import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn import manual_seed, storage
from distnn.cli import columns, images, output
from distnn.cli.columns import MAX_CLASSES, family_of
from distnn.cli.names import fold
from distnn.cli.options import Dialect, cached, naming_options, start_spark
from distnn.cli.read import Source, Table, find_source, read_table
from distnn.cli.saved import SavedModel
from distnn.spark.columns import quoted
from distnn.spark.ml.estimators import NeuralClassifier, NeuralRegressor, fit_model
from distnn.spark.ml.params import changed_params
from distnn.tabular.columns import ColumnFinder, listed, shown
from distnn.tabular.encodings import time_unit
from distnn.tabular.text_forms import MISSING_WORDS

logger = logging.getLogger("distnn")

_COLUMN_OPTIONS = ("label", "task", "features", "ignore", "categorical", "text")
_TABLE_OPTIONS = (*_COLUMN_OPTIONS, "weight", "preset", "hidden", "initial_model")
_IMAGE_OPTIONS = ("network", "image_size", "augment")
_KEPT_PARAMS = ["loss", "variancePower", "epsilon", "quantileProbabilities", "threshold", "thresholds", "classWeight"]
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|row|no|nr))$|[a-z]I[dD]$")
_MAX_NUMERIC_CLASSES = 20
_NESTED_TYPES = T.ArrayType | T.MapType | T.StructType


@dataclass(frozen=True)
class TrainOptions:
    """The options of `distnn train`. Where one is None, the stage chooses."""

    label: str | None
    task: str | None
    features: tuple[str, ...]
    ignore: tuple[str, ...]
    categorical: tuple[str, ...]
    text: tuple[str, ...]
    weight: str | None
    balanced: bool
    threshold: float | None
    loss: str | None
    quantiles: list[float] | None
    initial_model: str | None
    validation: str | None
    patience: int | None
    preset: str | None
    epochs: int | None
    batch_size: int | None
    lr: float | None
    hidden: list[int] | None
    network: str | None
    image_size: int | None
    augment: bool
    user: str | None
    item: str | None
    time: str | None
    rating: str | None
    user_features: tuple[str, ...]
    item_features: tuple[str, ...]
    seed: int
    replicas: int | None
    checkpoint_dir: str | None

    def first_of(self, *names: str) -> str | None:
        """Returns the first of these options that is given, as it is written."""
        return next((f"--{name.replace('_', '-')}" for name in names if getattr(self, name)), None)

    def training_params(self) -> dict[str, Any]:
        """Returns the Params that every estimator has."""
        params: dict[str, Any] = {"epochs": self.epochs, "batchSize": self.batch_size, "learningRate": self.lr}
        folder = self.checkpoint_dir and storage.absolute(self.checkpoint_dir)
        return params | {"seed": self.seed, "replicas": self.replicas, "checkpointDir": folder}


class _Data(NamedTuple):
    """The rows to fit, with the Params that follow from them. `classes` is None for a regression."""

    rows: DataFrame
    validation: DataFrame | None
    classes: list[Any] | None
    params: dict[str, Any]
    note: output.Note


def train(path: str, out: str, overwrite: bool, dialect: Dialect, options: TrainOptions) -> None:
    source = find_source(path, dialect.format)
    held_out = find_source(options.validation, dialect.format) if options.validation else None
    if unfit := options.first_of(*(_IMAGE_OPTIONS if source.is_table else _TABLE_OPTIONS)):
        raise ValueError(f"{unfit} does not apply to {'a table' if source.is_table else 'images'}.")
    if options.initial_model and (unfit := options.first_of(*_COLUMN_OPTIONS)):
        raise ValueError(f"--initial-model has chosen the columns and how they are read. Leave out {unfit}.")
    if options.patience and not held_out:
        raise ValueError("--patience needs --validation, the data to watch.")
    if held_out and held_out.is_table != source.is_table:
        raise ValueError(f"Of {source.place} and {held_out.place}, one is a table and the other images.")
    read = _read_as_before if options.initial_model else _read_table if source.is_table else _read_images
    inputs = path, options.validation, options.checkpoint_dir, options.initial_model
    with output.writing(out, overwrite, output.MODEL, inputs) as draft:
        data = read(source, held_out, dialect, options)
        output.save_model(_fit(data, options), data.note, draft)
    click.echo(f"Saved the model to {storage.without_credentials(out)}")


def _fit(data: _Data, options: TrainOptions) -> Any:
    rows, validation, classes, label = data.rows, data.validation, data.classes, data.params["labelCol"]
    if classes is None and (unfit := options.first_of("balanced", "threshold")):
        raise ValueError(f"{unfit} is for classes, but {label!r} is regressed. Pass --task classify, or drop it.")
    if classes is not None and (unfit := options.first_of("loss", "quantiles")):
        raise ValueError(f"{unfit} is for amounts, but {label!r} is classified. Pass --task regress, or drop it.")
    if options.initial_model:
        logger.info("Going on from the model of %r.", label)
    elif classes is None:
        logger.info("Regressing %r.%s", label, "" if options.task else " If it holds classes, pass --task classify.")
    else:
        is_guess = not options.task and data.note.columns and not isinstance(classes[0], str | bool)
        hint = " If they are amounts, pass --task regress." if is_guess else ""
        logger.info("Classifying %r into %s.%s", label, listed(classes), hint)
    if validation is not None:
        if classes is not None:
            validation = columns.with_classes(validation, label, classes, "The validation data")
        # A union with no rows gives both the same columns and types.
        rows, validation = rows.unionByName(validation.limit(0), True), validation.unionByName(rows.limit(0), True)
    chosen: dict[str, Any] = {
        "classWeight": "balanced" if options.balanced else None,
        "threshold": options.threshold,
        "loss": options.loss,
        "quantileProbabilities": options.quantiles,
        "patience": options.patience,
        "preset": options.preset,
        "hiddenLayers": options.hidden,
        **options.training_params(),
        # No such column is read. The Param allows `patience`, and is part of a checkpoint's fingerprint.
        "validationIndicatorCol": options.validation and "_distnn_validation",
    }
    params = data.params | {name: value for name, value in chosen.items() if value is not None}
    stage = NeuralRegressor(**params) if classes is None else NeuralClassifier(**params)
    try:
        return fit_model(stage, rows, validation, seen_labels_only="model" not in params)
    except (ValueError, TypeError) as error:
        raise ValueError(naming_options(str(error))) from error


def _read_images(source: Source, held_out: Source | None, dialect: Dialect, options: TrainOptions) -> _Data:
    spark = start_spark()
    rows = images.read_images(spark, source, training=True, labelled=True)
    validation = held_out and images.read_images(spark, held_out, training=False, labelled=True)
    classes = _find_classes(rows, "label", "classify", as_written=True) or []
    if source.format != "images":
        classes = list(range(classes[-1] + 1))
    manual_seed(options.seed)
    params = images.network_params(source, options.network, options.image_size, options.augment, len(classes))
    params |= {"featuresCol": "features", "labelCol": "label", "categoricalCols": ["label"]}
    shape, note = params.get("inputShape"), output.Note([], list(dialect.missing), [])
    return _Data(
        images.as_inputs(rows, shape), validation and images.as_inputs(validation, shape), classes, params, note
    )


def _read_table(source: Source, held_out: Source | None, dialect: Dialect, options: TrainOptions) -> _Data:
    spark = start_spark()
    table = read_table(spark, source, dialect, [options.label or "label"])
    table = table.with_fields([*options.features, *filter(None, [options.label, options.weight])])
    try:
        label = table.find(options.label or "label")
    except ValueError as error:
        raise ValueError(f"{'' if options.label else 'Pass --label, the column to predict: '}{error}") from None
    weights = [table.find(options.weight)] if options.weight else []
    if label in weights:
        raise ValueError(f"{label!r} cannot be both the label and the weight.")
    categorical, text = (list(map(table.find_part, names)) for names in (options.categorical, options.text))
    features = _features(table, options, [label, *weights])
    plain = {field.name for field in table.frame.schema if not isinstance(field.dataType, _NESTED_TYPES)}
    strings = {name for name in [*categorical, *text] if table.columns.get(name) in plain}
    wanted = {name: "text" if name in strings else None for name in [*features, label]}
    typed = columns.with_types(table, wanted | dict.fromkeys(weights, "number"), label=label)
    if empty := [name for name in features if name in typed.empty]:
        logger.warning("Leaving out %s, with no values.", listed(empty))
    features = [name for name in features if name not in empty]

    rows = cached(typed.select([*features, label, *weights]))
    if ids := _row_ids(rows, [] if options.features else [name for name in features if name not in strings]):
        logger.info("Leaving out %s, as it only numbers the rows. To use it, list it in --features.", listed(ids))
        features, rows = [name for name in features if name not in ids], rows.drop(*map(quoted, ids))
    if not features:
        raise ValueError(f"{source.place} has no column to learn {label!r} from.")
    rows = _usable_rows(rows, label, weights, source.place)
    families = {field.name: family_of(field.dataType) for field in rows.schema}
    for family in dict.fromkeys(families[name] for name in features):
        title = {"text": "text", None: "they are stored"}.get(family, f"{family}s")
        logger.info("Reading as %s: %s.", title, listed([name for name in features if families[name] == family]))

    validation, note = None, output.Note(list(table.columns), list(dialect.missing), list(typed.decimal_marks))
    if held_out:
        width = rows.schema["features"].metadata.get("numFeatures") if source.format == "libsvm" else None
        other = read_table(spark, held_out, replace(dialect, training_marks=note.decimal_marks), list(families), width)
        _, typed = columns.as_in_training(other, families, [note.columns], label)
        validation = _usable_rows(cached(typed.select(families)), label, weights, held_out.place)
    params = {
        "featuresCol": features,
        "labelCol": label,
        "categoricalCols": _among(categorical, [*features, label]),
        "textCols": _among(text, features),
        "weightCol": next(iter(weights), None),
    }
    return _Data(rows, validation, _find_classes(rows, label, options.task, label in categorical), params, note)


def _read_as_before(source: Source, held_out: Source | None, dialect: Dialect, options: TrainOptions) -> _Data:
    """Reads the columns of --initial-model, and takes its loss, quantiles and threshold unless the options set them."""
    saved = SavedModel(str(options.initial_model))
    stage, label = saved.stage, saved.stage.label_col
    rows = saved.labelled_rows(source, dialect, label, options.weight)
    validation = held_out and saved.labelled_rows(held_out, dialect, label, options.weight)
    initial = saved.in_spark()
    kept = {name: initial._value(name) for name in changed_params(initial).intersection(_KEPT_PARAMS)}
    params = {"featuresCol": stage.features, "labelCol": label, "weightCol": options.weight, "initialModel": stage}
    note = saved.note._replace(missing=list(dict.fromkeys([*saved.note.missing, *dialect.missing])))
    return _Data(rows, validation, stage.labels, kept | params, note)


def _among(names: list[str], used: list[str]) -> list[str]:
    """Returns the names that are `used` columns or their fields, in the order of those."""
    finder = ColumnFinder(used, str)
    found = sorted((finder.find_path(name)[0], name) for name in set(names))
    return [name for places, name in found if places]


def _features(table: Table, options: TrainOptions, reserved: list[str]) -> list[str]:
    """Returns the feature columns sorted by name, so that the model does not depend on their order in the file."""
    chosen = {table.find(name) for name in options.features}
    if both := chosen & set(reserved):
        raise ValueError(f"{listed(sorted(both))} cannot be a feature, as it is the label or the weight.")
    ignored = {table.find(name) for name in options.ignore} | set(reserved)
    if not chosen and (unnamed := [name for name in table.unnamed if name not in ignored]):
        logger.info("Leaving out %s, with no name in the header.", listed(unnamed))
    return sorted((chosen or set(table.columns) - set(table.unnamed)) - ignored, key=lambda name: (fold(name), name))


def _row_ids(rows: DataFrame, names: list[str]) -> list[str]:
    """Finds the columns that only number the rows. In a sorted file they reveal the label, but not for new rows.

    Their whole numbers never repeat, and either their name says "id", or they lie too close together for that to be
    chance.
    """
    names = [name for name in names if family_of(rows.schema[name].dataType) in ("number", "text")]
    numbers = [F.expr(f"try_cast(c{index} AS decimal(38, 6))") for index in range(len(names))]
    wholes = rows.select(*(quoted(name).alias(f"c{index}") for index, name in enumerate(names)))
    wholes = wholes.select(*(F.when(each % 1 == 0, each).alias(f"c{index}") for index, each in enumerate(numbers)))
    ranges = (F.struct(F.count(each), F.min(each), F.max(each)) for each in wholes.columns)
    [(total, *found)] = wholes.agg(F.count("*"), *ranges).collect()
    ids = []
    for name, column, (count, least, greatest) in zip(names, wholes.columns, found):
        if not count == total > 1:
            continue
        is_dense = total**2 > 20 * (greatest - least) >= 20 * (total - 1)  # Chance would give ten repeats.
        is_suspect = _ID_NAME.search(name) or (is_dense and not time_unit(name, float(least), float(greatest)))
        if is_suspect and wholes.select(column).distinct().count() == total:
            ids.append(name)
    return ids


def _usable_rows(rows: DataFrame, label: str, weights: list[str], place: str) -> DataFrame:
    """Leaves out the rows with no label. Any other row must have a weight."""
    rows = columns.labelled(rows, label, place)
    for name in weights:
        if count := rows.where(~columns.has_value(rows, name)).count():
            raise ValueError(f"{count:,} rows of {place} have no weight in {name!r}. Give them one, or remove them.")
    return rows


def _find_classes(frame: DataFrame, label: str, task: str | None, as_written: bool) -> list[Any] | None:
    """Returns the label's values, or None if it is to be regressed. "NA" among them is an error unless `as_written`."""
    kind = frame.schema[label].dataType
    is_number = isinstance(kind, T.NumericType)
    if not is_number and (task == "regress" or not isinstance(kind, T.StringType | T.BooleanType)):
        raise ValueError(f"Cannot {task or 'predict'} {label!r}, which holds values of type {kind.simpleString()}.")
    if task == "regress":
        return None
    counts = columns.label_counts(frame, label)
    values, subject = list(counts), f"The label {label!r}"
    fractions = [value for value in values if is_number and value % 1]
    if task is None and is_number and (fractions or len(values) > _MAX_NUMERIC_CLASSES):
        if not fractions and _may_be_codes(counts):
            raise ValueError(
                f"{subject} has {len(values):,} whole numbers, from {values[0]} to {values[-1]}, which may "
                "be classes or amounts. Pass --task classify or --task regress."
            )
        return None
    if fractions:
        raise ValueError(
            f"{subject} has {fractions[0]}, which is not whole. If it names a class, pass --categorical {label!r}."
        )
    if len(values) > MAX_CLASSES:
        raise ValueError(f"{subject} has over {MAX_CLASSES:,} values, too many for classes. Is it an id?")
    if not as_written and (word := next((value for value in values if value in MISSING_WORDS), None)):
        raise ValueError(
            f"{subject} is {word!r} in {counts[word]:,} rows. If that is a class, pass --categorical "
            f"{label!r}. If it means that they have no label, pass --na {word}."
        )
    if len(values) < 2:
        raise ValueError(f"{subject} is {shown(values[0])} in every row. There is nothing to learn.")
    return values


def _may_be_codes(counts: dict[Any, int]) -> bool:
    """Tells class codes from amounts, which seldom repeat, or else fill a range and thin out at its ends as ages do."""
    values, rows = np.array(list(counts), float), np.array(list(counts.values()))
    if len(values) > MAX_CLASSES or rows.mean() < 3:
        return False
    has_gaps = np.median(np.diff(values)) > 1
    has_fixed_width = values[0] >= 100 and len(str(int(values[0]))) == len(str(int(values[-1])))
    is_numbering = values[0] in (0, 1) and rows[len(rows) * 3 // 4 :].mean() >= rows.mean() / 2
    return bool(has_gaps or has_fixed_width or is_numbering)
