"""Holds the rows of one step, and runs the transforms on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distnn.nn.predicting import Transform, model_input, run_transforms


class RowError(ValueError):
    """A transform raises this for one bad row, so that the error can name the row's file or its place in the data."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row = row
        self.problem = problem

    def __str__(self) -> str:
        return f"Row {self.row} of the batch: {self.problem}"


@dataclass
class MiniBatch:
    """Holds some rows, stacked along the first axis.

    A feature is a float32 or int64 array, `SparseRows`, or an object array of `bytes` for a transform to decode.
    `origins` says where each row came from, and is kept only for rows that have something to decode.
    """

    features: tuple[Any, ...]
    labels: tuple[np.ndarray, ...] = ()
    weights: np.ndarray | None = None
    origins: np.ndarray | None = None

    def __len__(self) -> int:
        return self.features[0].shape[0]


def apply_transforms(
    batch: MiniBatch, transform: Sequence[Transform], augment: Sequence[Transform], rng: np.random.Generator
) -> MiniBatch:
    """Runs `transform`, then `augment`, on the features, and returns a batch that a model can take.

    A label that is the encoded feature itself (an autoencoder's) becomes the result of `transform`. An empty batch is
    left alone.
    """
    if not len(batch):
        return batch
    try:
        features = run_transforms(transform, batch.features, rng)
        labels = tuple(np.array(model_input(features[0])) if each.dtype == object else each for each in batch.labels)
        features = run_transforms(augment, features, rng)
    except RowError as error:
        if batch.origins is None:
            raise
        raise ValueError(f"{batch.origins[error.row]}: {error.problem}") from error
    return MiniBatch(tuple(map(model_input, features)), labels, batch.weights)
