"""Metrics for class labels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.arguments import check_choice
from distnn.kernels.memory import Array
from distnn.metrics.metric import Metric
from distnn.nn.loss import are_probabilities, check_classes, class_labels


class ClassMetric(Metric):
    """The base of metrics for classes. An output has a score for each class on axis 1, or only that of class 1."""

    _takes_logits = True  # A fit sets it to False if outputs are probabilities, or for several classes their logs.

    def __init__(self, *, ignore_index: int = -100, name: str | None = None) -> None:
        self.name, self.ignore_index = name or self.name, ignore_index

    def _rows(self, output: Array, labels: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Returns scores (M, classes), labels (M,) and weights (M,), for the labels that are not ignored."""
        if output.ndim == 1 or output.shape[1] == 1:
            if (others := labels[~np.isin(labels, (0, 1, self.ignore_index))]).size:
                raise ValueError(
                    f"{self.name!r} reads one output as two classes, 0 and 1, but a batch of labels holds {others[0]}. "
                    "Give the model an output for each class, or for numbers use a metric such as 'rmse'."
                )
            ones = output.reshape(len(output), 1, *output.shape[2:])
            output = np.concatenate([np.full_like(ones, 0 if self._takes_logits else 0.5, np.float64), ones], axis=1)
        elif are_probabilities(labels.shape, output.shape):
            if not np.allclose(labels.sum(1), 1, atol=1e-3):
                raise ValueError(f"{self.name!r} needs one class for each row, but got labels that do not add up to 1.")
            labels = labels.argmax(1)
        classes = output.shape[1]
        labels = class_labels(labels, output.shape).ravel()
        check_classes(labels, classes, self.ignore_index, f"A batch of labels for {self.name!r}")
        counted = labels != self.ignore_index
        scores = np.moveaxis(output, 1, -1).reshape(-1, classes)
        return scores[counted], labels[counted].astype(np.int64), weights.repeat(len(labels) // len(weights))[counted]


class Accuracy(ClassMetric):
    """The share of labels whose class has the highest score."""

    name = "accuracy"

    def summarize(self, output: Array, labels: Array, weights: Array) -> Any:
        scores, labels, weights = self._rows(output, labels, weights)
        return weights[scores.argmax(1) == labels].sum(), weights.sum()


class TopKAccuracy(ClassMetric):
    """The share of labels whose class is among the `k` with the highest scores. Ties go to the higher class."""

    def __init__(self, k: int = 5, *, ignore_index: int = -100, name: str | None = None) -> None:
        super().__init__(ignore_index=ignore_index, name=name or f"top_{k}_accuracy")
        if k < 1:
            raise ValueError(f"Top-k accuracy needs a k of at least 1, but got {k}.")
        self.k = k

    def summarize(self, output: Array, labels: Array, weights: Array) -> Any:
        scores, labels, weights = self._rows(output, labels, weights)
        own = np.take_along_axis(scores, labels[:, None], 1)
        ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) > labels[:, None]))
        return weights[(ahead.sum(1) < self.k) & ~np.isnan(own[:, 0])].sum(), weights.sum()


class F1(ClassMetric):
    """The harmonic mean of precision and recall: class 1's for two classes, and the "macro" average for more."""

    name = "f1"

    def __init__(self, average: str | None = None, *, ignore_index: int = -100, name: str | None = None) -> None:
        super().__init__(ignore_index=ignore_index, name=name)
        check_choice("F1's average", average, "macro", "micro", "weighted", None)
        self.average = average

    def summarize(self, output: Array, labels: Array, weights: Array) -> Any:
        scores, labels, weights = self._rows(output, labels, weights)
        guesses = scores.argmax(1)
        tallies = (
            (labels, weights * (guesses == labels)),
            (guesses, weights),
            (labels, weights),
            (np.r_[guesses, labels], None),
        )
        return [np.bincount(classes, counts, scores.shape[1]) for classes, counts in tallies]

    def value(self, partial: Array) -> float:
        hits, guessed, actual, mentions = partial.reshape(4, -1)
        if not actual.any():
            return math.nan
        if self.average == "micro":
            return float(hits.sum() / actual.sum())
        scores = 2 * hits / np.where(hits > 0, guessed + actual, 1)
        if self.average is None and len(scores) == 2:
            return float(scores[1])
        return float(np.average(scores, weights=actual if self.average == "weighted" else mentions > 0))


class _CurveMetric(ClassMetric):
    """The base of areas under a curve. They are exact, so a partial result keeps every row.

    It holds the width of a row, and then each row's weight, label and scores. With more than two classes, the value is
    the mean over the classes present, each ranked against the rest by its probability.
    """

    def summarize(self, output: Array, labels: Array, weights: Array) -> Any:
        scores, labels, weights = self._rows(output, labels, weights)
        scores = scores.astype(np.float64)
        if scores.shape[1] == 2:
            # The difference of two logits ranks as the probability does, and does not saturate.
            scores = scores[:, 1:] - scores[:, :1] * self._takes_logits
        elif self._takes_logits:
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        rows = np.column_stack([weights, labels, scores])[weights > 0]
        return np.r_[rows.shape[1], rows.ravel()]

    def combine(self, partials: Sequence[Array]) -> Array:
        return np.concatenate([partials[0][:1], *(partial[1:] for partial in partials)])

    def value(self, partial: Array) -> float:
        if len(partial) < 2 or np.isnan(partial).any():
            return math.nan
        weights, labels, *scores = partial[1:].reshape(-1, int(partial[0])).T
        by_class = {1: scores[0]} if len(scores) == 1 else {c: scores[c] for c in np.unique(labels).astype(int)}
        with np.errstate(invalid="ignore"):  # With one class only, the value is NaN.
            return float(np.mean([self._area(*_curve(s, labels == c, weights)) for c, s in by_class.items()]))

    def _area(self, positives: Array, negatives: Array) -> float:
        raise NotImplementedError


class AUC(_CurveMetric):
    """The area under the ROC curve."""

    name = "auc"

    def _area(self, positives: Array, negatives: Array) -> float:
        above = positives.cumsum() - positives / 2
        return (negatives * above).sum() / (positives.sum() * negatives.sum())


class AveragePrecision(_CurveMetric):
    """The mean, over positive rows, of the precision when the threshold is their score."""

    name = "average_precision"

    def _area(self, positives: Array, negatives: Array) -> float:
        precision = positives.cumsum() / (positives + negatives).cumsum()
        return (positives * precision).sum() / positives.sum()


def _curve(scores: Array, is_positive: Array, weights: Array) -> tuple[Array, Array]:
    """Returns the weight of the positive and of the negative rows at each distinct score, from the highest down."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    return np.bincount(ranks, weights * is_positive), np.bincount(ranks, weights * ~is_positive)
