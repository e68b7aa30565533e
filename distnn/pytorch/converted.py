"""The module that `from_torch` returns: PyTorch's tree of weights, and a graph for each mode. It needs no PyTorch."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from distnn.autodiff.field import DifferentiableField, Parameter, ShapeError, as_field
from distnn.kernels.memory import Array, Scratch
from distnn.nn.module import Module
from distnn.pytorch.graph import OPS, Graph, Ops

VERSION = 1


class ConvertedLayer(Module):
    """Holds the parameters, buffers and layers of one PyTorch module, whose class was named `kind`.

    They are kept apart from the attributes, as a PyTorch layer may be named `predict` or `frozen`.
    """

    _synced_kinds = "fiub"  # As in a TorchModule.

    def __init__(self, kind: str, members: dict[str, Any]) -> None:
        super().__init__()
        self.kind, self._members = kind, members

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise TypeError(f"Only the whole of a converted model can be called. Convert this {self.kind} by itself.")

    def member(self, name: str) -> Any:
        return self._members[name]

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return self._of_kind(Module)

    def extra_repr(self) -> str:
        return self.kind

    def state_dict(self) -> dict[str, Array]:
        """Returns copies of the parameters and buffers, as arrays that PyTorch's `load_state_dict` takes too."""
        return {name: array.view(_LoadableArray) for name, array in super().state_dict().items()}

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_members", ()):
            raise AttributeError(f"A converted module has no attribute {name!r}.")
        return self._members[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module | Parameter):
            raise TypeError(
                f"A converted model's graph is fixed. Set {name!r} in the PyTorch module, and convert again."
            )
        super().__setattr__(name, value)

    def __getitem__(self, key: int | str) -> Any:
        return self._members[key] if isinstance(key, str) else [child for _, child in self.named_children()][key]

    def _own_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return self._of_kind(Parameter)

    def _own_buffers(self) -> Iterator[tuple[str, Array]]:
        return self._of_kind(np.ndarray)

    def _of_kind(self, kind: type) -> Iterator[tuple[str, Any]]:
        return ((name, member) for name, member in self._members.items() if isinstance(member, kind))


class ConvertedModule(ConvertedLayer):
    """Runs the graph of its mode. It takes its inputs in the order of the example, or by name."""

    def __init__(self, kind: str, members: dict[str, Any], constants: list[Array], program: dict[str, Any]) -> None:
        super().__init__(kind, members)
        self._constants, self._scratch = constants, Scratch()
        self._program = json.dumps({"version": VERSION, **program})  # As text, it is quick to copy and to walk past.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _parsed(self._program)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.run(inputs, named, OPS)

    def run(self, inputs: Sequence[Any], named: dict[str, Any], ops: Ops) -> Any:
        program = _parsed(self._program)
        names = [each["name"] for each in program.inputs]
        if len(inputs) > len(names) or set(named) != set(names[len(inputs) :]):
            given = ", ".join([f"{len(inputs)} by position", *named])
            raise TypeError(f"The model was converted for the inputs {', '.join(names)}, but got {given}.")
        fields = [*map(as_field, inputs), *(as_field(named[name]) for name in names[len(inputs) :])]
        shapes = tuple([field.shape for field in fields])
        if (condition := program.unmet_condition(self.training, shapes)) is not None:
            raise ShapeError(
                f"The model was converted for {condition}, but got {' and '.join(map(str, shapes))}. "
                "Convert it with an example of that shape, or use TorchModule."
            )
        return program.graphs[self.training].run([self, *map(_with_type, fields, program.inputs)], ops)

    def unmet_condition(self, training: bool, shapes: tuple[tuple[int, ...], ...]) -> str | None:
        """Describes what the graph needs of inputs of these shapes, or returns None if it takes them."""
        return _parsed(self._program).unmet_condition(training, shapes)

    def extra_repr(self) -> str:
        return f"{self.kind}, graph={xxh3_64_hexdigest(self._program.encode())}"  # A run's fingerprint includes it.


class _Program:
    """For each mode: its graph, and the conditions on the inputs' sizes under which that holds."""

    def __init__(self, text: str) -> None:
        stored = json.loads(text)
        if stored["version"] > VERSION:
            raise ValueError(f"its graph has version {stored['version']}, but this distnn reads {VERSION}. Upgrade it")
        self.inputs, modes = stored["inputs"], [stored["evaluation"], stored["training"]]
        axes = sum(len(each["shape"]) for each in self.inputs)
        self.graphs = [Graph(1 + len(self.inputs), *mode["graph"]) for mode in modes]
        self._conditions = [{text: Graph(axes, *each) for text, each in mode["conditions"].items()} for mode in modes]
        self.unmet_condition = functools.lru_cache(1024)(self._unmet_condition)

    def _unmet_condition(self, training: bool, shapes: tuple[tuple[int, ...], ...]) -> str | None:
        for shape, expected in zip(shapes, self.inputs):
            if len(shape) != len(sizes := expected["shape"]) or any(a not in (None, b) for a, b in zip(sizes, shape)):
                pattern = str(tuple("any" if size is None else size for size in sizes)).replace("'", "")
                return f"an input {expected['name']} of shape {pattern}"
            for axis, (size, least) in enumerate(zip(shape, expected["least"])):
                if size < least:
                    return f"{expected['name']}.shape[{axis}] >= {least}"
        sizes = [size for shape in shapes for size in shape]
        return next((text for text, holds in self._conditions[training].items() if not holds.run(sizes)), None)


@functools.lru_cache(64)
def _parsed(text: str) -> _Program:
    return _Program(text)


def _with_type(x: DifferentiableField, expected: dict[str, Any]) -> DifferentiableField:
    """Gives an input the example's type. A fit passes booleans as floats, and a vector column holds ids as floats."""
    dtype = np.dtype(expected["dtype"])
    if x.dtype == dtype:
        return x
    converted = x.to(dtype)
    if dtype.kind != "f" and (changed := x.forward[converted.forward != x.forward]).size:
        raise ValueError(f"The example's {expected['name']} was {dtype}, but this input holds {changed[0]}.")
    return converted


class _LoadableArray(np.ndarray):
    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple = (), options: dict | None = None) -> Any:
        """PyTorch loads a weight with `copy_`, which gets a tensor here. Its other functions get plain arrays."""
        torch = sys.modules["torch"]
        convert = torch.from_numpy if function.__name__ == "copy_" else np.asarray
        return function(*(convert(each) if isinstance(each, cls) else each for each in args), **options or {})
