"""Normalisation layers. Unlike batch norm, layer and group norm do not depend on the batch size or replica count."""

from collections.abc import Sequence

import numpy as np

from distnn.arguments import whole_number
from distnn.autodiff.field import DifferentiableField, ShapeError, parameter
from distnn.autodiff.ops.normalization import batch_norm, group_norm, layer_norm, rms_norm
from distnn.kernels.memory import Array
from distnn.nn.module import Module


class BatchNorm(Module):
    """Normalises by the statistics of this replica's batch, or by its running ones if frozen or evaluating."""

    _shapes: dict[int, str]
    running_mean: Array | None = None
    running_var: Array | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        if momentum is None or not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be a number from 0 to 1, not {momentum}.")
        self.num_features = whole_number("num_features", num_features)
        self.eps = eps
        self.momentum = momentum
        self.weight = parameter(np.ones(num_features)) if affine else None
        self.bias = parameter(np.zeros(num_features)) if affine else None
        if track_running_stats:
            self.register_buffer("running_mean", np.zeros(num_features))
            self.register_buffer("running_var", np.ones(num_features))

    @property
    def uses_running_statistics(self) -> bool:
        return self.running_mean is not None and (self.frozen or not self.training)

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        if x.ndim not in self._shapes or x.shape[1] != self.num_features:
            expected = " or ".join(self._shapes.values()).format(self.num_features)
            raise ShapeError(f"Expected an input of shape {expected}, but got {x.shape}.")
        state = self.running_mean, self.running_var, self.weight, self.bias
        return batch_norm(x, *state, not self.uses_running_statistics, self.momentum, self.eps)


class BatchNorm1d(BatchNorm):
    """Applies batch norm to (N, C) or (N, C, L)."""

    _shapes = {2: "(N, {0})", 3: "(N, {0}, L)"}  # noqa: RUF012


class BatchNorm2d(BatchNorm):
    """Applies batch norm to (N, C, H, W)."""

    _shapes = {4: "(N, {0}, H, W)"}  # noqa: RUF012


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


class InstanceNorm2d(GroupNorm):
    """Standardises each channel of each image. It keeps no running statistics."""

    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = False) -> None:
        super().__init__(num_features, num_features, eps, affine)


class RMSNorm(LayerNorm):
    """Divides by the root mean square over the last axes, which have `normalized_shape`, then scales each element."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias=False)  # type: ignore[arg-type]

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
