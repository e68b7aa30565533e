"""BigDL's penalties on a layer's weights. For a whole model, an optimizer's `weight_decay` is simpler."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from distnn.autodiff.backward import loss_weight
from distnn.autodiff.field import DifferentiableField, GradientPort
from distnn.kernels.memory import Array

Penalty = Callable[[Array], Array]


@dataclass(frozen=True)
class Regularizer:
    """The penalty l1 * sum(|w|) + l2 / 2 * sum(w²). Called with weights, it gives its gradient."""

    l1: float = 0.0
    l2: float = 0.0

    def __call__(self, weights: Array) -> Array:
        return self.l1 * np.sign(weights) + self.l2 * weights


def regularized(weight: DifferentiableField, penalty: Penalty | None, scale: float) -> DifferentiableField:
    """`weight` itself, whose gradient gains that of the penalty and is then multiplied by `scale`."""
    if penalty is None and scale == 1:
        return weight

    def adjoint(gradient: Array) -> Array:
        return scale * (gradient if penalty is None else gradient + loss_weight() * penalty(weight.forward))

    return DifferentiableField(weight.forward, input=GradientPort(weight, lambda tangent: tangent, adjoint))
