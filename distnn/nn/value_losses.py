"""Losses that compare each element of the output with one element of the labels. The formulas are PyTorch's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distnn.autodiff.activations import softplus
from distnn.autodiff.arithmetic import where
from distnn.autodiff.field import DifferentiableField, ShapeError
from distnn.kernels.memory import FLOAT, Array
from distnn.nn.class_losses import check_probabilities
from distnn.nn.loss import Loss, only_output


class _ElementLoss(Loss):
    def forward(self, output: Any, *labels: DifferentiableField) -> DifferentiableField:
        x = only_output(self, output, labels)
        (y,) = labels
        if y.shape != x.shape:
            x = x if x.ndim else x.reshape(1)  # `squeeze()` takes the batch's axis too when a replica has one row.
            check_alike(y.shape, x.shape)
            y = y.reshape(x.shape)
        return self._losses(x, y)

    def _losses(self, x: DifferentiableField, y: DifferentiableField) -> DifferentiableField:
        raise NotImplementedError


class MSELoss(_ElementLoss):
    """`(output - label) ** 2`."""

    def _losses(self, x: DifferentiableField, y: DifferentiableField) -> DifferentiableField:
        return (x - y) ** 2


class L1Loss(_ElementLoss):
    """`|output - label|`."""

    def _losses(self, x: DifferentiableField, y: DifferentiableField) -> DifferentiableField:
        return abs(x - y)


class HuberLoss(_ElementLoss):
    """Half the squared error up to an error of `delta`, and linear beyond it."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction)
        if not delta > 0:
            raise ValueError(f"HuberLoss's delta must be above 0, but got {delta}.")
        self.delta = delta

    def _losses(self, x: DifferentiableField, y: DifferentiableField) -> DifferentiableField:
        error = x - y
        near = error.clamp(-self.delta, self.delta)
        return near * (error - near * 0.5)


class BCEWithLogitsLoss(_ElementLoss):
    """Binary cross-entropy of `sigmoid(output)`, for labels from 0 to 1.

    `weight` scales each loss and `pos_weight` its positive part. Both broadcast against a row of the output, and
    neither changes the mean's divisor.
    """

    def __init__(
        self, weight: ArrayLike | None = None, *, reduction: str = "mean", pos_weight: ArrayLike | None = None
    ) -> None:
        super().__init__(reduction)
        self.weight = None if weight is None else np.array(weight, FLOAT)
        self.pos_weight = None if pos_weight is None else np.array(pos_weight, FLOAT)

    def check_labels(self, labels: Array, output_shape: Sequence[int], column: str) -> None:
        super().check_labels(labels, output_shape, column)
        check_probabilities(np.asarray(labels), column)

    def _losses(self, x: DifferentiableField, y: DifferentiableField) -> DifferentiableField:
        positive = y if self.pos_weight is None else y * self.pos_weight
        losses = positive * softplus(-x) + (1 - y) * softplus(x)
        losses = losses if self.weight is None else losses * self.weight
        if losses.shape != x.shape:
            raise ShapeError(
                f"weight and pos_weight must fit an output of shape {x.shape}, but widen it to {losses.shape}."
            )
        return losses


class KLDivLoss(_ElementLoss):
    """`label * (log(label) - output)`, for an output of log-probabilities. Labels are logs too if `log_target`.

    The divergence itself is `reduction="batchmean"`, which divides by the rows; "mean" divides by the elements.
    """

    _reductions = ("mean", "batchmean", "sum", "none")

    def __init__(self, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction)
        self.log_target = log_target

    def check_labels(self, labels: Array, output_shape: Sequence[int], column: str) -> None:
        super().check_labels(labels, output_shape, column)
        if not self.log_target:
            _check_not_negative(labels, column, "KLDivLoss takes probabilities. For their logs, set log_target=True")

    def _losses(self, x: DifferentiableField, y: DifferentiableField) -> DifferentiableField:
        losses = y.exp() * (y - x) if self.log_target else y * (where(y == 0, 1.0, y).log() - x)
        return losses.sum(range(1, x.ndim)) if self.reduction == "batchmean" else losses


class PoissonNLLLoss(_ElementLoss):
    """`rate - label * log(rate)`, where the output is the rate's log, or the rate if not `log_input`.

    `full` adds Stirling's approximation of `log(label!)`.
    """

    def __init__(
        self, log_input: bool = True, full: bool = False, *, eps: float = 1e-8, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.log_input, self.full, self.eps = log_input, full, eps

    def check_labels(self, labels: Array, output_shape: Sequence[int], column: str) -> None:
        super().check_labels(labels, output_shape, column)
        _check_not_negative(labels, column, "PoissonNLLLoss takes counts. For any number, use nn.MSELoss()")

    def _losses(self, x: DifferentiableField, y: DifferentiableField) -> DifferentiableField:
        losses = x.exp() - y * x if self.log_input else x - y * (x + self.eps).log()
        if self.full:
            count = y.clamp(min=1.0)
            losses = losses + where(y > 1, count * count.log() - count + (count * (2 * math.pi)).log() * 0.5, 0.0)
        return losses


def check_alike(label_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> None:
    """Labels may differ from the output by axes of size 1, or be flat within each row. They never broadcast."""
    label_row, output_row = ([size for size in shape[1:] if size != 1] for shape in (label_shape, output_shape))
    if label_shape[:1] != output_shape[:1] or label_row not in (output_row, [math.prod(output_row)]):
        raise ShapeError(f"The output has shape {output_shape}, but the labels have shape {label_shape}.")


def _check_not_negative(labels: Array, column: str, reason: str) -> None:
    if np.size(labels) and np.min(labels) < 0:
        raise ValueError(f"{column} holds {np.min(labels)}, but {reason}.")
