"""The label column: which rows have one, what task it sets, and which class each of its values is."""

import logging
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn.cli.names import listed, quoted, shown

MAX_CLASSES = 10_000

logger = logging.getLogger("distnn")

_MOST_NUMBERED_CLASSES = 20


def has_value(frame: DataFrame, name: str) -> Column:
    """As for the stages, infinity counts as NaN. Spark orders NaN above it."""
    is_float = isinstance(frame.schema[name].dataType, T.DoubleType | T.FloatType)
    return quoted(name).isNotNull() & (F.abs(quoted(name)) < math.inf if is_float else F.lit(True))


def labelled(frame: DataFrame, label: str, place: str) -> DataFrame:
    """The rows that have a label."""
    present = has_value(frame, label)
    [(rows, kept)] = frame.agg(F.count("*"), F.count_if(present)).collect()
    if not kept:
        raise ValueError(f"{place} has no rows with a value for the label, {label!r}.")
    if kept < rows:
        logger.warning(f"Leaving out the {rows - kept:,} of {rows:,} rows of {place} that have no label.")
    return frame.where(present)


def find_classes(frame: DataFrame, label: str, task: str | None) -> list[Any] | None:
    """The label's values, or None if it is to be regressed."""
    kind = frame.schema[label].dataType
    if not isinstance(kind, T.NumericType) and (
        task == "regress" or not isinstance(kind, T.StringType | T.BooleanType)
    ):
        raise ValueError(f"Cannot {task or 'predict'} {label!r}, which holds values of type {kind.simpleString()}.")
    if task == "regress":
        return None
    values = _distinct(frame, label)
    fractions = [value for value in values if not isinstance(value, str) and value % 1]
    if task is None and isinstance(kind, T.NumericType) and (fractions or len(values) > _MOST_NUMBERED_CLASSES):
        return None
    if fractions:
        raise ValueError(
            f"The label {label!r} has {fractions[0]}, which is not whole. "
            f"If it names a class, pass --categorical {label!r}."
        )
    if len(values) > MAX_CLASSES:
        raise ValueError(f"The label {label!r} has over {MAX_CLASSES:,} values, too many for classes. Is it an id?")
    if len(values) < 2:
        raise ValueError(f"The label {label!r} is {shown(values[0])} in every row. There is nothing to learn.")
    warn_of_lookalikes(label, values)
    return values


def warn_of_lookalikes(column: str, values: Iterable[Any]) -> None:
    first: dict[str, Any] = {}
    for value in values:
        if (other := first.setdefault(_plain(value), value)) != value:
            logger.warning(f"Column {column!r} has both {shown(other)} and {shown(value)}, which count as two values.")
            return


def class_index(frame: DataFrame, label: str, classes: Sequence[Any], place: str) -> Column:
    """Each row's place in `classes`. "Yes." is the class "yes", if no other class looks like it."""
    exact = {value: index for index, value in enumerate(classes)}
    alike: dict[str, list[int]] = {}
    for index, value in enumerate(classes):
        alike.setdefault(_plain(value), []).append(index)
    pairs, respelled = [], []
    for value in _distinct(frame, label):
        found = [exact[value]] if value in exact else alike.get(_plain(value), [])
        if len(found) != 1:
            raise ValueError(f"{place} has the label {shown(value)}, but the model's classes are {listed(classes)}.")
        pairs += [F.lit(value).cast(frame.schema[label].dataType), F.lit(found[0])]
        if str(value) != str(classes[found[0]]) and value not in exact:
            respelled.append(f"{shown(value)} as {shown(classes[found[0]])}")
    if respelled:
        logger.info("Reading the label %s.", ", and ".join(respelled[:5]))
    return F.create_map(*pairs)[quoted(label)]


def _distinct(frame: DataFrame, label: str) -> list[Any]:
    return sorted(value for (value,) in frame.select(quoted(label)).distinct().limit(MAX_CLASSES + 1).collect())


def _plain(value: Any) -> str:
    return unicodedata.normalize("NFKC", str(value)).casefold().strip().removesuffix(".")
