"""Defines `Loss`, and the stock losses, which have PyTorch's formulas.

In a fit, a loss gives a sum and a weight instead of a mean. A batch can then be split unevenly among replicas, and be
divided once by its whole weight.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distnn.arguments import check_choice
from distnn.autodiff.field import DifferentiableField, GradientPort, ShapeError, as_field
from distnn.autodiff.ops.activations import log_softmax, softplus
from distnn.autodiff.ops.arithmetic import where
from distnn.autodiff.ops.indexing import gather
from distnn.kernels.layout import memory_of
from distnn.kernels.memory import FLOAT, Array, empty
from distnn.kernels.ops.softmax import softmax_cross_entropy

_UNWEIGHTED = np.empty(0, FLOAT)


class Loss:
    """The base of losses. Write `forward(output, *labels)`, which returns the losses of each row, not their mean.

    Calling a loss reduces them as PyTorch does. A fit calls `total`.
    """

    forward: Callable[..., DifferentiableField]
    reduction = "mean"
    _reductions: tuple[str, ...] = ("mean", "sum", "none")

    def __init__(self, reduction: str = "mean") -> None:
        check_choice("reduction", reduction, *self._reductions)
        self.reduction = reduction

    def __call__(self, output: Any, *labels: Any) -> DifferentiableField:
        if self.reduction == "none":
            return self.forward(_as_output(output), *map(as_field, labels))
        total, weight = self.total(output, *labels)
        return total if self.reduction == "sum" else total * (1 / weight if weight else math.nan)

    def total(self, output: Any, *labels: Any, weights: ArrayLike | None = None) -> tuple[DifferentiableField, float]:
        """Returns the sum of the losses, and the divisor for their mean. `weights` has a number for each row."""
        losses = self.forward(_as_output(output), *map(as_field, labels))
        if not isinstance(losses, DifferentiableField):
            raise TypeError(f"A loss must return a field computed from the output, but {self!r} gave {type(losses)}.")
        rows = _count_rows(output)
        if losses.ndim == 0:
            if weights is not None:
                raise ValueError(
                    f"Row weights need a loss for each row, but {self!r} returns one number for the batch."
                )
            return losses * rows, float(rows)
        if weights is None:
            return losses.sum(), float(math.prod(losses.shape))
        per_row = row_weights(weights, losses.shape)
        return (losses * per_row).sum(), float(per_row.sum(dtype=np.float64)) * math.prod(losses.shape[1:])

    def check_labels(self, labels: Array, output_shape: Sequence[int], column: str) -> None:
        """Raises an error for labels that cannot work. A fit first calls it on a sample that has their extremes."""
        if self.reduction == "sum":
            raise ValueError(
                "A fit divides the loss by the weight of the whole batch, so it cannot use reduction='sum'. "
                "Use the default, and multiply the learning rate by the batch size."
            )

    def __repr__(self) -> str:
        settings = (f"{name}={_show(value)}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(settings)})"


class FunctionLoss(Loss):
    """Wraps a user's function, which returns either the losses of each row or the batch's mean."""

    is_stock = False

    def __init__(self, function: Callable[..., DifferentiableField]) -> None:
        self.forward = function

    def __repr__(self) -> str:
        return _show(self.forward)


def as_loss(loss: Loss | Callable[..., DifferentiableField]) -> Loss:
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(f"loss must be an object such as nn.CrossEntropyLoss(), or a function, but got {loss!r}.")
    return loss if isinstance(loss, Loss) else FunctionLoss(loss)


def _as_output(output: Any) -> Any:
    return as_field(output) if isinstance(output, np.ndarray) else output


def _only_output(loss: Loss, output: Any, labels: tuple) -> DifferentiableField:
    """Checks that a stock loss was given one output and one label, and returns the output as a field."""
    if isinstance(output, (tuple, list, dict)) or len(labels) != 1:
        outputs = len(output) if isinstance(output, (tuple, list, dict)) else 1
        raise ValueError(
            f"{type(loss).__name__} takes one output and one label, but got {outputs} and {len(labels)}. "
            "For other counts, pass a function loss(output, *labels)."
        )
    return as_field(output)


def row_weights(weights: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Returns `weights` in a shape that broadcasts against losses of `shape`."""
    per_row = np.asarray(weights)
    if per_row.shape not in ((shape[0],), (shape[0], 1)):
        raise ShapeError(f"Got row weights of shape {per_row.shape} for losses of shape {shape}: give one per row.")
    return per_row.reshape(shape[:1] + (1,) * (len(shape) - 1))


def _count_rows(output: Any) -> int:
    if isinstance(output, (tuple, list, dict)):
        return _count_rows(next(iter(output.values() if isinstance(output, dict) else output)))
    return as_field(output).batch_size


def _show(value: Any) -> str:
    """Works like `repr`, but shows whole arrays and no addresses, because checkpoint fingerprints include it."""
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    if isinstance(value, partial):
        options = (f"{name}={_show(option)}" for name, option in value.keywords.items())
        return f"partial({', '.join([*map(_show, (value.func, *value.args)), *options])})"
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    return type(value).__qualname__ if type(value).__repr__ is object.__repr__ else repr(value)


class NLLLoss(Loss):
    """Computes `-output[label]`, for log-probabilities (N, classes, ...) and 0-based labels (N, ...).

    Each label counts by its class's `weight`, both in the sum and in the mean's divisor. `ignore_index` counts in
    neither.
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
        losses, shares = self._weighted_losses(_only_output(self, output, labels), as_field(labels[0]))
        if weights is not None:
            per_row = row_weights(weights, losses.shape)
            losses, shares = losses * per_row, shares * per_row
        return losses.sum(), float(shares.sum(dtype=np.float64))

    def check_labels(self, labels: Array, output_shape: Sequence[int], column: str) -> None:
        super().check_labels(labels, output_shape, column)
        check_classes(np.asarray(labels), self._count_classes(output_shape), self.ignore_index, column)

    def _has_own_forward(self) -> bool:
        """Returns whether a subclass overrides `forward`, which `total` must then not bypass."""
        return type(self).forward is not NLLLoss.forward

    def _weighted_losses(self, output: DifferentiableField, labels: DifferentiableField) -> tuple[Any, Array]:
        """Returns each label's weighted loss, and its weight."""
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
    """Computes `NLLLoss` of the log-softmax of logits. Labels of the output's own shape are read as probabilities.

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
        output = _only_output(self, output, labels)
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
        numbers = values.astype(np.float64).ravel()  # One compiled kernel then serves every type of label.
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
            _check_probabilities(np.asarray(labels), column)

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
    """Returns the labels as (N, ...). They may come with a class axis of size 1, or flat within each row."""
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


def _check_probabilities(labels: Array, column: str) -> None:
    if (outside := labels[~((labels >= 0) & (labels <= 1))]).size:
        raise ValueError(
            f"{column} holds {outside[0]}, but this loss takes labels from 0 to 1. Map them to that range, "
            "or for several classes use one class number per row with nn.CrossEntropyLoss()."
        )


class _ElementLoss(Loss):
    """The base of losses that compare each element of the output with one element of the labels."""

    def forward(self, output: Any, *labels: DifferentiableField) -> DifferentiableField:
        x = _only_output(self, output, labels)
        (y,) = labels
        if y.shape != x.shape:
            x = x if x.ndim else x.reshape(1)  # `squeeze()` also drops the batch axis when a replica has one row.
            check_alike(y.shape, x.shape)
            y = y.reshape(x.shape)
        return self._losses(x, y)

    def _losses(self, x: DifferentiableField, y: DifferentiableField) -> DifferentiableField:
        raise NotImplementedError


class MSELoss(_ElementLoss):
    """Computes `(output - label) ** 2`."""

    def _losses(self, x: DifferentiableField, y: DifferentiableField) -> DifferentiableField:
        return (x - y) ** 2


class L1Loss(_ElementLoss):
    """Computes `|output - label|`."""

    def _losses(self, x: DifferentiableField, y: DifferentiableField) -> DifferentiableField:
        return abs(x - y)


class HuberLoss(_ElementLoss):
    """Computes half the squared error up to an error of `delta`, and grows linearly beyond it."""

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
    """Computes the binary cross-entropy of `sigmoid(output)`, for labels from 0 to 1.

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
        _check_probabilities(np.asarray(labels), column)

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
    """Computes `label * (log(label) - output)` for log-probabilities. Labels are logs too if `log_target`.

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
    """Computes `rate - label * log(rate)`, where the output is the rate's log, or the rate if not `log_input`.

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
    """Checks that labels match the output, apart from axes of size 1 or flattened rows. They never broadcast."""
    label_row, output_row = ([size for size in shape[1:] if size != 1] for shape in (label_shape, output_shape))
    if label_shape[:1] != output_shape[:1] or label_row not in (output_row, [math.prod(output_row)]):
        raise ShapeError(f"The output has shape {output_shape}, but the labels have shape {label_shape}.")


def _check_not_negative(labels: Array, column: str, reason: str) -> None:
    if np.size(labels) and np.min(labels) < 0:
        raise ValueError(f"{column} holds {np.min(labels)}, but {reason}.")
