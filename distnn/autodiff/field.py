"""Defines the nodes of a computation graph, which are called fields, and differentiates through them.

A field plays the part of PyTorch's tensor. An op computes its value at once, and returns a field with one port for each
input. A port says how to carry a tangent forward (the Jacobian) and a gradient back (its adjoint):

    def exp(x):
        y = np.exp(x.forward)
        return DifferentiableField(y, input=GradientPort(x, lambda tangent: tangent * y, lambda gradient: gradient * y))

A learnable field, such as a parameter, is called a gradient consumer. Values, tangents and gradients are shared between
fields, so an op never writes to one that it was given.
"""

from __future__ import annotations

import dis
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations, starmap
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from distnn.autodiff.operators import Operators
from distnn.kernels.elementwise import combine, copy_into
from distnn.kernels.memory import FLOAT, Array

LinearMap = Callable[[Array], Array]

_needs_gradient = attrgetter("needs_gradient")
_FEW_PIECES = 6
_UNKNOWN = b"\xff" * 8  # NaN, as a float of any size.


class ShapeError(ValueError):
    """Raised when an op or layer cannot take a shape. The enclosing modules add the layer's name to the message."""

    layer: object = None
    place = ""

    def __str__(self) -> str:
        return self.place + super().__str__()


class GradientPort(NamedTuple):
    """An input of a field, with the linear maps that carry a tangent forward from it and a gradient back to it."""

    field: DifferentiableField
    jacobian: LinearMap
    jacobian_adjoint: LinearMap


class Pieces:
    """The gradient of a field whose slices were used. It is assembled once, however many there are."""

    def __init__(self, blank: Callable[[], Array], key: tuple, gradient: Array) -> None:
        self.blank, self.pieces = blank, [(key, gradient)]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        whole = self.blank()
        views = [whole[(*key, ...)] if ... not in key else whole[key] for key, _ in self.pieces]
        are_apart = len(views) <= _FEW_PIECES and not any(starmap(np.shares_memory, combinations(views, 2)))
        if not are_apart or sum(view.size for view in views) < whole.size:
            whole.fill(0)
        for view, (_, gradient) in zip(views, self.pieces):
            copy_into(view, np.asarray(gradient) if are_apart else combine(np.add, view, np.asarray(gradient)))
        return whole


class GradientBinding(NamedTuple):
    """Records a field's part in `activate_sgd`. `sources` are the (field, port name) pairs that sent it gradient.

    The role of a learnable field is "leaf", and that of an intermediate result is "sender".
    """

    root: DifferentiableField
    role: Literal["leaf", "sender"]
    sources: tuple[tuple[DifferentiableField, str], ...]


class _Recording(threading.local):
    enabled = True
    is_strict = False
    loss_weight = 1.0  # What the loss being differentiated has yet to be divided by.


recording = _Recording()


@contextmanager
def no_gradient() -> Iterator[None]:
    """Stops recording the graph on this thread, like `torch.no_grad`, so each value is freed after its last use."""
    before, recording.enabled = recording.enabled, False
    try:
        yield
    finally:
        recording.enabled = before


@contextmanager
def strict_gradients() -> Iterator[None]:
    """Makes it an error to pass NumPy a field that needs a gradient, which would silently cut the gradient off."""
    before, recording.is_strict = recording.is_strict, True
    try:
        yield
    finally:
        recording.is_strict = before


class _NoGradientYet:
    """Gives None for a field's `backward`, as the attribute must. It explains PyTorch's `loss.backward()` instead."""

    def __get__(self, field: object, owner: type) -> None:
        caller = sys._getframe(1)
        instruction, argument = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[instruction] == "LOAD_METHOD" or (
            sys.version_info >= (3, 12) and dis.opname[instruction] == "LOAD_ATTR" and argument % 2
        ):
            raise TypeError("`backward` holds a field's gradient. To compute gradients, call loss.activate_sgd().")


class DifferentiableField(Operators):
    """A value in a computation graph. `forward` holds it, in the logical shape (NCHW) and any memory order."""

    gradient_consumer = False
    backward: Array | None = _NoGradientYet()  # type: ignore[assignment]
    gradient_binding: GradientBinding | None = None
    _leads_to_consumer = False
    _total_derivative: Array | None = None

    def __init__(self, forward: Array, **inputs: GradientPort) -> None:
        self.forward = forward
        self.inputs = inputs if recording.enabled else {}
        for port in self.inputs.values():
            if port.field.needs_gradient:
                self._leads_to_consumer = True
                break

    @property
    def needs_gradient(self) -> bool:
        """Whether this field is learnable or was computed from one that is."""
        return self.gradient_consumer or self._leads_to_consumer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.forward.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.forward.dtype

    @property
    def batch_size(self) -> int:
        return self.shape[0] if self.shape else 1

    def item(self) -> Any:
        return self.forward.item()

    def clear(self) -> None:
        """Drops the reference to the value. The memory is not touched, as other fields may share it."""
        self.forward = np.empty(0, self.forward.dtype)

    def release(self) -> None:
        """Lets go of a value that no later op will read. A stock op's ports hold all that its gradient needs."""
        value = self.forward
        self.forward = np.ndarray(value.shape, value.dtype, _UNKNOWN, strides=(0,) * value.ndim)

    def gradient_buffer(self) -> Array | None:
        """Returns memory into which an op may write this field's gradient, which saves a copy, or None."""
        return None

    def add_gradients(self, earlier: Any, later: Any) -> Any:
        """Adds up two gradients of this field, which was used more than once."""
        if type(earlier) is type(later) is Pieces:
            earlier.pieces += later.pieces
            return earlier
        return combine(np.add, np.asarray(later), np.asarray(earlier))

    def receive(self, gradient: Array) -> None:
        """Takes the complete gradient of this field, if it is learnable."""

    def backward_callback(self, gradient: Array) -> None:
        """Is called once per `activate_sgd`, when all gradients are known. Override it to apply an update rule."""

    def activate_sgd(self, init_field: ArrayLike | DifferentiableField = 1.0, invoke_callbacks: bool = True) -> None:
        """Runs the backward pass from this field, whose own gradient is `init_field`, like `Tensor.backward`.

        Every field between this one and a learnable one gets a `backward` and a `gradient_binding`. A learnable field
        can take part in any number of backward passes, one after another, but a computed field in only one.
        """
        seed = as_field(init_field).forward
        if seed.shape != self.shape:
            raise ShapeError(f"init_field has shape {seed.shape}, but it must match the field's shape, {self.shape}.")
        fields = _inputs_first(self, _needs_gradient)
        sources = defaultdict(list)
        for field in fields:
            if field.gradient_consumer and field.inputs:
                raise ValueError("A gradient consumer is a learnable field, so it may not have inputs.")
            if field.gradient_binding is not None and not field.gradient_consumer:
                bound = (
                    "been activated" if field.gradient_binding.root is self else "a part that is bound to another root"
                )
                raise ValueError(f"This field has {bound} already. Compute it again to differentiate it again.")
            for name, port in field.inputs.items():
                sources[id(port.field)].append((field, name))

        gradients = list(_gradients(fields, seed.astype(self.forward.dtype)))
        for field, gradient in gradients:
            field.backward = gradient
            role = "leaf" if field.gradient_consumer else "sender"
            field.gradient_binding = GradientBinding(self, role, tuple(sources[id(field)]))  # type: ignore[arg-type]
        if invoke_callbacks:
            for field, gradient in gradients:
                field.backward_callback(gradient)

    def total_derivative(self) -> Array:
        """Returns, by forward mode, the derivative of this field as all learnable values rise at a rate of 1."""
        for field in _inputs_first(self, lambda field: field.needs_gradient and field._total_derivative is None):
            tangent = np.full(field.shape, field.gradient_consumer, field.forward.dtype)
            for port in field.inputs.values():
                if port.field.needs_gradient and port.field._total_derivative is not None:
                    tangent += port.jacobian(port.field._total_derivative)
            field._total_derivative = tangent
        return self._total_derivative if self.needs_gradient else np.zeros_like(self.forward)  # type: ignore[return-value]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if recording.is_strict and recording.enabled and self.needs_gradient:
            raise TypeError(
                "A NumPy function was given a field that needs a gradient, so the layers before it would not learn. "
                "Use the op in distnn.autodiff, such as cat or clamp; or if that is intended, pass field.detach()."
            )
        return np.array(self.forward, dtype) if copy else np.asarray(self.forward, dtype)

    def __float__(self) -> float:
        return float(self.item())

    def __len__(self) -> int:
        return len(self.forward)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.forward!r})"


class Parameter(DifferentiableField):
    """A learnable field. `grad` adds up the gradients of all backward passes until `zero_grad` is called."""

    gradient_consumer = True
    sparse = False
    order: tuple[int, ...] | None = None  # The memory order of its axes, if that differs from `weight_order`.
    grad: Array | None = None
    # A training step overwrites `grad` rather than zeroing it and adding; see `write_gradients`.
    _overwrite = False
    _buffer_is_free = False

    def __init__(self, forward: Array) -> None:
        super().__init__(forward)
        self._shape = forward.shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, which is kept after `clear`, so that a model without weights knows which ones fit it."""
        return self._shape

    @property
    def requires_grad(self) -> bool:
        """PyTorch's name for `gradient_consumer`. False freezes this parameter."""
        return self.gradient_consumer

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.gradient_consumer = bool(value)

    @property
    def data(self) -> Array:
        """PyTorch's name for `forward`. Assigning to it copies the values in."""
        return self.forward

    @data.setter
    def data(self, values: ArrayLike) -> None:
        if np.shape(values) != self.shape:
            raise ShapeError(f"The parameter has shape {self.shape}, but the values have {np.shape(values)}.")
        self.forward[...] = values

    def clear(self) -> None:
        super().clear()
        self.grad = self.backward = self.gradient_binding = None

    def zero_grad(self) -> None:
        if self.grad is not None:
            self.grad.fill(0)

    def gradient_buffer(self) -> Array | None:
        is_free, self._buffer_is_free = self._buffer_is_free, False
        return self.grad if is_free else None

    def receive(self, gradient: Array) -> None:
        if self.grad is None:
            self.grad = np.zeros_like(self.forward)
        if not self._overwrite:
            self.grad += gradient
        elif gradient is not self.grad:
            copy_into(self.grad, np.asarray(gradient))
        self._overwrite = self._buffer_is_free = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "backward": None, "gradient_binding": None}


def constant(array: ArrayLike, dtype: DTypeLike | None = None) -> DifferentiableField:
    """Returns a field without a gradient. Floats become float32 unless `dtype` is given, and other types stay."""
    value = np.asarray(array, dtype)
    if value.dtype.kind not in "fiub":
        raise TypeError(f"A field holds numbers, not values of type {value.dtype}.")
    return DifferentiableField(value.astype(FLOAT, copy=False) if dtype is None and value.dtype.kind == "f" else value)


def parameter(array: ArrayLike, dtype: DTypeLike = np.float32) -> Parameter:
    """Returns a learnable field. An array that already has `dtype` is used as it is, without a copy."""
    return Parameter(np.asarray(array, dtype))


Operand: TypeAlias = DifferentiableField | ArrayLike


def as_field(value: Operand) -> DifferentiableField:
    return value if isinstance(value, DifferentiableField) else constant(value)


def optional_field(value: Operand | None) -> DifferentiableField | None:
    return None if value is None else as_field(value)


def symmetric_field(y: Array, x: Operand, jacobian: LinearMap) -> DifferentiableField:
    """Returns the result `y` of an op on `x` whose Jacobian is its own adjoint, as an element-wise op's is."""
    return DifferentiableField(y, input=GradientPort(as_field(x), jacobian, jacobian))


def write_gradients(total: DifferentiableField, parameters: Sequence[Parameter], weight: float = 1.0) -> list[bool]:
    """Overwrites each parameter's `grad` with the gradient of the scalar `total`, and returns which were used.

    This is a training step's backward pass. Unlike `activate_sgd`, it frees each field as soon as it has passed it.
    `total` is a sum of losses, and `weight` is the sum of their weights.
    """
    recording.loss_weight = weight
    for parameter in parameters:
        parameter._overwrite = parameter._buffer_is_free = True
    try:
        for field, _ in _gradients(_inputs_first(total, _needs_gradient), np.array(1, total.forward.dtype)):
            field.inputs = {}
        return [not parameter._overwrite for parameter in parameters]
    finally:
        recording.loss_weight = 1.0
        for parameter in parameters:
            if parameter._overwrite:
                parameter.zero_grad()
                parameter._overwrite = parameter._buffer_is_free = False


def consumers(root: DifferentiableField) -> list[DifferentiableField]:
    """Returns the learnable fields that `root` was computed from."""
    return [field for field in _inputs_first(root, _needs_gradient) if field.gradient_consumer]


def _inputs_first(
    root: DifferentiableField, wanted: Callable[[DifferentiableField], bool]
) -> list[DifferentiableField]:
    """Sorts the wanted fields behind `root` topologically. It does not recurse, because graphs can be deep."""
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
    """Pops `fields` from the root down, and yields each with its gradient after passing that to its inputs."""
    pending = {id(field): seed for field in fields[-1:]}
    while fields:
        field = fields.pop()
        gradient = pending.pop(id(field))
        if type(gradient) is Pieces:
            gradient = np.asarray(gradient)
        _pass_on(field, gradient, pending)
        if field.gradient_consumer:
            field.receive(gradient)
        yield field, gradient


def _pass_on(field: DifferentiableField, gradient: Array, pending: dict[int, Array]) -> None:
    for source, _, adjoint in field.inputs.values():
        if source.needs_gradient:
            share, earlier = adjoint(gradient), pending.get(id(source))
            pending[id(source)] = share if earlier is None else source.add_gradients(earlier, share)
