import numpy as np
import pytest
import torch

from distnn.kernels.layout import BATCH_LAST, CHANNELS_LAST, in_order
from distnn.kernels.memory import Scratch
from distnn.kernels.sliding import convolution, reference
from distnn.kernels.sliding.window import Window


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def random_case(rng):
    """(input shape, output channels, window, groups), spread over all the kernels and their remainders."""
    kind = rng.choice(["few", "many", "winograd", "depthwise", "grouped"])
    groups = {"depthwise": int(rng.integers(2, 40)), "grouped": int(rng.integers(2, 5))}.get(kind, 1)
    low, high = {"few": (1, 16), "depthwise": (1, 2), "grouped": (1, 24)}.get(kind, (16, 70))
    inputs, outputs = (groups * int(rng.integers(low, high)) for _ in range(2))

    def pair(low, high):
        return tuple(int(value) for value in rng.integers(low, high + 1, 2))

    padding = pair(0, 3), pair(0, 3)
    window = (
        Window((3, 3), (1, 1), padding) if kind == "winograd" else Window(pair(1, 5), pair(1, 3), padding, pair(1, 2))
    )
    return (int(rng.choice([1, 2, 5, 8, 19, 32])), inputs, *pair(9, 14)), outputs, window, groups


def check(shape, outputs, window, groups, rng, order=None):
    geometry = convolution.geometry_of(shape, outputs, window, groups)
    geometry = geometry._replace(order=order or geometry.order)
    x, weight, bias, gradient = (
        rng.standard_normal(size, np.float32) for size in (shape, geometry.weight_shape, outputs, geometry.output_shape)
    )
    scratch = Scratch()
    for poisoned in scratch.for_input(1 << 21) + scratch.for_gradient(1 << 21):
        poisoned.fill(np.nan)

    exact_x, exact_weight = x.astype(float), weight.astype(float)
    expected = reference.convolve(exact_x, exact_weight, window, groups) + bias[:, None, None]
    for relu in False, True:
        y = convolution.convolve(x, weight, bias, relu, geometry, scratch)
        assert relative_error(y, np.maximum(expected, 0) if relu else expected) < 4e-6

    x_gradient, weight_gradient = convolution.convolve_gradients(x, weight, gradient, geometry, scratch)
    assert (
        relative_error(x_gradient, reference.convolve_input_gradient(gradient, exact_weight, shape, window, groups))
        < 4e-6
    )
    assert relative_error(weight_gradient, reference.convolve_weight_gradient(exact_x, gradient, window, groups)) < 4e-6
    np.testing.assert_array_equal(
        convolution.convolve_gradients(x, None, gradient, geometry, scratch)[1], weight_gradient
    )
    np.testing.assert_array_equal(
        convolution.convolve_gradients(None, weight, gradient, geometry, scratch)[0], x_gradient
    )


@pytest.mark.parametrize("seed", range(80))
def test_random_shapes_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    check(*random_case(rng), rng)


@pytest.mark.parametrize(
    ("shape", "outputs", "window"),
    [
        ((3, 300, 5, 5), 40, Window((1, 1))),  # Depth and rows beyond one block.
        ((3, 256, 6, 6), 48, Window((3, 3), (2, 2), ((1, 1), (1, 1)))),
        ((9, 128, 16, 16), 128, Window((3, 3), (1, 1), ((1, 1), (1, 1)))),  # Several blocks of tiles.
        ((2, 272, 4, 4), 264, Window((3, 3), (1, 1), ((1, 1), (1, 1)))),  # Gradients that take turns.
        ((4, 32, 2, 2), 32, Window((3, 3), (1, 1), ((1, 1), (1, 1)))),
        ((5, 3, 70, 70), 16, Window((7, 7), (2, 2), ((3, 3), (3, 3)))),  # Several chunks of images.
        ((2, 16, 3, 3), 16, Window((1, 1), (1, 1), ((4, 4), (4, 4)))),  # Outputs that see only padding.
        ((3, 2, 1, 8), 2, Window((1, 3), (2, 1), ((1, 1), (0, 0)))),  # No output sees anything else.
        ((2, 16, 3, 3), 16, Window((3, 3), (1, 1), ((9, 9), (9, 9)))),
    ],
)
@pytest.mark.parametrize("order", [CHANNELS_LAST, BATCH_LAST])
def test_block_edges_match_the_reference(shape, outputs, window, order):
    check(shape, outputs, window, 1, np.random.default_rng(0), order)


@pytest.mark.parametrize("seed", range(10))
def test_the_reference_matches_pytorch(seed):
    rng = np.random.default_rng(seed)
    shape, outputs, window, groups = random_case(rng)
    x = torch.tensor(rng.standard_normal(shape), requires_grad=True)
    weight = torch.tensor(rng.standard_normal((outputs, shape[1] // groups, *window.kernel)), requires_grad=True)
    padded = torch.nn.functional.pad(x, (*window.padding[1], *window.padding[0]))
    y = torch.nn.functional.conv2d(padded, weight, None, window.stride, 0, window.dilation, groups)
    gradient = rng.standard_normal(y.shape)
    y.backward(torch.tensor(gradient))

    images, weights = x.detach().numpy(), weight.detach().numpy()
    assert relative_error(reference.convolve(images, weights, window, groups), y.detach().numpy()) < 1e-12
    assert (
        relative_error(reference.convolve_input_gradient(gradient, weights, shape, window, groups), x.grad.numpy())
        < 1e-12
    )
    assert (
        relative_error(reference.convolve_weight_gradient(images, gradient, window, groups), weight.grad.numpy())
        < 1e-12
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_rows_output_does_not_depend_on_its_batch_or_memory_order(seed):
    rng = np.random.default_rng(seed)
    (_, *image), outputs, window, groups = random_case(rng)
    x = rng.standard_normal((21, *image), np.float32)
    weight, bias = (
        rng.standard_normal(size, np.float32) for size in ((outputs, image[0] // groups, *window.kernel), outputs)
    )

    def convolve(rows):
        geometry = convolution.geometry_of(rows.shape, outputs, window, groups)
        return convolution.convolve(rows, weight, bias, False, geometry, Scratch())

    np.testing.assert_array_equal(convolve(x[7:8]), convolve(in_order(x, BATCH_LAST))[7:8])
