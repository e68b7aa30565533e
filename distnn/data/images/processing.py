"""Applies the batch transforms to one labelled BGR or grey image at a time, as Analytics Zoo's ImageProcessing does."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distnn.data.batch import MiniBatch
from distnn.data.transforms import Normalize, RandomCrop, RandomHorizontalFlip, Resize
from distnn.data.values import scale_bytes
from distnn.nn.random import generator

SIZE_HEADER = struct.Struct(">ii")  # Width, then height.


@dataclass
class ByteRecord:
    """Holds an image's raw bytes and its 0-based label."""

    data: bytes
    label: int


@dataclass(eq=False)
class LabeledImage:
    """Holds float32 pixels, `(H, W, 3)` in B, G, R order or `(H, W)` for grey, and a 0-based label."""

    pixels: np.ndarray
    label: int


def as_batch(pixels: np.ndarray) -> np.ndarray:
    """Returns a view of one image as a batch of one: `(1, 3, H, W)` in R, G, B order, or `(1, H, W)`."""
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)[None, ::-1]


def as_bgr(images: np.ndarray) -> np.ndarray:
    """Returns a copy of `(N, 3, H, W)` RGB images as `(N, H, W, 3)` BGR."""
    return images[:, ::-1].transpose(0, 2, 3, 1).copy()


def bytes_to_labeled_bgr_image(record: ByteRecord, resize_w: int = -1, resize_h: int = -1) -> LabeledImage:
    """Decodes a big-endian int32 width and height followed by BGR bytes. `resize_w=-1` keeps the size."""
    if len(record.data) < SIZE_HEADER.size:
        raise ValueError(
            f"A BGR record starts with 8 bytes of width and height, but this has {len(record.data)} bytes."
        )
    width, height = SIZE_HEADER.unpack_from(record.data)
    if min(width, height) < 1 or len(record.data) != SIZE_HEADER.size + 3 * width * height:
        raise ValueError(
            f"A BGR record of width {width} and height {height} has 8 + 3 * {width} * {height} bytes, "
            f"but this has {len(record.data)}."
        )
    pixels = np.frombuffer(record.data, np.uint8, offset=SIZE_HEADER.size).reshape(height, width, 3)
    if resize_w != -1:
        pixels = as_bgr(np.rint(Resize((resize_h, resize_w))(as_batch(pixels))))[0]
    return LabeledImage(scale_bytes(pixels), record.label)


def bytes_to_grey_image(record: ByteRecord, row: int, col: int) -> LabeledImage:
    """Decodes `row` rows of `col` bytes, with no header."""
    if min(row, col) < 1 or len(record.data) != row * col:
        raise ValueError(f"A grey image of {row} rows and {col} columns has a byte for each, not {len(record.data)}.")
    return LabeledImage(scale_bytes(np.frombuffer(record.data, np.uint8).reshape(row, col)), record.label)


def bgr_img_normalize(img: LabeledImage, mean: Sequence[float], std: Sequence[float]) -> LabeledImage:
    """Computes `(x - mean) / std` in place. `mean` and `std` are in R, G, B order."""
    view = as_batch(_bgr(img))
    view[...] = Normalize(mean, std)(view)
    return img


def grey_img_normalize(img: LabeledImage, mean: float, std: float) -> LabeledImage:
    """Computes `(x - mean) / std` in place."""
    view = as_batch(_grey(img))
    view[...] = Normalize(float(mean), float(std))(view)
    return img


def h_flip(img: LabeledImage, threshold: float = 0.0, rng: np.random.Generator | None = None) -> LabeledImage:
    """Mirrors in place with probability `1 - threshold`. Without `rng`, it follows `distnn.manual_seed`."""
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0 (always flip) to 1 (never), but it is {threshold!r}.")
    view = as_batch(img.pixels)
    view[...] = RandomHorizontalFlip(1 - threshold)(view, rng or generator())
    return img


def bgr_image_random_crop(
    img: LabeledImage, crop_width: int, crop_height: int, padding: int = 0, rng: np.random.Generator | None = None
) -> LabeledImage:
    """Returns a copy of a random window of `img` after zero padding. Without `rng`, it follows `distnn.manual_seed`."""
    window = RandomCrop((crop_height, crop_width), padding)(as_batch(_bgr(img)), rng or generator())
    return LabeledImage(as_bgr(window)[0], img.label)


def labeled_bgr_image_to_mini_batch(imgs: Sequence[LabeledImage]) -> MiniBatch:
    """Returns a batch with features `(N, 3, H, W)` in R, G, B order, and int64 labels `(N,)`."""
    return _mini_batch([_bgr(img) for img in imgs], [img.label for img in imgs])


def labeled_grey_image_to_mini_batch(imgs: Sequence[LabeledImage]) -> MiniBatch:
    """Returns a batch with features `(N, H, W)`, and int64 labels `(N,)`."""
    return _mini_batch([_grey(img) for img in imgs], [img.label for img in imgs])


def _mini_batch(images: list[np.ndarray], labels: list[int]) -> MiniBatch:
    if not images:
        raise ValueError("A batch needs at least one image, but the list is empty.")
    for index, (pixels, label) in enumerate(zip(images, labels)):
        if pixels.shape != images[0].shape:
            raise ValueError(f"Image {index} has shape {pixels.shape}, but image 0 has {images[0].shape}. Resize them.")
        if not float(label).is_integer():
            raise ValueError(f"Image {index} has the label {label!r}, but labels are whole numbers.")
    features = np.ascontiguousarray(np.concatenate([as_batch(pixels) for pixels in images]), np.float32)
    return MiniBatch((features,), (np.array(labels, np.int64),), None)


def _bgr(img: LabeledImage) -> np.ndarray:
    if img.pixels.ndim != 3 or img.pixels.shape[2] != 3:
        raise ValueError(f"A BGR image has shape (H, W, 3), but this one has {img.pixels.shape}.")
    return img.pixels


def _grey(img: LabeledImage) -> np.ndarray:
    if img.pixels.ndim != 2:
        raise ValueError(f"A grey image has shape (H, W), but this one has {img.pixels.shape}.")
    return img.pixels
