"""Translates PyTorch's ATen ops to distnn's. An op that is not here may still decompose into these.

A translation takes the graph `g`, and the op's arguments in the order of its schema. It may leave out the last ones,
and is then used only where they have their defaults. `g.result` has the shape and type of what the op returns.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from distnn.pytorch.conversion.builder import Value

F = TypeVar("F", bound=Callable[..., Any])

# These change no value, or only the type, which the result has.
IGNORED_ARGUMENTS = {
    "device",
    "layout",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "copy",
    "dtype",
    "requires_grad",
}
IGNORED_ARGUMENTS |= {
    "cudnn_enable",
    "cudnn_enabled",
    "implicit",
    "sparse_grad",
    "stable",
    "sorted",
    "half_to_float",
    "out",
}
TRANSLATIONS: dict[str, Callable[..., Any]] = {}

_ALL = slice(None)


class Unsupported(Exception):
    """Raised for an op, or for arguments of it, that have no translation."""


def translates(names: str) -> Callable[[F], F]:
    def register(translation: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(names.split(), translation))
        return translation

    return register


def _same(arguments: int, names: str) -> None:
    """Registers ops whose first `arguments` are those of ours. A name is "theirs:ours" if the two differ."""
    for name in names.split():
        theirs, _, ours = name.partition(":")

        def translation(g: Any, *given: Any, op: str = ours or theirs) -> Any:
            return g(op, *given, count=None if isinstance(g.result, torch.Tensor) else len(g.result))

        translation.arguments = arguments  # type: ignore[attr-defined]
        TRANSLATIONS[theirs] = translation


_same(
    1,
    "abs acos asin atan ceil cos erf exp expm1 floor log log10 log1p log2 reciprocal round rsqrt sign sin sqrt square",
)
_same(
    1, "tan trunc isfinite isinf isnan neg:negative detach bitwise_not:invert invert absolute:abs special_expit:sigmoid"
)
_same(1, "relu relu6 hardsigmoid hardswish log_sigmoid:logsigmoid mish selu sigmoid silu tanh")
_same(
    2, "mul:multiply multiply maximum minimum matmul mm:matmul bmm:matmul mv:matmul dot:matmul floor_divide remainder"
)
_same(
    2, "eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal greater greater_equal less less_equal"
)
_same(2, "bitwise_and bitwise_or bitwise_xor and:bitwise_and or:bitwise_or xor:bitwise_xor")
_same(
    2,
    "gelu glu leaky_relu prelu _prelu_kernel:leaky_relu softmax _softmax:softmax log_softmax _log_softmax:log_softmax",
)
_same(2, "permute flip repeat tril triu unbind stack cumsum pixel_shuffle")
_same(2, "adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d:adaptive_avg_pool2d")
_same(3, "linear masked_fill hardtanh softplus clamp clip:clamp transpose swapaxes:transpose swapdims:transpose")
_same(3, "gather index_select split split_with_sizes:split unsafe_split:split chunk unsafe_chunk:chunk sort argsort")
_same(4, "narrow unfold topk scatter_add pad rms_norm cosine_similarity")
_same(5, "layer_norm group_norm")


def _axes(dim: Any) -> Any:
    return None if dim in (None, [], ()) else dim


def _along(x: Value, dim: int, part: Any) -> tuple[Any, ...]:
    return (_ALL,) * (dim % x.ndim) + (part,)


def _scaled(g: Any, x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else g("multiply", x, factor)


# Element-wise ops


@translates("add")
def _add(g: Any, x: Any, other: Any, alpha: Any = 1) -> Value:
    return g("add", x, _scaled(g, other, alpha))


@translates("sub subtract")
def _subtract(g: Any, x: Any, other: Any, alpha: Any = 1) -> Value:
    return g("subtract", x, _scaled(g, other, alpha))


@translates("rsub")
def _subtract_from(g: Any, x: Any, other: Any, alpha: Any = 1) -> Value:
    return _subtract(g, other, x, alpha)


@translates("div divide true_divide")
def _divide(g: Any, x: Any, other: Any, rounding: str | None = None) -> Value:
    y = g("floor_divide" if rounding == "floor" else "divide", x, other)
    return g("trunc", y) if rounding == "trunc" else y


@translates("fmod")
def _fmod(g: Any, x: Any, other: Any) -> Value:
    return g("subtract", x, g("multiply", _divide(g, x, other, "trunc"), other))


@translates("pow")
def _pow(g: Any, x: Any, exponent: Any) -> Value:
    if isinstance(exponent, int | float) and exponent in (0, 1, 2):
        return g("square", x) if exponent == 2 else x if exponent else _ones(g)
    return g("pow", x, exponent)


@translates("elu")
def _elu(g: Any, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale != 1:
        raise Unsupported
    return _scaled(g, g("elu", x, alpha), scale)


@translates("where")
def _where(g: Any, condition: Value, *choices: Any) -> Value:
    if not choices:
        raise Unsupported
    return g("where", condition, *choices)


translates("clamp_min")(lambda g, x, bound: g("clamp", x, bound))
translates("clamp_max")(lambda g, x, bound: g("clamp", x, None, bound))
translates("logical_not")(lambda g, x: g("equal", x, 0))
translates("logical_and")(lambda g, *pair: g("bitwise_and", *(g("not_equal", each, 0) for each in pair)))
translates("logical_or")(lambda g, *pair: g("bitwise_or", *(g("not_equal", each, 0) for each in pair)))
translates("alias clone contiguous lift_fresh lift_fresh_copy positive resolve_conj resolve_neg view_of")(
    lambda g, x: x
)
translates("to _to_copy type_as convert_element_type")(lambda g, x, *_: g("to", x, g.result.dtype))
translates("copy")(lambda g, x, source: g("expand", g("to", source, x.dtype), x.shape))


# Reductions


def _reduction(op: str) -> None:
    TRANSLATIONS[op] = lambda g, x, dim=None, keepdim=False: g(op, x, _axes(dim), keepdim)


for _op in "sum", "mean", "amax", "amin", "logsumexp", "any", "all":
    _reduction(_op)


def _extreme(op: str) -> None:
    def values(g: Any, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
        return (
            g(f"{op}imum", x, dim)
            if isinstance(dim, Value)
            else g(op, x, dim, keepdim, count=None if dim is None else 2)
        )

    def positions(g: Any, x: Value, dim: int | None, keepdim: bool) -> Value:
        return _reshape(g, g(f"arg{op}", g("flatten", x), 0)) if dim is None else g(f"arg{op}", x, dim, keepdim)

    TRANSLATIONS[op], TRANSLATIONS[f"arg{op}"] = values, positions


def _spread(op: str) -> None:
    def translation(g: Any, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Value:
        dim, correction = (None, dim) if isinstance(dim, bool) else (dim, correction)
        return g(op, x, _axes(dim), correction=1 if correction is None else correction + 0, keepdim=keepdim)

    TRANSLATIONS[op] = translation


_extreme("max")
_extreme("min")
_spread("var")
_spread("std")


@translates("norm linalg_vector_norm")
def _norm(g: Any, x: Value, p: float | None = 2, dim: Any = None, keepdim: bool = False) -> Value:
    if p is not None and p <= 0:
        raise Unsupported
    return g("norm", x, p or 2, _axes(dim), keepdim)


@translates("prod")
def _prod(g: Any, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return g("prod", g("flatten", x), 0) if dim is None else g("prod", x, dim, keepdim)


# Shapes and selection


@translates("view reshape _unsafe_view _reshape_alias view_as reshape_as flatten unflatten squeeze unsqueeze ravel")
def _reshape(g: Any, x: Value, *_: Any) -> Value:
    """Uses the result's sizes. So `squeeze()` keeps a batch of one row, and a batch of none needs no -1 filled in."""
    return g("reshape", x, g.result.shape)


translates("expand expand_as broadcast_to")(lambda g, x, *_: g("expand", x, g.result.shape))
translates("t numpy_T")(lambda g, x: g("permute", x, list(range(x.ndim))[::-1]))
translates("select")(lambda g, x, dim, index: g("index", x, _along(x, dim, index)))
translates("einsum")(lambda g, equation, operands, path: g("einsum", equation, *operands))
translates("index _unsafe_index")(
    lambda g, x, parts: g("index", x, tuple(_ALL if each is None else each for each in parts))
)


@translates("broadcast_in_dim")
def _broadcast_in_dim(g: Any, x: Value, shape: list[Any], axes: list[int]) -> Value:
    sizes = dict(zip(axes, x.shape))
    return g("expand", g("reshape", x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@translates("slice")
def _slice(g: Any, x: Value, dim: int, start: Any, stop: Any, step: Any) -> Value:
    start, stop, step = map(g.argument, (start, stop, step))
    part = slice(start or None, None if isinstance(stop, int) and stop >= 2**62 else stop, None if step == 1 else step)
    return x if part == _ALL else g("index", x, _along(x, dim, part))


@translates("cat concat concatenate")
def _cat(g: Any, parts: list[Value], dim: int) -> Value:
    parts = [part for part in parts if part.ndim == g.result.ndim]  # PyTorch skips an empty tensor of one axis.
    return parts[0] if len(parts) == 1 else g("cat", parts, dim)


@translates("roll")
def _roll(g: Any, x: Value, shifts: list[Any], dims: list[int]) -> Value:
    return g("roll", x, shifts, dims) if dims else _reshape(g, g("roll", g("flatten", x), shifts, 0))


@translates("repeat_interleave")
def _repeat_interleave(g: Any, x: Value, repeats: Any = None, dim: int | None = None, size: Any = None) -> Value:
    if repeats is None or isinstance(repeats, Value):
        raise Unsupported
    return g("repeat_interleave", x, repeats, dim)


@translates("index_put _unsafe_index_put")
def _index_put(g: Any, x: Value, parts: list[Any], values: Value, accumulate: bool) -> Value:
    if len(parts) == 1 and parts[0].dtype == torch.bool and values.ndim == 0 and not accumulate:
        return g("masked_fill", x, g("reshape", parts[0], (*parts[0].shape, *[1] * (x.ndim - parts[0].ndim))), values)
    return g("index_put", x, tuple(_ALL if each is None else each for each in parts), values, accumulate)


translates("scatter")(lambda g, x, dim, index, source: g("scatter", x, dim, index, source))
translates("index_add")(lambda g, x, dim, index, source: g("index_put", x, _along(x, dim, index), source, True))
translates("constant_pad_nd")(lambda g, x, amounts, value: g("pad", x, amounts, "constant", value))
translates("one_hot")(lambda g, ids, classes: g("one_hot", ids, g.result.shape[-1]))


@translates("embedding")
def _embedding(g: Any, table: Value, ids: Value, padding: int, by_frequency: bool, sparse: bool) -> Value:
    if by_frequency:
        raise Unsupported
    if sparse:
        g.mark_sparse(table)
    return g("embedding", ids, table, None if padding < 0 else padding)


@translates("embedding_bag")
def _embedding_bag(
    g: Any, table: Value, ids: Value, offsets: Value, by_frequency: bool, mode: int, *others: Any
) -> Any:
    sparse, scales, has_last_offset, padding = (*others, None)[:4]
    if by_frequency or has_last_offset:
        raise Unsupported
    if sparse:
        g.mark_sparse(table)
    return [
        g("embedding_bag", ids, table, offsets, ("sum", "mean", "max")[mode], scales, padding),
        *[g("bags' positions")] * 3,
    ]


# New tensors


def _filled(g: Any, value: Any) -> Value:
    if isinstance(value, Value):
        return g("expand", g("to", value, g.result.dtype), g.result.shape)
    return g("full", g.result.shape, value, g.result.dtype)


@translates("ones ones_like new_ones")
def _ones(g: Any, *_: Any) -> Value:
    return _filled(g, 1)


translates("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided empty_permuted")(
    lambda g, *_: _filled(g, 0)
)
translates("full full_like new_full fill scalar_tensor")(lambda g, *given: _filled(g, given[-1]))
translates("rand rand_like")(lambda g, like: g("uniform", g.result.shape))
translates("randn randn_like")(lambda g, like: g("normal", g.result.shape))
translates("uniform")(lambda g, x, low, high: g("add", g("multiply", g("uniform", x.shape), high - low), low))


@translates("normal")
def _normal(g: Any, *given: Any) -> Value:
    given = tuple(each for each in given if each is not None and not isinstance(each, list))
    y = g("add", g("multiply", g("normal", g.result.shape), given[-1]), given[-2])
    return g("detach", y)


@translates("bernoulli")
def _bernoulli(g: Any, x: Value, p: Any = None) -> Value:
    return g("bernoulli", x if p is None else _filled(g, p))


@translates("arange")
def _arange(g: Any, *given: Any) -> Value:
    return g("arange", *((0, *given, 1) if len(given) == 1 else (*given, 1)[:3]), g.result.dtype)


# Layers


@translates("addmm")
def _addmm(g: Any, bias: Value, x: Value, weight: Value, beta: Any, alpha: Any) -> Value:
    if bias.ndim == beta == alpha == 1 and bias.shape[0] == weight.shape[1]:
        return g("linear", x, g("transpose", weight, 0, 1), bias)
    return _baddbmm(g, bias, x, weight, beta, alpha)


@translates("bilinear")
def _bilinear(g: Any, left: Value, right: Value, weight: Value, bias: Any) -> Value:
    y = g("einsum", "...i,oij,...j->...o", left, weight, right)
    return y if bias is None else g("add", y, bias)


@translates("baddbmm")
def _baddbmm(g: Any, bias: Value, left: Value, right: Value, beta: Any, alpha: Any) -> Value:
    product = _scaled(g, g("matmul", left, right), alpha)
    return g("add", product, _scaled(g, bias, beta)) if beta else product


def _convolution(op: str) -> None:
    TRANSLATIONS[op] = lambda g, *given: g(op, *given, scratch=g.scratch())


def _pooling(op: str) -> None:
    TRANSLATIONS[op] = lambda g, x, size, stride, *others: g(op, x, size, stride or None, *others)


def _adaptive_maxima(op: str) -> None:
    """Its second result, the positions, is an op that no graph can run. So a model that uses it is refused."""
    TRANSLATIONS[op] = lambda g, x, size: [g(op, x, size), g(f"{op} with return_indices")]


for _op in "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d":
    _convolution(_op)
for _op in "max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d":
    _pooling(_op)
for _op in "adaptive_max_pool1d", "adaptive_max_pool2d":
    _adaptive_maxima(_op)


def _interpolation(name: str, mode: str) -> None:
    def translation(g: Any, x: Value, size: Any, *settings: Any) -> Value:
        align_corners, factors = settings if len(settings) == 2 and "nearest" not in mode else (None, settings[-1])
        return g("interpolate", x, size, None if size else factors, mode, align_corners)

    TRANSLATIONS[name] = translation


for _axes_count, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _interpolation(f"upsample_nearest{_axes_count}d", "nearest")
    _interpolation(f"_upsample_nearest_exact{_axes_count}d", "nearest-exact")
    _interpolation(f"upsample_{_linear}{_axes_count}d", _linear)
_interpolation("upsample_bicubic2d", "bicubic")


@translates("batch_norm")
def _batch_norm(
    g: Any, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *settings: Any
) -> Value:
    return g("batch_norm", x, mean, variance, weight, bias, g.is_learning(training, mean), *settings)


@translates("instance_norm")
def _instance_norm(g: Any, x: Value, weight: Any, bias: Any, mean: Any, *settings: Any) -> Value:
    if mean is not None:
        raise Unsupported
    return g("instance_norm", x, weight=weight, bias=bias, eps=settings[-1])


@translates("_weight_norm")
def _weight_norm(g: Any, direction: Value, length: Value, dim: int) -> Value:
    axes = [axis for axis in range(direction.ndim) if axis != dim]
    return g("multiply", direction, g("divide", length, g("norm", direction, 2, axes, True)))


@translates("dropout")
def _dropout(g: Any, x: Value, p: float, train: bool, op: str = "dropout") -> Value:
    return g(op, x, p, g.is_random(train)) if p and train else x


translates("feature_dropout")(lambda g, x, p, train: _dropout(g, x, p, train, "dropout2d" if x.ndim > 2 else "dropout"))


@translates("scaled_dot_product_attention")
def _attention(g: Any, q: Value, k: Value, v: Value, mask: Any, p: float, *settings: Any) -> Value:
    if not q.ndim == k.ndim == v.ndim in (3, 4):
        raise Unsupported
    return g("attention", q, k, v, mask, p and g("number.mul", p, g.is_random(True)), *settings)


@translates("run_layers")
def _run_layers(g: Any, cell: str, x: Value, state: list[Value], weights: list[Value], *settings: Any) -> list[Value]:
    has_biases, _, p, train, bidirectional, batch_first = settings
    size = 4 if has_biases else 2
    grouped = [[*weights[first : first + size], None, None][:4] for first in range(0, len(weights), size)]
    p = p and g("number.mul", p, g.is_random(train))
    return g("run_layers", cell, x, state, grouped, p, bidirectional, batch_first, count=len(g.result))


def _cell(name: str, cell: str) -> None:
    def translation(g: Any, x: Value, state: Any, *weights: Any) -> list[Value]:
        state = state if isinstance(state, list | tuple) else [state]
        return g("cell_step", cell, x, state, *weights, count=len(state))

    TRANSLATIONS[name] = translation


for _name, _kind in {"lstm_cell": "lstm", "gru_cell": "gru", "rnn_tanh_cell": "tanh", "rnn_relu_cell": "relu"}.items():
    _cell(_name, _kind)
