"""Encoded images to pixels, with Pillow."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.data.batch import RowError
from distnn.data.pixels import scale_bytes
from distnn.data.transforms import Size, Transform, pair
from distnn.extras import require

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")

_MODES = {1: "L", 3: "RGB"}


class DecodeImage(Transform):
    """Turns a batch of encoded images (`bytes`) into float32 `(N, channels, H, W)` in [0, 1].

    Images are turned upright by their EXIF tag, laid over white where they are transparent, and converted to RGB, or
    to grey for `channels=1`. With `size`, each is scaled to just cover it, and cropped in the centre. Without, all must
    be of one size.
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
        return scale_bytes(np.stack(images).transpose(0, 3, 1, 2))

    def _decode(self, index: int, content: Any) -> np.ndarray:
        if not isinstance(content, bytes | bytearray | memoryview):
            raise TypeError(f"DecodeImage takes encoded images as bytes, but got a {type(content).__name__}.")
        try:
            return decode(content, self.channels, self.size)
        except ValueError as error:
            raise RowError(index, f"the image {error}") from None


def decode(content: Any, channels: int = 3, size: tuple[int, int] | None = None) -> np.ndarray:
    """One image as uint8 `(H, W, channels)`. The text of a ValueError completes the sentence "The image ..."."""
    require("PIL", "images", "Decoding images, on the executors too,")
    from PIL import Image, ImageOps

    try:
        image: Any = Image.open(io.BytesIO(content), formats=FORMATS)
        if size:
            image.draft(None, (2 * max(size),) * 2)  # A JPEG decodes much faster at a fraction of its size.
        ImageOps.exif_transpose(image, in_place=True)
        image = _opaque_bytes(image)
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


def _opaque_bytes(image: Any) -> Any:
    from PIL import Image

    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # `convert` would clip them to white.
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range; scale them yourself and pass arrays")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
