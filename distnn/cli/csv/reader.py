"""Reads CSV files through Spark, with every cell as text."""

import codecs
import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from distnn.cli import names
from distnn.cli.csv.layout import MAX_COLUMNS, Layout, find_layout
from distnn.cli.options import Dialect

RAGGED = "_distnn_ragged"  # A column with the text of each row that has too many or too few fields.

logger = logging.getLogger("distnn")

_MAX_CELL_CHARACTERS = 1 << 20


def read_csv(
    spark: SparkSession, patterns: dict[str, str], path: str, place: str, dialect: Dialect, expected: Sequence[str]
) -> tuple[DataFrame, dict[str, str], Layout]:
    layout, files = _common_layout(list(patterns), place, dialect, expected)
    titles = layout.above[: len(layout.above) - layout.has_header]
    if titles:
        logger.info("Skipping what is above the table: %s.", names.listed([" ".join(row).strip() for row in titles]))
    if not (layout.has_header or dialect.columns or dialect.header is False):
        logger.info("The first row of %s looks like data. If it is a header, pass --header.", place)
    if any("=" in file.removeprefix(path).rpartition("/")[0] for file in files):
        logger.warning("The names of the subfolders of %s are not read as columns. Parquet's are.", place)
    own = [name or names.numbered(index) for index, name in enumerate(layout.names)]
    if len(columns := names.plain(own)) < len(own):
        raise ValueError(f"{place} has columns without a name. Name them, or pass --columns.")
    frame = spark.read.csv(
        [patterns[file] for file in files],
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
    return frame.where(~_is_not_data(list(columns.values()), layout)), columns, layout


def _common_layout(parts: list[str], place: str, dialect: Dialect, expected: Sequence[str]) -> tuple[Layout, list[str]]:
    """With the files that have rows: Spark writes parts that have none."""
    common, files = None, []
    for file in parts:
        if not (layout := find_layout(file, dialect, expected)):
            continue
        common = common or layout
        files.append(file)
        if _outline(layout) != _outline(common):
            raise ValueError(
                f"The files of {place} must be laid out alike, but {files[0].rpartition('/')[2]!r} and "
                f"{file.rpartition('/')[2]!r} are not. Their columns are {names.listed(common.names)} and "
                f"{names.listed(layout.names)}."
            )
        dialect = replace(dialect, separator=common.separator, header=common.has_header)
        expected = [name for name in common.names if name]
    if not common:
        raise ValueError(f"{place} has no rows of data.")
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


def rows_in_a_cell(columns: dict[str, str], separator: str) -> Column:
    """The text after a quote that was never closed: it spans lines, and keeps its quote or has a whole row's fields."""
    separator = f"\\x{{{ord(separator):x}}}"
    field = rf"[^{separator}\r\n\x01]*+"
    row = rf"[\r\n](?:{field}{separator}){{{len(columns) - 1}}}{field}(?=[\r\n\x01]|$)"
    pattern = rf'{row}|(?<![^\x01])"[^\x01\r\n]*+[\r\n][^\x01\r\n]*'
    found = F.regexp_extract(F.concat_ws("\x01", *columns.values()), pattern, 0)
    return F.when(found != "", found)
