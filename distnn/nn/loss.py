"""The contract of a loss: a sum and a weight, so that a batch can be split among replicas and divided once."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distnn.autodiff.field import DifferentiableField, ShapeError, as_field
from distnn.kernels.memory import Array


class Loss:
    """Subclass it and write `forward(output, *labels)`, which returns the losses of each row, not their mean.

    Calling a loss reduces them as PyTorch does. A fit calls `total`.
    """

    forward: Callable[..., DifferentiableField]
    reduction = "mean"
    _reductions: tuple[str, ...] = ("mean", "sum", "none")

    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in self._reductions:
            raise ValueError(f"reduction must be one of {list(self._reductions)}, but got {reduction!r}.")
        self.reduction = reduction

    def __call__(self, output: Any, *labels: Any) -> DifferentiableField:
        if self.reduction == "none":
            return self.forward(wrapped(output), *map(as_field, labels))
        total, weight = self.total(output, *labels)
        return total if self.reduction == "sum" else total * (1 / weight if weight else math.nan)

    def total(self, output: Any, *labels: Any, weights: ArrayLike | None = None) -> tuple[DifferentiableField, float]:
        """The sum of the losses, and what to divide it by for their mean. `weights` has a number for each row."""
        losses = self.forward(wrapped(output), *map(as_field, labels))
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
        """Called before a fit with a sample of the labels that includes their extremes. Raises if it cannot work."""
        if self.reduction == "sum":
            raise ValueError(
                "A fit divides the loss by the weight of the whole batch, so it cannot use reduction='sum'. "
                "Use the default, and multiply the learning rate by the batch size."
            )

    def __repr__(self) -> str:
        settings = (f"{name}={_show(value)}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(settings)})"


class FunctionLoss(Loss):
    """A user's function, which returns either the losses of each row or the batch's mean."""

    is_stock = False

    def __init__(self, function: Callable[..., DifferentiableField]) -> None:
        self.forward = function

    def __repr__(self) -> str:
        return _show(self.forward)


def as_loss(loss: Loss | Callable[..., DifferentiableField]) -> Loss:
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(f"loss must be an object such as nn.CrossEntropyLoss(), or a function, but got {loss!r}.")
    return loss if isinstance(loss, Loss) else FunctionLoss(loss)


def wrapped(output: Any) -> Any:
    return as_field(output) if isinstance(output, np.ndarray) else output


def only_output(loss: Loss, output: Any, labels: tuple) -> DifferentiableField:
    """Checks what the stock losses take: one output and one label."""
    if isinstance(output, (tuple, list, dict)) or len(labels) != 1:
        outputs = len(output) if isinstance(output, (tuple, list, dict)) else 1
        raise ValueError(
            f"{type(loss).__name__} takes one output and one label, but got {outputs} and {len(labels)}. "
            "For other counts, pass a function loss(output, *labels)."
        )
    return as_field(output)


def row_weights(weights: ArrayLike, shape: tuple[int, ...]) -> Array:
    """`weights` in a shape that broadcasts against losses of `shape`."""
    per_row = np.asarray(weights)
    if per_row.shape not in ((shape[0],), (shape[0], 1)):
        raise ShapeError(f"Got row weights of shape {per_row.shape} for losses of shape {shape}: give one per row.")
    return per_row.reshape(shape[:1] + (1,) * (len(shape) - 1))


def _count_rows(output: Any) -> int:
    if isinstance(output, (tuple, list, dict)):
        return _count_rows(next(iter(output.values() if isinstance(output, dict) else output)))
    return as_field(output).batch_size


def _show(value: Any) -> str:
    """Like `repr`, but whole for arrays and free of addresses, as it goes into a checkpoint's fingerprint."""
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    if isinstance(value, partial):
        options = (f"{name}={_show(option)}" for name, option in value.keywords.items())
        return f"partial({', '.join([*map(_show, (value.func, *value.args)), *options])})"
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    return type(value).__qualname__ if type(value).__repr__ is object.__repr__ else repr(value)
