"""Writing scored rows, through Spark's writers."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn import storage
from distnn.cli.publishing import move
from distnn.cli.read import spark_path

MARKER = "_DISTNN"  # Any table that Spark wrote has a _SUCCESS, so that does not show whose a folder is.

_ENDINGS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "json", ".json": "json", ".parquet": "parquet"}
_NOT_WRITTEN = (".xlsx", ".xls", ".gz", ".zip", ".txt")
_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER = r"(?i)\A\s*[-+]?([\d.,' \u00a0\u202f]*(e[-+]?\d+)?|inf|infinity)\s*\z"
_TIME = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"  # Spark's own format drops the microseconds.


def file_format(out: str) -> str | None:
    """The format that the name asks for, or None for a folder."""
    if out.lower().endswith(_NOT_WRITTEN):
        raise ValueError(f"--out can end in {', '.join(_ENDINGS)}, or name a folder, but it is {out!r}.")
    return next((format for ending, format in _ENDINGS.items() if out.lower().endswith(ending)), None)


def write(frame: DataFrame, names: list[str], format: str, target: str, one_file: bool) -> None:
    """`names` are the columns' names in the file."""
    frame = frame.toDF(*(f"_{index}" for index in range(len(names))))
    options: dict[str, str | bool] = {"timestampFormat": f"{_TIME}XXX", "timestampNTZFormat": _TIME}
    if format in ("csv", "tsv"):
        frame = frame.select(*map(_as_cell, frame.schema))
        names = [f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name for name in names]
        options |= {"header": True, "sep": "," if format == "csv" else "\t", "escape": '"', "emptyValue": ""}
        format = "csv"
    folder = f"{target}-parts" if one_file else target
    frame = frame.coalesce(1) if one_file else frame
    if len(set(map(str.lower, names))) < len(names):  # As probability_Yes and probability_yes are.
        frame.sparkSession.conf.set("spark.sql.caseSensitive", "true")
    frame.toDF(*names).write.save(spark_path(folder), format, None, None, **options)
    if one_file:
        [part] = (name for name in storage.list_files(folder) if name.startswith("part-"))
        move(storage.join(folder, part), target)
    else:
        with storage.write_atomically(storage.join(folder, MARKER)):
            pass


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
