"""Automatic differentiation: `DifferentiableField`, which plays the part of PyTorch's tensor, and the general ops.

The ops behind layers are exported by `distnn.nn.functional`.
"""

from distnn.autodiff import operators
from distnn.autodiff.field import DifferentiableField, GradientPort, ShapeError, constant, no_gradient, parameter
from distnn.autodiff.ops.activations import log_softmax, sigmoid, softmax, tanh
from distnn.autodiff.ops.arithmetic import (
    abs,
    add,
    clamp,
    divide,
    exp,
    log,
    logical,
    matmul,
    multiply,
    negative,
    pow,
    sqrt,
    subtract,
    where,
)
from distnn.autodiff.ops.dense import relu
from distnn.autodiff.ops.indexing import gather, index
from distnn.autodiff.ops.reductions import amax, amin, logsumexp, mean, sum, var
from distnn.autodiff.ops.shaping import cat, flatten, permute, reshape, squeeze, stack, transpose, unflatten, unsqueeze

__all__ = [
    "DifferentiableField",
    "GradientPort",
    "ShapeError",
    "abs",
    "add",
    "amax",
    "amin",
    "cat",
    "clamp",
    "constant",
    "divide",
    "exp",
    "flatten",
    "gather",
    "index",
    "log",
    "log_softmax",
    "logsumexp",
    "matmul",
    "mean",
    "multiply",
    "negative",
    "no_gradient",
    "parameter",
    "permute",
    "pow",
    "relu",
    "reshape",
    "sigmoid",
    "softmax",
    "sqrt",
    "squeeze",
    "stack",
    "subtract",
    "sum",
    "tanh",
    "transpose",
    "unflatten",
    "unsqueeze",
    "var",
    "where",
]


operators.OPS.update({name: globals()[name] for name in __all__}, logical=logical)
