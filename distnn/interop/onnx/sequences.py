"""Translates the ops behind recurrent and attention layers."""

import math
from typing import Any

import numpy as np

from distnn.interop.onnx.graph import Graph, fixed, translates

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
