"""Dropout. In a fit its draws follow from the seed, the step and the replica."""

import numpy as np

from distnn.autodiff.arithmetic import Operand, multiply
from distnn.autodiff.elementwise import floats_of
from distnn.autodiff.field import DifferentiableField, ShapeError, as_field
from distnn.kernels.memory import Array, empty, empty_like
from distnn.nn.module import Module
from distnn.nn.random import generator


def dropout(x: Operand, p: float = 0.5, training: bool = True) -> DifferentiableField:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`."""
    if _checked(p) == 0 or not training:
        return as_field(x)
    return multiply(as_field(x), _draw_mask(empty_like(floats_of(x)), p))


def dropout2d(x: Operand, p: float = 0.5, training: bool = True) -> DifferentiableField:
    """Dropout of whole channels, for an input of shape (N, C, ...)."""
    x = as_field(x)
    if x.ndim < 3:
        raise ShapeError(f"Expected an input of shape (N, C, H, W), but got {x.shape}. For rows, use Dropout.")
    if _checked(p) == 0 or not training:
        return x
    return multiply(x, _draw_mask(empty(x.shape[:2] + (1,) * (x.ndim - 2)), p))


class Dropout(Module):
    """In training, zeroes each element with probability `p`, and divides the others by `1 - p`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = _checked(p)

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return dropout(x, self.p, self.training)


class Dropout2d(Dropout):
    """Dropout of whole channels."""

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return dropout2d(x, self.p, self.training)


def _checked(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"Dropout's p is a probability, from 0 to 1, but got {p}.")
    return float(p)


def _draw_mask(mask: Array, p: float) -> Array:
    """Fills `mask` in its memory order. Raw bits take a fraction of the time of random floats."""
    bits = generator().bit_generator.random_raw((mask.size + 1) // 2).view(np.uint32)[: mask.size]
    keep = bits >= np.uint32(min(p * 2**32, 2**32 - 1))
    np.multiply(keep, mask.dtype.type(1 / (1 - p) if p < 1 else 0), out=mask.ravel("K"))
    return mask
