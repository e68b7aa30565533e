import struct

import numpy as np
import pytest
from PIL import Image

import distnn
from distnn import data
from distnn.data import ByteRecord, LabeledImage
from tests.data.images.files import random_bytes

BGR = random_bytes(4, 6, 3)
RECORD = ByteRecord(struct.pack(">ii", 6, 4) + BGR.tobytes(), 7)


def image():
    return data.bytes_to_labeled_bgr_image(RECORD)


@pytest.mark.parametrize("size", [(-1, -1), (6, 4)])
def test_decoding_keeps_the_pixels_and_the_label(size):
    img = data.bytes_to_labeled_bgr_image(RECORD, *size)
    assert (img.pixels.dtype, img.label) == (np.float32, 7)
    np.testing.assert_array_equal(img.pixels, BGR.astype(np.float32) / 255)


def test_decoding_resizes_the_bytes_smoothly():
    pixels = data.bytes_to_labeled_bgr_image(RECORD, 3, 5).pixels * 255
    np.testing.assert_allclose(pixels, np.rint(pixels), atol=1e-4)
    np.testing.assert_allclose(pixels, Image.fromarray(BGR).resize((3, 5), Image.Resampling.BILINEAR), atol=1.001)


def test_row_is_the_height_of_a_grey_image():
    img = data.bytes_to_grey_image(ByteRecord(bytes([0, 51, 102, 153, 204, 255]), 1), 2, 3)
    np.testing.assert_allclose(img.pixels, [[0, 0.2, 0.4], [0.6, 0.8, 1]])
    pixels = img.pixels
    assert data.grey_img_normalize(img, 0.2, 0.5) is img
    np.testing.assert_allclose(pixels, [[-0.4, 0, 0.4], [0.8, 1.2, 1.6]], atol=1e-6)
    batch = data.labeled_grey_image_to_mini_batch([img, img])
    np.testing.assert_array_equal(batch.features[0], [pixels, pixels])
    assert batch.labels[0].tolist() == [1, 1]


def test_statistics_are_rgb_while_pixels_are_bgr():
    img = image()
    pixels = img.pixels
    assert data.bgr_img_normalize(img, (0.1, 0.2, 0.3), (1, 2, 4)) is img
    np.testing.assert_allclose(pixels, (BGR / 255 - [0.3, 0.2, 0.1]) / [4, 2, 1], atol=1e-6)


@pytest.mark.parametrize(("threshold", "chance"), [(0, 1), (0.8, 0.2), (1, 0)])
def test_a_flip_is_in_place_with_probability_one_minus_threshold(threshold, chance):
    rng, flips = np.random.default_rng(0), 0
    for _ in range(400):
        pixels = image().pixels
        data.h_flip(LabeledImage(pixels, 0), threshold, rng)
        flips += np.array_equal(pixels, image().pixels[:, ::-1])
    assert flips / 400 == pytest.approx(chance, abs=0.06 if 0 < chance < 1 else 0)


def test_the_crop_origin_reaches_its_maximum():
    padded, rng = np.pad(image().pixels, ((1, 1), (1, 1), (0, 0))), np.random.default_rng(0)
    windows = {padded[top : top + 4, left : left + 6].tobytes() for top in range(3) for left in range(3)}
    crops = [data.bgr_image_random_crop(image(), 6, 4, 1, rng) for _ in range(200)]
    assert {crop.pixels.tobytes() for crop in crops} == windows
    assert {(crop.pixels.shape, crop.label) for crop in crops} == {((4, 6, 3), 7)}


def test_draws_follow_the_manual_seed():
    def draw():
        distnn.manual_seed(3)
        return [data.bgr_image_random_crop(data.h_flip(image(), 0.5), 2, 2, 1).pixels.tobytes() for _ in range(9)]

    assert draw() == draw() and len(set(draw())) > 1


def test_batches_are_rgb_with_integer_labels():
    batch = data.labeled_bgr_image_to_mini_batch([image(), image()])
    assert batch.features[0].shape == (2, 3, 4, 6) and batch.labels[0].dtype == np.int64
    np.testing.assert_array_equal(batch.features[0][1, 0], image().pixels[..., 2])


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: data.bytes_to_labeled_bgr_image(ByteRecord(RECORD.data[:-1], 0)), "width 6 and height 4.*has 79"),
        (lambda: data.bytes_to_labeled_bgr_image(ByteRecord(b"abc", 0)), "starts with 8 bytes"),
        (lambda: data.bytes_to_grey_image(ByteRecord(b"abc", 0), 2, 2), "not 3"),
        (lambda: data.labeled_bgr_image_to_mini_batch([]), "empty"),
        (lambda: data.labeled_grey_image_to_mini_batch([image()]), "grey image has shape"),
        (lambda: data.bgr_img_normalize(LabeledImage(np.zeros((2, 2, 4)), 0), (0,) * 3, (1,) * 3), r"\(2, 2, 4\)"),
        (
            lambda: data.labeled_bgr_image_to_mini_batch([image(), LabeledImage(np.zeros((6, 4, 3)), 0)]),
            r"Image 1 has shape \(6, 4, 3\)",
        ),
    ],
)
def test_mistakes_are_explained(call, problem):
    with pytest.raises(ValueError, match=problem):
        call()
