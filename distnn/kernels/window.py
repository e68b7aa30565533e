"""The geometry that convolution and pooling share."""

from typing import NamedTuple

Pair = tuple[int, int]


class Window(NamedTuple):
    """How a kernel slides over an image. Pairs are (vertical, horizontal); padding is (before, after) for each."""

    kernel: Pair
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    dilation: Pair = (1, 1)

    def padded_size(self, size: tuple[int, ...]) -> Pair:
        return size[0] + sum(self.padding[0]), size[1] + sum(self.padding[1])

    def output_size(self, size: tuple[int, ...]) -> Pair:
        height, width = self.padded_size(size)
        return (
            (height - self.dilation[0] * (self.kernel[0] - 1) - 1) // self.stride[0] + 1,
            (width - self.dilation[1] * (self.kernel[1] - 1) - 1) // self.stride[1] + 1,
        )
