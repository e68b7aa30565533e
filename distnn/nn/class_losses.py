"""Losses for an output of shape (N, classes, ...) and 0-based class labels of shape (N, ...)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distnn.autodiff.activations import log_softmax
from distnn.autodiff.arithmetic import where
from distnn.autodiff.field import DifferentiableField, GradientPort, ShapeError, as_field
from distnn.autodiff.indexing import gather
from distnn.kernels.layout import memory_of
from distnn.kernels.memory import FLOAT, Array, empty
from distnn.kernels.softmax import softmax_cross_entropy
from distnn.nn.loss import Loss, only_output, row_weights

_UNWEIGHTED = np.empty(0, FLOAT)


class NLLLoss(Loss):
    """`-output[label]`, for an output of log-probabilities.

    A label counts by its class's `weight`, in the sum and in the mean's divisor; `ignore_index` counts in neither.
    """

    def __init__(self, weight: ArrayLike | None = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight = None if weight is None else np.array(weight, FLOAT)
        self.ignore_index = ignore_index
        if self.weight is not None and (
            self.weight.ndim != 1 or not np.all((self.weight >= 0) & (self.weight < np.inf))
        ):
            raise ValueError(f"weight must hold one finite number, at least 0, for each class, but got {weight!r}.")

    def forward(self, output: DifferentiableField, labels: DifferentiableField) -> DifferentiableField:
        return self._weighted_losses(output, labels)[0]

    def total(self, output: Any, *labels: Any, weights: ArrayLike | None = None) -> tuple[DifferentiableField, float]:
        if self._has_own_forward():
            return super().total(output, *labels, weights=weights)
        losses, shares = self._weighted_losses(only_output(self, output, labels), as_field(labels[0]))
        if weights is not None:
            per_row = row_weights(weights, losses.shape)
            losses, shares = losses * per_row, shares * per_row
        return losses.sum(), float(shares.sum(dtype=np.float64))

    def check_labels(self, labels: Array, output_shape: Sequence[int], column: str) -> None:
        super().check_labels(labels, output_shape, column)
        check_classes(np.asarray(labels), self._count_classes(output_shape), self.ignore_index, column)

    def _has_own_forward(self) -> bool:
        """Whether a subclass has changed the formula, which `total` must then not bypass."""
        return type(self).forward is not NLLLoss.forward

    def _weighted_losses(self, output: DifferentiableField, labels: DifferentiableField) -> tuple[Any, Array]:
        """Each label's loss, already weighted, and its weight."""
        classes = self._count_classes(output.shape)
        values = class_labels(labels.forward, output.shape)
        check_classes(values, classes, self.ignore_index, "A batch of labels")
        counted = values != self.ignore_index
        indices = np.where(counted, values, 0).astype(np.int64)
        shares = counted * (1.0 if self.weight is None else self.weight[indices])
        return where(counted, gather(output, 1, indices[:, None]).squeeze(1), 0) * -shares, shares

    def _count_classes(self, output_shape: Sequence[int]) -> int:
        name = type(self).__name__
        if len(output_shape) < 2:
            raise ShapeError(f"{name} needs an output of shape (N, classes, ...), but got {tuple(output_shape)}.")
        if self.weight is not None and len(self.weight) != output_shape[1]:
            raise ShapeError(
                f"{name} has {len(self.weight)} class weights, but the model has {output_shape[1]} outputs."
            )
        return output_shape[1]


class CrossEntropyLoss(NLLLoss):
    """`NLLLoss` of the log-softmax, for an output of logits. Labels of the output's own shape are probabilities.

    `label_smoothing` spreads that share of each label evenly over all classes.
    """

    def __init__(
        self,
        weight: ArrayLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction)
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be between 0 and 1, but got {label_smoothing}.")
        self.label_smoothing = float(label_smoothing)

    def total(self, output: Any, *labels: Any, weights: ArrayLike | None = None) -> tuple[DifferentiableField, float]:
        if self._has_own_forward():
            return super().total(output, *labels, weights=weights)
        output = only_output(self, output, labels)
        logits, values = output.forward, np.asarray(labels[0])
        if logits.dtype != FLOAT or are_probabilities(values.shape, logits.shape):
            return super().total(output, *labels, weights=weights)

        classes = self._count_classes(logits.shape)
        values = class_labels(values, logits.shape)
        per_label = _UNWEIGHTED
        if weights is not None:
            per_label = np.broadcast_to(row_weights(weights, values.shape), values.shape).astype(FLOAT).ravel()
        if logits.ndim == 2:
            rows = np.ascontiguousarray(logits)
            gradient = gradient_rows = empty(rows.shape)
        else:
            rows = memory_of(logits, (0, *range(2, logits.ndim), 1)).reshape(-1, classes)
            gradient_rows = empty(rows.shape)
            gradient = np.moveaxis(gradient_rows.reshape(*values.shape, classes), -1, 1)
        class_weights = _UNWEIGHTED if self.weight is None else self.weight
        numbers = values.astype(np.float64).ravel()  # one compiled kernel for every type of label
        total, weight, valid = softmax_cross_entropy(
            rows, numbers, class_weights, per_label, self.ignore_index, self.label_smoothing, gradient_rows
        )
        if not valid:
            check_classes(values, classes, self.ignore_index, "A batch of labels")
        port = GradientPort(
            output, lambda t: (t * gradient).sum(), lambda g: gradient if g.item() == 1 else gradient * g
        )
        return DifferentiableField(np.array(total, FLOAT), input=port), weight

    def check_labels(self, labels: Array, output_shape: Sequence[int], column: str) -> None:
        if not are_probabilities(np.shape(labels), output_shape):
            super().check_labels(labels, output_shape, column)
        else:
            Loss.check_labels(self, labels, output_shape, column)
            check_probabilities(np.asarray(labels), column)

    def _weighted_losses(self, output: DifferentiableField, labels: DifferentiableField) -> tuple[Any, Array]:
        classes, smoothing = self._count_classes(output.shape), self.label_smoothing
        logs = log_softmax(output, 1)
        weighted_logs = logs if self.weight is None else logs * self.weight.reshape(-1, *[1] * (logs.ndim - 2))
        if labels.shape == output.shape and classes > 1:
            losses = -(weighted_logs * (labels * (1 - smoothing) + smoothing / classes)).sum(1)
            return losses, np.ones(losses.shape)
        losses, shares = super()._weighted_losses(logs, labels)
        if smoothing:
            counted = labels.forward.reshape(shares.shape) != self.ignore_index
            losses = losses * (1 - smoothing) - where(counted, weighted_logs.mean(1), 0) * smoothing
        return losses, shares


def are_probabilities(label_shape: Sequence[int], output_shape: Sequence[int]) -> bool:
    return len(output_shape) > 1 and output_shape[1] > 1 and tuple(label_shape[1:]) == tuple(output_shape[1:])


def class_labels(labels: Array, output_shape: tuple[int, ...]) -> Array:
    """The labels as (N, ...). They may come with a class axis of size 1, or flat within each row."""
    shape = output_shape[:1] + output_shape[2:]
    if labels.shape == shape:
        return labels
    if labels.shape not in ((shape[0], 1, *shape[1:]), (shape[0], np.prod(shape[1:]))):
        hint = " Classes go on axis 1: return output.transpose(1, 2)." if labels.shape == output_shape[:-1] else ""
        raise ShapeError(
            f"An output of shape {output_shape} needs labels of shape {shape}, but got {labels.shape}.{hint}"
        )
    return labels.reshape(shape)


def check_classes(labels: Array, classes: int, ignore_index: int, source: str) -> None:
    labels = labels[labels != ignore_index]
    if labels.dtype.kind == "f" and (fractions := labels[labels != np.floor(labels)]).size:
        raise ValueError(
            f"{source} holds {fractions[0]}, but class labels are whole numbers from 0 to {classes - 1}. "
            "To predict a number, use a loss such as nn.MSELoss()."
        )
    if (outside := labels[(labels < 0) | (labels >= classes)]).size:
        label = outside.max()
        if classes == 1:
            fix = "For two classes, use two outputs, or one with nn.BCEWithLogitsLoss()."
        elif label < 0:
            fix = "Map the labels to that range, or set ignore_index to skip this one."
        else:
            fix = "Are yours 1-based?" if label == classes else "Give the model an output for each class."
        raise ValueError(
            f"{source} holds {label}, but the model has {classes} outputs, so labels run from 0 to {classes - 1}. {fix}"
        )


def check_probabilities(labels: Array, column: str) -> None:
    if (outside := labels[~((labels >= 0) & (labels <= 1))]).size:
        raise ValueError(
            f"{column} holds {outside[0]}, but this loss takes labels from 0 to 1. Map them to that range, "
            "or for several classes use one class number per row with nn.CrossEntropyLoss()."
        )
