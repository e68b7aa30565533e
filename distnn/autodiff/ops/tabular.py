"""The ops with which a table's network embeds its numbers and its bags."""

from typing import Any

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort, Operand, ShapeError, as_field
from distnn.autodiff.ops.dense import SparseField, linear
from distnn.autodiff.ops.indexing import SparseParameter
from distnn.autodiff.tracing import traced
from distnn.kernels.layout import in_order
from distnn.kernels.memory import FLOAT, Array, empty
from distnn.kernels.ops import tabular as kernels
from distnn.kernels.rows import Rows


@traced
def ramp_embedding(positions: Operand, heights: Operand, ends: Array, means: Array) -> DifferentiableField:
    """Returns `sum(heights[j] * (clamp(p - j + 1, 0, 1) - means[j]))` over the knots j of each number's position p.

    `positions` is (rows, numbers) and gets no gradient. `heights` has a row for each knot, and those of number `i` stop
    before `ends[i]`. The result is (rows, numbers * width). It is read off running sums, so knots cost nothing per row.
    """
    given, weight = np.asarray(as_field(positions).forward, FLOAT), as_field(heights)
    if given.shape[1:] != ends.shape or not len(means) == len(weight) == ends[-1]:
        raise ShapeError(f"Expected {len(ends)} positions in a row, but got an input of shape {given.shape}.")
    knots = np.diff(ends, prepend=0)
    inside = np.fmax(np.fmin(given, (knots - 1).astype(FLOAT)), 0)
    whole = np.floor(inside)
    rows, fractions = (whole.astype(np.int64) + (ends - knots)).ravel(), (inside - whole).ravel()

    def embed(heights: Array) -> Array:
        table, y = empty(heights.shape), empty((len(given), len(ends) * heights.shape[1]))
        kernels.add_up_ramps(float_matrix(heights), ends, means, table)
        kernels.interpolate_rows(table, rows, fractions, y)
        return y

    def adjoint(gradient: Array) -> Array:
        table, result = zeros(weight.shape), empty(weight.shape)
        kernels.interpolate_rows_adjoint(float_matrix(gradient), rows, fractions, table)
        kernels.add_up_ramps_adjoint(table, ends, means, result)
        return result

    return DifferentiableField(embed(weight.forward), heights=GradientPort(weight, embed, adjoint))


def weighted_rows(x: DifferentiableField, table: DifferentiableField) -> DifferentiableField:
    """Returns `x @ table`. Sparse rows read, and give a sparse table a gradient for, only the rows that they name."""
    if not isinstance(x, SparseField) or x.shape[1] != len(table):
        return linear(x, table.transpose(0, 1))
    rows, ids, weights = x.rows.entries()

    def embed(vectors: Array) -> Array:
        return added_rows(vectors, ids, weights, rows, x.shape[0])

    def adjoint(gradient: Array) -> Any:
        if not (isinstance(table, SparseParameter) and table._overwrite):
            return added_rows(gradient, rows, weights, ids, len(table))
        touched, places = np.unique(ids, return_inverse=True)
        return Rows(touched, added_rows(gradient, rows, weights, places, len(touched)))

    return DifferentiableField(embed(table.forward), table=GradientPort(table, embed, adjoint))


def added_rows(source: Array, source_rows: Array, weights: Array, target_rows: Array, count: int) -> Array:
    """Returns `count` rows of zeros, after adding `source[source_rows[i]] * weights[i]` to row `target_rows[i]`."""
    target, weights = zeros((count, source.shape[1])), np.require(weights, FLOAT, ["C", "W"])
    kernels.add_weighted_rows(float_matrix(source), source_rows, weights, target_rows, target)
    return target


def float_matrix(matrix: Array) -> Array:
    return in_order(matrix.astype(FLOAT, copy=False), (0, 1))


def zeros(shape: tuple[int, ...]) -> Array:
    result = empty(shape)
    result.fill(0)
    return result
