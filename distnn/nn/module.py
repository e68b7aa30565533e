"""Defines `Module`, the base class of every layer and network."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from distnn.autodiff.field import Parameter, ShapeError, as_field, constant
from distnn.autodiff.ops.dense import SparseField
from distnn.kernels.memory import Array
from distnn.kernels.sparse import SparseRows
from distnn.nn.predicting import Transform, predict

M = TypeVar("M", bound="Module")


class Module:
    """The base of layers and networks. Call `super().__init__()`, assign layers and parameters, and write `forward`.

    Layers and parameters are also found inside lists, tuples and dicts.
    """

    forward: Callable[..., Any]
    _synced_kinds = "f"  # A fit synchronises the buffers of these NumPy kinds between replicas.
    _predict_transform: tuple[Transform, ...] = ()
    _output_names: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.training = True
        self.frozen = False
        self._buffer_names: tuple[str, ...] = ()

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        try:
            return self.forward(*map(_as_input, inputs), **options)
        except ShapeError as error:
            self._locate(error)
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter) and not (value is None or isinstance(value, Parameter)):
            raise TypeError(
                f"'{name}' is a parameter. To set its values, assign to {name}.data, or use load_state_dict."
            )
        if name in ("training", "frozen") and isinstance(value, Module):
            raise TypeError(f"Every Module has a flag named '{name}'. Give this layer another name.")
        is_buffer = name in vars(self).get("_buffer_names", ())
        super().__setattr__(name, as_field(value).forward if is_buffer else value)

    @property
    def predict_transform(self) -> Sequence[Transform]:
        """The `transform` of the latest fit. `predict` applies it, unlike `forward`, and a model file keeps it."""
        return self._predict_transform

    @predict_transform.setter
    def predict_transform(self, transform: Sequence[Transform]) -> None:
        self._predict_transform = tuple(transform)

    @property
    def output_names(self) -> Sequence[str]:
        """The fields of the struct that several outputs give in a DataFrame. A fit sets them."""
        return self._output_names

    @output_names.setter
    def output_names(self, names: Sequence[str]) -> None:
        self._output_names = tuple(names)

    def predict(self, *inputs: Any, batch_size: int = 64) -> Any:
        """Returns the outputs for any number of rows, in evaluation mode and after `predict_transform`, as arrays."""
        return self._predict(inputs, self.predict_transform, batch_size)

    def _predict(self, inputs: tuple[Any, ...], transform: Sequence[Transform], batch_size: int = 64) -> Any:
        with self.evaluating():
            return predict(self, inputs, batch_size, transform)

    def register_buffer(self, name: str, array: ArrayLike) -> None:
        """Adds state that is saved but not trained. A fit averages float buffers over its replicas."""
        setattr(self, name, constant(array).forward)
        self._buffer_names = tuple(dict.fromkeys((*self._buffer_names, name)))

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _find(Module, vars(self))

    def named_modules(self) -> list[tuple[str, Module]]:
        """Returns this module and all below it, by dotted path. A layer that is used twice is listed once."""
        return _first_of_each(self._paths())

    def modules(self) -> list[Module]:
        return [module for _, module in self.named_modules()]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Returns all parameters in the flat buffer's order: frozen ones too, tied ones once, sparse ones last."""
        found = _first_of_each(
            (_join(path, name), parameter)
            for path, module in self.named_modules()
            for name, parameter in module._own_parameters()
        )
        return sorted(found, key=lambda named: named[1].sparse)

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def extra_parameters(self) -> list[Array]:
        """Returns the float buffers without copying them, such as each batch norm's running mean and variance."""
        return [buffer for _, buffer in self._named_extra_parameters()]

    def _named_extra_parameters(self) -> list[tuple[str, Array]]:
        return [
            (_join(path, name), buffer)
            for path, module in self.named_modules()
            for name, buffer in module._own_buffers()
            if buffer.dtype.kind in module._synced_kinds
        ]

    def state_dict(self) -> dict[str, Array]:
        """Returns C-contiguous copies of the parameters and buffers, under PyTorch's names."""
        return {name: array.copy(order="C") for name, array in self._state()}

    def load_state_dict(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Copies `arrays` in. If any name or shape is wrong, it changes nothing, and the error lists them all."""
        _copy_state(arrays, dict(self._state()))

    def train(self: M, mode: bool = True) -> M:
        self.training = mode
        for _, child in self.named_children():
            child.train(mode)
        return self

    def eval(self: M) -> M:
        self.train(False)
        return self

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switches to evaluation mode for the block, and then restores each layer's own mode."""
        training = [module for module in self.modules() if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def freeze(self: M) -> M:
        """Keeps this module's weights and batch-norm statistics from changing during a fit."""
        return self._set_frozen(True)

    def unfreeze(self: M) -> M:
        return self._set_frozen(False)

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.zero_grad()

    def extra_repr(self) -> str:
        """Returns the settings that `print` shows. By default they are the plain public attributes."""
        plain = (bool, int, float, str, tuple)
        settings = {name: value for name, value in vars(self).items() if isinstance(value, plain) and name[0] != "_"}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items() if name not in ("training", "frozen"))

    def __repr__(self) -> str:
        count = sum(math.prod(parameter.shape) for parameter in self.parameters())
        size = f"  # {count:,} parameters{', frozen' if self.frozen else ''}" if count else ""
        children = "".join(f"\n({name}): {child!r}" for name, child in self.named_children()).replace("\n", "\n  ")
        head = f"{type(self).__name__}({self.extra_repr()}"
        return f"{head}{size}{children}\n)" if children else f"{head}){size}"

    def _set_frozen(self: M, frozen: bool) -> M:
        for module in self.modules():
            module.frozen = frozen
        for parameter in self.parameters():
            parameter.gradient_consumer = not frozen
        return self

    def _paths(self, path: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Module]]:
        if "_buffer_names" not in vars(self):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__() first.")
        if any(self is module for module in above):
            raise ValueError(f"'{path}' refers back to a module that holds it. Pass that to `forward` instead.")
        yield path, self
        for name, child in self.named_children():
            yield from child._paths(_join(path, name), (*above, self))

    def _state(self) -> Iterator[tuple[str, Array]]:
        for path, module in self._paths():
            yield from ((_join(path, name), found.forward) for name, found in module._own_parameters())
            yield from ((_join(path, name), buffer) for name, buffer in module._own_buffers())

    def _own_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return _find(Parameter, vars(self))

    def _own_buffers(self) -> Iterator[tuple[str, Array]]:
        return ((name, getattr(self, name)) for name in self._buffer_names)

    def _locate(self, error: ShapeError) -> None:
        error.layer = self if error.layer is None else error.layer
        kind = type(error.layer).__name__
        for path, module in self.named_modules():
            if module is error.layer:
                error.place = f"Layer '{path}' ({kind}): " if path else f"{kind}: "


def changed_in_forward(name: str) -> ValueError:
    return ValueError(
        f"`forward` changes the parameter '{name}', as an Embedding's max_norm does, but replicas share their weights, "
        "and only the optimizer may change them. Compute with a changed copy of the parameter instead."
    )


def _as_input(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return constant(value)
    return SparseField(value) if isinstance(value, SparseRows) else value


def _find(kind: type, holder: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, kind):
            yield _join(path, str(key)), value
        elif isinstance(value, (list, tuple, dict)):
            yield from _find(kind, value, _join(path, str(key)))


def _first_of_each(named: Iterator[tuple[str, Any]]) -> list[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, value in named:
        first.setdefault(id(value), (name, value))
    return list(first.values())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _copy_state(source: Mapping[str, ArrayLike], target: Mapping[str, Array]) -> None:
    # PyTorch's batch norm also counts its batches, for a cumulative average that ours does not offer.
    given = {
        name: np.asarray(array)
        for name, array in source.items()
        if name in target or not name.endswith("num_batches_tracked")
    }
    faults = {
        "missing": [name for name in target if name not in given],
        "surplus": [name for name in given if name not in target],
        "misshapen": [
            f"{name} is {array.shape} but the model's is {target[name].shape}"
            for name, array in given.items()
            if name in target and array.shape != target[name].shape
        ],
        "not numbers": [name for name, array in given.items() if array.dtype.kind not in "fiub"],
    }
    if any(faults.values()):
        listed = "".join(f"\n  {kind}: {', '.join(names)}" for kind, names in faults.items() if names)
        raise ValueError(f"These arrays do not fit the model, so none was loaded:{listed}")
    for name, array in given.items():
        target[name][...] = array
