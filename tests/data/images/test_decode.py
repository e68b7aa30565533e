import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from distnn.data import DecodeImage, RowError
from tests.data.images.files import encode, mutations, random_bytes

RGB = random_bytes(6, 8, 3)
GREY = RGB[..., 0]


def decoded(content, **options):
    """The image as bytes again, (H, W, C)."""
    batch = DecodeImage(**options)(np.array([content], object))
    assert batch.dtype == np.float32
    return np.rint(batch[0].transpose(1, 2, 0) * 255)


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "PPM"])
def test_lossless_formats_keep_their_pixels(format):
    np.testing.assert_array_equal(decoded(encode(RGB, format)), RGB)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg(mode):
    image = Image.new("RGB", (16, 8), (200, 100, 30)).convert(mode)
    np.testing.assert_allclose(decoded(encode(image, "JPEG")), np.full((8, 16, 3), (200, 100, 30)), atol=3)


def test_grey_and_colour_give_the_channels_asked_for():
    np.testing.assert_array_equal(decoded(encode(GREY)), np.stack([GREY] * 3, axis=-1))
    np.testing.assert_allclose(decoded(encode(RGB), channels=1)[..., 0], RGB @ [0.299, 0.587, 0.114], atol=1)


def test_sixteen_bits_are_scaled_not_clipped():
    np.testing.assert_array_equal(decoded(encode(GREY.astype(np.uint16) * 257), channels=1)[..., 0], GREY)


def deep_png(samples):
    """Pillow writes no colour of 16 bits."""
    height, width, bands = samples.shape
    header = struct.pack(">2I5B", width, height, 16, [0, 4, 2, 6][bands - 1], 0, 0, 0)
    rows = samples.astype(">u2").view(np.uint8).reshape(height, -1)
    filtered = np.hstack([np.full((height, 1), 2, np.uint8), np.diff(rows, axis=0, prepend=np.uint8(0))])
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(filtered.tobytes()), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_tiff(samples, order="<", compress=False):
    height, width, bands = samples.shape
    pixels = (zlib.compress if compress else bytes)(samples.astype(f"{order}u2").tobytes())
    tags = {256: width, 257: height, 258: 16, 259: 8 if compress else 1, 262: 1 if bands == 1 else 2, 273: 110}
    tags |= {277: bands, 279: len(pixels)}
    entries = b"".join(struct.pack(f"{order}2HI2H", tag, 3, 1, value, 0) for tag, value in tags.items())
    return (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 8) + entries + bytes(4) + pixels


DEEP_FILES = {
    "png": deep_png,
    "tiff": deep_tiff,
    "big-endian tiff": lambda samples: deep_tiff(samples, ">"),
    "compressed tiff": lambda samples: deep_tiff(samples, ">", compress=True),
    "ppm": lambda samples: b"P%d 32 32 65535\n" % (5 + samples.shape[2] // 3) + samples.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("write", DEEP_FILES.values(), ids=DEEP_FILES)
def test_a_ten_bit_sensors_image_keeps_all_its_levels(write, bands):
    samples = np.stack([np.random.default_rng(band).permutation(1024) for band in range(bands)], 1).reshape(32, 32, -1)
    usual = random_bytes(32, 32, 3)
    deep, plain = DecodeImage()([write(samples), encode(usual)]).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(deep * 65535, np.broadcast_to(samples, deep.shape), atol=1e-3)
    np.testing.assert_allclose(plain * 255, usual, atol=1e-3)


@pytest.mark.parametrize("bands", [2, 4])
@pytest.mark.parametrize("options", [{}, {"channels": 1}, {"size": (3, 5)}])
def test_sixteen_bits_are_laid_over_white_greyed_and_resized_as_eight_are(bands, options):
    pixels = random_bytes(6, 8, bands)
    np.testing.assert_allclose(
        decoded(deep_png(pixels * np.uint16(257)), **options), decoded(encode(pixels), **options), atol=1
    )


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_palette_with_a_transparent_entry(format):
    image = Image.new("P", (2, 1))
    image.putpalette([10, 20, 30, 0, 0, 0])
    image.putpixel((1, 0), 1)
    assert decoded(encode(image, format, transparency=1)).tolist() == [[[10, 20, 30], [255, 255, 255]]]


def test_alpha_is_laid_over_white():
    pixels = np.array([[[0, 0, 0, 255], [0, 0, 0, 0], [55, 55, 55, 51]]], np.uint8)
    assert decoded(encode(pixels))[0, :, 0].tolist() == [0, 255, 215]


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_turns_the_image_upright(format, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = np.rot90(decoded(encode(RGB, format)), turns)
    np.testing.assert_array_equal(decoded(encode(RGB, format, exif=exif)), expected)


def test_size_covers_and_crops_the_centre():
    wide = np.zeros((200, 900, 3), np.uint8)
    wide[:, 200:700] = 255
    batch = DecodeImage((4, 6))([encode(wide, "JPEG"), encode(wide), encode(RGB)])
    assert batch.shape == (3, 3, 4, 6)
    np.testing.assert_allclose(batch[:2], 1, atol=0.02)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "0 bytes"),
        (b"<html>404", "not in a known format"),
        (encode(RGB)[:-60], "cannot be decoded"),
        (encode(random_bytes(64, 64, 3), "JPEG")[:-500], "truncated"),
        (encode(GREY.astype(np.float32), "TIFF"), "32-bit"),
        (encode(RGB[:5]), r"is 5x8 .* has 2 of 6x8.*size="),
    ],
    ids=range(6),
)
def test_a_bad_image_is_blamed_on_its_row(content, problem):
    with pytest.raises(RowError, match=problem) as caught:
        DecodeImage()([content, encode(RGB), encode(RGB)][::-1])
    assert caught.value.row == 2


def test_numbers_are_not_decoded():
    with pytest.raises(TypeError, match="as bytes"):
        DecodeImage()(np.zeros((2, 3, 4, 4), np.float32))


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_image_decodes_or_is_a_row_error():
    refused = 0
    for content in mutations(encode(RGB), 200):
        try:
            assert DecodeImage(4)([content]).shape == (1, 3, 4, 4)
        except RowError:
            refused += 1
    assert refused > 100
