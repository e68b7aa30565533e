"""Translates the ops on elements, and the reductions."""

import math
from functools import partial
from typing import Any

import numpy as np

from distnn.autodiff.ops.reductions import axes_of
from distnn.interop.onnx.dynamic_shapes import Size
from distnn.interop.onnx.graph import TRANSLATIONS, Graph, fixed, translates

_SAME_ARGUMENTS = {
    "abs": "Abs",
    "add": "Add",
    "divide": "Div",
    "exp": "Exp",
    "log": "Log",
    "matmul": "MatMul",
    "multiply": "Mul",
    "negative": "Neg",
    "pow": "Pow",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tanh": "Tanh",
    "weighted_values": "MatMul",
}
_REDUCTIONS = {"amax": "Max", "amin": "Min", "logsumexp": "LogSumExp", "mean": "Mean", "sum": "Sum"}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "greater": "Greater", "greater_equal": "GreaterOrEqual"}
_CONNECTIVES = {"bitwise_and": "And", "bitwise_or": "Or", "invert": "Not"}


def _node(kind: str, graph: Graph, *operands: Any) -> str:
    return graph.node(kind, *operands)


def _reduction(kind: str, graph: Graph, x: Any, dim: Any, keepdim: bool) -> str:
    fixed(dim)
    return graph.reduce(kind, x, axes_of(x.shape, dim), keepdim)


TRANSLATIONS.update({op: partial(_node, kind) for op, kind in _SAME_ARGUMENTS.items()})
TRANSLATIONS.update({op: partial(_reduction, kind) for op, kind in _REDUCTIONS.items()})


@translates("logical")
def _logical(graph: Graph, function: np.ufunc, *operands: Any) -> str:
    def kind(operand: Any) -> Any:
        if isinstance(operand, Size):
            return 0 if all(term == round(term) for term in operand.terms or ()) else 0.5
        return operand if isinstance(operand, int | float) else getattr(operand, "dtype", np.float64)

    name, dtype = function.__name__, np.result_type(*map(kind, operands))
    if name in _CONNECTIVES and dtype.kind == "b":
        return graph.node(_CONNECTIVES[name], *(graph.tensor(each, dtype) for each in operands))
    tensors = [graph.tensor(each, dtype if dtype.kind == "f" else np.int64) for each in operands]
    if name in _CONNECTIVES:
        return graph.node(f"Bitwise{_CONNECTIVES[name]}", *tensors)
    result = graph.node(_COMPARISONS.get(name, "Equal"), *tensors)
    return graph.node("Not", result) if name == "not_equal" else result


@translates("where")
def _where(graph: Graph, condition: Any, left: Any, right: Any) -> str:
    return graph.node("Where", graph.tensor(condition, bool), left, right)


@translates("clamp")
def _clamp(graph: Graph, x: Any, low: Any, high: Any) -> str:
    y = x if low is None else graph.node("Max", x, low)
    return y if high is None else graph.node("Min", y, high)


@translates("var")
def _var(graph: Graph, x: Any, dim: Any, correction: Any, keepdim: bool) -> str:
    fixed(dim)
    axes = axes_of(x.shape, dim)
    count = graph.node("ReduceProd", graph.node("Gather", graph.node("Shape", x), graph.ints(*axes)), keepdims=0)
    freedom = graph.node("Relu", graph.node("Sub", graph.node("Cast", count, to=graph.dtype), correction))
    deviation = graph.node("Sub", x, graph.reduce("Mean", x, axes))
    return graph.node("Div", graph.reduce("Sum", graph.node("Mul", deviation, deviation), axes, keepdim), freedom)


@translates("leaky_relu")
def _leaky_relu(graph: Graph, x: Any, negative_slope: Any) -> str:
    fixed(negative_slope)
    return graph.node("LeakyRelu", x, alpha=float(negative_slope))


@translates("elu")
def _elu(graph: Graph, x: Any, alpha: Any) -> str:
    fixed(alpha)
    return graph.node("Elu", x, alpha=float(alpha))


@translates("gelu")
def _gelu(graph: Graph, x: Any, approximate: str) -> str:
    if approximate == "tanh":
        cubic = graph.node("Add", x, graph.node("Mul", graph.node("Pow", x, 3.0), 0.044715))
        gate = graph.node("Tanh", graph.node("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = graph.node("Erf", graph.node("Div", x, math.sqrt(2)))
    return graph.node("Mul", graph.node("Mul", x, graph.node("Add", gate, 1.0)), 0.5)


@translates("silu")
def _silu(graph: Graph, x: Any) -> str:
    return graph.node("Mul", x, graph.node("Sigmoid", x))


@translates("softplus")
def _softplus(graph: Graph, x: Any, beta: Any, threshold: Any) -> str:
    scaled = graph.node("Mul", x, beta)
    smooth = graph.node("Div", graph.node("Softplus", scaled), beta)
    return graph.node("Where", graph.node("Greater", scaled, threshold), x, smooth)


@translates("softmax")
def _softmax(graph: Graph, x: Any, dim: Any) -> str:
    fixed(dim)
    return graph.node("Softmax", x, axis=int(dim))


@translates("log_softmax")
def _log_softmax(graph: Graph, x: Any, dim: Any) -> str:
    fixed(dim)
    return graph.node("LogSoftmax", x, axis=int(dim))
