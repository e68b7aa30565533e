"""Layers that normalise each row by itself, so they work alike at any batch size and replica count."""

from collections.abc import Sequence

import numpy as np

from distnn.autodiff.field import DifferentiableField, ShapeError, parameter
from distnn.autodiff.normalization import group_norm, layer_norm
from distnn.nn.module import Module


class LayerNorm(Module):
    """Standardises over the last axes, which have `normalized_shape`, then scales and shifts each element."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.normalized_shape = tuple(np.atleast_1d(normalized_shape).tolist())
        if not self.normalized_shape or min(self.normalized_shape) < 1:
            raise ValueError(f"LayerNorm's normalized_shape needs sizes of at least 1, but got {normalized_shape}.")
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = parameter(np.ones(self.normalized_shape)) if elementwise_affine else None
        self.bias = parameter(np.zeros(self.normalized_shape)) if elementwise_affine and bias else None

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(Module):
    """Standardises each group of channels of an (N, C, ...) input, then scales and shifts each channel."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        if not 1 <= num_groups <= num_channels or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm's num_groups must divide num_channels, but got {num_groups} and {num_channels}."
            )
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.weight = parameter(np.ones(num_channels)) if affine else None
        self.bias = parameter(np.zeros(num_channels)) if affine else None

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        if x.shape[1:2] != (self.num_channels,):
            raise ShapeError(f"Expected an input of shape (N, {self.num_channels}, ...), but got {x.shape}.")
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
