"""The dense layer."""

from distnn.arguments import whole_number
from distnn.autodiff.dense import linear
from distnn.autodiff.field import DifferentiableField
from distnn.nn.module import Module
from distnn.nn.weights import uniform_parameter


class Linear(Module):
    """y = x @ weight.T + bias, from (..., in_features) to (..., out_features). Sparse rows are never made dense."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features = whole_number("in_features", in_features)
        self.out_features = whole_number("out_features", out_features)
        self.weight = uniform_parameter((self.out_features, self.in_features), in_features)
        self.bias = uniform_parameter((self.out_features,), in_features) if bias else None

    def forward(self, x: DifferentiableField, *, relu: bool = False) -> DifferentiableField:
        return linear(x, self.weight, self.bias, relu=relu)
