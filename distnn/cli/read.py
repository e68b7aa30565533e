"""Finds the files that a path stands for, and reads a table's files into a DataFrame."""

import errno
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import NamedTuple

from pyarrow import fs
from pyspark.sql import DataFrame, SparkSession

from distnn import storage
from distnn.cli import names
from distnn.cli.csv.reader import read_csv
from distnn.cli.options import Dialect

TABLE_ENDINGS = {
    "csv": (".csv", ".tsv", ".tab", ".txt", ".data", ".test"),
    "parquet": (".parquet", ".pq"),
    "json": (".jsonl", ".ndjson", ".json"),
    "libsvm": (".libsvm", ".svm"),
}

_IMAGE_NAMES = {
    "idx": r"images[-._]idx3[-._]ubyte(\.gz)?$",
    "cifar": r"(data_batch_1|test_batch)(\.bin)?$",
    "images": r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[pg]m)$",
}


class Source(NamedTuple):
    """`files` are those of a table, and are empty for images."""

    path: str
    format: str
    files: list[str]

    @property
    def place(self) -> str:
        return repr(storage.without_credentials(self.path))

    @property
    def is_table(self) -> bool:
        return self.format in TABLE_ENDINGS


def find_source(path: str, format: str | None) -> Source:
    place = storage.without_credentials(path)
    if storage.is_file(path):
        if not _is_visible(PurePosixPath(path).name):
            raise ValueError(f"Spark ignores files whose names start with '_' or '.', as {place!r} does. Rename it.")
        if not (format := format or table_format(path)):
            raise ValueError(
                f"The name {place!r} does not say what the file holds. Pass --format with one of "
                f"{', '.join(TABLE_ENDINGS)}. Save a workbook as CSV; for images, give their folder."
            )
        return Source(path, format, _readable([path]))
    if not storage.is_folder(path):
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", place)

    found = storage.list_files(path, recursive=True)
    images = (kind for kind, pattern in _IMAGE_NAMES.items() if any(re.search(pattern, n, re.I) for n in found))
    format = format or next(images, None)
    if format in _IMAGE_NAMES:
        return Source(path, format, [])
    found = [name for name in found if all(map(_is_visible, name.split("/")))]
    formats = {format or table_format(name) for name in found}
    if len(formats) != 1 or not (format := formats.pop()):
        raise ValueError(
            f"The folder {place!r} must hold images, or a table's parts in one format, but it has "
            f"{sorted({PurePosixPath(name).suffix for name in found}) or 'no files'}. Name one file, or pass --format."
        )
    return Source(path, format, _readable([storage.join(path, name) for name in found]))


def _readable(files: list[str]) -> list[str]:
    for file in files:
        system, path = storage.resolve(file)
        if isinstance(system, fs.LocalFileSystem) and ":" in PurePosixPath(path).name:
            raise ValueError(f"Spark cannot read a file with a colon in its name, as {file!r} has. Rename it.")
    return files


def table_format(name: str) -> str | None:
    ending = PurePosixPath(re.sub(r"\.(gz|bz2)$", "", name.lower())).suffix
    return next((format for format, endings in TABLE_ENDINGS.items() if ending in endings), None)


def spark_path(location: str) -> str:
    """Spark would look for a bare path on its default file system, which may be HDFS."""
    system, path = storage.resolve(location)
    return f"file://{path}" if isinstance(system, fs.LocalFileSystem) else location


def spark_pattern(location: str) -> str:
    """Spark's readers take brackets and stars in a name for a pattern."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", spark_path(location))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "_"))


@dataclass(frozen=True)
class Table:
    """`columns` maps the user's names to those in `frame`, which are plain. `unnamed` have no name in the header."""

    frame: DataFrame
    columns: dict[str, str]
    source: Source
    dialect: Dialect
    unnamed: Sequence[str] = ()
    has_names: bool = True

    def find(self, name: str, by_number: bool = True) -> str:
        """The column of that name or, failing that, of that number, counted from 1."""
        columns = list(self.columns)
        if by_number and name.isdecimal() and name not in columns and 0 < int(name) <= len(columns):
            return columns[int(name) - 1]
        advice = "If those are values, pass --no-header." if self.source.format == "csv" else ""
        if not self.has_names:
            advice = "It seems to have no header: give a column's number, name them with --columns, or pass --header."
        return names.find(name, columns, self.source.place, advice)


def read_table(
    spark: SparkSession, source: Source, dialect: Dialect, expected: Sequence[str] = (), width: int | None = None
) -> Table:
    """`expected` are columns that it should have, and `width` is the size of a libsvm file's vectors."""
    if source.format == "csv":
        files = {file: spark_pattern(file) for file in source.files}
        frame, columns, layout = read_csv(spark, files, source.path, source.place, dialect, expected)
        unnamed = [name for name, given in zip(columns, layout.names) if not given]
        has_names = layout.has_header or bool(dialect.columns)
        return Table(frame, columns, source, replace(dialect, separator=layout.separator), unnamed, has_names)
    path = spark_pattern(source.path)
    if source.format == "parquet":
        frame = spark.read.parquet(path)
    elif source.format == "libsvm":
        frame = spark.read.load(path, "libsvm", numFeatures=width or 0)  # 0 has it found.
    else:
        frame = _read_json(spark, source, path)
    columns = names.plain(frame.columns)
    return Table(frame.toDF(*columns.values()), columns, source, dialect)


def _read_json(spark: SparkSession, source: Source, path: str) -> DataFrame:
    frame = spark.read.json(path, columnNameOfCorruptRecord="_unreadable")
    if "_unreadable" in frame.columns:
        raise ValueError(f"{source.place} is not JSON lines, in which each line is one whole JSON object, in UTF-8.")
    if not frame.columns:
        raise ValueError(f"{source.place} has no rows.")
    return spark.read.json(path, frame.schema, mode="FAILFAST")
