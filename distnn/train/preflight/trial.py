"""A spare replica, and a data set's example rows to try it on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distnn.autodiff.field import no_gradient
from distnn.data.batch import MiniBatch, Transform, apply_transforms
from distnn.data.summary import Summary
from distnn.data.values import take
from distnn.kernels.memory import Array
from distnn.nn.module import Module
from distnn.nn.random import drawing_from
from distnn.pytorch.module import TorchModule
from distnn.train.config import Recipe
from distnn.train.replica import Blueprint


class Trial:
    """Equal `draw`s give equal random numbers, so two runs differ only by what their batches do."""

    def __init__(
        self, blueprint: Blueprint, weights: Array, recipe: Recipe, summary: Summary, augment: Sequence[Transform] = ()
    ) -> None:
        self.recipe, self.summary, self.augment = recipe, summary, augment
        self.rows = np.arange(len(summary.first_rows))
        self.replica = blueprint.make_replica(weights, recipe.loss)
        self.model = self.replica.model
        self.layers: list[Any] = []  # PyTorch's too.
        for layer in self.model.modules():
            self.layers += [layer, *layer.module.modules()] if isinstance(layer, TorchModule) else [layer]
            if isinstance(layer, TorchModule):
                layer.autocast = None  # Its rounding would pass for a fault.
        for parameter in self.model.parameters():
            # Zeros that training will move, such as a norm's bias, would hide what the model does later.
            if parameter.gradient_consumer and not (parameter.forward.flat[:1].any() or parameter.forward.any()):
                parameter.forward = filled_like(parameter.forward, 0.0, 0.2)

    def batch(self, rows: ArrayLike) -> MiniBatch:
        """Some of the examples as a fit stacks them, before any transform."""
        return self.summary.batch(self.summary.first_rows, np.asarray(rows), self.recipe.padding)

    def transformed(self, batch: MiniBatch, draw: int = 0) -> MiniBatch:
        rng = np.random.default_rng((self.recipe.seed, draw))
        return apply_transforms(batch, self.recipe.transform, self.augment, rng)

    def output(self, batch: MiniBatch, draw: int = 0) -> Any:
        with no_gradient(), drawing_from(self.recipe.seed, draw):
            return self.replica.infer(batch)

    def loss(self, output: Any, batch: MiniBatch, draw: int = 0) -> float:
        """Summed over the rows."""
        with no_gradient(), drawing_from(self.recipe.seed, draw):
            total, _ = self.recipe.loss.total(output, *batch.labels, weights=batch.weights)
        return total.forward.item()


def is_stock(part: object) -> bool:
    """Whether a layer, loss or metric runs none of the user's code."""
    if isinstance(part, Module):
        return all(_is_ours(layer) and not isinstance(layer, TorchModule) for layer in part.modules())
    return getattr(part, "is_stock", _is_ours(part))


def _is_ours(part: object) -> bool:
    return type(part).__module__.startswith("distnn.")


def rows_of(batch: MiniBatch, rows: ArrayLike) -> MiniBatch:
    """They keep the padding that they have in `batch`."""

    def taken(values: Any) -> Any:
        return None if values is None else take(values, np.asarray(rows))

    return MiniBatch(tuple(map(taken, batch.features)), tuple(map(taken, batch.labels)), taken(batch.weights))


def filled_like(array: Array, low: float, high: float) -> Array:
    """Arbitrary numbers, which are the same in every run."""
    filled = np.empty_like(array)
    filled[...] = np.resize(np.random.default_rng(0).uniform(low, high, 1009).astype(array.dtype), array.shape)
    return filled


def agree(first: ArrayLike, second: ArrayLike, tolerance: float = 1e-4) -> bool:
    """Whether they are equal but for rounding."""
    a, b = np.asarray(first, np.float64), np.asarray(second, np.float64)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0.1)
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)
