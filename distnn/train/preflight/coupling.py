"""Finds out whether a row's output or loss depends on the other rows of its batch."""

import contextlib
from dataclasses import replace

import numpy as np

from distnn.data.batch import MiniBatch
from distnn.data.summary import DISTINCT_ROWS
from distnn.train.preflight.trial import Trial, agree, is_stock, rows_of
from distnn.train.replica import first_output


def check_batch_first(trial: Trial) -> None:
    """PyTorch's sequence layers take axis 0 for time by default, which is right only if `forward` transposes."""
    time_first = [layer for layer in trial.layers if not getattr(layer, "batch_first", True)]
    if time_first and _model_mixes_rows(trial):
        raise ValueError(
            f"A row's output depends on the other rows of its batch, as the {type(time_first[0]).__name__} reads "
            "axis 0 as time. Give it batch_first=True."
        )


def couples_rows(trial: Trial) -> bool:
    """Whether splitting a batch among replicas would change its loss, as it does with in-batch negatives."""
    if is_stock(trial.recipe.loss) and (is_stock(trial.model) or not _model_mixes_rows(trial)):
        return False
    rows = np.resize(trial.rows, DISTINCT_ROWS)
    batch = rows_of(trial.transformed(trial.batch(rows)), np.tile(np.arange(len(rows)), 2))
    if batch.labels and batch.labels[0].ndim == 1:  # Pairs of one class, and of two, whatever the examples have.
        others = np.repeat(trial.summary.labels[0].extremes[[0, -1]], len(rows) // 2)
        labels = np.concatenate([batch.labels[0][: len(rows)], others.astype(batch.labels[0].dtype)])
        with contextlib.suppress(ValueError, RuntimeError, IndexError):  # A label may have to suit its own row.
            return _is_coupled(trial, replace(batch, labels=(labels, *batch.labels[1:])))
    return _is_coupled(trial, batch)


def _is_coupled(trial: Trial, batch: MiniBatch) -> bool:
    a, b, c, d = np.split(np.arange(len(batch)), 4)

    def loss(*parts: np.ndarray, draw: int = 0) -> float:
        part = rows_of(batch, np.concatenate(parts))
        return trial.loss(trial.output(part, draw), part, draw)

    # A sum over rows is the same however the quarters are paired, even if each place in a batch has its own noise.
    first = loss(a, c)
    if not agree(first + loss(b, d), loss(a, d) + loss(b, c), 1e-5):
        return True
    # Two copies of a batch have twice its loss, unless that is a sum which was taken for a mean.
    is_random = not agree(first, loss(a, c, draw=1))
    return not agree(2 * first, loss(a, c, a, c), 0.6 if is_random else 1e-3)


def _model_mixes_rows(trial: Trial) -> bool:
    batch = trial.transformed(trial.batch(np.resize(trial.rows, 4)))

    def output(*rows: int) -> np.ndarray:
        return first_output(trial.output(rows_of(batch, rows)))

    among_others, among_copies = output(0, 1, 2, 3), output(1, 1, 1, 1)
    if len(among_others) != 4 or agree(among_others[1], among_copies[1]):
        return False
    return len(output(1, 1)) == 2  # Otherwise axis 0 is not the rows', but has four entries by chance.
