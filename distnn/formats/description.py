"""Describes a model as JSON values and named arrays, and rebuilds it from them without importing anything.

A description is a list of objects (modules, fields, arrays, scratch memory), each after those that it holds, and the
model last. An object that is used twice is listed once, which keeps weights tied and layers shared. An attribute is a
JSON scalar or list, or else `{tag: content}`, where `{"object": i}` refers to the list. Classes and functions are
referred to by name.
"""

import inspect
import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from distnn import autodiff, data, models  # noqa: F401 (a file may name any stock class)
from distnn.autodiff.field import DifferentiableField, Parameter
from distnn.autodiff.ops.indexing import SparseParameter
from distnn.kernels.memory import Scratch, arranged
from distnn.nn import functional
from distnn.nn.flat import weight_order
from distnn.nn.layers.spatial import Regularizer
from distnn.nn.module import Module
from distnn.pytorch import converted  # noqa: F401
from distnn.pytorch.module import TorchModule

MAX_DEPTH = 100
MAX_OBJECTS = 1_000_000

DTYPES = {np.dtype(code).name for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")}
STOCK_TRANSFORMS = {
    kind.__name__: kind
    for kind in (
        data.CenterCrop,
        data.DecodeImage,
        data.Normalize,
        data.RandomCrop,
        data.RandomHorizontalFlip,
        data.Resize,
    )
}

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_RECORDS = {"slice": slice, "range": range, "regularizer": Regularizer}


def describe(model: Module) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Returns the model's objects and its arrays. Weights and buffers have their `state_dict` names."""
    try:
        describer = _Describer(model)
        describer.value(model, "", 0)
    except RecursionError:
        raise ValueError(f"Cannot save a model that holds itself, or is over {MAX_DEPTH} levels deep.") from None
    return describer.objects, describer.arrays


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
        self.arrays[name] = array
        return name


def _attributes(instance: Any) -> dict[str, Any]:
    state = instance.__getstate__() if hasattr(instance, "__getstate__") else vars(instance)
    if not isinstance(state, dict):
        raise TypeError(
            f"Cannot save a {type(instance).__name__}: it has __slots__, or its __getstate__ gives no dict."
        )
    return state


def rebuild(objects: Any, arrays: Mapping[str, np.ndarray]) -> Module:
    """Returns the model that `describe` described. The description may be damaged: call it in `envelope.loading`."""
    rebuilder = _Rebuilder(arrays)
    for description in objects:
        rebuilder.add(description)
    model = rebuilder.objects[-1]
    if not isinstance(model, Module):
        raise TypeError("it does not end with a Module")
    for name, array in model._state():
        if not isinstance(array, np.ndarray):
            raise TypeError(f"the buffer '{name}' is not an array")
    return model


class _Rebuilder:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.objects: list[Any] = []
        self._arrays = dict(arrays)
        self._functions = stock_functions()
        self._classes: dict[str, type] = {}
        # How many values a traversal from each object visits. Shared layers can make that grow exponentially.
        self._value_counts: list[int] = []

    def add(self, description: Any) -> None:
        self._value_counts.append(1)
        self.objects.append(self._object(description))
        if len(self.objects) > MAX_OBJECTS or self._value_counts[-1] > 10 * MAX_OBJECTS:
            raise ValueError(f"it has over {MAX_OBJECTS:,} objects, or ten times as many attribute values")

    def _object(self, description: Any) -> Any:
        match description:
            case {"kind": "array", "name": str(name)}:
                return self._arrays.pop(name).copy()
            case {"kind": "constant", "name": str(name)}:
                return DifferentiableField(self._arrays.pop(name).copy())
            case {"kind": "parameter" | "sparse" as kind, "name": str(name), "frozen": bool(frozen)}:
                saved = self._arrays.pop(name)
                memory = arranged(np.empty(saved.size, saved.dtype), saved.shape, weight_order(saved.ndim))
                weight = SparseParameter(memory) if kind == "sparse" else Parameter(memory)
                weight.forward[...] = saved
                weight.gradient_consumer = not frozen
                return weight
            case {"kind": "scratch"}:
                return Scratch()
            case {"kind": "instance", "class": str(name), "attributes": dict(attributes)}:
                return self._instance(name, {key: self._value(value, 0) for key, value in attributes.items()})
        raise TypeError(f"object {len(self.objects)} is of an unknown kind")

    def _instance(self, name: str, attributes: dict[str, Any]) -> Any:
        if name not in self._classes:
            self._classes[name] = find_class(name)
        instance: Any = object.__new__(self._classes[name])
        if hasattr(instance, "__setstate__"):
            instance.__setstate__(attributes)
        else:
            vars(instance).update(attributes)
        return instance

    def _value(self, value: Any, depth: int) -> Any:
        self._value_counts[-1] += 1
        if depth > MAX_DEPTH:
            raise ValueError(f"an attribute is over {MAX_DEPTH} levels deep")
        if isinstance(value, list):
            return [self._value(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        match list(value.items()):
            case [("object", int(index))] if 0 <= index < len(self.objects):
                self._value_counts[-1] += self._value_counts[index]
                return self.objects[index]
            case [(tag, list(items))] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](self._value(items, depth))
            case [(tag, list(items))] if tag in _RECORDS:
                return _RECORDS[tag](*self._value(items, depth))
            case [("dict", list(pairs))]:
                return {self._value(key, depth + 1): self._value(item, depth + 1) for key, item in pairs}
            case [("float", "inf" | "-inf" | "nan" as text)]:
                return float(text)
            case [("number", [name, number])] if name in DTYPES:
                return np.dtype(name).type(self._value(number, depth + 1))
            case [("dtype", name)] if name in DTYPES:
                return np.dtype(name)
            case [("function", name)] if name in self._functions:
                return self._functions[name]
        raise TypeError(f"object {len(self.objects)} has an attribute of an unknown kind")


def class_name(cls: type) -> str:
    """Returns `module:Class`. A stock class is named by its package, so that its source file is free to move."""
    parts = cls.__module__.split(".")
    return f"{'.'.join(parts[:2] if parts[0] == 'distnn' else parts)}:{cls.__qualname__}"


def find_class(name: str) -> type:
    """Returns the imported `Module` class whose `class_name` is `name`."""
    module, _, qualified = name.partition(":")
    candidates = [cls for cls in dict.fromkeys(_with_subclasses(Module)) if cls.__qualname__ == qualified]
    found = [cls for cls in candidates if class_name(cls) == name]
    if not found and not module.startswith("distnn."):
        # A script is `__main__` when it runs, and has its own name when it is imported.
        users = [cls for cls in candidates if not cls.__module__.startswith("distnn.")]
        found = [cls for cls in users if "__main__" in (module, cls.__module__)]
    if len(modules := sorted({cls.__module__ for cls in found})) > 1:
        raise ValueError(f"it needs the class {qualified} of a script, and the modules {modules} each have one")
    if not found:
        fix = "Upgrade distnn" if module.startswith("distnn.") else "Import or define it first"
        raise ValueError(f"it needs the class {qualified} from '{module}', which is not an imported Module. {fix}")
    # A notebook keeps the older definitions of a class alive.
    current = getattr(sys.modules.get(found[-1].__module__), qualified, None)
    return current if current in found else found[-1]


def _with_subclasses(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def stock_functions() -> dict[str, Callable]:
    """Returns the ops that a layer may hold as attributes, by their public names."""
    return {
        f"{package.__name__}:{name}": getattr(package, name)
        for package in (functional, autodiff)
        for name in package.__all__
        if inspect.isfunction(getattr(package, name))
    }


@dataclass(frozen=True)
class MissingTransform:
    """Replaces the user's own transform in a loaded model, and raises, since the model must not run without it."""

    name: str

    def __call__(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"The model was trained with the transform {self.name}, which is code, so its file holds only the name. "
            "Set model.predict_transform to the fit's whole list of transforms, or to [] if you apply them yourself."
        )


def describe_transforms(model: Module) -> dict[str, list[dict[str, Any]]]:
    """Returns each `predict_transform` as JSON values, by the path of the module that holds it."""
    held = ((path, module._predict_transform) for path, module in model.named_modules())
    return {path: list(map(describe_transform, transforms)) for path, transforms in held if transforms}


def describe_transform(transform: Any) -> dict[str, Any]:
    """Returns a stock transform's settings. Any other transform is code, so only its name is kept."""
    if type(transform) not in (*STOCK_TRANSFORMS.values(), MissingTransform):
        transform = MissingTransform(getattr(transform, "__name__", type(transform).__name__))
    return {"kind": type(transform).__name__, **vars(transform)}


def restore_transforms(model: Module, described: Any) -> Module:
    """Gives the model's modules the transforms that `describe_transforms` described, and returns the model."""
    modules, kinds = dict(model.named_modules()), STOCK_TRANSFORMS | {MissingTransform.__name__: MissingTransform}
    for path, transforms in described.items():
        modules[path].predict_transform = [make_kind(kinds, each) for each in transforms]
    return model


def make_kind(kinds: Mapping[str, Any], saved: dict[str, Any]) -> Any:
    """Returns an instance of the class that `saved["kind"]` names, with the other entries as its arguments."""
    return kinds[saved["kind"]](**{name: value for name, value in saved.items() if name != "kind"})
