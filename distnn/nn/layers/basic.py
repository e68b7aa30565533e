"""Layers that do no arithmetic: they pass on, reshape or hold values."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from distnn.autodiff.field import DifferentiableField, constant
from distnn.autodiff.ops.shaping import flatten, unflatten
from distnn.nn.module import Module


class Identity(Module):
    """Returns its input. It ignores its arguments, so it can take any layer's place."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__()

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`. By default these are all but the batch axis."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        if x.ndim == 2 and (self.start_dim, self.end_dim) == (1, -1):
            return x  # Sparse rows stay sparse.
        return flatten(x, self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits axis `dim` into axes of `unflattened_size`."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return unflatten(x, self.dim, self.unflattened_size)


class Constant(Module):
    """Ignores its inputs and returns `value`, which a fit broadcasts separately from the model.

    The value is broadcast under `name`, or under the layer's path in the model if it has no name.
    """

    def __init__(self, value: ArrayLike, name: str | None = None) -> None:
        super().__init__()
        self.value = constant(value).forward
        self.name = name

    def forward(self, *inputs: DifferentiableField) -> DifferentiableField:
        return DifferentiableField(self.value)
