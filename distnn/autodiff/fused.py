"""The result of an op that finds all its inputs' gradients in one pass, and may end in a ReLU."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort, recording
from distnn.kernels.memory import Array


def fused_field(
    y: Array,
    inputs: Mapping[str, DifferentiableField | None],
    jacobians: Sequence[Callable[[Array], Array]],
    adjoints: Callable[[Array], Sequence[Array | None]],
    relu: bool,
) -> DifferentiableField:
    """`jacobians` stop before the ReLU, and need only broadcast to `y`. `adjoints` start after it.

    Both follow the order of `inputs`. An input that is None gets no port.
    """
    if not recording.enabled:
        return DifferentiableField(y)
    latest: list = [None, ()]

    def jacobian(position: int, tangent: Array) -> Array:
        change = np.broadcast_to(jacobians[position](tangent), y.shape)
        return change * (y > 0) if relu else change

    def adjoint(position: int, gradient: Array) -> Array:
        if latest[0] is not gradient:
            latest[:] = gradient, adjoints(gradient)
        return latest[1][position]

    ports = {}
    for position, (name, field) in enumerate(inputs.items()):
        if field is not None:
            ports[name] = GradientPort(field, partial(jacobian, position), partial(adjoint, position))
    return DifferentiableField(y, **ports)
