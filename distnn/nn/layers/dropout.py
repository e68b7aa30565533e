"""Dropout, as functions and as layers. In a fit, the seed, step and replica determine its mask."""

import numpy as np

from distnn.autodiff.field import DifferentiableField, Operand, ShapeError, as_field, symmetric_field
from distnn.autodiff.ops.arithmetic import floats_of, multiply
from distnn.kernels.memory import FLOAT, axis_order
from distnn.kernels.ops.dropout import drop
from distnn.nn.module import Module
from distnn.nn.random import generator


def dropout(x: Operand, /, p: float = 0.5, training: bool = True) -> DifferentiableField:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`."""
    if checked_probability(p) == 0 or not training:
        return as_field(x)
    a, key = floats_of(x), int(generator().integers(2**63))
    order = axis_order(a)
    return symmetric_field(drop(a, order, p, key), x, lambda change: drop(change, order, p, key))


def dropout2d(x: Operand, /, p: float = 0.5, training: bool = True) -> DifferentiableField:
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
