"""Modules that hold other modules."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from distnn.nn.module import Module
from distnn.nn.predicting import Transform

C = TypeVar("C", bound="_Container")


class _Container(Module):
    """A module that holds its layers as attributes, which are named by position unless they came with names."""

    def __init__(self, layers: Iterable[Module] = ()) -> None:
        super().__init__()
        self.extend(layers)

    def append(self: C, layer: Module) -> C:
        self._place(str(len(self)), layer)
        return self

    def extend(self: C, layers: Iterable[Module]) -> C:
        for layer in layers:
            self.append(layer)
        return self

    def __iter__(self) -> Iterator[Module]:
        return iter(self._layers())

    def __len__(self) -> int:
        return len(self._layers())

    def __setitem__(self, index: int, layer: Module) -> None:
        self._place([name for name, value in vars(self).items() if isinstance(value, Module)][index], layer)

    def _layers(self) -> list[Module]:
        return [value for value in vars(self).values() if isinstance(value, Module)]

    def _place(self, name: str, layer: Module) -> None:
        if not isinstance(layer, Module):
            hint = f" Write {layer.__name__}(...)." if isinstance(layer, type) else " Unpack a list with *."
            raise TypeError(f"{type(self).__name__} holds layers, but item {name} is {layer!r}.{hint}")
        setattr(self, name, layer)


class Sequential(_Container):
    """Runs layers one after another. Give it the layers, or one dict of them by name."""

    def __init__(self, *layers: Any) -> None:
        is_named = len(layers) == 1 and isinstance(layers[0], Mapping)
        super().__init__(() if is_named else layers)
        for name, layer in layers[0].items() if is_named else ():
            self._place(name, layer)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self._layers()[index]) if isinstance(index, slice) else self._layers()[index]

    @property
    def predict_transform(self) -> Sequence[Transform]:
        """The first layer's transform. Keeping it there lets a slice, such as an encoder, have it too."""
        return self[0].predict_transform if len(self) else ()

    @predict_transform.setter
    def predict_transform(self, transform: Sequence[Transform]) -> None:
        self[0].predict_transform = transform

    def forward(self, x: Any) -> Any:
        for layer in self._layers():
            x = layer(x)
        return x


class ModuleList(_Container):
    """Holds a list of layers, for the `forward` of the enclosing module to use."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__(modules or ())

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(self._layers()[index]) if isinstance(index, slice) else self._layers()[index]
