"""The two halves of attention, on (N, heads, positions, features).

In memory the queries are innermost, as dense layers leave them. Sums over the keys then run within a lane, in order,
so masked keys at the end change no bit.
"""

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort, Operand, ShapeError, as_field, optional_field
from distnn.autodiff.fused import fused_field
from distnn.autodiff.ops.arithmetic import values_of
from distnn.autodiff.tracing import traced
from distnn.kernels.layout import in_order
from distnn.kernels.memory import Array, empty_like
from distnn.kernels.softmax import probabilities, through_softmax
from distnn.kernels.stacks import multiply_stacks


@traced
def attention_weights(
    query: Operand, key: Operand, bias: Operand | None, is_causal: bool, scale: float
) -> DifferentiableField:
    """`softmax(query @ key.T * scale + bias)`, of shape (N, heads, queries, keys). `bias` has four axes too.

    With `is_causal`, query i sees the keys up to i. One that sees no key gets weights of zero.
    """
    q, k = values_of(query, key, floats=True)
    if q.ndim != 4 or k.ndim != 4 or (*q.shape[:2], q.shape[3]) != (*k.shape[:2], k.shape[3]):
        raise ShapeError(f"Queries and keys may differ only in their positions, but have {q.shape} and {k.shape}.")
    q = np.multiply(q, scale, out=empty_like(q))
    scores, offsets = _scores(q, k), optional_field(bias)
    if offsets is not None:
        if offsets.ndim != 4 or any(size not in (1, full) for size, full in zip(offsets.shape, scores.shape)):
            raise ShapeError(f"A mask of shape {offsets.shape} does not fit attention weights of shape {scores.shape}.")
        scores += in_order(offsets.forward, (0, 1, 3, 2))
    if is_causal:
        scores += np.tril(np.full((k.shape[2], q.shape[2]), -np.inf, scores.dtype), -1).T
    y = probabilities(scores, 3, if_all_masked=0.0)
    inputs = {"query": as_field(query), "key": as_field(key), "bias": offsets}

    def adjoints(gradient: Array) -> list[Array | None]:
        by_scores, by_bias = through_softmax(y, gradient, 3), None
        if offsets is not None and offsets.needs_gradient:
            by_bias = by_scores.sum(tuple(axis for axis in range(4) if offsets.shape[axis] == 1), keepdims=True)
        by_query = _over_keys(by_scores, k)
        by_query *= scale
        return [by_query, _over_queries(by_scores, q), by_bias]

    jacobians = (
        lambda t: through_softmax(y, _scores(t * scale, k), 3),
        lambda t: through_softmax(y, _scores(q, t), 3),
        lambda t: through_softmax(y, t, 3),
    )
    return fused_field(y, inputs, jacobians, adjoints, relu=False)


@traced
def weighted_values(weights: Operand, value: Operand) -> DifferentiableField:
    """`weights @ value`."""
    w, v = values_of(weights, value, floats=True)
    if w.ndim != 4 or v.ndim != 4 or (*w.shape[:2], w.shape[3]) != v.shape[:3]:
        raise ShapeError(f"Each key needs a value, but weights of shape {w.shape} got values of shape {v.shape}.")
    return DifferentiableField(
        _over_keys(w, v),
        weights=GradientPort(as_field(weights), lambda t: _over_keys(t, v), lambda g: _scores(g, v)),
        value=GradientPort(as_field(value), lambda t: _over_keys(w, t), lambda g: _over_queries(w, g)),
    )


def _scores(by_query: Array, by_key: Array) -> Array:
    return multiply_stacks(by_key, by_query.swapaxes(2, 3), (0, 1, 2, 3)).swapaxes(2, 3)


def _over_keys(weights: Array, by_key: Array) -> Array:
    return multiply_stacks(by_key.swapaxes(2, 3), weights.swapaxes(2, 3), (1, 2, 0, 3)).swapaxes(2, 3)


def _over_queries(weights: Array, by_query: Array) -> Array:
    return in_order(multiply_stacks(weights.swapaxes(2, 3), by_query, (0, 2, 1, 3)), (1, 3, 0, 2))
