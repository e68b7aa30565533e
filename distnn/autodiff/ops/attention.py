"""Attention as one op, and as the two that give its weights too. Their inputs are (N, heads, positions, features).

In memory the query axis is innermost, which is how dense layers leave it. Each query then has one SIMD lane, which sums
over the keys in order, so masked keys at the end of a sequence do not change the rounding.
"""

from typing import Any

import numpy as np

from distnn.autodiff.chains import unrepeated
from distnn.autodiff.field import (
    DifferentiableField,
    GradientPort,
    Operand,
    ShapeError,
    as_field,
    optional_field,
)
from distnn.autodiff.fused import fused_field, jacobians_of
from distnn.autodiff.ops.activations import dropped
from distnn.autodiff.ops.arithmetic import values_of
from distnn.autodiff.tracing import traced
from distnn.kernels.layout import in_order
from distnn.kernels.memory import FLOAT, Array, empty_like
from distnn.kernels.ops.attention import Attention
from distnn.kernels.ops.softmax import probabilities, through_softmax
from distnn.kernels.ops.stacks import multiply_stacks

_QUERIES_LAST = (0, 1, 3, 2)


@traced
def attend(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    is_causal: bool,
    scale: float,
    p: float,
    seed: int,
) -> DifferentiableField:
    """Returns `weighted_values` of the `attention_weights`, of which dropout zeroes a share `p`, chosen by `seed`.

    `mask` has four axes. It holds biases, or booleans that are True where a query attends.
    """
    bias = optional_field(mask)
    if bias is not None and not bias.needs_gradient:
        given = unrepeated(bias.forward)
        bias = DifferentiableField(
            np.where(given, np.float32(0), np.float32(-np.inf)) if given.dtype == bool else given
        )
    inputs = {"query": as_field(query), "key": as_field(key), "value": as_field(value)}

    def composed(q: Any, k: Any, v: Any) -> DifferentiableField:
        weights = attention_weights(q, k, bias, is_causal, scale)
        return weighted_values(dropped(weights, p, seed, _QUERIES_LAST) if p else weights, v)

    q, k, v = arrays = [field.forward for field in inputs.values()]
    if (bias is not None and bias.needs_gradient) or not all(
        a.dtype == FLOAT and a.size and a.flags.aligned for a in arrays
    ):
        return composed(*inputs.values())
    _check_scores(q, k, bias)
    _check_values((*q.shape[:3], k.shape[2]), v)
    attention = Attention(q, k, v, None if bias is None else bias.forward, is_causal, scale, p, seed)
    return fused_field(attention.result(), inputs, jacobians_of(composed, inputs), attention.adjoints)


@traced
def attention_weights(
    query: Operand, key: Operand, bias: Operand | None, is_causal: bool, scale: float
) -> DifferentiableField:
    """Returns `softmax(query @ key.T * scale + bias)`, of shape (N, heads, queries, keys). `bias` has four axes.

    With `is_causal`, query i sees only the keys up to i. A query that sees no key gets weights of zero.
    """
    q, k = values_of(query, key, floats=True)
    _check_scores(q, k, offsets := optional_field(bias))
    q = np.multiply(q, scale, out=empty_like(q))
    scores = _scores(q, k)
    if offsets is not None:
        scores += in_order(offsets.forward, _QUERIES_LAST)
    if is_causal:
        scores += np.tril(np.full((k.shape[2], q.shape[2]), -np.inf, scores.dtype), -1).T
    y = probabilities(scores, 3, if_all_masked=0.0)
    inputs = {"query": as_field(query), "key": as_field(key), "bias": offsets}

    def adjoints(gradient: Array) -> list[Array | None]:
        d_scores, d_bias = through_softmax(y, gradient, 3), None
        if offsets is not None and offsets.needs_gradient:
            d_bias = d_scores.sum(tuple(axis for axis in range(4) if offsets.shape[axis] == 1), keepdims=True)
        d_query = _sum_over_keys(d_scores, k)
        d_query *= scale
        return [d_query, _sum_over_queries(d_scores, q), d_bias]

    jacobians = (
        lambda t: through_softmax(y, _scores(t * scale, k), 3),
        lambda t: through_softmax(y, _scores(q, t), 3),
        lambda t: through_softmax(y, t, 3),
    )
    return fused_field(y, inputs, jacobians, adjoints)


@traced
def weighted_values(weights: Operand, value: Operand) -> DifferentiableField:
    """Returns `weights @ value`."""
    w, v = values_of(weights, value, floats=True)
    _check_values(w.shape, v)
    return DifferentiableField(
        _sum_over_keys(w, v),
        weights=GradientPort(as_field(weights), lambda t: _sum_over_keys(t, v), lambda g: _scores(g, v)),
        value=GradientPort(as_field(value), lambda t: _sum_over_keys(w, t), lambda g: _sum_over_queries(w, g)),
    )


def _check_scores(q: Array, k: Array, bias: DifferentiableField | None) -> None:
    if q.ndim != 4 or k.ndim != 4 or (*q.shape[:2], q.shape[3]) != (*k.shape[:2], k.shape[3]):
        raise ShapeError(f"Queries and keys may differ only in their positions, but have {q.shape} and {k.shape}.")
    shape = (*q.shape[:3], k.shape[2])
    if bias is not None and (bias.ndim != 4 or any(size not in (1, full) for size, full in zip(bias.shape, shape))):
        raise ShapeError(f"A mask of shape {bias.shape} does not fit attention weights of shape {shape}.")


def _check_values(weights: tuple[int, ...], v: Array) -> None:
    if len(weights) != 4 or v.ndim != 4 or (*weights[:2], weights[3]) != v.shape[:3]:
        raise ShapeError(f"Each key needs a value, but weights of shape {weights} got values of shape {v.shape}.")


def _scores(per_query: Array, per_key: Array) -> Array:
    return multiply_stacks(per_key, per_query.swapaxes(2, 3), (0, 1, 2, 3)).swapaxes(2, 3)


def _sum_over_keys(weights: Array, per_key: Array) -> Array:
    return multiply_stacks(per_key.swapaxes(2, 3), weights.swapaxes(2, 3), (1, 2, 0, 3)).swapaxes(2, 3)


def _sum_over_queries(weights: Array, per_query: Array) -> Array:
    return in_order(multiply_stacks(weights.swapaxes(2, 3), per_query, (0, 2, 1, 3)), (1, 3, 0, 2))
