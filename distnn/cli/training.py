"""`distnn train`."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import click
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from distnn import storage
from distnn.cli import images, labels
from distnn.cli.choices import Choices
from distnn.cli.inputs import named, read_known
from distnn.cli.model_folder import MODEL, Note, save_model
from distnn.cli.names import fold, listed, quoted
from distnn.cli.options import Dialect
from distnn.cli.publishing import publishing
from distnn.cli.read import Source, Table, find_source, read_table
from distnn.cli.session import start_spark
from distnn.cli.typed import family_of, with_types
from distnn.spark import NeuralClassifier, NeuralRegressor
from distnn.spark.ml.estimators import fit_model
from distnn.tabular.encodings import time_unit

logger = logging.getLogger("distnn")

_HELD_OUT = "_distnn_validation"
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|row|no|nr))$|[a-z]I[dD]$")


class _Job(NamedTuple):
    rows: DataFrame
    validation: DataFrame | None
    classes: list[Any] | None
    params: dict[str, Any]
    columns: list[str]
    decimal_marks: Sequence[str] = ()


def train(data: str, out: str, overwrite: bool, dialect: Dialect, choices: Choices) -> None:
    source = find_source(data, dialect.format)
    held_out = find_source(choices.validation, dialect.format) if choices.validation else None
    choices.check(source.is_table)
    if held_out and held_out.is_table != source.is_table:
        raise ValueError(f"Of {source.place} and {held_out.place}, one is a table and the other images.")
    with publishing(out, overwrite, MODEL, [data, choices.validation, choices.checkpoint_dir]) as draft:
        job = (_table_job if source.is_table else _image_job)(start_spark(), source, held_out, dialect, choices)
        fitted = _fit(job, choices)
        save_model(fitted, Note(job.columns, list(dialect.missing), list(job.decimal_marks)), draft)
    click.echo(f"Saved the model to {storage.without_credentials(out)}")


def _fit(job: _Job, choices: Choices) -> Any:
    rows, params, label = job.rows, job.params | choices.params(), job.params["labelCol"]
    if job.classes is None:
        if choices.balanced:
            raise ValueError(
                f"--balanced is for classes, but {label!r} is regressed. Pass --task classify, or drop it."
            )
        logger.info("Regressing %r.%s", label, "" if choices.task else " If it holds classes, pass --task classify.")
    else:
        doubt = not choices.task and job.columns and not isinstance(job.classes[0], str | bool)
        advice = " If they are amounts, pass --task regress." if doubt else ""
        logger.info("Classifying %r into %s.%s", label, listed(job.classes), advice)
    if (validation := job.validation) is not None:
        if job.classes is not None:
            index = labels.class_index(validation, label, job.classes, "The validation data")
            validation = validation.withColumn(label, F.array(*map(F.lit, job.classes))[index])
        if "path" in rows.columns and "path" not in validation.columns:
            validation = validation.withColumn("path", F.lit(None).cast("string"))
        params["validationIndicatorCol"] = _HELD_OUT
    stage = NeuralRegressor(**params) if job.classes is None else NeuralClassifier(**params)
    try:
        return fit_model(stage, rows, validation, seen_labels_only="model" not in params)
    except ValueError as error:
        raise ValueError(str(error).replace("categoricalCols", "--categorical")) from error


def _table_job(
    spark: SparkSession, source: Source, held_out: Source | None, dialect: Dialect, choices: Choices
) -> _Job:
    table = read_table(spark, source, dialect, [choices.label or "label"])
    try:
        label = table.find(choices.label or "label")
    except ValueError as error:
        raise ValueError(f"{'' if choices.label else 'Pass --label, the column to predict: '}{error}") from None
    weights = [table.find(choices.weight)] if choices.weight else []
    if label in weights:
        raise ValueError(f"{label!r} cannot be both the label and the weight.")
    categorical = [table.find(name) for name in choices.categorical]
    features = _features(table, choices, [label, *weights])
    wanted = {name: "text" if name in categorical else None for name in [*features, label]}
    typed = with_types(table, wanted | dict.fromkeys(weights, "number"), label=label)
    if empty := [name for name in features if name in typed.empty]:
        logger.warning("Leaving out %s, with no values.", listed(empty))
    features = [name for name in features if name not in empty]

    rows = named(typed, [*features, label, *weights]).persist()  # The fit reads them more than once.
    click.get_current_context().call_on_close(rows.unpersist)
    guessed = [] if choices.features else [name for name in features if name not in categorical]
    if ids := _row_ids(rows, guessed):
        logger.info("Leaving out %s, as it only numbers the rows. To use it, list it in --features.", listed(ids))
        features, rows = [name for name in features if name not in ids], rows.drop(*map(quoted, ids))
    if not features:
        raise ValueError(f"{source.place} has no column to learn {label!r} from.")
    rows = labels.labelled(rows, label, source.place)
    _check_weights(rows, weights, source.place)
    families = {field.name: family_of(field.dataType) for field in rows.schema}
    for family in dict.fromkeys(families[name] for name in features):
        title = {"text": "categories", None: "they are stored"}.get(family, f"{family}s")
        logger.info("Reading as %s: %s.", title, listed([name for name in features if families[name] == family]))
    codes = [name for name in [*features, label] if name in categorical]
    params = {
        "featuresCol": features,
        "labelCol": label,
        "categoricalCols": codes,
        "weightCol": next(iter(weights), None),
    }
    validation = None
    if held_out:
        width = rows.schema["features"].metadata.get("numFeatures") if source.format == "libsvm" else None
        alike = replace(dialect, earlier_marks=tuple(typed.decimal_marks))
        _, other = read_known(spark, held_out, alike, families, [list(table.columns)], width, label)
        validation = labels.labelled(named(other, list(families)), label, held_out.place)
        _check_weights(validation, weights, held_out.place)
    classes = labels.find_classes(rows, label, choices.task, label in categorical)
    return _Job(rows, validation, classes, params, list(table.columns), typed.decimal_marks)


def _row_ids(rows: DataFrame, names: list[str]) -> list[str]:
    """The columns that only number the rows. In a sorted file they give the label away, and then fail on new rows.

    Their whole numbers never repeat, and either their name says "id", or they lie too close together to be measured.
    """
    names = [name for name in names if family_of(rows.schema[name].dataType) in ("number", "text")]
    numbers = [F.expr(f"try_cast(c{place} AS decimal(38, 6))") for place in range(len(names))]
    wholes = rows.select(*(quoted(name).alias(f"c{place}") for place, name in enumerate(names)))
    wholes = wholes.select(*(F.when(each % 1 == 0, each).alias(f"c{place}") for place, each in enumerate(numbers)))
    facts = (F.struct(F.count(each), F.min(each), F.max(each)) for each in wholes.columns)
    [(total, *found)] = wholes.agg(F.count("*"), *facts).collect()
    ids = []
    for name, column, (count, least, greatest) in zip(names, wholes.columns, found):
        if not count == total > 1:
            continue
        is_crowded = total**2 > 20 * (greatest - least) >= 20 * (total - 1)  # Chance would give ten repeats.
        is_suspect = _ID_NAME.search(name) or (is_crowded and not time_unit(name, float(least), float(greatest)))
        if is_suspect and wholes.select(column).distinct().count() == total:
            ids.append(name)
    return ids


def _check_weights(rows: DataFrame, weights: list[str], place: str) -> None:
    for name in weights:
        if count := rows.where(~labels.has_value(rows, name)).count():
            raise ValueError(f"{count:,} rows of {place} have no weight in {name!r}. Give them one, or remove them.")


def _features(table: Table, choices: Choices, reserved: list[str]) -> list[str]:
    """In the order of their names, so that the model does not depend on the file's."""
    chosen = {table.find(name) for name in choices.features}
    if both := chosen & set(reserved):
        raise ValueError(f"{listed(sorted(both))} cannot be a feature, as it is the label or the weight.")
    ignored = {table.find(name) for name in choices.ignore} | set(reserved)
    if not chosen and (unnamed := [name for name in table.unnamed if name not in ignored]):
        logger.info("Leaving out %s, with no name in the header.", listed(unnamed))
    return sorted((chosen or set(table.columns) - set(table.unnamed)) - ignored, key=lambda name: (fold(name), name))


def _image_job(spark: SparkSession, source: Source, held_out: Source | None, _: Dialect, choices: Choices) -> _Job:
    rows = images.read_images(spark, source, training=True, labelled=True)
    validation = images.read_images(spark, held_out, training=False, labelled=True) if held_out else None
    classes = labels.find_classes(rows, "label", "classify", as_written=True) or []
    if source.format != "images":
        classes = list(range(classes[-1] + 1))
    params: dict[str, Any] = {"featuresCol": "features", "labelCol": "label", "categoricalCols": ["label"]}
    params |= images.network_params(source, choices, len(classes))
    shape = params.get("inputShape")
    return _Job(images.as_pixels(rows, shape), validation and images.as_pixels(validation, shape), classes, params, [])
