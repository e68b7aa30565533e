"""Metrics for rows that each score a list of candidates."""

from typing import Any

import numpy as np

from distnn.kernels.memory import Array
from distnn.metrics.metric import Metric
from distnn.nn.loss import check_classes


class _RankingMetric(Metric):
    """The base of metrics for (N, C) scores. A label is the right candidate's position, or each one's relevance."""

    def __init__(self, k: int = 10, *, name: str | None = None) -> None:
        if k < 1:
            raise ValueError(f"{type(self).__name__} needs a k of at least 1, but got {k}.")
        self.k, self.name = k, name or f"{self.name}_at_{k}"

    def summarize(self, output: Array, labels: Array, weights: Array) -> Any:
        if output.ndim != 2 or output.shape[1] < 2 or (labels.shape != output.shape and labels.size != len(output)):
            raise ValueError(
                f"{self.name!r} ranks the candidates of each row, so it needs outputs of shape (rows, candidates), and "
                f"labels of that shape or one position a row. They are {output.shape} and {labels.shape}."
            )
        if labels.shape != output.shape:
            check_classes(labels.ravel(), output.shape[1], 0, f"A batch of labels for {self.name!r}")
            labels = labels.reshape(-1, 1) == np.arange(output.shape[1])
        if (labels < 0).any():
            raise ValueError(
                f"{self.name!r} needs relevances of 0 or more, but a batch of labels holds {labels.min()}."
            )
        values = np.where(np.isnan(output).any(1), np.nan, self._rate(output, labels.astype(np.float64)))
        return (values * weights).sum(), weights.sum()

    def _rate(self, scores: Array, relevance: Array) -> Array:
        raise NotImplementedError


class HitRatio(_RankingMetric):
    """The share of rows with a relevant candidate among the top `k`. A tie counts against it."""

    name = "hit_ratio"

    def _rate(self, scores: Array, relevance: Array) -> Array:
        relevant = relevance > 0
        best = np.where(relevant, scores, -np.inf).max(1, keepdims=True)
        return relevant.any(1) & (((scores >= best) & ~relevant).sum(1) < self.k)


class NDCG(_RankingMetric):
    """The normalised discounted cumulative gain of the top `k` candidates. Ties share their ranks."""

    name = "ndcg"

    def _rate(self, scores: Array, relevance: Array) -> Array:
        ranks = np.arange(1, scores.shape[1] + 1)
        discounts = (ranks <= self.k) / np.log2(1 + ranks)
        order = np.argsort(-scores, 1)
        scores, gains = np.take_along_axis(scores, order, 1), np.take_along_axis(relevance, order, 1)
        starts_tie = np.ones(scores.shape, bool)
        starts_tie[:, 1:] = scores[:, 1:] != scores[:, :-1]
        ties = starts_tie.cumsum() - 1
        shared = (np.bincount(ties, gains.ravel()) / np.bincount(ties))[ties].reshape(scores.shape)
        ideal = (-np.sort(-relevance, 1) * discounts).sum(1)
        return (shared * discounts).sum(1) / np.where(ideal > 0, ideal, 1)
