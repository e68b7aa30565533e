"""Giving a table's columns of text their types: one pass over all cells to decide, and a lazy one to convert."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn.cli.kinds import choose_readings
from distnn.cli.read import Table
from distnn.spark.shipping import ship_distnn
from distnn.tabular import text_forms
from distnn.tabular.text_forms import MISSING, MISSING_WORDS, Reading, Tally

_SPARK_TYPES = {
    "text": T.StringType(),
    "boolean": T.BooleanType(),
    "integer": T.LongType(),
    "number": T.DoubleType(),
    "date": T.DateType(),
    "timestamp": T.TimestampType(),
}


class Typed(NamedTuple):
    """`frame` has the table's own columns, and after them the typed ones, which `columns` names."""

    frame: DataFrame
    columns: dict[str, str]
    empty: Sequence[str] = ()
    decimal_marks: Sequence[str] = ()


class _Conversion(NamedTuple):
    column: str
    reading: Reading
    subject: str
    missing: Sequence[str]

    def apply(self, batch: pa.RecordBatch) -> pa.Array:
        try:
            return text_forms.convert(text_forms.clean(batch.column(self.column), self.missing), self.reading)
        except ValueError as error:
            raise ValueError(f"{self.subject} cannot be read: {error}. Correct it, or pass it to --na.") from None


def with_types(
    table: Table, wanted: Mapping[str, str | None], problems: dict[str, str] | None = None, label: str | None = None
) -> Typed:
    """The arguments are as in `choose_readings`. Parquet's types are believed, unless the model needs others.

    In a `label` of text, words such as "NA" are kept, as they may be classes.
    """
    frame, columns = table.frame, {name: table.columns[name] for name in wanted}
    types = {field.name: field.dataType for field in frame.schema}
    texts = {name: column for name, column in columns.items() if isinstance(types[column], T.StringType)}
    if table.source.format == "parquet":
        texts = {name: column for name, column in texts.items() if wanted[name] not in (None, "text")}
    for name, column in columns.items():
        if wanted[name] == "text" and not isinstance(types[column], T.StringType):
            frame, columns[name] = frame.withColumn(f"{column}t", _as_text(column, types[column])), f"{column}t"
    if not texts:
        return _without_missing(Typed(frame, columns), table.dialect.missing)
    ship_distnn(frame.sparkSession)
    found = _survey(table, texts)
    readings = choose_readings(found, wanted, table.dialect, table.source.place, problems)

    def conversions() -> dict[str, _Conversion]:
        place, missing = table.source.place, {name: [*MISSING, *table.dialect.missing] for name in texts}
        if label in texts and readings[label].kind == "text":
            missing[label] = [*(set(MISSING) - set(MISSING_WORDS)), *table.dialect.missing]
        return {
            name: _Conversion(texts[name], readings[name], f"Column {name!r} of {place}", missing[name])
            for name in texts
        }

    if problems is not None:  # 30 February has the form of a date, so only converting it finds the fault.
        failures = frame.select(*texts.values()).mapInArrow(
            functools.partial(_failures, conversions()), "name string, problem string"
        )
        problems |= dict(failures.groupBy("name").agg(F.min("problem")).collect())
        readings |= dict.fromkeys(problems, Reading("text"))

    added = [T.StructField(f"{texts[name]}t", _SPARK_TYPES[readings[name].kind]) for name in texts]
    frame = frame.mapInArrow(functools.partial(_convert, conversions()), T.StructType([*frame.schema, *added]))
    columns |= {name: f"{column}t" for name, column in texts.items()}
    empty = [name for name in texts if not found[name]]
    marks = sorted({reading.style for reading in readings.values() if reading.style and reading.kind == "number"})
    return _without_missing(Typed(frame, columns, empty, marks), table.dialect.missing)


def _without_missing(typed: Typed, missing: Sequence[str]) -> Typed:
    """--na -999 also means -999.0, and holds where the format has types of its own."""
    if not missing:
        return typed
    numbers = [float(text) for text in missing if re.fullmatch(r"-?\d+(\.\d\d?)?", text)]  # 1.000 is in doubt.
    types = {field.name: field.dataType for field in typed.frame.schema}
    columns, added = dict(typed.columns), {}
    for name, column in typed.columns.items():
        gaps: Sequence[Any] = missing if family_of(types[column]) == "text" else numbers
        if gaps and family_of(types[column]) in ("text", "number"):
            columns[name] = f"{column}m"
            added[columns[name]] = F.when(~F.col(column).isin(*gaps), F.col(column))
    return typed._replace(frame=typed.frame.withColumns(added), columns=columns)


def family_of(kind: T.DataType) -> str | None:
    families = {"text": T.StringType, "boolean": T.BooleanType, "number": T.NumericType}
    if isinstance(kind, T.DateType | T.TimestampType | T.TimestampNTZType):
        return "date"
    return next((family for family, parent in families.items() if isinstance(kind, parent)), None)


def _as_text(column: str, kind: T.DataType) -> Column:
    """A code is 7, even where a gap has turned its column into floats."""
    value = F.col(column)
    if not isinstance(kind, T.DoubleType | T.FloatType):
        return value.cast("string")
    is_whole = (F.abs(value) < 1e18) & (value % 1 == 0)
    return F.when(is_whole, value.cast("long").cast("string")).when(~F.isnan(value), value.cast("string"))


def _survey(table: Table, texts: Mapping[str, str]) -> dict[str, dict[str, Tally]]:
    checked = table.frame.select(*texts.values())
    tally = functools.partial(_tally, [*MISSING, *table.dialect.missing])
    tallies = checked.mapInArrow(tally, "name string, form string, cells long, example string")
    found: dict[str, dict[str, Tally]] = {column: {} for column in checked.columns}
    for column, form, *total in tallies.groupBy("name", "form").agg(F.sum("cells"), F.min("example")).collect():
        found[column][form] = Tally(*total)
    return {name: dict(sorted(found[column].items())) for name, column in texts.items()}


def _tally(missing: Sequence[str], batches: Any) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        rows = [
            {"name": name, "form": form, "cells": tally.cells, "example": tally.example[:200]}
            for name, column in zip(batch.schema.names, batch.columns)
            for form, tally in text_forms.tally(text_forms.clean(column, missing)).items()
        ]
        if rows:
            yield pa.RecordBatch.from_pylist(rows)


def _convert(conversions: Mapping[str, _Conversion], batches: Any) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        added = {f"{conversion.column}t": conversion.apply(batch) for conversion in conversions.values()}
        yield pa.record_batch([*batch.columns, *added.values()], names=[*batch.schema.names, *added])


def _failures(conversions: Mapping[str, _Conversion], batches: Any) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for name, conversion in conversions.items():
            try:
                conversion.apply(batch)
            except ValueError as error:
                yield pa.RecordBatch.from_pylist([{"name": name, "problem": str(error)}])
