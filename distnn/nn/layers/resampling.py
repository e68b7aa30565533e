"""Layers that change the size of images and sequences."""

from collections.abc import Sequence

from distnn.autodiff.field import DifferentiableField
from distnn.autodiff.ops.resampling import interpolate, pad, pixel_shuffle
from distnn.nn.module import Module


class Upsample(Module):
    """Resizes the axes of (N, C, ...) after the channels, as `functional.interpolate` does."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


class PixelShuffle(Module):
    """Rearranges (N, C * r * r, H, W) to (N, C, H * r, W * r)."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return pixel_shuffle(x, self.upscale_factor)


class ZeroPad2d(Module):
    """Pads images with zeros, by one amount or by (left, right, top, bottom)."""

    _mode = "constant"

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * 4

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return pad(x, self.padding, self._mode)


class ReflectionPad2d(ZeroPad2d):
    """Pads images with their mirror images."""

    _mode = "reflect"
