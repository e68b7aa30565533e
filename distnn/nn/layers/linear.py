"""The dense layer, and the initial weights that it shares with convolution and recurrent layers."""

import math

from distnn.arguments import whole_number
from distnn.autodiff.field import DifferentiableField, Parameter
from distnn.autodiff.ops.dense import linear
from distnn.kernels.memory import FLOAT, arranged
from distnn.nn.flat import weight_order
from distnn.nn.module import Module
from distnn.nn.random import generator


class Linear(Module):
    """Computes `x @ weight.T + bias`, from (..., in_features) to (..., out_features). Sparse rows stay sparse."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features = whole_number("in_features", in_features)
        self.out_features = whole_number("out_features", out_features)
        self.weight = uniform_parameter((self.out_features, self.in_features), in_features)
        self.bias = uniform_parameter((self.out_features,), in_features) if bias else None

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return linear(x, self.weight, self.bias)


def uniform_parameter(shape: tuple[int, ...], fan_in: int) -> Parameter:
    """Returns a parameter with PyTorch's default initial values, which are uniform within ±1 / sqrt(fan_in)."""
    values = generator().random(math.prod(shape), FLOAT)
    values -= 0.5
    values *= 2 / math.sqrt(fan_in)
    return Parameter(arranged(values, shape, weight_order(len(shape))))
