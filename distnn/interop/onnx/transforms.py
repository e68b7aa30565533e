"""The transforms that a model was trained with, in ops, so that its graph starts with them."""

from typing import Any

import numpy as np

from distnn.data import CenterCrop, DecodeImage, Normalize, Resize
from distnn.interop.onnx.trace import Refusal
from distnn.kernels.images import resize
from distnn.nn.module import Module


class WithTransforms(Module):
    """`DecodeImage` is left out, as ONNX has no such operator. The graph's input is then its result."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.model = model
        self.steps = [step for step in model.predict_transform if type(step) is not DecodeImage]
        if others := [step for step in self.steps if type(step) not in _IN_OPS]:
            raise Refusal(
                f"it was trained with the transform {others[0]!r}, which has no translation. To export the network "
                "alone and apply its transforms yourself, set model.predict_transform = []"
            )

    def forward(self, x: Any, *others: Any) -> Any:
        for step in self.steps:
            # One row of zeros has the step check the shape, and gives that of its result.
            shape = step(np.zeros((1, *x.shape[1:]), np.float32), np.random.default_rng(0)).shape
            x = _IN_OPS[type(step)](step, x, shape)
        return self.model(x, *others)


def _normalize(step: Normalize, x: Any, shape: tuple[int, ...]) -> Any:
    mean, std = (np.reshape(values, (-1, *[1] * (x.ndim - 2))) for values in (step.mean, step.std))
    return (x - mean) / std


def _crop(step: CenterCrop, x: Any, shape: tuple[int, ...]) -> Any:
    return x[step._window(x.shape)]


def _resize(step: Resize, x: Any, shape: tuple[int, ...]) -> Any:
    """Resizing is linear along each axis, so what it makes of the identity is its matrix."""
    (height, width), (new_height, new_width) = x.shape[-2:], shape[-2:]
    return resize(np.eye(height), (new_height, height)) @ x @ resize(np.eye(width), (width, new_width))


_IN_OPS: dict[type, Any] = {Normalize: _normalize, CenterCrop: _crop, Resize: _resize}
