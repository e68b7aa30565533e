"""A layer that holds a fixed array."""

from numpy.typing import ArrayLike

from distnn.autodiff.field import DifferentiableField, constant
from distnn.nn.module import Module


class Constant(Module):
    """Ignores its inputs and returns `value`, which a fit broadcasts apart from the model.

    The value travels under `name`, or under the layer's path in the model if it has none.
    """

    def __init__(self, value: ArrayLike, name: str | None = None) -> None:
        super().__init__()
        self.value = constant(value).forward
        self.name = name

    def forward(self, *inputs: DifferentiableField) -> DifferentiableField:
        return DifferentiableField(self.value)
