"""Pooling layers. The stride defaults to the kernel's size, and an adaptive `output_size` of None to the input's."""

from distnn.autodiff.field import DifferentiableField
from distnn.autodiff.ops import pooling
from distnn.autodiff.ops.sliding import Size
from distnn.nn.module import Module


class _Pool(Module):
    def __init__(self, kernel_size: Size, stride: Size | None, padding: Size, ceil_mode: bool) -> None:
        super().__init__()
        pooling.pooling_window(kernel_size, stride, padding)
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode = ceil_mode


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = dilation


class MaxPool1d(_MaxPool):
    """Takes the largest value in each window of (N, C, L)."""

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return pooling.max_pool1d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class MaxPool2d(_MaxPool):
    """Takes the largest value in each window of (N, C, H, W)."""

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return pooling.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class AvgPool1d(_Pool):
    """Takes the mean of each window of (N, C, L)."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return pooling.avg_pool1d(
            x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )


class AvgPool2d(_Pool):
    """Takes the mean of each window of (N, C, H, W)."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad
        self.divisor_override = divisor_override

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        counting = self.ceil_mode, self.count_include_pad, self.divisor_override
        return pooling.avg_pool2d(x, self.kernel_size, self.stride, self.padding, *counting)


class _AdaptivePool(Module):
    _axes: int

    def __init__(self, output_size: pooling.OutputSize) -> None:
        super().__init__()
        self.output_size = pooling.output_sizes(output_size, self._axes)


class AdaptiveAvgPool1d(_AdaptivePool):
    """Averages (N, C, L) down to (N, C, output_size)."""

    _axes = 1

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return pooling.adaptive_avg_pool1d(x, self.output_size)


class AdaptiveAvgPool2d(_AdaptivePool):
    """Averages (N, C, H, W) down to (N, C, *output_size). A size of 1 is global average pooling."""

    _axes = 2

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return pooling.adaptive_avg_pool2d(x, self.output_size)


class AdaptiveMaxPool1d(_AdaptivePool):
    """Max-pools (N, C, L) down to (N, C, output_size)."""

    _axes = 1

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return pooling.adaptive_max_pool1d(x, self.output_size)


class AdaptiveMaxPool2d(_AdaptivePool):
    """Max-pools (N, C, H, W) down to (N, C, *output_size)."""

    _axes = 2

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return pooling.adaptive_max_pool2d(x, self.output_size)
