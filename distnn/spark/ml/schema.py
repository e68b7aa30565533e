"""Checks the Spark types of a stage's columns, and chooses an encoding for each, before any job starts."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn.spark.columns import find_field, is_vector, origin_of, plain_column, quoted
from distnn.spark.ml.params import ClassifierParams, EstimatorParams, feature_names
from distnn.tabular.encodings import Category, Encoding, Number, Time, Vector
from distnn.tabular.fit import TableRoles


def table_roles(df: DataFrame, stage: EstimatorParams) -> TableRoles:
    classifies = isinstance(stage, ClassifierParams)
    fields = [find_field(df, name, "featuresCol") for name in feature_names(stage)]
    label = find_field(df, stage.getLabelCol(), "labelCol")
    if label in fields:
        raise ValueError(f"The label '{label.name}' is among the features, so the model would only copy it. Remove it.")
    if classifies:
        _check_type(label, "labelCol", T.NumericType | T.BooleanType | T.StringType, "numbers, booleans or strings")
    else:
        _check_type(label, "A regressor's labelCol", T.NumericType, "numbers")
    weight = find_field(df, stage.getWeightCol(), "weightCol") if stage.getWeightCol() else None
    if weight:
        _check_type(weight, "weightCol", T.NumericType, "numbers")
    codes = [find_field(df, name, "categoricalCols") for name in stage.getCategoricalCols()]
    if unused := [field.name for field in codes if field not in (*fields, label)]:
        raise ValueError(f"categoricalCols has {unused}, which featuresCol does not. Add them there.")
    own_network = stage.getModel() is not None
    for field in fields if own_network else ():
        _check_plain(field)
    names, zone = [field.name for field in fields], _time_zone(df)
    return TableRoles(
        names,
        {} if own_network else {field.name: _encoding(field, field in codes, zone) for field in fields},
        label.name,
        classifies,
        weight.name if weight else None,
        stage.getHandleInvalid(),
        zone,
        origin_of(df, names) if own_network else None,
        frozenset(field.name for field in codes),
    )


@contextlib.contextmanager
def split_validation(
    df: DataFrame, roles: TableRoles, indicator: str | None, given: DataFrame | None
) -> Iterator[tuple[DataFrame, DataFrame | None]]:
    """Yields the training rows, and the `given` or marked validation rows. Marks may be random, so they are cached."""
    if given is not None or not indicator:
        yield df, given
        return
    field = find_field(df, indicator, "validationIndicatorCol")
    _check_type(field, "validationIndicatorCol", T.BooleanType, "booleans")
    flag = f"held_out_{uuid.uuid4().hex}"
    marked = F.when(plain_column(field), F.lit(flag))  # A unique literal keeps two fits from sharing a cache.
    rows = df.select(*map(quoted, roles.names), marked.alias(flag)).persist(StorageLevel.DISK_ONLY)
    try:
        yield rows.where(F.isnull(flag)), rows.where(~F.isnull(flag))
    finally:
        with contextlib.suppress(Exception):  # A stopped context must not hide the error that it caused.
            rows.unpersist()


def label_type(field: T.StructField) -> type:
    kinds = {T.StringType: str, T.BooleanType: bool, T.IntegralType: int}
    return next((python for spark, python in kinds.items() if isinstance(field.dataType, spark)), float)


def indexed_count(field: T.StructField) -> int:
    """Returns how many values a StringIndexer has numbered in this column, or 0 if none made it."""
    attribute = field.metadata.get("ml_attr", {})
    return attribute.get("num_vals", len(attribute.get("vals", []))) if attribute.get("type") == "nominal" else 0


def _encoding(field: T.StructField, is_code: bool, zone: str) -> Encoding:
    kind = element = field.dataType
    while isinstance(element, T.ArrayType):
        element = element.elementType
    if is_code or isinstance(kind, T.StringType) or _is_indexed(field):
        _check_type(
            field, "categoricalCols", T.NumericType | T.BooleanType | T.StringType, "numbers, booleans or strings"
        )
        return Category(field.name)
    if isinstance(kind, T.DateType | T.TimestampType | T.TimestampNTZType):
        return Time(field.name, zone=zone)
    if isinstance(kind, T.NumericType | T.BooleanType | T.DayTimeIntervalType | T.NullType):
        return Number(field.name)
    if kind.typeName().startswith("time"):  # Spark 4.1 added a type for the time of day.
        return Number(field.name)
    if is_vector(kind) or isinstance(element, T.NumericType | T.BooleanType):
        return Vector(field.name)
    fixes = {
        T.BinaryType: "For images, pass model= and transforms=[DecodeImage()]",
        T.StringType: "Make a vector of it with CountVectorizer",
        T.StructType: "Select its fields as columns",
    }
    raise TypeError(
        f"Column '{field.name}' has the type {kind.simpleString()}, which cannot be encoded. "
        f"{fixes.get(type(element), 'Cast it to a number, a string or an array of numbers')}, or leave it out."
    )


def _is_indexed(field: T.StructField) -> bool:
    """Tells whether the column holds unordered indices. Bucketizer's output is nominal too, but has an order."""
    return indexed_count(field) > 0 and not field.metadata["ml_attr"].get("ord")


def _check_plain(field: T.StructField) -> None:
    if not is_vector(field.dataType):
        kinds = T.NumericType | T.BooleanType | T.ArrayType | T.BinaryType
        wanted = "numbers, arrays, vectors or binary. Without model=, raw columns are encoded"
        _check_type(field, "With model=, featuresCol", kinds, wanted)


def _check_type(field: T.StructField, subject: str, kinds: Any, wanted: str) -> None:
    if not isinstance(field.dataType, kinds):
        raise TypeError(
            f"Column '{field.name}' has the type {field.dataType.simpleString()}. {subject} takes {wanted}."
        )


def _time_zone(df: DataFrame) -> str:
    """Returns the session's time zone under a name that Arrow knows. Spark also takes "PST" and "GMT+8"."""
    spark: Any = df.sparkSession
    zones = spark._jvm.org.apache.spark.sql.catalyst.util.DateTimeUtils
    zone = zones.getZoneId(spark.conf.get("spark.sql.session.timeZone")).normalized().getId()
    return "UTC" if zone == "Z" else zone
