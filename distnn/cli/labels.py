"""The label column: which rows have one, what task it sets, and which class each of its values is."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distnn.cli.names import listed, quoted, shown
from distnn.tabular import text_forms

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


def find_classes(frame: DataFrame, label: str, task: str | None, as_written: bool = False) -> list[Any] | None:
    """The label's values, or None if it is to be regressed. Unless `as_written`, "NA" must not be among them."""
    kind = frame.schema[label].dataType
    if not isinstance(kind, T.NumericType) and (
        task == "regress" or not isinstance(kind, T.StringType | T.BooleanType)
    ):
        raise ValueError(f"Cannot {task or 'predict'} {label!r}, which holds values of type {kind.simpleString()}.")
    if task == "regress":
        return None
    counts = _counts(frame, label)
    values = list(counts)
    fractions = [value for value in values if not isinstance(value, str) and value % 1]
    if task is None and isinstance(kind, T.NumericType) and (fractions or len(values) > _MOST_NUMBERED_CLASSES):
        if not fractions and _may_be_codes(counts):
            raise ValueError(
                f"The label {label!r} has {len(values):,} whole numbers, from {values[0]} to {values[-1]}, which may "
                "be classes or amounts. Pass --task classify or --task regress."
            )
        return None
    if fractions:
        raise ValueError(
            f"The label {label!r} has {fractions[0]}, which is not whole. "
            f"If it names a class, pass --categorical {label!r}."
        )
    if len(values) > MAX_CLASSES:
        raise ValueError(f"The label {label!r} has over {MAX_CLASSES:,} values, too many for classes. Is it an id?")
    if not as_written and (word := next((value for value in values if value in text_forms.MISSING_WORDS), None)):
        raise ValueError(
            f"The label {label!r} is {word!r} in {counts[word]:,} rows. If that is a class, pass --categorical "
            f"{label!r}. If it means that they have no label, pass --na {word}."
        )
    if len(values) < 2:
        raise ValueError(f"The label {label!r} is {shown(values[0])} in every row. There is nothing to learn.")
    return values


def _may_be_codes(counts: dict[Any, int]) -> bool:
    """Amounts seldom repeat, or else they fill a range whose ends thin out, as counts and ages do."""
    values, rows = np.array(list(counts), float), np.array(list(counts.values()))
    if len(values) > MAX_CLASSES or rows.mean() < 3:
        return False
    has_gaps = np.median(np.diff(values)) > 1
    has_fixed_width = values[0] >= 100 and len(str(int(values[0]))) == len(str(int(values[-1])))
    is_numbering = values[0] in (0, 1) and rows[len(rows) * 3 // 4 :].mean() >= rows.mean() / 2
    return bool(has_gaps or has_fixed_width or is_numbering)


def class_index(frame: DataFrame, label: str, classes: Sequence[Any], place: str) -> Column:
    """Each row's place in `classes`. "Yes." is the class "yes", if no other class looks like it."""
    exact = {value: index for index, value in enumerate(classes)}
    alike: dict[str, list[int]] = {}
    for index, value in enumerate(classes):
        alike.setdefault(text_forms.fold(str(value)), []).append(index)
    pairs, respelled = [], []
    for value in _counts(frame, label):
        found = [exact[value]] if value in exact else alike.get(text_forms.fold(str(value)), [])
        if len(found) != 1:
            fix = f" If it means no label, pass --na {value}." if value in text_forms.MISSING_WORDS else ""
            raise ValueError(
                f"{place} has the label {shown(value)}, but the model's classes are {listed(classes)}.{fix}"
            )
        pairs += [F.lit(value).cast(frame.schema[label].dataType), F.lit(found[0])]
        if str(value) != str(classes[found[0]]) and value not in exact:
            respelled.append(f"{shown(value)} as {shown(classes[found[0]])}")
    if respelled:
        logger.info("Reading the label %s.", ", and ".join(respelled[:5]))
    return F.create_map(*pairs)[quoted(label)]


def _counts(frame: DataFrame, label: str) -> dict[Any, int]:
    """How many rows have each value, in the values' order."""
    return dict(sorted(frame.groupBy(quoted(label)).count().limit(MAX_CLASSES + 1).collect()))
