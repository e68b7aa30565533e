"""Builds the result of a fused op, which computes the gradients of all its inputs in one pass."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientPort, LinearMap, parameter, recording
from distnn.kernels.memory import Array


def fused_field(
    y: Array,
    inputs: Mapping[str, DifferentiableField | None],
    jacobians: Sequence[LinearMap],
    adjoints: Callable[[Array], Sequence[Array | None]],
    gate: LinearMap | None = None,
) -> DifferentiableField:
    """Returns a field with the value `y`, and a port for each of `inputs` that is not None.

    `jacobians` and the results of `adjoints` are in the order of `inputs`. If the op ends in a ReLU, `jacobians`
    leave it out, `gate` applies it to them, and `adjoints` include it. The results of `jacobians` need only broadcast
    to `y`.
    """
    if not recording.enabled:
        return DifferentiableField(y)
    latest: list = [None, ()]
    shape = y.shape  # The ports must not keep `y` alive.

    def jacobian(position: int, tangent: Array) -> Array:
        change = np.broadcast_to(jacobians[position](tangent), shape)
        return gate(change) if gate else change

    def adjoint(position: int, gradient: Array) -> Array:
        if latest[0] is not gradient:
            latest[:] = gradient, adjoints(gradient)
        return latest[1][position]

    ports = {}
    for position, (name, field) in enumerate(inputs.items()):
        if field is not None:
            ports[name] = GradientPort(field, partial(jacobian, position), partial(adjoint, position))
    return DifferentiableField(y, **ports)


def jacobians_of(
    composed: Callable[..., DifferentiableField], inputs: Mapping[str, DifferentiableField | None]
) -> list[LinearMap]:
    """Derives a fused op's Jacobians from `composed`, the same function in simpler ops, which runs only on demand."""

    def jacobian(position: int, tangent: Array) -> Array:
        before, recording.enabled = recording.enabled, True
        try:
            fields = [None if field is None else field.detach() for field in inputs.values()]
            fields[position] = parameter(0.0) * tangent + fields[position]
            return composed(*fields).total_derivative()
        finally:
            recording.enabled = before

    return [partial(jacobian, position) for position in range(len(inputs))]
