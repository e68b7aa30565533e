import pickle

import numpy as np
import pytest
import torch

from distnn.data import CenterCrop, DecodeImage, Normalize, RandomCrop, RandomHorizontalFlip, Resize

STOCK = [Normalize((0.1, 0.2, 0.3), 2), RandomCrop(6, 2), RandomHorizontalFlip(), Resize((4, 11)), CenterCrop(3)]


def images(*shape):
    return np.random.default_rng(0).random(shape, dtype=np.float32)


def rng():
    return np.random.default_rng(1)


def test_normalize_is_per_channel():
    x, mean, std = images(2, 3, 4, 5), (0.1, 0.2, 0.3), (1, 2, 4)
    expected = np.stack([(x[:, c] - mean[c]) / std[c] for c in range(3)], axis=1)
    np.testing.assert_allclose(Normalize(mean, std)(x), expected, rtol=1e-6)


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_each_image_is_mirrored_with_probability_p(p):
    x = images(2000, 1, 2, 3)
    result = RandomHorizontalFlip(p)(x, rng())
    mirrored, kept = ((result == other).all(axis=(1, 2, 3)) for other in (x[..., ::-1], x))
    assert (mirrored ^ kept).all()
    assert mirrored.mean() == pytest.approx(p, abs=0.03 if 0 < p < 1 else 0)


def test_random_crop_reaches_every_window_of_the_padded_image():
    x = images(1, 2, 4, 5)
    padded = np.pad(x[0], ((0, 0), (1, 1), (2, 2)))
    windows = {padded[:, top : top + 4, left : left + 6].tobytes() for top in range(3) for left in range(4)}
    assert {crop.tobytes() for crop in RandomCrop((4, 6), (1, 2))(x.repeat(300, axis=0), rng())} == windows


def test_center_crop():
    x = images(2, 3, 7, 8)
    np.testing.assert_array_equal(CenterCrop((3, 4))(x), x[:, :, 2:5, 2:6])


@pytest.mark.parametrize("size", [(12, 20), (5, 7), (30, 41), (1, 1), (6, 50), (11, 19)])
def test_resize_matches_pytorch(size):
    x = images(2, 3, 12, 20)
    expected = torch.nn.functional.interpolate(torch.from_numpy(x), size, mode="bilinear", antialias=True)
    np.testing.assert_allclose(Resize(size)(x), expected, atol=1e-5)


def test_one_number_resizes_the_shorter_side():
    assert Resize(6)(images(1, 3, 12, 21)).shape == (1, 3, 6, 10)
    assert Resize(6)(images(1, 21, 12)).shape == (1, 10, 6)


@pytest.mark.parametrize("transform", STOCK, ids=repr)
def test_transforms_are_repeatable_and_leave_their_input_alone(transform):
    x = images(5, 3, 8, 8)
    x.flags.writeable = False
    strided = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    result, copy = transform(x, rng()), pickle.loads(pickle.dumps(transform))
    assert result.dtype == np.float32
    np.testing.assert_array_equal(copy(strided, rng()), result)
    assert transform(x[:0], rng()).shape == (0, *result.shape[1:])


def test_a_repr_holds_the_settings_and_nothing_else():
    assert repr(RandomCrop(np.int64(32), padding=4)) == "RandomCrop(size=(32, 32), padding=(4, 4))"
    assert repr(Normalize(np.array([0.5]), 2)) == "Normalize(mean=(0.5,), std=(2.0,))"
    for transform in [*STOCK, DecodeImage(8)]:
        assert vars(eval(repr(transform))) == vars(transform)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: Normalize((0, 0, 0), (1, 1)), "one value per channel"),
        (lambda: Normalize(0, 0), "std positive"),
        (lambda: Normalize((0, 0, 0), 1)(images(2, 1, 4, 4)), r"3 channels.*\(2, 1, 4, 4\)"),
        (lambda: Normalize(0, 1)(np.array([b"x"], object)), "DecodeImage"),
        (lambda: Normalize(0, 1)((images(2, 1), images(2, 1))), "several inputs"),
        (lambda: RandomHorizontalFlip(2), "probability"),
        (lambda: RandomHorizontalFlip()(images(2, 32, 32, 3), rng()), "channels last"),
        (lambda: RandomCrop(28)(images(2, 784), rng()), "input_shape"),
        (lambda: RandomCrop(9, 1)(images(2, 1, 6, 6), rng()), "does not fit in images of 8x8"),
        (lambda: RandomCrop(4, -1), "padding must be"),
        (lambda: CenterCrop(9)(images(2, 1, 6, 6)), "does not fit"),
        (lambda: Resize(0.5), "whole number"),
    ],
)
def test_mistakes_are_explained(call, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        call()
