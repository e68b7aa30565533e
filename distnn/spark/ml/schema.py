"""Checks the Spark types of a stage's columns, and chooses an encoding for each, before any job starts."""

from __future__ import annotations

import contextlib
import datetime
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn.data.columns import plain_errors
from distnn.spark.columns import arrow_type, column_of, find_field, find_fields, is_vector, origin_of
from distnn.spark.frames import kept, release
from distnn.spark.ml.params import ClassifierParams, EstimatorParams, RecommenderParams, feature_names, label_names
from distnn.tabular.columns import ColumnFinder
from distnn.tabular.fit import TableRoles

_CODES = T.NumericType | T.BooleanType | T.StringType, "numbers, booleans or strings, or arrays or maps of those"
_TEXTS = T.StringType, "strings, or arrays of them"
_RECOMMENDER_FEATURES = "userFeaturesCols", "itemFeaturesCols"
_PLAIN_TYPES = _CODES[0] | T.DateType | T.DayTimeIntervalType | T.NullType


def table_roles(df: DataFrame, stage: EstimatorParams) -> TableRoles:
    classifies = isinstance(stage, ClassifierParams)
    fields = find_fields(df, feature_names(stage), "featuresCol")
    labels = find_fields(df, label_names(stage), "labelCol")
    if len({label.name for label in labels}) < len(labels):
        raise ValueError(f"labelCol must name each column once, but it is {stage.getLabelCol()!r}.")
    for label in labels:
        if label in fields:
            raise ValueError(
                f"The label '{label.name}' is among the features, so the model would only copy it. Remove it."
            )
        if classifies:
            check_type(label, "labelCol", _CODES[0], "numbers, booleans or strings")
        else:
            check_type(label, "A regressor's labelCol", T.NumericType, "numbers")
    weight = find_field(df, stage.getWeightCol(), "weightCol") if stage.getWeightCol() else None
    if weight:
        check_type(weight, "weightCol", T.NumericType, "numbers")
    codes = _listed(df, stage.getCategoricalCols(), "categoricalCols", [*fields, *labels], _CODES)
    texts = _listed(df, stage.getTextCols(), "textCols", fields, _TEXTS)
    own_network = stage.getModel() is not None
    for field in fields:
        (_check_plain if own_network else _check_encodable)(field)
    names = [field.name for field in fields]
    roles = TableRoles(
        names,
        {},
        [label.name for label in labels],
        classifies,
        weight.name if weight else None,
        stage.getHandleInvalid(),
        _time_zone(df),
        origin_of(df, names) if own_network else None,
        codes | {field.name for field in fields if _is_indexed(field)},
        texts,
    )
    if own_network:
        return roles
    with plain_errors():
        return roles.with_types({field.name: arrow_type(field.dataType) for field in fields})


@contextlib.contextmanager
def split_validation(
    df: DataFrame, roles: TableRoles, indicator: str | None, given: DataFrame | None
) -> Iterator[tuple[DataFrame, DataFrame | None]]:
    """Yields the training rows, and the `given` or marked validation rows. Marks may be random, so they are cached."""
    if given is not None or not indicator:
        yield df, given
        return
    field = find_field(df, indicator, "validationIndicatorCol")
    check_type(field, "validationIndicatorCol", T.BooleanType, "booleans")
    flag = f"held_out_{uuid.uuid4().hex}"
    marked = F.when(column_of(field), F.lit(flag))  # A unique literal keeps two fits from sharing a cache.
    used = (column_of(each).alias(each.name) for each in find_fields(df, roles.names, "featuresCol"))
    rows = kept(df.select(*used, marked.alias(flag)))
    try:
        yield rows.where(F.isnull(flag)), rows.where(~F.isnull(flag))
    finally:
        release(rows)


def feature_roles(df: DataFrame, stage: RecommenderParams) -> list[TableRoles]:
    """Returns the roles of a recommender's user features and of its item features, which have no label."""
    sides = [find_fields(df, stage._value(param), param) for param in _RECOMMENDER_FEATURES]
    fields, holder = [field for side in sides for field in side], " or ".join(_RECOMMENDER_FEATURES)
    codes = _listed(df, stage.getCategoricalCols(), "categoricalCols", fields, _CODES, holder)
    texts = _listed(df, stage.getTextCols(), "textCols", fields, _TEXTS, holder)
    for field in fields:
        _check_encodable(field)
    codes |= {field.name for field in fields if _is_indexed(field)}
    zone = _time_zone(df) if fields else "UTC"  # Finding it may take a query.
    kinds = [{field.name: arrow_type(field.dataType) for field in side} for side in sides]
    with plain_errors():
        return [
            TableRoles(list(own), {}, [], False, zone=zone, categorical=codes, text=texts).with_types(own)
            for own in kinds
        ]


def label_type(field: T.StructField) -> type:
    kinds = {T.StringType: str, T.BooleanType: bool, T.IntegralType: int}
    return next((python for spark, python in kinds.items() if isinstance(field.dataType, spark)), float)


def indexed_count(field: T.StructField) -> int:
    """Returns how many values a StringIndexer has numbered in this column, or 0 if none made it."""
    attribute = field.metadata.get("ml_attr", {})
    return attribute.get("num_vals", len(attribute.get("vals", []))) if attribute.get("type") == "nominal" else 0


def _listed(
    df: DataFrame,
    names: Sequence[str],
    param: str,
    among: Sequence[T.StructField],
    allowed: tuple[Any, str],
    holder: str = "featuresCol",
) -> frozenset[str]:
    """Checks the columns that a Param lists. They must be `among` these, or parts of them."""
    fields, finder = find_fields(df, names, param), ColumnFinder((field.name for field in among), str)
    if unused := [field.name for field in fields if not finder.find_path(field.name)[0]]:
        raise ValueError(f"{param} has {unused}, which {holder} does not. Add them there.")
    for field in fields:
        kind = field.dataType
        while isinstance(kind, T.ArrayType):
            kind = kind.elementType
        if isinstance(kind, T.MapType) and allowed is _CODES:
            kind = kind.valueType
        if not isinstance(kind, allowed[0]):
            check_type(field, param, *allowed)
    return frozenset(field.name for field in fields)


def _check_encodable(field: T.StructField) -> None:
    for name, kind, fix in _unusable_parts(field.name, field.dataType):
        raise TypeError(
            f"Column '{name}' has the type {kind.simpleString()}, which cannot be encoded. {fix}, or "
            + ("leave it out." if name == field.name else "list only the other fields in featuresCol.")
        )


def _unusable_parts(name: str, whole: T.DataType, in_array: bool = False) -> Iterator[tuple[str, T.DataType, str]]:
    """Yields the name and the type of each part of a column that no encoding takes, with a way out."""
    kind = whole
    while isinstance(kind, T.ArrayType | T.MapType):
        if isinstance(kind, T.ArrayType):
            kind, in_array = kind.elementType, True
            continue
        if not isinstance(kind.keyType, _CODES[0] | T.DateType):
            yield name, whole, "Make its keys strings with transform_keys"
        kind = kind.valueType
    if is_vector(kind):
        if in_array:
            yield name, whole, "Make its vectors arrays with vector_to_array"
    elif isinstance(kind, T.StructType):
        for field in kind:
            yield from _unusable_parts(f"{name}.{field.name}", field.dataType, in_array)
    elif isinstance(kind, T.BinaryType):
        yield name, whole, "For images, pass model= and transforms=[DecodeImage()]. For text, cast it to string"
    elif kind.typeName() == "variant":
        yield name, whole, "Cast it to a struct or a map"
    elif not (isinstance(kind, _PLAIN_TYPES) or kind.typeName().startswith("time")):  # With the time of day.
        yield name, whole, "Cast it to a number, a string or an array"


def _is_indexed(field: T.StructField) -> bool:
    """Tells whether the column holds unordered indices. Bucketizer's output is nominal too, but has an order."""
    return indexed_count(field) > 0 and not field.metadata["ml_attr"].get("ord")


def _check_plain(field: T.StructField) -> None:
    if not is_vector(field.dataType):
        kinds = T.NumericType | T.BooleanType | T.ArrayType | T.BinaryType
        wanted = "numbers, arrays, vectors or binary. Without model=, raw columns are encoded"
        check_type(field, "With model=, featuresCol", kinds, wanted)


def check_type(field: T.StructField, subject: str, kinds: Any, wanted: str) -> None:
    if not isinstance(field.dataType, kinds):
        raise TypeError(
            f"Column '{field.name}' has the type {field.dataType.simpleString()}. {subject} takes {wanted}."
        )


def _time_zone(df: DataFrame) -> str:
    """Returns the session's time zone under a name that Arrow knows. Spark also takes "PST" and "GMT+8"."""
    name = df.sparkSession.conf.get("spark.sql.session.timeZone") or ""
    if "/" not in name and name != "UTC":  # Only then is it worth a query.
        [[name]] = df.sparkSession.sql("SELECT date_format(time, 'VV') FROM VALUES (timestamp'2000') t(time)").collect()
        name = re.sub(r"^(GMT|UTC|UT)(?=[+-]|$)|^Z$", "", name) or "UTC"
    offset = None if name[0] in "+-" else pd.Timestamp(0, tz=name).tzinfo.utcoffset(None)
    return name if offset is None else str(datetime.timezone(offset)).removeprefix("UTC") or "UTC"
