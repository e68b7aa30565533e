"""A model from the description that `describing` gave, which may since have been damaged."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from distnn.autodiff.embedding import SparseParameter
from distnn.autodiff.field import DifferentiableField, Parameter
from distnn.interop.describing import DTYPES, MAX_DEPTH, MAX_OBJECTS
from distnn.interop.names import STOCK_TRANSFORMS, MissingTransform, find_class, stock_functions
from distnn.kernels.memory import Scratch, arranged
from distnn.nn.flat import weight_order
from distnn.nn.module import Module
from distnn.nn.regularizers import Regularizer

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_RECORDS = {"slice": slice, "range": range, "regularizer": Regularizer}


def rebuild(objects: Any, arrays: Mapping[str, np.ndarray]) -> Module:
    """The model. The text of a ValueError completes the sentence "It cannot be loaded, as ..."."""
    rebuilder = _Rebuilder(arrays)
    with _checking():
        for description in objects:
            rebuilder.add(description)
        model = rebuilder.objects[-1]
        if not isinstance(model, Module):
            raise TypeError("it does not end with a Module")
        for name, array in model._state():
            if not isinstance(array, np.ndarray):
                raise TypeError(f"the buffer '{name}' is no array")
    return model


def restore_transforms(model: Module, described: Any) -> Module:
    modules, kinds = dict(model.named_modules()), STOCK_TRANSFORMS | {MissingTransform.__name__: MissingTransform}
    with _checking():
        for path, transforms in described.items():
            modules[path].predict_transform = [kinds[each.pop("kind")](**each) for each in transforms]
    return model


@contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"its description is malformed ({type(error).__name__}: {str(error)[:200]})") from error


class _Rebuilder:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.objects: list[Any] = []
        self._arrays = dict(arrays)
        self._functions = stock_functions()
        self._classes: dict[str, type] = {}
        # How many values a walk from each object meets. A few shared layers can make that astronomically many.
        self._walks: list[int] = []

    def add(self, description: Any) -> None:
        self._walks.append(1)
        self.objects.append(self._object(description))
        if len(self.objects) > MAX_OBJECTS or self._walks[-1] > 10 * MAX_OBJECTS:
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
        raise TypeError(f"object {len(self.objects)} is of no known kind")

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
        self._walks[-1] += 1
        if depth > MAX_DEPTH:
            raise ValueError(f"an attribute is over {MAX_DEPTH} levels deep")
        if isinstance(value, list):
            return [self._value(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        match list(value.items()):
            case [("object", int(index))] if 0 <= index < len(self.objects):
                self._walks[-1] += self._walks[index]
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
        raise TypeError(f"object {len(self.objects)} has an attribute of no known kind")
