"""Provides the stock transforms. Each is called as `f(batch, rng)` on `(N, C, H, W)`, and leaves its input alone."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from distnn.kernels import images as kernels

Size = int | Sequence[int]


class StockTransform:
    """Checks a transform's input, and gives it a repr of its settings, by which a checkpoint recognises it."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def _numbers(self, batch: Any) -> np.ndarray:
        if not isinstance(batch, np.ndarray):
            raise TypeError(
                f"{self!r} takes one dense array, but got a {type(batch).__name__}. "
                "For several inputs, call it from a function of your own."
            )
        if batch.dtype.kind not in "biuf":
            raise TypeError(
                f"{self!r} takes numbers, but got {batch.dtype}. For encoded images put DecodeImage() first."
            )
        return batch

    def _images(self, batch: Any) -> np.ndarray:
        images = self._numbers(batch)
        if images.ndim not in (3, 4):
            raise ValueError(
                f"{self!r} takes images of shape (N, C, H, W), but got {images.shape}. "
                "For a flat column pass input_shape=(C, H, W)."
            )
        if images.ndim == 4 and images.shape[3] in (1, 3, 4) and images.shape[1] > 4:
            raise ValueError(
                f"{self!r} takes images of shape (N, C, H, W), but {images.shape} has its channels last. "
                "Reorder them with x.transpose(0, 3, 1, 2)."
            )
        return images


def pair(value: Size, name: str, least: int = 1) -> tuple[int, int]:
    """Reads one whole number or two as (height, width)."""
    sides: Any = tuple(value) if isinstance(value, Sequence | np.ndarray) else (value, value)
    if len(sides) != 2 or not all(isinstance(side, Integral) and int(side) >= least for side in sides):
        raise ValueError(f"{name} must be a whole number of at least {least}, or (height, width), but it is {value!r}.")
    return int(sides[0]), int(sides[1])


class Normalize(StockTransform):
    """Computes `(x - mean) / std`, with one value per channel (axis 1), or one number for all."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self.mean = tuple(map(float, np.ravel(mean)))
        self.std = tuple(map(float, np.ravel(std)))
        if not self.mean or not self.std or len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError(f"mean and std need one value per channel, but they are {mean!r} and {std!r}.")
        if not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise ValueError(f"mean must be finite and std positive, but they are {mean!r} and {std!r}.")

    def __call__(self, batch: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        batch, channels = self._numbers(batch), max(len(self.mean), len(self.std))
        if batch.ndim < 2 or channels not in (1, batch.shape[1]):
            raise ValueError(f"{self!r} is for {channels} channels on axis 1, but the batch has shape {batch.shape}.")
        return kernels.normalize(batch, np.array(self.mean, np.float32), np.array(self.std, np.float32))


class RandomHorizontalFlip(StockTransform):
    """Mirrors each image left to right with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability, from 0 to 1, but it is {p!r}.")
        self.p = float(p)

    def __call__(self, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        images = self._images(batch)
        return kernels.mirror(images, rng.random(len(images)) >= 1 - self.p)


class RandomCrop(StockTransform):
    """Adds `padding` zeros on every side, then takes a window of `size` from each image, anywhere with equal chance."""

    def __init__(self, size: Size, padding: Size = 0) -> None:
        self.size = pair(size, "size")
        self.padding = pair(padding, "padding", least=0)

    def __call__(self, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        images = kernels.pad(self._images(batch), *self.padding)
        tops, lefts = (rng.integers(spare + 1, size=len(images)) for spare in _margins(self, images.shape))
        return kernels.crop(images, tops, lefts, self.size)


class CenterCrop(StockTransform):
    """Takes the central window of `size`."""

    def __init__(self, size: Size) -> None:
        self.size = pair(size, "size")

    def __call__(self, batch: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        images = self._images(batch)
        return images[self._window(images.shape)].copy()

    def _window(self, shape: tuple[int, ...]) -> Any:
        starts = (round(spare / 2) for spare in _margins(self, shape))
        return ..., *(slice(start, start + side) for start, side in zip(starts, self.size))


def _margins(crop: RandomCrop | CenterCrop, shape: tuple[int, ...]) -> tuple[int, int]:
    height, width = shape[-2:]
    if crop.size[0] > height or crop.size[1] > width:
        raise ValueError(f"{crop!r} does not fit in images of {height}x{width}, padding included. Resize them first.")
    return height - crop.size[0], width - crop.size[1]


class Resize(StockTransform):
    """Resizes to `(height, width)`, bilinearly with antialiasing. One number sets the shorter side, in proportion."""

    def __init__(self, size: Size) -> None:
        sides = pair(size, "size")
        self.size = sides[0] if np.ndim(size) == 0 else sides

    def __call__(self, batch: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        images = self._images(batch)
        if isinstance(self.size, tuple):
            return kernels.resize(images, self.size)
        height, width = images.shape[-2:]
        shorter = min(height, width)
        return kernels.resize(images, (height * self.size // shorter, width * self.size // shorter))
