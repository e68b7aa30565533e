"""Keeps the padding of ragged rows out of every result."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from distnn.data.batch import MiniBatch
from distnn.data.summary import Summary, lengths_of
from distnn.data.values import LABEL_PADDING
from distnn.train.config import Recipe
from distnn.train.preflight.trial import Trial, agree, is_stock, rows_of
from distnn.train.replica import first_output

_OUTPUT = "the model's output"
_PADDED_ROWS = 3


def check_padded_labels(recipe: Recipe, summary: Summary) -> None:
    """The stock losses and metrics say whether they skip the padding. `find_padding` tries a user's own."""
    for column in summary.labels[:1]:
        for reader in (recipe.loss, *recipe.metrics) if column.is_padded else ():
            if is_stock(reader) and getattr(reader, "ignore_index", None) != LABEL_PADDING:
                raise ValueError(
                    f"{column.name} holds rows of {column.shortest} to {column.shape[0]} labels, so batches are padded "
                    f"with {LABEL_PADDING}, which {reader!r} would count. Keep the default ignore_index, or for "
                    f"numbers write your own that skips the labels equal to {LABEL_PADDING}."
                )


def find_padding(trial: Trial) -> tuple[int, ...]:
    """For each feature, 0 or a `padding_idx` of the model's: whichever changes no result. Raises if none will do."""
    summary = trial.summary
    columns = [*enumerate(summary.features), *zip(summary.label_places, summary.labels)]
    lengths = {each.name: lengths_of(each, summary.first_rows, place) for place, each in columns if each.is_ragged}
    if not lengths:
        return ()
    table = np.array(list(lengths.values())).clip(1)
    missing = (table.max(1, keepdims=True) - table).sum(0)
    short = [row for row in np.argsort(-missing, kind="stable")[:_PADDED_ROWS].tolist() if missing[row]]
    alone = {row: _alone(trial, row, lengths) for row in (trial.rows.tolist() if _has_tags(summary) else short)}
    if not short:
        return trial.recipe.padding

    def changes(padding: tuple[int, ...]) -> Iterator[tuple[int, str]]:
        whole = summary.batch(summary.first_rows, trial.rows, padding)
        for row in (row for row in short if alone[row]):
            name = _difference(alone[row], _results(trial, rows_of(whole, [row, row])))
            # Random numbers that are drawn for each position differ in a longer batch, and prove nothing.
            if name and not _difference(alone[row], _results(trial, trial.batch([row, row]), draw=1)):
                yield row, name

    first, *others = [trial.recipe.padding] if trial.recipe.padding else _candidates(trial)
    if not (change := next(changes(first), None)):
        return first
    for padding in others:
        try:
            if not any(changes(padding)):
                return padding
        except (IndexError, ValueError):  # It is another table's id.
            continue
    fix = (
        "Make the model ignore it, with a mask such as ids != 0 or a recurrent layer's lengths=, or pad all rows to "
        "one length yourself, for `predict` too"
        if change[1] == _OUTPUT
        else f"Leave out the padded positions, whose labels are {LABEL_PADDING}"
    )
    raise ValueError(
        f"{summary.first_origins[change[0]]} is padded to the length of its batch, and that changes {change[1]}. {fix}."
    )


def _has_tags(summary: Summary) -> bool:
    return any(column.shape[:1] > (1,) for column in summary.labels)


def _candidates(trial: Trial) -> list[tuple[int, ...]]:
    indices = {getattr(layer, "padding_idx", None) for layer in trial.layers}
    values = sorted({0, *(index for index in indices if isinstance(index, int) and index > 0)})
    return list(itertools.product(*(values if column.is_ragged else [0] for column in trial.summary.features)))


def _alone(trial: Trial, row: int, lengths: dict[str, np.ndarray]) -> dict[str, Any]:
    """An unpadded row's results. It runs beside a copy of itself, as `squeeze` would take the axis of a single row."""
    try:
        trial.output(trial.transformed(trial.batch([row, row])))
    except (ValueError, RuntimeError, IndexError):  # Too short for a kernel, say, which `predict` will report.
        return {}
    try:
        return _results(trial, trial.batch([row, row]))
    except (ValueError, RuntimeError, IndexError) as error:
        if len({each[row] for each in lengths.values()}) == 1 or not _has_tags(trial.summary):
            raise
        found = " and ".join(f"{each[row]} in {name[0].lower()}{name[1:]}" for name, each in lengths.items())
        raise ValueError(
            f"{trial.summary.first_origins[row]} has the lengths {found}, so its labels do not fit the model's output. "
            f"Correct or drop such rows. For two copies of it, the loss says: {error}"
        ) from None


def _results(trial: Trial, batch: MiniBatch, draw: int = 0) -> dict[str, Any]:
    batch = trial.transformed(batch, draw)
    output = trial.output(batch, draw)
    values = first_output(output)
    results = {_OUTPUT: values[:1], "the loss": trial.loss(output, batch, draw)}
    for metric in itertools.filterfalse(is_stock, trial.recipe.metrics):
        results[f"the metric {metric.name!r}"] = metric.value(metric.observe(values, batch.labels, batch.weights))
    return results


def _difference(alone: dict[str, Any], padded: dict[str, Any]) -> str | None:
    padded[_OUTPUT] = padded[_OUTPUT][tuple(map(slice, alone[_OUTPUT].shape))]
    return next((name for name in alone if not agree(alone[name], padded[name], 1e-3)), None)
