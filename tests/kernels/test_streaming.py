"""The kernels that are bound by memory, and the dense products, against NumPy."""

import itertools

import numpy as np
import pytest

from distnn.kernels.layout import BATCH_LAST, CHANNELS_LAST, in_order, is_in_order
from distnn.kernels.ops import batch_norm, dense
from distnn.kernels.ops.bias import where_positive
from distnn.kernels.sliding import pooling, reference
from distnn.kernels.sliding.window import Window
from distnn.kernels.sparse import SparseRows, sparse_linear, sparse_linear_weight_gradient

ORDERS = [(0, 1, 2, 3), CHANNELS_LAST, BATCH_LAST]
SHAPES = [(1, 1, 5, 6), (2, 3, 7, 5), (19, 6, 8, 8), (5, 33, 9, 6), (32, 16, 24, 24), (70, 17, 5, 5)]


def images(shape, order, seed=0):
    return in_order(np.random.default_rng(seed).standard_normal(shape, np.float32), order)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_change_of_memory_order_keeps_the_values(shape):
    x = images(shape, ORDERS[0])
    for source, target in itertools.product(itertools.permutations(range(4)), ORDERS):
        for view in in_order(x, source), in_order(x, source)[:, :, ::2, ::-1]:
            converted = in_order(view, target)
            assert is_in_order(converted, target)
            np.testing.assert_array_equal(converted, view)
        np.testing.assert_array_equal(in_order(x, source), x)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "window",
    [Window((2, 2), (2, 2)), Window((3, 3), (2, 2), ((1, 1), (1, 1))), Window((2, 3), (1, 3), dilation=(2, 1))],
)
def test_pooling(window, shape, order):
    x = np.round(images(shape, order))  # Rounded, to make ties.
    y = pooling.max_pool(x, window)
    gradient, scales = images(y.shape, order, 1), np.random.default_rng(2).random(y.shape[2:])
    np.testing.assert_array_equal(y, reference.max_pool(x, window))
    expected = reference.max_pool_gradient(x, gradient, window)
    np.testing.assert_allclose(pooling.max_pool_gradient(x, y, gradient, window), expected, atol=1e-6)
    np.testing.assert_allclose(
        pooling.average_pool(x, window, scales), reference.sum_pool(x, window) * scales, atol=1e-6
    )
    spread = pooling.average_pool_gradient(gradient, shape, window, scales, BATCH_LAST)
    np.testing.assert_allclose(spread, reference.sum_pool_gradient(gradient * scales, shape, window), atol=1e-6)


@pytest.mark.parametrize("position", range(4))
def test_nan_survives_max_pooling(position):
    x = np.float32([np.nan if index == position else index for index in range(4)]).reshape(1, 1, 2, 2)
    assert np.isnan(pooling.max_pool(x, Window((2, 2)))).all()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_batch_norm_passes(shape, order):
    x, residual, gradient = images(shape, order) + 100, images(shape, ORDERS[0], 1), images(shape, order, 2)
    center, scale, shift = np.random.default_rng(3).standard_normal((3, shape[1]), np.float32)
    affine = batch_norm.Affine(center + 100, scale, shift)
    y = batch_norm.normalize(x, affine, residual, 1.5)

    def passes(x):
        return (
            *batch_norm.moments(x),
            batch_norm.channel_sums(x),
            batch_norm.normalize(x, affine, residual, np.inf),
            batch_norm.normalize(x, affine, None, False),
            *batch_norm.gradient_sums(x, y, gradient, affine, 1.5),
            *batch_norm.gradient_sums(x, None, gradient, affine, np.inf),
            batch_norm.input_gradient(x, gradient, affine, False, shift, center),
            batch_norm.input_gradient(x, gradient, affine, 1.5, shift, center),
        )

    for actual, expected in zip(passes(x), passes(x.astype(np.float64))):
        np.testing.assert_allclose(actual, expected, atol=5e-6 * np.abs(expected).max())
    np.testing.assert_array_equal(where_positive(y, gradient), gradient * (y > 0))


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (7, 30, 5), (64, 784, 256), (300, 130, 201)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_dense_products(rows, inputs, outputs, order):
    rng = np.random.default_rng(0)
    x, weight, gradient, bias = (
        np.asarray(rng.standard_normal(shape, np.float32), order=order)
        for shape in ((rows, inputs), (outputs, inputs), (rows, outputs), outputs)
    )
    exact = weight.astype(float)
    np.testing.assert_allclose(dense.dense(x, weight, bias, True), np.maximum(x @ exact.T + bias, 0), atol=1e-4)
    np.testing.assert_allclose(dense.dense_input_gradient(gradient, weight), gradient @ exact, atol=1e-4)
    np.testing.assert_allclose(dense.dense_weight_gradient(x, gradient), gradient.T.astype(float) @ x, atol=1e-4)


def test_sparse_products():
    rows = SparseRows(np.array([0, 2, 2, 3]), np.array([1, 4, 0]), np.float32([2, 3, 5]), 5)
    x = np.float32([[0, 2, 0, 0, 3], [0] * 5, [5, 0, 0, 0, 0]])
    weight, gradient = np.arange(10, dtype=np.float32).reshape(2, 5), np.float32([[1, 2], [3, 4], [5, 6]])
    np.testing.assert_array_equal(rows[1:].toarray(), x[1:])
    np.testing.assert_array_equal(sparse_linear(rows, weight), x @ weight.T)
    np.testing.assert_array_equal(sparse_linear_weight_gradient(rows, gradient, np.ones_like(weight)), gradient.T @ x)
    with pytest.raises(ValueError, match="width 4 use columns 0 to 4"):
        sparse_linear(SparseRows(rows.offsets, rows.indices, rows.values, 4), weight[:, :4])
