"""Writing scored rows, through Spark's writers."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn import storage
from distnn.cli.publishing import move
from distnn.cli.sources import spark_path

_ENDINGS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "json", ".json": "json", ".parquet": "parquet"}
_NOT_WRITTEN = (".xlsx", ".xls", ".gz", ".zip", ".txt")
_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER = r"\A\s*[-+]?[\d.,]*([eE][-+]?\d+)?\s*\z"


def file_format(out: str) -> str | None:
    """The format that the name asks for, or None for a folder."""
    if out.lower().endswith(_NOT_WRITTEN):
        raise ValueError(f"--out can end in {', '.join(_ENDINGS)}, or name a folder, but it is {out!r}.")
    return next((format for ending, format in _ENDINGS.items() if out.lower().endswith(ending)), None)


def write(frame: DataFrame, names: list[str], format: str, target: str, one_file: bool) -> None:
    """`names` are the columns' names in the file."""
    frame = frame.toDF(*(f"_{index}" for index in range(len(names))))
    options: dict[str, str | bool] = {}
    if format in ("csv", "tsv"):
        frame = frame.select(*map(_as_cell, frame.schema))
        names = [f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name for name in names]
        options = {"header": True, "sep": "," if format == "csv" else "\t", "escape": '"', "emptyValue": ""}
        format = "csv"
    folder = f"{target}-parts" if one_file else target
    frame = frame.coalesce(1) if one_file else frame
    frame.toDF(*names).write.save(spark_path(folder), format, None, None, **options)
    if one_file:
        [part] = (name for name in storage.list_files(folder) if name.startswith("part-"))
        move(storage.join(folder, part), target)


def _as_cell(field: T.StructField) -> Column:
    """A spreadsheet runs text that starts as a formula does, unless an apostrophe comes first."""
    column = F.col(field.name)
    if isinstance(field.dataType, T.BinaryType):
        return F.hex(column)
    if isinstance(field.dataType, T.ArrayType | T.MapType | T.StructType):
        return F.to_json(column)
    if isinstance(field.dataType, T.UserDefinedType):
        return column.cast("string")
    if isinstance(field.dataType, T.StringType):
        return F.when(column.rlike(_FORMULA) & ~column.rlike(_NUMBER), F.concat(F.lit("'"), column)).otherwise(column)
    return column
