"""Convolution layers with PyTorch's constructors. Each owns scratch memory until `share_convolution` pools it."""

import math

from distnn.arguments import whole_number
from distnn.autodiff.field import DifferentiableField
from distnn.autodiff.ops.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from distnn.autodiff.ops.sliding import Size, sizes, window_of
from distnn.kernels.memory import Scratch
from distnn.nn.layers.linear import uniform_parameter
from distnn.nn.module import Module


class Convolution(Module):
    """The base of the convolution layers. It checks their arguments and makes their weights."""

    _axes = 2
    _is_transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels = whole_number("in_channels", in_channels)
        self.out_channels = whole_number("out_channels", out_channels)
        self.kernel_size = sizes(kernel_size, "kernel_size", 1, self._axes)
        self.stride = sizes(stride, "stride", 1, self._axes)
        self.padding = padding if isinstance(padding, str) else sizes(padding, "padding", 0, self._axes)
        self.dilation = sizes(dilation, "dilation", 1, self._axes)
        self.groups = whole_number("groups", groups)
        window_of(self.kernel_size, self.stride, self.padding, self.dilation)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{groups} groups must divide both the {in_channels} input and {out_channels} output channels."
            )

        first, second = (self.out_channels, self.in_channels)[:: -1 if self._is_transposed else 1]
        shape = (first, second // self.groups, *self.kernel_size)
        self.weight = uniform_parameter(shape, math.prod(shape[1:]))
        self.bias = uniform_parameter((self.out_channels,), math.prod(shape[1:])) if bias else None
        self._scratch = Scratch()

    def extra_repr(self) -> str:
        usual = {"stride": (1,) * self._axes, "padding": (0,) * self._axes, "dilation": (1,) * self._axes, "groups": 1}
        unusual = "".join(f", {name}={getattr(self, name)!r}" for name in usual if getattr(self, name) != usual[name])
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}{unusual}{bias}"


class Conv1d(Convolution):
    """Cross-correlates (N, in_channels, L) with learned kernels."""

    _axes = 1

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        settings = self.stride, self.padding, self.dilation, self.groups
        return conv1d(x, self.weight, self.bias, *settings, scratch=self._scratch)


class Conv2d(Convolution):
    """Cross-correlates (N, in_channels, H, W) with learned kernels."""

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return self.convolve(x, self.weight, self.bias)

    def convolve(
        self, x: DifferentiableField, weight: DifferentiableField, bias: DifferentiableField | None
    ) -> DifferentiableField:
        """Applies this layer's convolution with the given weight and bias."""
        settings = self.stride, self.padding, self.dilation, self.groups
        return conv2d(x, weight, bias, *settings, scratch=self._scratch)


class ConvTranspose2d(Convolution):
    """Enlarges an image by the stride, as the adjoint of `Conv2d`. `output_padding` must be less than the stride."""

    _is_transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            sizes(padding, "padding", 0, self._axes),
            dilation,
            groups,
            bias,
        )
        self.output_padding = sizes(output_padding, "output_padding", 0, self._axes)

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return conv_transpose2d(x, self.weight, self.bias, *settings, scratch=self._scratch)  # type: ignore[arg-type]


class ConvTranspose1d(ConvTranspose2d):
    """Lengthens (N, in_channels, L) by the stride, as the adjoint of `Conv1d`."""

    _axes = 1

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return conv_transpose1d(x, self.weight, self.bias, *settings, scratch=self._scratch)  # type: ignore[arg-type]
