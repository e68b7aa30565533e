"""A model as JSON values and named arrays; `rebuilding` is the way back.

A description is a list of objects (modules, fields, arrays, scratch memory), each after those that it holds, and the
model last. An object that is used twice is listed once, which is what keeps weights tied and layers shared. An
attribute is a JSON scalar or list, or else `{tag: content}`, where `{"object": i}` refers to the list.
"""

import math
from collections import OrderedDict
from typing import Any

import numpy as np

from distnn.autodiff.embedding import SparseParameter
from distnn.autodiff.field import DifferentiableField, Parameter
from distnn.interop.names import STOCK_TRANSFORMS, MissingTransform, class_name, stock_functions
from distnn.interop.torch_module import TorchModule
from distnn.kernels.memory import Scratch
from distnn.nn.module import Module
from distnn.nn.regularizers import Regularizer

MAX_DEPTH = 100
MAX_OBJECTS = 1_000_000

DTYPES = {np.dtype(code).name for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")}


def describe(model: Module) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """The model's objects, and C-contiguous arrays, of which weights and buffers have their `state_dict` names."""
    try:
        describer = _Describer(model)
        describer.value(model, "", 0)
    except RecursionError:
        raise ValueError(f"Cannot save a model that holds itself, or is over {MAX_DEPTH} levels deep.") from None
    return describer.objects, describer.arrays


def describe_transforms(model: Module) -> dict[str, list[dict[str, Any]]]:
    """Each `predict_transform`, by the path of the module that holds it."""

    def described(transform: Any) -> dict[str, Any]:
        if type(transform) in (*STOCK_TRANSFORMS.values(), MissingTransform):
            return {"kind": type(transform).__name__, **vars(transform)}
        return {"kind": MissingTransform.__name__, "name": getattr(transform, "__name__", type(transform).__name__)}

    held = ((path, module._predict_transform) for path, module in model.named_modules())
    return {path: list(map(described, transforms)) for path, transforms in held if transforms}


class _Describer:
    def __init__(self, model: Module) -> None:
        self.objects: list[dict[str, Any]] = []
        self.arrays: dict[str, np.ndarray] = {}
        self._seen: dict[int, tuple[int, Any]] = {}  # Holds each object, so that its id is not reused.
        state = list(model._state())
        self._state_names = {id(array): name for name, array in reversed(state)}
        self._taken_names = {name for name, _ in state} | {"__metadata__"}
        self._function_names = {id(function): name for name, function in stock_functions().items()}

    def value(self, value: Any, path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise RecursionError
        kind = type(value)

        def each(items: Any) -> list[Any]:
            return [self.value(item, f"{path}.{index}", depth + 1) for index, item in enumerate(items)]

        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return each(value)
        if kind is tuple:
            return {"tuple": each(value)}
        if kind in (set, frozenset):
            return {kind.__name__: each(sorted(value, key=repr))}
        if kind in (slice, range):
            return {kind.__name__: each([value.start, value.stop, value.step])}
        if kind is Regularizer:
            return {"regularizer": each([value.l1, value.l2])}
        if kind in (dict, OrderedDict):
            items = [self.value(item, f"{path}.{key}", depth + 1) for key, item in value.items()]
            return {"dict": list(zip(each(value), items))}
        if isinstance(value, np.generic) and value.dtype.name in DTYPES:
            return {"number": [value.dtype.name, self.value(value.item(), path, depth)]}
        if isinstance(value, np.dtype) and value.name in DTYPES:
            return {"dtype": value.name}
        if id(value) in self._function_names:
            return {"function": self._function_names[id(value)]}
        if id(value) not in self._seen:
            self.objects.append(self._object(value, path, depth + 1))
            self._seen[id(value)] = len(self.objects) - 1, value
        return {"object": self._seen[id(value)][0]}

    def _object(self, value: Any, path: str, depth: int) -> dict[str, Any]:
        kind = type(value)
        if kind is np.ndarray and value.dtype.name in DTYPES:
            return {"kind": "array", "name": self._store(value, path)}
        if kind in (Parameter, SparseParameter):
            if value.forward.shape != value.shape:
                raise ValueError(f"Cannot save '{path}': its weights were cleared. Put them back with put_weight_bias.")
            return {
                "kind": "sparse" if value.sparse else "parameter",
                "name": self._store(value.forward, path),
                "frozen": not value.gradient_consumer,
            }
        if kind is DifferentiableField and not value.inputs:
            return {"kind": "constant", "name": self._store(value.forward, path)}
        if kind is Scratch:
            return {"kind": "scratch"}
        if isinstance(value, TorchModule):
            raise TypeError(
                "A model file cannot describe the network inside a TorchModule. Save that alone, with "
                "distnn.save(torch_module, path), and open it with distnn.load(path, module=your_module)."
            )
        if isinstance(value, Module):
            attributes = {
                name: self.value(attribute, f"{path}.{name}" if path else name, depth)
                for name, attribute in _attributes(value).items()
                if name != "_predict_transform"
            }
            return {"kind": "instance", "class": class_name(kind), "attributes": attributes}
        what = f"an array of {value.dtype}" if kind is np.ndarray else f"a {kind.__name__}"
        raise TypeError(
            f"Cannot save the attribute '{path}', {what}. A model file holds layers, parameters, numeric arrays, "
            "distnn's own functions and regularizers, numbers, strings, and lists, tuples, sets and dicts of those. "
            "Turn it into one of them or into a method, or leave it out with __getstate__."
        )

    def _store(self, array: np.ndarray, path: str) -> str:
        name = self._state_names.pop(id(array), None)
        if name is None or name in self.arrays:
            name = path
            while name in self._taken_names:
                name += "_"
            self._taken_names.add(name)
        # safetensors ignores strides, and swaps big-endian bytes, which the checksum would take for damage.
        self.arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        return name


def _attributes(instance: Any) -> dict[str, Any]:
    state = instance.__getstate__() if hasattr(instance, "__getstate__") else vars(instance)
    if not isinstance(state, dict):
        raise TypeError(
            f"Cannot save a {type(instance).__name__}: it has __slots__, or its __getstate__ gives no dict."
        )
    return state
