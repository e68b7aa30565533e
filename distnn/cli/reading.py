"""A table's files as a DataFrame, through Spark's readers. A CSV file's cells are all still text."""

import codecs
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from distnn.cli import names
from distnn.cli.dialect import Dialect
from distnn.cli.layout import MAX_COLUMNS, Layout, find_layout
from distnn.cli.sources import Source, spark_pattern

RAGGED = "_distnn_ragged"  # A column with the text of each row that has too many or too few fields.

logger = logging.getLogger("distnn")

_MAX_CELL_CHARACTERS = 1 << 20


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
        return _read_csv(spark, source, dialect, expected)
    path = spark_pattern(source.path)
    if source.format == "parquet":
        frame = spark.read.parquet(path)
    elif source.format == "libsvm":
        frame = spark.read.load(path, "libsvm", numFeatures=width or 0)  # 0 has it found.
    else:
        frame = _read_json(spark, source, path)
    columns = _plain_names(frame.columns)
    return Table(frame.toDF(*columns.values()), columns, source, dialect)


def _plain_names(columns: Sequence[str]) -> dict[str, str]:
    return {name: f"_distnn_{index}" for index, name in enumerate(columns)}


def _read_json(spark: SparkSession, source: Source, path: str) -> DataFrame:
    frame = spark.read.json(path, columnNameOfCorruptRecord="_unreadable")
    if "_unreadable" in frame.columns:
        raise ValueError(f"{source.place} is not JSON lines, in which each line is one whole JSON object, in UTF-8.")
    if not frame.columns:
        raise ValueError(f"{source.place} has no rows.")
    return spark.read.json(path, frame.schema, mode="FAILFAST")


def _read_csv(spark: SparkSession, source: Source, dialect: Dialect, expected: Sequence[str]) -> Table:
    layout, files = _common_layout(source, dialect, expected)
    titles = layout.above[: len(layout.above) - layout.has_header]
    if titles:
        logger.info("Skipping what is above the table: %s.", names.listed([" ".join(row).strip() for row in titles]))
    if not (layout.has_header or dialect.columns or dialect.header is False):
        logger.info("The first row of %s looks like data. If it is a header, pass --header.", source.place)
    if any("=" in file.removeprefix(source.path).rpartition("/")[0] for file in files):
        logger.warning("The names of the subfolders of %s are not read as columns. Parquet's are.", source.place)
    own = [name or names.numbered(index) for index, name in enumerate(layout.names)]
    if len(columns := _plain_names(own)) < len(own):
        raise ValueError(f"{source.place} has columns without a name. Name them, or pass --columns.")
    frame = spark.read.csv(
        [spark_pattern(file) for file in files],
        ", ".join(f"{name} string" for name in [*columns.values(), RAGGED]),
        sep=layout.separator,
        lineSep=layout.line_end,
        encoding=codecs.lookup(dialect.encoding).name.removesuffix("-sig").replace("-le", "le").replace("-be", "be"),
        header=bool(layout.above),
        escape='"',
        multiLine=True,
        ignoreLeadingWhiteSpace=True,
        ignoreTrailingWhiteSpace=True,
        columnNameOfCorruptRecord=RAGGED,
        maxColumns=MAX_COLUMNS + 1,
        maxCharsPerColumn=_MAX_CELL_CHARACTERS,
    )
    unnamed = [name for name, given in zip(own, layout.names) if not given]
    rows = frame.where(~_is_not_data(list(columns.values()), layout))
    dialect = replace(dialect, separator=layout.separator)
    return Table(rows, columns, source, dialect, unnamed, layout.has_header or bool(dialect.columns))


def _common_layout(source: Source, dialect: Dialect, expected: Sequence[str]) -> tuple[Layout, list[str]]:
    """With the files that have rows: Spark writes parts that have none."""
    common, files = None, []
    for file in source.files:
        if not (layout := find_layout(file, dialect, expected)):
            continue
        common = common or layout
        files.append(file)
        if _outline(layout) != _outline(common):
            raise ValueError(
                f"The files of {source.place} must be laid out alike, but {files[0].rpartition('/')[2]!r} and "
                f"{file.rpartition('/')[2]!r} are not. Their columns are {names.listed(common.names)} and "
                f"{names.listed(layout.names)}."
            )
        dialect = replace(dialect, separator=common.separator, header=common.has_header)
        expected = [name for name in common.names if name]
    if not common:
        raise ValueError(f"{source.place} has no rows of data.")
    return common, files


def _outline(layout: Layout) -> object:
    return layout.line_end, list(map(names.fold, layout.names)), layout.above[:-1], len(layout.above)


def _is_not_data(columns: list[str], layout: Layout) -> Column:
    """Empty rows, and those above the data. Spark can skip only one line, so the others are known by their words."""
    unseen, gaps = '"\0\ufeff', r"[\x01-\x20\u00a0]+"
    texts = (" ".join(row[: len(columns)]).translate(str.maketrans("", "", unseen)) for row in layout.above)
    above = [re.sub(gaps, " ", text).strip(" ") for text in texts]
    if len(above) == 1 and not any(map(str.isalpha, above[0])):  # The header "0,1" may well be a row too.
        above = []
    words = F.trim(F.regexp_replace(F.translate(F.concat_ws(" ", *columns), unseen, ""), gaps, " "))
    has_surplus = F.coalesce(F.col(RAGGED).rlike(r"[\p{L}\p{N}]"), F.lit(False))
    return words.isin(above) | ((words == "") & ~has_surplus)


def rows_in_a_cell(table: Table) -> Column:
    """The text after a quote that was never closed: it spans lines, and keeps its quote or has a whole row's fields."""
    separator = f"\\x{{{ord(str(table.dialect.separator)):x}}}"
    field = rf"[^{separator}\r\n\x01]*+"
    row = rf"[\r\n](?:{field}{separator}){{{len(table.columns) - 1}}}{field}(?=[\r\n\x01]|$)"
    pattern = rf'{row}|(?<![^\x01])"[^\x01\r\n]*+[\r\n][^\x01\r\n]*'
    found = F.regexp_extract(F.concat_ws("\x01", *table.columns.values()), pattern, 0)
    return F.when(found != "", found)
