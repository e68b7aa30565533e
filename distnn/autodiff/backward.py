"""Walks a computation's graph: in reverse for gradients, and forward for the total derivative."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import numpy as np

from distnn.autodiff.field import DifferentiableField, GradientBinding, Parameter, ShapeError
from distnn.kernels.memory import Array

_needs_gradient = attrgetter("needs_gradient")


class _Step(threading.local):
    loss_weight = 1.0


_step = _Step()


def loss_weight() -> float:
    """What the loss being differentiated has yet to be divided by. A penalty's gradient is multiplied by it."""
    return _step.loss_weight


def write_gradients(total: DifferentiableField, parameters: Sequence[Parameter], weight: float = 1.0) -> list[bool]:
    """Overwrite each parameter's `grad` with the gradient of the scalar `total`, and say which ones it depends on.

    This is a training step's backward pass: it binds nothing, and frees each field as it leaves it. `total` is a sum
    of losses, and `weight` the sum of their weights.
    """
    _step.loss_weight = weight
    for parameter in parameters:
        parameter._overwrite = parameter._buffer_is_free = True
    try:
        for field, _ in _gradients(_inputs_first(total, _needs_gradient), np.array(1, total.forward.dtype)):
            field.inputs = {}
        return [not parameter._overwrite for parameter in parameters]
    finally:
        _step.loss_weight = 1.0
        for parameter in parameters:
            if parameter._overwrite:
                parameter.zero_grad()
                parameter._overwrite = parameter._buffer_is_free = False


def activate(root: DifferentiableField, seed: Array, invoke_callbacks: bool) -> None:
    if seed.shape != root.shape:
        raise ShapeError(f"init_field has shape {seed.shape}, but it must match the field's shape, {root.shape}.")
    fields = _inputs_first(root, _needs_gradient)
    sources = defaultdict(list)
    for field in fields:
        if field.gradient_consumer and field.inputs:
            raise ValueError("A gradient consumer is learnable state, so it may not have inputs.")
        if field.gradient_binding is not None and not field.gradient_consumer:
            bound = "been activated" if field.gradient_binding.root is root else "a part that is bound to another root"
            raise ValueError(f"This field has {bound} already. Compute it again to differentiate it again.")
        for name, port in field.inputs.items():
            sources[id(port.field)].append((field, name))

    gradients = list(_gradients(fields, seed.astype(root.forward.dtype)))
    for field, gradient in gradients:
        field.backward = gradient
        role = "leaf" if field.gradient_consumer else "sender"
        field.gradient_binding = GradientBinding(root, role, tuple(sources[id(field)]))  # type: ignore[arg-type]
    if invoke_callbacks:
        for field, gradient in gradients:
            field.backward_callback(gradient)


def total_derivative(root: DifferentiableField) -> Array:
    for field in _inputs_first(root, lambda field: field.needs_gradient and field._total_derivative is None):
        tangent = np.full(field.shape, field.gradient_consumer, field.forward.dtype)
        for port in field.inputs.values():
            if port.field.needs_gradient and port.field._total_derivative is not None:
                tangent += port.jacobian(port.field._total_derivative)
        field._total_derivative = tangent
    return root._total_derivative if root.needs_gradient else np.zeros_like(root.forward)  # type: ignore[return-value]


def consumers(root: DifferentiableField) -> list[DifferentiableField]:
    """The learnable fields that `root` was computed from."""
    return [field for field in _inputs_first(root, _needs_gradient) if field.gradient_consumer]


def _inputs_first(
    root: DifferentiableField, wanted: Callable[[DifferentiableField], bool]
) -> list[DifferentiableField]:
    """The wanted fields behind `root`, each after its inputs. Not recursive, as graphs can be deep."""
    ordered, seen, stack = [], set(), [(root, False)] if wanted(root) else []
    while stack:
        field, inputs_are_done = stack.pop()
        if inputs_are_done:
            ordered.append(field)
        elif id(field) not in seen:
            seen.add(id(field))
            stack.append((field, True))
            for port in field.inputs.values():
                if wanted(port.field):
                    stack.append((port.field, False))
    return ordered


def _gradients(fields: list[DifferentiableField], seed: Array) -> Iterator[tuple[DifferentiableField, Array]]:
    """Empty `fields` from the root down, yielding each with its complete gradient once it has passed that on."""
    pending = {id(field): seed for field in fields[-1:]}
    while fields:
        field = fields.pop()
        gradient = pending.pop(id(field))
        _pass_on(field, gradient, pending)
        if field.gradient_consumer:
            field.receive(gradient)
        yield field, gradient


def _pass_on(field: DifferentiableField, gradient: Array, pending: dict[int, Array]) -> None:
    for source, _, adjoint in field.inputs.values():
        if source.needs_gradient:
            share, earlier = adjoint(gradient), pending.get(id(source))
            pending[id(source)] = share if earlier is None else source.add_gradients(earlier, share)
