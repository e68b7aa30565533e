"""Pooling layers that take the size of their output. A size of None keeps the input's."""

from distnn.autodiff import adaptive
from distnn.autodiff.field import DifferentiableField
from distnn.nn.module import Module


class _AdaptivePool(Module):
    _axes: int

    def __init__(self, output_size: adaptive.OutputSize) -> None:
        super().__init__()
        self.output_size = adaptive.output_sizes(output_size, self._axes)


class AdaptiveAvgPool1d(_AdaptivePool):
    """Averages (N, C, L) down to (N, C, output_size)."""

    _axes = 1

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return adaptive.adaptive_avg_pool1d(x, self.output_size)


class AdaptiveAvgPool2d(_AdaptivePool):
    """Averages (N, C, H, W) down to (N, C, *output_size). A size of 1 is global average pooling."""

    _axes = 2

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return adaptive.adaptive_avg_pool2d(x, self.output_size)


class AdaptiveMaxPool1d(_AdaptivePool):
    """Takes the maxima of (N, C, L) down to (N, C, output_size)."""

    _axes = 1

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return adaptive.adaptive_max_pool1d(x, self.output_size)


class AdaptiveMaxPool2d(_AdaptivePool):
    """Takes the maxima of (N, C, H, W) down to (N, C, *output_size)."""

    _axes = 2

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return adaptive.adaptive_max_pool2d(x, self.output_size)
