"""Fields, and the general ops on them. The ops behind layers are in `distnn.nn.functional`."""

from distnn.autodiff.activations import log_softmax, sigmoid, softmax, tanh
from distnn.autodiff.arithmetic import add, divide, matmul, multiply, subtract, where
from distnn.autodiff.dense import relu
from distnn.autodiff.elementwise import abs, clamp, exp, log, negative, pow, sqrt
from distnn.autodiff.field import DifferentiableField, GradientPort, ShapeError, constant, no_gradient, parameter
from distnn.autodiff.indexing import gather, index
from distnn.autodiff.reductions import amax, amin, logsumexp, mean, sum, var
from distnn.autodiff.shaping import cat, flatten, permute, reshape, squeeze, stack, transpose, unflatten, unsqueeze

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
