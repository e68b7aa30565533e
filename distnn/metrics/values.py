"""Metrics for labels that are numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.kernels.memory import Array
from distnn.metrics.metric import Metric
from distnn.nn.loss import check_alike


class _ValueMetric(Metric):
    """The base of metrics that compare numbers. With several per row, the value is the mean over the columns."""

    def __init__(self, *, name: str | None = None) -> None:
        self.name = name or self.name

    def _errors(self, output: Array, labels: Array) -> Array:
        check_alike(labels.shape, output.shape)
        return output.reshape(len(output), -1).astype(np.float64) - labels.reshape(len(labels), -1)


class MAE(_ValueMetric):
    """The mean absolute error."""

    name = "mae"

    def summarize(self, output: Array, labels: Array, weights: Array) -> Any:
        return (weights * np.abs(self._errors(output, labels)).mean(1)).sum(), weights.sum()


class RMSE(_ValueMetric):
    """The root mean squared error."""

    name = "rmse"

    def summarize(self, output: Array, labels: Array, weights: Array) -> Any:
        return np.r_[weights.sum(), (weights[:, None] * self._errors(output, labels) ** 2).sum(0)]

    def value(self, partial: Array) -> float:
        return float(np.sqrt(partial[1:] / partial[0]).mean()) if len(partial) and partial[0] else math.nan


class R2(_ValueMetric):
    """The share of the labels' variance that the output explains. Constant labels give 1 if met exactly, else 0."""

    name = "r2"

    def summarize(self, output: Array, labels: Array, weights: Array) -> Any:
        errors, per_row = self._errors(output, labels), weights[:, None]
        return _pooled(per_row, labels.reshape(errors.shape).astype(np.float64), 0, per_row * errors**2)

    def combine(self, partials: Sequence[Array]) -> Array:
        return _pooled(*np.reshape(partials, (len(partials), 4, -1)).swapaxes(0, 1)).ravel()

    def value(self, partial: Array) -> float:
        weight, _, spread, error = partial.reshape(4, -1)
        if not weight.any():
            return math.nan
        return float(np.where(spread == 0, error == 0, 1 - error / np.where(spread == 0, 1, spread)).mean())


def _pooled(weights: Array, means: Array, spreads: Array | float, errors: Array) -> Array:
    """Pools the weights, means, squared deviations and squared errors of the groups along axis 0, for each column.

    Deviations are taken from the mean: sums of squares would cancel for labels that lie far from zero.
    """
    weight = np.broadcast_to(weights, means.shape).sum(0)
    origin = means[weights[:, 0].argmax()]  # This gives constant labels a spread of exactly 0.
    mean = origin + (weights * (means - origin)).sum(0) / np.where(weight > 0, weight, 1)
    return np.stack([weight, mean, (spreads + weights * (means - mean) ** 2).sum(0), errors.sum(0)])
