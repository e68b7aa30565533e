"""Decodes images to pixels, with Pillow."""

import io
import re
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.data.batch import RowError
from distnn.data.transforms import Size, StockTransform, pair
from distnn.data.values import scale_bytes
from distnn.extras import require

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")

_MODES = {1: "L", 3: "RGB"}
_GREY = np.array([[0.299], [0.587], [0.114]])
_TIFF_BITS, _TIFF_PLANAR = 258, 284  # The TIFF tags BitsPerSample and PlanarConfiguration.


class DecodeImage(StockTransform):
    """Turns a batch of encoded images (`bytes`) into float32 `(N, channels, H, W)` in [0, 1].

    Images are turned upright by their EXIF tag, laid over white where they are transparent, and converted to RGB, or
    to grey for `channels=1`. With `size`, each is scaled to just cover it, and cropped in the centre. Without, all must
    be of one size. An image of 16 bits keeps all of its levels.
    """

    def __init__(self, size: Size | None = None, channels: int = 3) -> None:
        if channels not in _MODES:
            raise ValueError(f"channels must be 1 (grey) or 3 (RGB), but it is {channels!r}.")
        self.size = None if size is None else pair(size, "size")
        self.channels = int(channels)

    def __call__(self, batch: Sequence[bytes] | np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        images = [self._decode(index, content) for index, content in enumerate(batch)]
        if not images:
            return np.empty((0, self.channels, *(self.size or (0, 0))), np.float32)
        [(usual, count)] = Counter(image.shape for image in images).most_common(1)
        for index, image in enumerate(images):
            if image.shape != usual:
                raise RowError(
                    index,
                    f"the image is {image.shape[0]}x{image.shape[1]} (height x width), "
                    f"but its batch has {count} of {usual[0]}x{usual[1]}. "
                    "DecodeImage(size=...) brings them all to one size.",
                )
        if all(image.dtype == np.uint8 for image in images):
            return scale_bytes(np.stack(images).transpose(0, 3, 1, 2))
        planes = (image.transpose(2, 0, 1) for image in images)
        return np.stack([scale_bytes(each) if each.dtype == np.uint8 else each for each in planes])

    def _decode(self, index: int, content: Any) -> np.ndarray:
        if not isinstance(content, bytes | bytearray | memoryview):
            raise TypeError(
                f"DecodeImage takes encoded images as bytes, but got a {type(content).__name__}. For images that "
                "are already pixels, leave it out of `transform`, or of a trained model's `predict_transform`."
            )
        try:
            return decode(content, self.channels, self.size)
        except ValueError as error:
            raise RowError(index, f"the image {error}") from None


def decode(content: Any, channels: int = 3, size: tuple[int, int] | None = None) -> np.ndarray:
    """Decodes one image to `(H, W, channels)`: uint8, or float32 in [0, 1] if it has more than 8 bits.

    The text of a ValueError completes the sentence "The image ...".
    """
    require("PIL", "images", "Decoding images, on the executors too,")
    from PIL import Image, ImageOps

    try:
        image: Any = Image.open(io.BytesIO(content), formats=FORMATS)
        if size:
            image.draft(None, (2 * max(size),) * 2)  # A JPEG decodes much faster at a fraction of its size.
        if (levels := _deep_levels(image, content)) is not None:
            return _fit_levels(levels, channels, size)
        ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != _MODES[channels]:
            image = image.convert(_MODES[channels])
        if size and image.size != size[::-1]:
            image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(image.height, image.width, channels)
    except Image.UnidentifiedImageError:
        raise ValueError(
            f"is not in a known format ({', '.join(FORMATS)}): "
            f"it has {len(content)} bytes, and starts with {bytes(content[:12])!r}."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds of error for a damaged file.
        raise ValueError(f"cannot be decoded: {error}.") from None


def _deep_levels(image: Any, content: Any) -> np.ndarray | None:
    """Reads an image of over 8 bits, which Pillow would cut to 8, as upright `(H, W, bands)` in [0, 1]. Else None."""
    arguments: Any = image.tile[0][3] if image.tile else ""
    layout = str(arguments[0] if isinstance(arguments, tuple) else arguments)
    bits = max(image.tag_v2.get(_TIFF_BITS, (1,))) if image.format == "TIFF" else 16
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return _upright(image) / (2**bits - 1)
    if image.mode in ("I", "F"):
        raise ValueError("its signed or 32-bit pixels have no fixed range; scale them yourself and pass arrays")
    if image.format == "PPM" and image.tile[0][0] == "ppm" and arguments[1] > 255:
        samples = np.frombuffer(content, ">u2", image.height * image.width * 3, image.tile[0][2])
        return samples.reshape(image.height, image.width, 3) / arguments[1]
    if image.format == "TIFF" and bits == 16 and image.tag_v2.get(_TIFF_PLANAR) == 2:
        raise ValueError("its 16-bit colours lie in separate planes; save it with them interleaved, or as PNG")
    if layout == "LA;16B":
        return _reread(content, "RGBA").view(">u2") / 65535
    if match := re.fullmatch(r"(RGB[AX]?;16)([BLN])", layout):
        # Pillow keeps the high byte of each sample. Told the other byte order, it keeps the low one.
        is_little = match[2] == "L" or (match[2] == "N" and sys.byteorder == "little")
        return (_upright(image) * 256.0 + _reread(content, match[1] + ("B" if is_little else "L"))) / 65535
    return None


def _reread(content: Any, layout: str) -> np.ndarray:
    """Decodes the image again, as if its bytes were in Pillow's raw mode `layout`."""
    from PIL import Image

    image: Any = Image.open(io.BytesIO(content), formats=FORMATS)
    for index, tile in enumerate(image.tile):
        arguments = (layout, *tile[3][1:]) if isinstance(tile[3], tuple) else layout
        image.tile[index] = getattr(tile, "_make", tuple)([*tile[:3], arguments])
    return _upright(image)


def _upright(image: Any) -> np.ndarray:
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    return np.atleast_3d(np.asarray(image))


def _fit_levels(levels: np.ndarray, channels: int, size: tuple[int, int] | None) -> np.ndarray:
    """Applies transparency, the change to grey and resizing to floats, as `decode` has Pillow do for bytes."""
    from PIL import Image, ImageOps

    if levels.shape[2] % 2 == 0:
        levels = 1 - levels[..., -1:] * (1 - levels[..., :-1])
    if levels.shape[2] > channels:
        levels = levels @ _GREY
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in levels.transpose(2, 0, 1)]
    if size:
        planes = [ImageOps.fit(plane, size[::-1], Image.Resampling.BILINEAR) for plane in planes]
    return np.stack([np.asarray(plane) for plane in planes] * (channels // len(planes)), axis=2)
