"""The dense layer's op, and the ReLU that it and the convolution can fuse."""

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort
from distnn.kernels.memory import Array
from distnn.kernels.sparse import SparseRows


class SparseField(DifferentiableField):
    """A constant batch of sparse rows. `linear` reads them as they are; any other op makes them dense."""

    def __init__(self, rows: SparseRows) -> None:
        self.rows = rows
        self.inputs = {}

    def __getattr__(self, name: str) -> Array:
        if name != "forward":
            raise AttributeError(name)
        self.forward = self.rows.toarray()
        return self.forward

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape


def relu(x: DifferentiableField) -> DifferentiableField:
    y = np.maximum(x.forward, 0)
    return DifferentiableField(y, input=GradientPort(x, lambda t: t * (y > 0), lambda g: g * (y > 0)))
