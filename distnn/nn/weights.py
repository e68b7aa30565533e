"""Makes the weights of dense and convolution layers."""

import math

from distnn.autodiff.field import Parameter
from distnn.kernels.memory import FLOAT, arranged
from distnn.nn.flat import weight_order
from distnn.nn.random import generator


def uniform_parameter(shape: tuple[int, ...], fan_in: int) -> Parameter:
    """PyTorch's default: uniform within ±1 / sqrt(fan_in)."""
    values = generator().random(math.prod(shape), FLOAT)
    values -= 0.5
    values *= 2 / math.sqrt(fan_in)
    return Parameter(arranged(values, shape, weight_order(len(shape))))
