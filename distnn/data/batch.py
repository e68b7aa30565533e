"""The rows of one step, and the transforms that run on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distnn.kernels.sparse import SparseRows

Transform = Callable[[Any, np.random.Generator], Any]


class RowError(ValueError):
    """What a transform raises for one bad row, so that the error can name the row's file or place in the data."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row = row
        self.problem = problem

    def __str__(self) -> str:
        return f"Row {self.row} of the batch: {self.problem}"


@dataclass
class MiniBatch:
    """Some rows, stacked along the first axis.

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
    """Run `transform`, then `augment`, on the features, and return a batch that a model can take.

    Each is `f(features, rng) -> features`, where `features` is one array, or a tuple for several inputs. A label that
    is the encoded feature itself (an autoencoder's) becomes the result of `transform`. An empty batch is left alone.
    """
    if not len(batch):
        return batch
    features = _run(transform, batch.features, batch, rng)
    labels = tuple(np.array(_model_input(features[0])) if label.dtype == object else label for label in batch.labels)
    features = _run(augment, features, batch, rng)
    return MiniBatch(tuple(map(_model_input, features)), labels, batch.weights)


def _run(transforms: Sequence[Transform], features: tuple, batch: MiniBatch, rng: np.random.Generator) -> tuple:
    for transform in transforms:
        try:
            result = transform(features[0] if len(features) == 1 else features, rng)
        except RowError as error:
            if batch.origins is None:
                raise
            raise ValueError(f"{batch.origins[error.row]}: {error.problem}") from error
        features = tuple(result) if isinstance(result, tuple | list) else (result,)
        if not features or any(getattr(feature, "shape", ())[:1] != (len(batch),) for feature in features):
            found = getattr(result, "shape", type(result).__name__)
            raise ValueError(
                f"The transform {transform!r} was given {len(batch)} rows and returned {found}. "
                "It must return an array, or a tuple of arrays, with the same rows."
            )
    return features


def _model_input(feature: Any) -> np.ndarray | SparseRows:
    if isinstance(feature, SparseRows):
        return feature
    if feature.dtype == object:
        raise ValueError(
            "A feature holds bytes, which a model cannot take. For images, pass transform=[DecodeImage()]."
        )
    return np.asarray(feature, np.int64 if feature.dtype.kind in "iu" else np.float32)
