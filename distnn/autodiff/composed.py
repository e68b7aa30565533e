"""Forward mode for a fused op, from the same function written in simpler ops."""

from collections.abc import Callable, Mapping
from functools import partial

from distnn.autodiff.arithmetic import Operand
from distnn.autodiff.field import DifferentiableField, as_field, parameter, recording
from distnn.kernels.memory import Array


def jacobians_of(
    composed: Callable[..., DifferentiableField], inputs: Mapping[str, DifferentiableField | None]
) -> list[Callable[[Array], Array]]:
    """The Jacobian by each input, for `fused_field`. `composed` takes the inputs in order, and runs only on demand."""

    def jacobian(position: int, tangent: Array) -> Array:
        before, recording.enabled = recording.enabled, True
        try:
            fields = [None if field is None else field.detach() for field in inputs.values()]
            fields[position] = parameter(0.0) * tangent + fields[position]
            return composed(*fields).total_derivative()
        finally:
            recording.enabled = before

    return [partial(jacobian, position) for position in range(len(inputs))]


def optional_field(value: Operand | None) -> DifferentiableField | None:
    return None if value is None else as_field(value)
