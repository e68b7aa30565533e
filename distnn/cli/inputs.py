"""Reads a table that must have the columns of the training data."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from distnn.cli import names
from distnn.cli.options import Dialect
from distnn.cli.read import Source, Table, read_table
from distnn.cli.typed import Typed, with_types

logger = logging.getLogger("distnn")


def read_known(
    spark: SparkSession,
    source: Source,
    dialect: Dialect,
    wanted: Mapping[str, str | None],
    orders: Sequence[Sequence[str]],
    width: int | None = None,
    label: str | None = None,
) -> tuple[Table, Typed]:
    """Gives the columns in `wanted` the types that it asks for, under its names, however the file spells them.

    `orders` are lists of column names. A file with no header takes the one that has the right length.
    """
    table = read_table(spark, source, dialect, list(wanted), width)
    order = next((order for order in orders if len(order) == len(table.columns)), None)
    if order and not table.has_names:
        if list(order) != list(table.columns):
            logger.info("%s has no header, so its columns are taken for %s.", source.place, names.listed(order))
        table = replace(table, columns=dict(zip(order, table.columns.values())))
    elif orders and not table.has_names:
        raise ValueError(
            f"{source.place} seems to have no header, and has {len(table.columns)} columns where the training data had "
            f"{len(orders[0])}. Name them with --columns."
        )
    own = {name: table.find(name, by_number=False) for name in wanted}
    typed = with_types(table, {own[name]: family for name, family in wanted.items()}, label=label and own[label])
    return table, typed._replace(columns={name: typed.columns[own[name]] for name in wanted})


def named(typed: Typed, columns: Sequence[str]) -> DataFrame:
    return typed.frame.select(*(F.col(typed.columns[name]).alias(name) for name in columns))
