"""Translates the ops behind dense, convolution, pooling and normalisation layers.

Translates the ops behind recurrent and attention layers.
"""

import math
from typing import Any

import numpy as np

from distnn.autodiff.ops import pooling
from distnn.autodiff.ops.sliding import sizes, window_of
from distnn.interop.onnx.graph import Graph, fixed, translates
from distnn.interop.onnx.trace import Refusal
from distnn.kernels.window import Window

# Where each of ONNX's gates is among PyTorch's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2)}


@translates("recurrent")
def _recurrent(graph: Graph, cell: str, x: Any, state: Any, *settings: Any) -> list[str]:
    weight_ih, weight_hh, *biases, lengths, reverse = settings
    fixed(weight_hh.shape)
    width, units = weight_hh.shape
    rows = graph.tensor(np.arange(width).reshape(-1, units)[list(_GATES[cell])].reshape(1, width), np.int64)
    weights = [graph.node("Gather", weight, rows) for weight in (weight_ih, weight_hh)]
    bias = [graph.node("Gather", np.zeros(width) if each is None else each, rows) for each in biases]
    ends = None if lengths is None else graph.node("Reshape", graph.tensor(lengths, np.int32), graph.ints(-1))
    starts = [graph.node("Unsqueeze", part, graph.ints(0)) for part in state or ()]
    attributes = {"hidden_size": units, "direction": "reverse" if reverse else "forward"}
    inputs = x, *weights, graph.node("Concat", *bias, axis=1), ends, *starts
    if cell == "lstm":
        output, *finals = graph.node_with(3, "LSTM", *inputs, **attributes)
    else:
        output, *finals = graph.node_with(2, "GRU", *inputs, **attributes, linear_before_reset=1)
    finals = [graph.node("Squeeze", final, graph.ints(0)) for final in finals]
    if ends is not None:  # ONNX does not say what state a row of no steps has.
        is_empty = graph.node("Equal", graph.node("Unsqueeze", ends, graph.ints(1)), graph.tensor(0, np.int32))
        finals = [graph.node("Where", is_empty, start, final) for start, final in zip(state or (0.0, 0.0), finals)]
    return [graph.node("Squeeze", output, graph.ints(1)), *finals]


@translates("attention_weights")
def _attention_weights(graph: Graph, query: Any, key: Any, bias: Any, is_causal: bool, scale: Any) -> str:
    scores = graph.node("MatMul", graph.node("Mul", query, scale), graph.node("Transpose", key, perm=[0, 1, 3, 2]))
    if bias is not None:
        scores = graph.node("Add", scores, bias)
    if is_causal:
        queries, keys = (graph.count_to(graph.size_of(scores, axis)) for axis in (2, 3))
        is_later = graph.node("Greater", keys, graph.node("Unsqueeze", queries, graph.ints(1)))
        scores = graph.node("Where", is_later, -math.inf, scores)
    weights = graph.node("Softmax", scores, axis=3)
    if bias is None:
        return weights
    sees_no_key = graph.node("Equal", graph.reduce("Max", scores, [3]), -math.inf)
    return graph.node("Where", sees_no_key, 0.0, weights)


@translates("linear")
def _linear(graph: Graph, x: Any, weight: Any, bias: Any, relu: bool) -> str:
    if x.ndim == 2:
        return _rectified(graph, graph.node("Gemm", x, weight, bias, transB=1), relu)
    y = graph.node("MatMul", x, graph.node("Transpose", weight))
    return _rectified(graph, y if bias is None else graph.node("Add", y, bias), relu)


@translates("conv2d")
def _conv(graph: Graph, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    stride, padding, dilation, groups, relu, _ = settings
    fixed(settings, weight.shape)
    window = window_of(weight.shape[2:], stride, padding, dilation)
    return _rectified(graph, _slide(graph, "Conv", x, window, weight, bias, group=int(groups)), relu)


@translates("conv_transpose2d")
def _conv_transpose(graph: Graph, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    stride, padding, output_padding, groups, dilation, _ = settings
    fixed(settings, weight.shape)
    window, extra = window_of(weight.shape[2:], stride, padding, dilation), sizes(output_padding, "output_padding", 0)
    return _slide(graph, "ConvTranspose", x, window, weight, bias, group=int(groups), output_padding=extra)


@translates("max_pool2d")
def _max_pool(graph: Graph, x: Any, *settings: Any) -> str:
    *geometry, ceil_mode, relu = settings
    fixed(settings)
    window = pooling.with_ceiling(pooling.pooling_window(*geometry), ceil_mode)
    if all(max(sides) < taps for sides, taps in zip(window.padding, window.kernel)):  # As onnxruntime demands.
        return _rectified(graph, _slide(graph, "MaxPool", x, window), relu)
    padded = graph.node("Pad", x, graph.ints(*_pads(window)), -math.inf, graph.ints(x.ndim - 2, x.ndim - 1))
    return _rectified(graph, _slide(graph, "MaxPool", x, window._replace(padding=((0, 0), (0, 0))), named=padded), relu)


@translates("avg_pool2d")
def _avg_pool(graph: Graph, x: Any, *settings: Any) -> str:
    *geometry, ceil_mode, count_include_pad, divisor = settings
    fixed(settings)
    window = pooling.with_ceiling(pooling.pooling_window(*geometry), ceil_mode)
    y = _slide(graph, "AveragePool", x, window, count_include_pad=int(bool(count_include_pad or divisor)))
    if divisor:
        return graph.node("Mul", y, math.prod(window.kernel) / divisor)
    if not (ceil_mode and count_include_pad):
        return y
    fixed(x.shape[-2:])
    return graph.node("Mul", y, math.prod(window.kernel) / pooling.window_counts(window, x.shape[-2:], True))


def _slide(graph: Graph, kind: str, x: Any, window: Window, *inputs: Any, named: str = "", **attributes: Any) -> str:
    """`named` stands in for the values of `x`, which is a batch of images or a single one."""
    attributes |= {"kernel_shape": window.kernel, "strides": window.stride, "pads": _pads(window)}
    if window.dilation != (1, 1):
        attributes["dilations"] = window.dilation
    if x.ndim == 4:
        return graph.node(kind, named or x, *inputs, **attributes)
    y = graph.node(kind, graph.node("Unsqueeze", named or x, graph.ints(0)), *inputs, **attributes)
    return graph.node("Squeeze", y, graph.ints(0))


def _pads(window: Window) -> list[int]:
    return [sides[end] for end in (0, 1) for sides in window.padding]


@translates("adaptive_avg_pool1d", "adaptive_avg_pool2d")
def _adaptive_avg_pool(graph: Graph, x: Any, output_size: Any) -> str:
    return _adaptive_pool(graph, "Mean", x, output_size)


@translates("adaptive_max_pool1d", "adaptive_max_pool2d")
def _adaptive_max_pool(graph: Graph, x: Any, output_size: Any) -> str:
    return _adaptive_pool(graph, "Max", x, output_size)


def _adaptive_pool(graph: Graph, kind: str, x: Any, output_size: Any) -> str:
    """One axis at a time. Those that are not pooled have kept their size."""
    fixed(output_size)
    y = graph.tensor(x)
    for axis in x.ndim - 1, x.ndim - 2:
        size, count = x.shape[axis], graph.result.shape[axis]
        if count == 1:
            y = graph.reduce(kind, y, [axis])
        elif count != size:
            fixed(size)
            members = pooling.window_members(size, count)
            y = graph.node("Gather", y, graph.tensor(members, np.int64), axis=axis)
            if kind == "Mean":  # A short window repeats its last member, which must count once.
                is_new = (np.diff(members, prepend=-1) > 0).reshape(*members.shape, *[1] * (x.ndim - 1 - axis))
                y = graph.node(
                    "Div", graph.node("Where", graph.tensor(is_new, bool), y, 0.0), is_new.sum(1, keepdims=True)
                )
            y = graph.reduce("Sum" if kind == "Mean" else kind, y, [axis + 1], keep=False)
    return y


@translates("batch_norm")
def _batch_norm(graph: Graph, x: Any, mean: Any, variance: Any, weight: Any, bias: Any, *settings: Any) -> str:
    training, _, eps, residual, relu = settings
    fixed(eps, x.shape[1])
    if mean is None or variance is None:
        y = _by_channel(graph, _standardized(graph, x, [0, *range(2, x.ndim)], eps), x.ndim, weight, bias)
    elif training:
        raise Refusal("updates its running statistics even in evaluation mode")
    else:
        scale, shift = np.ones(x.shape[1]) if weight is None else weight, np.zeros(x.shape[1]) if bias is None else bias
        y = graph.node("BatchNormalization", x, scale, shift, mean, variance, epsilon=float(eps))
    return _rectified(graph, y if residual is None else graph.node("Add", y, residual), relu)


@translates("layer_norm")
def _layer_norm(graph: Graph, x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> str:
    fixed(shape, eps)
    scale = np.ones(shape) if weight is None else weight
    return graph.node("LayerNormalization", x, scale, bias, axis=-len(shape), epsilon=float(eps))


@translates("group_norm")
def _group_norm(graph: Graph, x: Any, groups: Any, weight: Any, bias: Any, eps: float) -> str:
    y = _standardized(graph, graph.node("Reshape", x, graph.ints(0, groups, -1)), [2], eps)
    return _by_channel(graph, graph.node("Reshape", y, graph.node("Shape", x)), x.ndim, weight, bias)


def _standardized(graph: Graph, x: Any, axes: list[int], eps: float) -> str:
    deviation = graph.node("Sub", x, graph.reduce("Mean", x, axes))
    variance = graph.reduce("Mean", graph.node("Mul", deviation, deviation), axes)
    return graph.node("Div", deviation, graph.node("Sqrt", graph.node("Add", variance, eps)))


def _by_channel(graph: Graph, y: str, ndim: int, weight: Any, bias: Any) -> str:
    for kind, values in ("Mul", weight), ("Add", bias):
        if values is not None:
            y = graph.node(kind, y, graph.node("Reshape", values, graph.ints(-1, *[1] * (ndim - 2))))
    return y


def _rectified(graph: Graph, y: str, relu: bool) -> str:
    return graph.node("Relu", y) if relu else y
