"""Dropout, as functions and as layers. In a fit, the seed, step and replica determine its mask."""

import numpy as np

from distnn.autodiff.field import DifferentiableField, Operand, ShapeError, as_field
from distnn.autodiff.ops.activations import dropped
from distnn.autodiff.ops.arithmetic import multiply
from distnn.kernels.memory import FLOAT
from distnn.nn.module import Module
from distnn.nn.random import draw_seed


def dropout(x: Operand, /, p: float = 0.5, training: bool = True, inplace: bool = False) -> DifferentiableField:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`."""
    if checked_probability(p) == 0 or not training:
        return as_field(x)
    return dropped(x, p, draw_seed())


def dropout2d(x: Operand, /, p: float = 0.5, training: bool = True, inplace: bool = False) -> DifferentiableField:
    """Zeroes whole channels of an (N, C, ...) input with probability `p`, and divides the others by `1 - p`."""
    x = as_field(x)
    if x.ndim < 3:
        raise ShapeError(f"Expected an input of shape (N, C, H, W), but got {x.shape}. For rows, use Dropout.")
    if checked_probability(p) == 0 or not training:
        return x
    return multiply(x, dropout(np.ones(x.shape[:2] + (1,) * (x.ndim - 2), FLOAT), p).forward)


class Dropout(Module):
    """In training, zeroes each element with probability `p`, and divides the others by `1 - p`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = checked_probability(p)

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return dropout(x, self.p, self.training)


class Dropout2d(Dropout):
    """In training, zeroes whole channels with probability `p`, and divides the others by `1 - p`."""

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return dropout2d(x, self.p, self.training)


def checked_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"Dropout's p is a probability, from 0 to 1, but got {p}.")
    return float(p)
