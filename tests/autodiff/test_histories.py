import numpy as np
import pytest
import torch

from distnn.autodiff import parameter
from distnn.autodiff.ops.histories import fading_sums, log_partition, pair_products

RNG = np.random.default_rng(0)
WIDTHS = pytest.mark.parametrize("width", [1, 16, 63])


def assert_like_torch(ours, theirs, *shapes):
    """Compares the value and the gradients, and each Jacobian with its adjoint."""
    arrays = [RNG.standard_normal(shape, np.float32) for shape in shapes]
    fields, tensors = (
        list(map(parameter, arrays)),
        [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays],
    )
    found, expected = ours(*fields), theirs(*tensors)
    np.testing.assert_allclose(found.forward, expected.detach(), rtol=1e-4, atol=1e-4)
    weights = RNG.standard_normal(found.shape, np.float32)
    (expected * torch.tensor(weights)).sum().backward()
    for port, tensor, array in zip(found.inputs.values(), tensors, arrays, strict=True):
        np.testing.assert_allclose(port.jacobian_adjoint(weights), tensor.grad, rtol=1e-3, atol=1e-3)
        change = (port.jacobian(array) * weights).sum(dtype=np.float64)
        assert change == pytest.approx((tensor.grad.numpy() * array).sum(), rel=1e-3, abs=1e-2)


@WIDTHS
def test_fading_sums(width):
    rows, weights, decays = RNG.integers(30, size=400), RNG.random(400), np.array([0, 0.6, 1])
    starts, stops = np.array(
        [[0, 0], [0, 0], [0, 3], [0, 3], [0, 9], [10, 10], [10, 11], [10, 390], [390, 400]]
    ).T.copy()
    matrix = np.zeros((len(stops), len(decays), 30))
    for span, (start, stop) in enumerate(zip(starts, stops)):
        for event in range(start, stop):
            matrix[span, :, rows[event]] += weights[event] * decays ** (stop - 1 - event)
    assert_like_torch(
        lambda table: fading_sums(table, rows, weights, starts, stops, decays),
        lambda table: torch.tensor(matrix) @ table,
        (30, width),
    )


@WIDTHS
def test_pair_products(width):
    left, right = RNG.integers(20, size=100), RNG.integers(50, size=100)
    assert_like_torch(
        lambda a, b: pair_products(a, left, b, right),
        lambda a, b: (a[left] * b[right]).sum(1),
        (20, width),
        (50, width),
    )


@WIDTHS
def test_log_partition(width):
    offsets, is_barred = RNG.standard_normal(300, np.float32), RNG.random((37, 300)) < 0.2
    assert_like_torch(
        lambda a, b: log_partition(a, b, offsets, is_barred.nonzero()),
        lambda a, b: (a @ b.T + torch.tensor(offsets)).masked_fill(torch.tensor(is_barred), -np.inf).logsumexp(1),
        (37, width),
        (300, width),
    )
