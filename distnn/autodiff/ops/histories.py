"""The ops with which a recommender sums up histories and scores items. They compute in float32."""

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort
from distnn.autodiff.ops.tabular import added_rows, float_matrix, zeros
from distnn.kernels.memory import FLOAT, Array, empty
from distnn.kernels.ops import histories as kernels
from distnn.kernels.ops.dense import multiply
from distnn.kernels.ops.softmax import probabilities

_BARRED_SCORE = -1e4  # It is finite, as all of a query's keys may be barred.


def fading_sums(
    table: DifferentiableField, rows: Array, weights: Array, starts: Array, stops: Array, decays: Array
) -> DifferentiableField:
    """Returns (spans, decays, width): the weighted sum of each span of `rows`, in which each row fades those before.

    Spans with one start must be neighbours, with rising stops. Together they then cost no more than the longest.
    """
    spans = rows, weights.astype(FLOAT, copy=False), starts, stops, decays.astype(FLOAT)

    def summed(vectors: Array) -> Array:
        y = empty((len(stops), len(decays), vectors.shape[1]))
        kernels.fading_sums(float_matrix(vectors), *spans, y)
        return y

    def adjoint(gradient: Array) -> Array:
        result = zeros(table.shape)
        kernels.fading_sums_adjoint(np.array(gradient, FLOAT, order="C"), *spans, result)
        return result

    return DifferentiableField(summed(table.forward), table=GradientPort(table, summed, adjoint))


def pair_products(
    left: DifferentiableField, left_rows: Array, right: DifferentiableField, right_rows: Array
) -> DifferentiableField:
    """Returns `(left[left_rows] * right[right_rows]).sum(1)`, without copying the rows."""
    a, b = float_matrix(left.forward), float_matrix(right.forward)

    def products(first: Array, second: Array) -> Array:
        y = empty(left_rows.shape)
        kernels.pair_products(float_matrix(first), left_rows, float_matrix(second), right_rows, y)
        return y

    return DifferentiableField(
        products(a, b),
        left=GradientPort(left, lambda t: products(t, b), lambda g: added_rows(b, right_rows, g, left_rows, len(a))),
        right=GradientPort(right, lambda t: products(a, t), lambda g: added_rows(a, left_rows, g, right_rows, len(b))),
    )


def log_partition(
    queries: DifferentiableField, keys: DifferentiableField, offsets: Array, barred: tuple[Array, Array]
) -> DifferentiableField:
    """Returns `logsumexp(queries @ keys.T + offsets, 1)`. `barred` has the query and key of each pair to leave out."""
    a, b = queries.forward, keys.forward
    scores = multiply(b, a.T, offsets)
    scores.T[barred] = _BARRED_SCORE
    shares = probabilities(scores, 0)

    def mean_keys() -> Array:
        return multiply(b.T, shares).T

    return DifferentiableField(
        scores.max(0) - np.log(shares.max(0)),
        queries=GradientPort(queries, lambda t: (t * mean_keys()).sum(1), lambda g: mean_keys() * g[:, None]),
        keys=GradientPort(
            keys, lambda t: (multiply(t, a.T) * shares).sum(0), lambda g: multiply(shares, a * g[:, None])
        ),
    )
