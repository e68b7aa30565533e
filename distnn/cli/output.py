"""Writes scored rows through Spark's writers."""

import re

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn import storage
from distnn.cli.publishing import move
from distnn.spark.results import Result, spark_path

MARKER = "_DISTNN"  # Any table that Spark wrote has a _SUCCESS, so that does not show whose a folder is.
FILE, PARTS = Result("a file"), Result("an earlier folder of predictions", f"/{MARKER}", ("",), (f"/{MARKER}",))

_ENDINGS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "json", ".json": "json", ".parquet": "parquet"}
_NOT_WRITTEN = (".xlsx", ".xls", ".gz", ".zip", ".txt")
# A formula starts with = + - or @. But signs alone, a number, or words with no cell's address among them run nothing.
_HARMLESS = r"[-+=@/\s]*|[-+][\d.,'\s]*(e[-+]?\d+\s*)?|[-+@]{1,3}(?!.*\b[a-z]{1,3}\$?\d+\b)[\w .,%$']*"
_FORMULA = rf"(?i)\A\s*(?=[-+=@\uff0b\uff0d\uff1d\uff20])(?!({_HARMLESS})\Z)"
_TIME = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"  # Spark's own format drops the microseconds.


def file_format(out: str) -> str | None:
    """Returns the format that the name asks for, or None for a folder."""
    if out.lower().endswith(_NOT_WRITTEN):
        raise ValueError(
            f"--out can end in {', '.join(_ENDINGS)}, or name a folder, but it is {storage.without_credentials(out)!r}."
        )
    return next((format for ending, format in _ENDINGS.items() if out.lower().endswith(ending)), None)


def write(frame: DataFrame, names: list[str], format: str, target: str, one_file: bool) -> None:
    """Writes the rows to `target`, under the column names `names`."""
    frame = frame.toDF(*(f"_{index}" for index in range(len(names))))
    frame = frame.withColumns({name: F.lit(None).cast("string") for name, kind in frame.dtypes if kind == "void"})
    options: dict[str, str | bool] = {"timestampFormat": f"{_TIME}XXX", "timestampNTZFormat": _TIME}
    options |= {"ignoreNullFields": False, "ignoreLeadingWhiteSpace": False, "ignoreTrailingWhiteSpace": False}
    if format in ("csv", "tsv"):
        frame = frame.select(*map(_as_cell, frame.schema))
        names = [f"'{name}" if re.match(_FORMULA, name) else name for name in names]
        options |= {"header": True, "sep": "," if format == "csv" else "\t", "escape": '"', "emptyValue": ""}
        format = "csv"
    folder = storage.extend(target, "-parts") if one_file else target
    frame = frame.coalesce(1) if one_file else frame
    frame.toDF(*names).write.save(spark_path(folder), format, None, None, **options)
    if one_file:
        [part] = (name for name in storage.list_files(folder) if name.startswith("part-"))
        move(storage.join(folder, part), target)
    else:
        with storage.write_atomically(storage.join(folder, MARKER)):
            pass


def _as_cell(field: T.StructField) -> Column:
    """Makes a column fit for CSV. An apostrophe in front keeps a spreadsheet from running text as a formula."""
    column = F.col(field.name)
    if isinstance(field.dataType, T.BinaryType):
        return F.hex(column)
    if isinstance(field.dataType, T.ArrayType | T.MapType | T.StructType):
        return F.to_json(column)
    if isinstance(field.dataType, T.UserDefinedType):
        return column.cast("string")
    if isinstance(field.dataType, T.StringType):
        return F.when(column.rlike(f"(?U){_FORMULA}"), F.concat(F.lit("'"), column)).otherwise(column)
    return column
