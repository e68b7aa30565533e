"""Whole-batch image operations, on arrays whose first axis is the batch and whose last two are height and width."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def normalize(images: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Returns `(images - mean) / std` in float32, with one mean and deviation per channel (axis 1) or one for all."""
    per_channel = (-1,) + (1,) * (images.ndim - 2)
    result = np.subtract(images, mean.reshape(per_channel), dtype=np.float32)
    result /= std.reshape(per_channel)
    return result


def mirror(images: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Returns a copy in which the images where `chosen` is true are mirrored left to right."""
    result = images.copy()
    result[chosen] = images[chosen, ..., ::-1]
    return result


def pad(images: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Returns the images with zeros added above and below, and on both sides."""
    if rows == columns == 0:
        return images
    *leading, height, width = images.shape
    result = np.zeros((*leading, height + 2 * rows, width + 2 * columns), images.dtype)
    result[..., rows : rows + height, columns : columns + width] = images
    return result


def crop(images: np.ndarray, tops: np.ndarray, lefts: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Copies one window of `size` out of each image, starting at that image's entry in `tops` and `lefts`."""
    windows = sliding_window_view(images, size, axis=(-2, -1))
    return windows[np.arange(len(images)), ..., tops, lefts, :, :]


def resize(images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resamples bilinearly to float32. It averages when it shrinks, as Pillow and PyTorch's `antialias` do."""
    return _resample(_resample(images.astype(np.float32, copy=False), size[0], axis=-2), size[1], axis=-1)


def _resample(images: np.ndarray, length: int, axis: int) -> np.ndarray:
    if images.shape[axis] == length:
        return images
    sources, weights = _taps(images.shape[axis], length)
    if axis == -2:
        weights = weights[..., None]
    result = images.take(sources[0], axis) * weights[0]
    for source, weight in zip(sources[1:], weights[1:]):
        term = images.take(source, axis)
        term *= weight
        result += term
    return result


@functools.lru_cache(maxsize=64)
def _taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the source pixel and the weight of each tap of a triangle filter, as two (taps, new) arrays."""
    radius = max(old / new, 1.0)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    sources = np.floor(centres - radius).astype(np.intp) + 1 + np.arange(int(np.ceil(2 * radius)))[:, None]
    weights = np.clip(1 - np.abs(sources - centres) / radius, 0, None) * ((sources >= 0) & (sources < old))
    return sources.clip(0, old - 1), (weights / weights.sum(axis=0)).astype(np.float32)
