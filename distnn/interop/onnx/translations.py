"""Translates each of distnn's ops to ONNX nodes: element-wise ops and reductions, then shaping, then layers."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from distnn.autodiff.ops import pooling
from distnn.autodiff.ops.reductions import axes_of
from distnn.autodiff.ops.sliding import sizes, window_of
from distnn.interop.onnx.dynamic_shapes import DynamicArray, Size
from distnn.interop.onnx.graph import Graph
from distnn.interop.onnx.trace import Refusal, Value, each_leaf
from distnn.kernels.sliding.window import Window

OPSET = 18
TRANSLATIONS: dict[str, Callable[..., Any]] = {}

F = TypeVar("F", bound=Callable[..., Any])

_SAME_ARGUMENTS = {
    "abs": "Abs",
    "add": "Add",
    "divide": "Div",
    "exp": "Exp",
    "log": "Log",
    "matmul": "MatMul",
    "multiply": "Mul",
    "pow": "Pow",
    "maximum": "Max",
    "detach": "Identity",
    "sigmoid": "Sigmoid",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tanh": "Tanh",
    "weighted_values": "MatMul",
    **{op: op.title() for op in ("acos", "asin", "atan", "ceil", "cos", "erf", "floor", "round", "sign", "sin", "tan")},
}
_ONE_SETTING = {
    "log_softmax": ("LogSoftmax", "axis", int),
    "softmax": ("Softmax", "axis", int),
}
_REDUCTIONS = {"amax": "Max", "amin": "Min", "logsumexp": "LogSumExp", "mean": "Mean", "sum": "Sum"}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "greater": "Greater", "greater_equal": "GreaterOrEqual"}
_CONNECTIVES = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2)}  # The position of each of ONNX's gates among PyTorch's.
_ALL = slice(None)
_FAR = 2**62  # An index past the end of any axis.


def translates(*ops: str) -> Callable[[F], F]:
    """Registers a translation. It takes the graph and the op's arguments by position, and returns result names."""

    def register(translation: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(ops, translation))
        return translation

    return register


def fixed(*values: Any) -> None:
    """Refuses the export if any of these settings or sizes varies with the input."""

    def check(leaf: Any) -> None:
        if isinstance(leaf, Size | DynamicArray | Value):
            raise Refusal("needs a fixed size or setting where it has one that varies")

    each_leaf(check, values)


def _node(kind: str, graph: Graph, *operands: Any) -> str:
    return graph.node(kind, *operands)


def _node_with_setting(kind: str, attribute: str, cast: type, graph: Graph, x: Any, setting: Any) -> str:
    fixed(setting)
    return graph.node(kind, x, **{attribute: cast(setting)})


def _reduction(kind: str, graph: Graph, x: Any, dim: Any, keepdim: bool) -> str:
    fixed(dim)
    return graph.reduce(kind, x, axes_of(x.shape, dim), keepdim)


TRANSLATIONS.update({op: partial(_node, kind) for op, kind in _SAME_ARGUMENTS.items()})
TRANSLATIONS.update({op: partial(_node_with_setting, *node) for op, node in _ONE_SETTING.items()})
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


@translates("to")
def _to(graph: Graph, x: Any, dtype: Any) -> str:
    return graph.node("Cast", graph.tensor(x, dtype), to=graph.dtype)


@translates("expm1")
def _expm1(graph: Graph, x: Any) -> str:
    return graph.node("Sub", graph.node("Exp", x), 1.0)


@translates("log1p")
def _log1p(graph: Graph, x: Any) -> str:
    return graph.node("Log", graph.node("Add", x, 1.0))


@translates("floor_divide")
def _floor_divide(graph: Graph, left: Any, right: Any) -> str:
    if graph.dtype.kind == "f":
        return graph.node("Floor", graph.node("Div", left, right))
    return graph.node("Div", graph.node("Sub", left, graph.node("Mod", left, right)), right)


@translates("relu")
def _relu(graph: Graph, x: Any, inplace: bool) -> str:
    return graph.node("Relu", x)


@translates("leaky_relu")
def _leaky_relu(graph: Graph, x: Any, slope: Any, inplace: bool) -> str:
    return graph.node("PRelu", x, slope)


@translates("elu")
def _elu(graph: Graph, x: Any, alpha: Any, inplace: bool) -> str:
    return _node_with_setting("Elu", "alpha", float, graph, x, alpha)


@translates("cumsum")
def _cumsum(graph: Graph, x: Any, dim: int) -> str:
    return graph.node("CumSum", x, graph.tensor(dim, np.int64))


@translates("argmax")
def _argmax(graph: Graph, x: Any, dim: int, keepdim: bool) -> str:
    fixed(dim)
    return graph.node("ArgMax", graph.tensor(x, np.float64), axis=int(dim), keepdims=int(keepdim))


@translates("argsort")
def _argsort(graph: Graph, x: Any, dim: int, descending: bool) -> str:
    fixed(dim)
    values = graph.tensor(x, np.float64)
    count = graph.node("Gather", graph.node("Shape", values), graph.ints(dim))
    return graph.node_with(2, "TopK", values, count, axis=int(dim), largest=int(descending))[1]


@translates("clamp_to_numbers", "hardtanh")
def _clamp(graph: Graph, x: Any, low: Any, high: Any, inplace: bool = False) -> str:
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


@translates("gelu")
def _gelu(graph: Graph, x: Any, approximate: str) -> str:
    if approximate == "tanh":
        cubic = graph.node("Add", x, graph.node("Mul", graph.node("Pow", x, 3.0), 0.044715))
        gate = graph.node("Tanh", graph.node("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = graph.node("Erf", graph.node("Div", x, math.sqrt(2)))
    return graph.node("Mul", graph.node("Mul", x, graph.node("Add", gate, 1.0)), 0.5)


@translates("silu")
def _silu(graph: Graph, x: Any, inplace: bool) -> str:
    return graph.node("Mul", x, graph.node("Sigmoid", x))


@translates("softplus")
def _softplus(graph: Graph, x: Any, beta: Any, threshold: Any) -> str:
    scaled = graph.node("Mul", x, beta)
    smooth = graph.node("Div", graph.node("Softplus", scaled), beta)
    return graph.node("Where", graph.node("Greater", scaled, threshold), x, smooth)


@translates("reshape")
def _reshape(graph: Graph, x: Any, *sizes: Any) -> str:
    shape = list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list | np.ndarray) else sizes)
    if -1 not in shape:  # ONNX can infer one size. Prefer one that has no formula.
        varying = [axis for axis, size in enumerate(shape) if isinstance(size, Size)]
        for axis in sorted(varying, key=lambda axis: shape[axis].terms is not None)[: 0 if 0 in shape else 1]:
            shape[axis] = -1
    return graph.node("Reshape", x, graph.ints(*shape), allowzero=int(0 in shape))


@translates("expand")
def _expand(graph: Graph, x: Any, *sizes: Any) -> str:
    shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    return graph.node("Expand", x, graph.ints(*(1 if size == -1 else size for size in shape)))


@translates("squeeze")
def _squeeze(graph: Graph, x: Any, dim: Any) -> str:
    fixed(dim)
    axes = [axis for axis in (range(x.ndim) if dim is None else [dim]) if x.shape[axis] == 1]
    return graph.node("Squeeze", x, graph.ints(*axes)) if axes else graph.tensor(x)


@translates("with_axis")
def _with_axis(graph: Graph, x: Any, axis: int) -> str:
    return graph.node("Unsqueeze", x, graph.ints(axis))


@translates("without_axis")
def _without_axis(graph: Graph, x: Any, axis: int) -> str:
    return graph.node("Squeeze", x, graph.ints(axis))


@translates("permute")
def _permute(graph: Graph, x: Any, *dims: Any) -> str:
    fixed(dims)
    return graph.node("Transpose", x, perm=(np.ravel(dims) % x.ndim).tolist()) if x.ndim else graph.tensor(x)


@translates("transpose")
def _transpose(graph: Graph, x: Any, first: int, second: int) -> str:
    fixed(first, second)
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return graph.node("Transpose", x, perm=order)


@translates("cat")
def _cat(graph: Graph, parts: Any, dim: int) -> str:
    fixed(dim)
    return graph.node("Concat", *parts, axis=int(dim))


@translates("stack")
def _stack(graph: Graph, parts: Any, dim: int) -> str:
    return _cat(graph, [graph.node("Unsqueeze", part, graph.ints(dim)) for part in parts], dim)


@translates("pad_channels")
def _pad_channels(graph: Graph, x: Any, margin: int) -> str:
    return graph.node("Pad", x, graph.ints(margin, margin), None, graph.ints(1))


@translates("embedding")
def _embedding(graph: Graph, ids: Any, weight: Any, padding_idx: Any) -> str:
    return graph.node("Gather", weight, _ids(graph, ids))


@translates("ramp_embedding")
def _ramp_embedding(graph: Graph, positions: Any, heights: Any, ends: Any, means: Any) -> str:
    """Takes running sums over all knots at once. What one number's knots add to the next's is then taken off again."""
    knots, axis = np.diff(ends, prepend=0), graph.tensor(0, np.int64)
    starts, lasts = (graph.tensor(each, np.int64) for each in (ends - knots, ends - 1))
    sums = graph.node("CumSum", heights, axis)
    above = graph.node("CumSum", graph.node("Mul", heights, (1 - means)[:, None]), axis)
    at_last = graph.node("Sub", graph.node("Gather", above, lasts), graph.node("Gather", above, starts))
    shifts = graph.node("Sub", at_last, graph.node("Gather", sums, lasts))
    inside = graph.node("Min", graph.node("Max", positions, 0.0), knots - 1)
    whole = graph.node("Floor", inside)
    rows = graph.node("Add", graph.node("Cast", whole, to=np.dtype(np.int64)), starts)
    following = graph.node("Min", graph.node("Add", rows, graph.tensor(1, np.int64)), lasts)
    fractions = graph.node("Unsqueeze", graph.node("Sub", inside, whole), graph.ints(2))
    rises = graph.node("Mul", graph.node("Gather", heights, following), fractions)
    return graph.node("Flatten", graph.node("Sum", graph.node("Gather", sums, rows), rises, shifts), axis=1)


@translates("gather")
def _gather(graph: Graph, x: Any, dim: int, index: Any) -> str:
    fixed(dim)
    return graph.node("GatherElements", x, _ids(graph, index), axis=int(dim))


def _ids(graph: Graph, ids: Any) -> str:
    """Moves negative ids out of range, so that they fail as in distnn. ONNX would count them from the end."""
    whole, zero, far = (graph.tensor(each, np.int64) for each in (ids, 0, _FAR))
    return graph.node("Where", graph.node("Less", whole, zero), far, whole)


@translates("index")
def _index(graph: Graph, x: Any, key: Any) -> str:
    parts = [each for part in (key if isinstance(key, tuple) else [key]) for each in _positions(part)]
    picking = [place for place, part in enumerate(parts) if _picks(part)]
    are_adjacent = not picking or picking[-1] - picking[0] == len(picking) - 1
    rest = [_ALL] * (x.ndim - sum(part is not None and part is not ... for part in parts))
    dots = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    parts[dots : dots + 1] = rest

    y, sizes = graph.tensor(x), iter(x.shape)
    for axis, part in enumerate(parts):
        if part is None:
            y = graph.node("Unsqueeze", y, graph.ints(axis))
        elif next(sizes) and isinstance(part, slice) and part != _ALL:
            y = _slice(graph, y, axis, part)
    picks = {axis: part for axis, part in enumerate(parts) if _picks(part)}
    arrays = sum(getattr(part, "ndim", 0) > 0 for part in picks.values())
    if arrays == 0 or (arrays == 1 and are_adjacent):
        for axis, part in reversed(picks.items()):
            y = graph.node("Gather", y, graph.tensor(part, np.int64), axis=axis)
        return y
    return _pick_together(graph, y, len(parts), picks, are_adjacent)


@translates("index_put")
def _index_put(graph: Graph, x: Any, key: Any, values: Any, accumulate: bool) -> str:
    """Numbers the elements, and indexes those numbers to learn where the values go."""
    shape, flat = graph.node("Shape", x), graph.ints(-1)
    graph.names[-1] = graph.node("Reshape", graph.count_to(graph.node("Size", x)), shape)
    dtype, graph.dtype = graph.dtype, np.dtype(np.int64)
    places = _index(graph, Value(-1, x.shape, graph.dtype), key)
    graph.dtype = dtype
    operands = x, places, graph.node("Expand", values, graph.node("Shape", places))
    flattened = [graph.node("Reshape", each, flat) for each in operands]
    return graph.node(
        "Reshape", graph.node("ScatterElements", *flattened, reduction="add" if accumulate else "none"), shape
    )


def _picks(part: Any) -> bool:
    return not (part is None or part is ... or isinstance(part, slice))


def _positions(part: Any) -> list[Any]:
    """Normalises one part of an index: a list becomes an array, and a mask the positions that it picks."""
    if isinstance(part, list | tuple | bool):
        fixed(part)
        part = np.asarray(part)
    if getattr(part, "dtype", None) != np.dtype(bool):
        return [part]
    if not isinstance(part, np.ndarray) or not part.ndim:
        raise Refusal("is given a mask that varies, and with it the result's shape. Use `where` instead")
    return list(part.nonzero())


def _slice(graph: Graph, x: str, axis: int, part: slice) -> str:
    fixed(part.step)
    step = part.step or 1
    start = (0 if step > 0 else _FAR) if part.start is None else part.start
    stop = (_FAR if step > 0 else -_FAR) if part.stop is None else part.stop
    starts, stops = graph.ints(start), graph.ints(stop)
    if step < 0 and (isinstance(start, Size) or start < 0):
        # From before the first element NumPy takes nothing, but ONNX would start at that element.
        is_before = graph.node("Less", graph.node("Add", starts, graph.size_of(x, axis)), graph.ints(0))
        stops = graph.node("Where", is_before, graph.ints(0), stops)
    return graph.node("Slice", x, starts, stops, graph.ints(axis), graph.ints(step))


def _pick_together(graph: Graph, x: str, ndim: int, picks: dict[int, Any], are_adjacent: bool) -> str:
    """Indexes with several arrays, as NumPy does: they broadcast, and their axes come first unless adjacent."""
    indices = [graph.tensor(part, np.int64) for part in picks.values()]
    shape = graph.node("Shape", reduce(lambda a, b: graph.node("Add", a, b), indices))
    columns = [graph.node("Unsqueeze", graph.node("Expand", each, shape), graph.ints(-1)) for each in indices]
    others = [axis for axis in range(ndim) if axis not in picks]
    in_front = graph.node("Transpose", x, perm=[*picks, *others])
    y = graph.node("GatherND", in_front, graph.node("Concat", *columns, axis=-1))
    before, picked = min(picks) if are_adjacent else 0, max(getattr(part, "ndim", 0) for part in picks.values())
    order = [*range(picked, picked + before), *range(picked), *range(picked + before, picked + len(others))]
    return graph.node("Transpose", y, perm=order)


@translates("recurrent")
def _recurrent(graph: Graph, cell: str, x: Any, state: Any, *settings: Any) -> list[str]:
    weight_ih, weight_hh, *biases, lengths, reverse = settings
    fixed(weight_hh.shape)
    width, units = weight_hh.shape
    rows = graph.tensor(np.arange(width).reshape(-1, units)[list(_GATES.get(cell, [0]))].reshape(1, width), np.int64)
    weights = [graph.node("Gather", weight, rows) for weight in (weight_ih, weight_hh)]
    bias = [graph.node("Gather", np.zeros(width) if each is None else each, rows) for each in biases]
    ends = None if lengths is None else graph.node("Reshape", graph.tensor(lengths, np.int32), graph.ints(-1))
    starts = [graph.node("Unsqueeze", part, graph.ints(0)) for part in state or ()]
    attributes = {"hidden_size": units, "direction": "reverse" if reverse else "forward"}
    inputs = x, *weights, graph.node("Concat", *bias, axis=1), ends, *starts
    if cell == "lstm":
        output, *finals = graph.node_with(3, "LSTM", *inputs, **attributes)
    elif cell == "gru":
        output, *finals = graph.node_with(2, "GRU", *inputs, **attributes, linear_before_reset=1)
    else:
        output, *finals = graph.node_with(2, "RNN", *inputs, **attributes, activations=[cell.title()])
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


@translates("attend")
def _attend(graph: Graph, query: Any, key: Any, value: Any, mask: Any, *settings: Any) -> str:
    is_causal, scale, p, _ = settings
    if p:
        raise Refusal("is random even in evaluation mode")
    if mask is not None and mask.dtype == bool:
        mask = _where(graph, mask, 0.0, -math.inf)
    return graph.node("MatMul", _attention_weights(graph, query, key, mask, is_causal, scale), value)


@translates("linear")
def _linear(graph: Graph, x: Any, weight: Any, bias: Any) -> str:
    if x.ndim == 2:
        return graph.node("Gemm", x, weight, bias, transB=1)
    y = graph.node("MatMul", x, graph.node("Transpose", weight))
    return y if bias is None else graph.node("Add", y, bias)


@translates("conv2d")
def _conv(graph: Graph, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    stride, padding, dilation, groups, _ = settings
    fixed(settings, weight.shape)
    window = window_of(weight.shape[2:], stride, padding, dilation)
    return _slide(graph, "Conv", x, window, weight, bias, group=int(groups))


@translates("conv_transpose2d")
def _conv_transpose(graph: Graph, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    stride, padding, output_padding, groups, dilation, _ = settings
    fixed(settings, weight.shape)
    window, extra = window_of(weight.shape[2:], stride, padding, dilation), sizes(output_padding, "output_padding", 0)
    return _slide(graph, "ConvTranspose", x, window, weight, bias, group=int(groups), output_padding=extra)


@translates("max_pool2d")
def _max_pool(graph: Graph, x: Any, *settings: Any) -> str:
    *geometry, ceil_mode = settings
    fixed(settings)
    window = pooling.with_ceiling(pooling.pooling_window(*geometry), ceil_mode)
    if all(max(sides) < taps for sides, taps in zip(window.padding, window.kernel)):  # As onnxruntime demands.
        return _slide(graph, "MaxPool", x, window)
    padded = graph.node("Pad", x, graph.ints(*_pads(window)), -math.inf, graph.ints(x.ndim - 2, x.ndim - 1))
    return _slide(graph, "MaxPool", x, window._replace(padding=((0, 0), (0, 0))), named=padded)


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
    """Adds a sliding-window node on `x`, a batch of images or a single one. `named` replaces `x`'s values."""
    attributes |= {"kernel_shape": window.kernel, "strides": window.stride, "pads": _pads(window)}
    if window.dilation != (1, 1):
        attributes["dilations"] = window.dilation
    if x.ndim == 4:
        return graph.node(kind, named or x, *inputs, **attributes)
    y = graph.node(kind, graph.node("Unsqueeze", named or x, graph.ints(0)), *inputs, **attributes)
    return graph.node("Squeeze", y, graph.ints(0))


def _pads(window: Window) -> list[int]:
    return [sides[end] for end in (0, 1) for sides in window.padding]


def _adaptive_pool(kind: str, graph: Graph, x: Any, output_size: Any) -> str:
    """Pools one axis at a time. An axis that keeps its size is left alone."""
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


translates("adaptive_avg_pool1d", "adaptive_avg_pool2d")(partial(_adaptive_pool, "Mean"))
translates("adaptive_max_pool1d", "adaptive_max_pool2d")(partial(_adaptive_pool, "Max"))


@translates("batch_norm")
def _batch_norm(graph: Graph, x: Any, mean: Any, variance: Any, weight: Any, bias: Any, *settings: Any) -> str:
    training, _, eps = settings
    fixed(eps, x.shape[1])
    if mean is None or variance is None:
        y = _by_channel(graph, _standardized(graph, x, [0, *range(2, x.ndim)], eps), x.ndim, weight, bias)
    elif training:
        raise Refusal("updates its running statistics even in evaluation mode")
    else:
        scale, shift = np.ones(x.shape[1]) if weight is None else weight, np.zeros(x.shape[1]) if bias is None else bias
        y = graph.node("BatchNormalization", x, scale, shift, mean, variance, epsilon=float(eps))
    return y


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
