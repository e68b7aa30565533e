"""The node of a computation: a value, and ports that say how it changes with its inputs.

An op computes its value at once and returns a field with one port per input:

    def exp(x):
        y = np.exp(x.forward)
        return DifferentiableField(y, input=GradientPort(x, lambda tangent: tangent * y, lambda gradient: gradient * y))

Values, tangents and gradients are shared between nodes, so an op never writes to one that it was given.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from distnn.autodiff.operators import Operators
from distnn.kernels.memory import FLOAT, Array, empty_like


class ShapeError(ValueError):
    """An op or layer was given a shape that it cannot take. The modules around it add where that happened."""

    layer: object = None
    place = ""

    def __str__(self) -> str:
        return self.place + super().__str__()


class GradientPort(NamedTuple):
    """An input of a field, with the linear maps that carry a tangent forward from it and a gradient back to it."""

    field: DifferentiableField
    jacobian: Callable[[Array], Array]
    jacobian_adjoint: Callable[[Array], Array]


class GradientBinding(NamedTuple):
    """A field's part in an activation: `sources` are the (field, port name) pairs that sent it gradient."""

    root: DifferentiableField
    role: Literal["leaf", "sender"]
    sources: tuple[tuple[DifferentiableField, str], ...]


class _Recording(threading.local):
    enabled = True
    is_strict = False


recording = _Recording()


@contextmanager
def no_gradient() -> Iterator[None]:
    """Fields made on this thread in the block keep no inputs, so each value is freed as soon as it has been used."""
    before, recording.enabled = recording.enabled, False
    try:
        yield
    finally:
        recording.enabled = before


@contextmanager
def strict_gradients() -> Iterator[None]:
    """In the block, handing NumPy a field that needs a gradient is an error, as that would cut its gradient off."""
    before, recording.is_strict = recording.is_strict, True
    try:
        yield
    finally:
        recording.is_strict = before


class DifferentiableField(Operators):
    """A value in a computation. `forward` has the logical shape (NCHW for images), and any order in memory."""

    gradient_consumer = False
    backward: Array | None = None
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

    def detach(self) -> DifferentiableField:
        """The same value as a constant: no gradient flows back through it."""
        return DifferentiableField(self.forward)

    def clear(self) -> None:
        """Let go of the value. Its memory is not touched, as others may share it."""
        self.forward = np.empty(0, self.forward.dtype)

    def gradient_buffer(self) -> Array | None:
        """Memory that an adjoint may write this field's gradient to and return, which saves a copy."""
        return None

    def add_gradients(self, earlier: Array, later: Array) -> Array:
        """What a field that was used twice gets."""
        return np.add(earlier, later, out=empty_like(later))

    def receive(self, gradient: Array) -> None:
        """Take a consumer's complete gradient."""

    def backward_callback(self, gradient: Array) -> None:
        """Called once per activation, when every gradient is known. Attach an update rule here."""

    def activate_sgd(self, init_field: ArrayLike | DifferentiableField = 1.0, invoke_callbacks: bool = True) -> None:
        """Differentiate in reverse from this field, whose own gradient is `init_field`.

        Every field between this one and a consumer gets a `backward` and a `gradient_binding`. A consumer can take
        part in any number of activations, one after another; a computed field in only one.
        """
        from distnn.autodiff.backward import activate

        activate(self, as_field(init_field).forward, invoke_callbacks)

    def total_derivative(self) -> Array:
        """Differentiate forward: how this field changes as every element of every consumer rises at unit rate."""
        from distnn.autodiff.backward import total_derivative

        return total_derivative(self)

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
    """Learnable state. `grad` adds up the gradients of all activations until `zero_grad`."""

    gradient_consumer = True
    sparse = False
    order: tuple[int, ...] | None = None  # Of its axes in memory, where that is not our kernels' own.
    grad: Array | None = None
    # A training step overwrites `grad` rather than zeroing it and adding; see `write_gradients`.
    _overwrite = False
    _buffer_is_free = False

    def __init__(self, forward: Array) -> None:
        super().__init__(forward)
        self._shape = forward.shape

    @property
    def shape(self) -> tuple[int, ...]:
        """Outlives `clear`, so that a skeleton knows what weights it takes."""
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
            self.grad[...] = gradient
        self._overwrite = self._buffer_is_free = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "backward": None, "gradient_binding": None}


def constant(array: ArrayLike, dtype: DTypeLike | None = None) -> DifferentiableField:
    """A leaf that takes no gradient. Floats become float32 unless `dtype` is given; integers and booleans stay."""
    value = np.asarray(array, dtype)
    if value.dtype.kind not in "fiub":
        raise TypeError(f"A field holds numbers, not values of type {value.dtype}.")
    return DifferentiableField(value.astype(FLOAT, copy=False) if dtype is None and value.dtype.kind == "f" else value)


def parameter(array: ArrayLike, dtype: DTypeLike = np.float32) -> Parameter:
    """A learnable leaf. An array that already has `dtype` is adopted, not copied."""
    return Parameter(np.asarray(array, dtype))


def as_field(value: ArrayLike | DifferentiableField) -> DifferentiableField:
    return value if isinstance(value, DifferentiableField) else constant(value)
