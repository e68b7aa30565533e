"""Writes the command's --out: a model's folder, or predictions as a file or a folder of parts."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import click
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn import storage
from distnn.cli.options import Dialect, start_spark
from distnn.spark.ml.persistence import NOTE, STAGE
from distnn.spark.results import Result, saving, spark_path
from distnn.storage.writing import store_of

MARKER = "_DISTNN"  # It shows that distnn wrote a folder. Every table of Spark's has a _SUCCESS.
FILE, PARTS = Result("a file"), Result("an earlier folder of predictions", f"/{MARKER}", ("",), (f"/{MARKER}",))
MODEL = STAGE._replace(noun="a model that distnn train saved", marker=f"/{NOTE}")

_NOTE_VERSION = 1
_SHOWN_ROWS = 20
_ENDINGS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "json", ".json": "json", ".parquet": "parquet"}
_NOT_WRITTEN = (".xlsx", ".xls", ".gz", ".zip", ".txt")
# A formula starts with = + - or @, but signs alone, a number, or words without a cell's address are harmless.
_HARMLESS = r"[-+=@/\s]*|[-+][\d.,'\s]*(e[-+]?\d+\s*)?|[-+@]{1,3}(?!.*\b[a-z]{1,3}\$?\d+\b)[\w .,%$']*"
_FORMULA = rf"(?i)\A\s*(?=[-+=@\uff0b\uff0d\uff1d\uff20])(?!({_HARMLESS})\Z)"
_TIME = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"  # Spark's own format drops the microseconds.


def writing(
    out: str, overwrite: bool, result: Result, inputs: Sequence[str | None], option: str = "--out"
) -> AbstractContextManager[str]:
    """Yields a place to write `result`, which moves to `out` if the block succeeds. It never replaces an input."""
    out = storage.without_credentials(out)
    for given in map(storage.without_credentials, filter(None, inputs)):
        if _canonical(given).startswith(_canonical(out)) or _canonical(out).startswith(_canonical(given)):
            raise ValueError(f"{option} {out!r} overlaps {given!r}, which is an input.")
    hint = None if overwrite else f"Give {option} a new name, or pass --overwrite to replace it."
    return saving(out, result, hint, start_spark)


def _canonical(location: str) -> str:
    """Returns the same text for every name of one place, with a slash at the end."""
    return f"{storage.resolve(location)[0].type_name}:{store_of(location)[1].rstrip('/')}/"


class Note(NamedTuple):
    """Records, beside a saved stage, how its training data was written."""

    columns: list[str]  # All of the training table's, in its order.
    missing: list[str]  # The values given to --na.
    decimal_marks: list[str]

    def applied_to(self, dialect: Dialect) -> Dialect:
        return replace(dialect, missing=(*dialect.missing, *self.missing), training_marks=self.decimal_marks)


def save_model(model: Any, note: Note, folder: str) -> None:
    model.write().write_folder(folder)
    with storage.write_atomically(storage.join(folder, NOTE)) as file:
        file.write(json.dumps({"version": _NOTE_VERSION, **note._asdict()}).encode())


def load_note(folder: str) -> Note:
    """Reads a model's note. It is empty for a stage that was saved from Python."""
    path = storage.join(folder, NOTE)
    if not storage.is_file(path):
        return Note([], [], [])
    try:
        content = json.loads(storage.read_bytes(path))
        if content["version"] == _NOTE_VERSION:
            return Note(*([str(text) for text in content[field]] for field in Note._fields))
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{path!r} is damaged.") from None
    raise ValueError(f"{path!r} has a later format than {_NOTE_VERSION}. Upgrade distnn.")


def file_format(out: str) -> str | None:
    """Returns the format that the name asks for, or None for a folder."""
    if out.lower().endswith(_NOT_WRITTEN):
        raise ValueError(
            f"--out can end in {', '.join(_ENDINGS)}, or name a folder, but it is {storage.without_credentials(out)!r}."
        )
    return next((format for ending, format in _ENDINGS.items() if out.lower().endswith(ending)), None)


def deliver(
    make: Callable[[], tuple[DataFrame, list[str]]],
    out: str | None,
    overwrite: bool,
    data_format: str,
    inputs: Sequence[str | None],
) -> None:
    """Shows or writes the rows that `make` returns with their columns' names. A folder follows `data_format`."""
    if out is None:
        frame, names = make()
        frame.toDF(*names).show(_SHOWN_ROWS)
        return
    named_format = file_format(out)
    format = named_format or (data_format if data_format in ("csv", "json") else "parquet")
    with writing(out, overwrite, FILE if named_format else PARTS, inputs) as draft:
        write_rows(*make(), format, draft, one_file=named_format is not None)
    click.echo(f"Wrote the predictions to {storage.without_credentials(out)}")


def write_rows(frame: DataFrame, names: list[str], format: str, target: str, one_file: bool) -> None:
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
        system, path = storage.resolve(storage.join(folder, part))
        system.move(path, storage.resolve(target)[1])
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
