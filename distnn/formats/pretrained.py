"""Puts pretrained weights into a model."""

from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

import numpy as np

from distnn import storage
from distnn.formats.weight_files import read_arrays, weight_files
from distnn.kernels.memory import Array
from distnn.nn.module import Module

M = TypeVar("M", bound=Module)


def load_weights(model: M, path: storage.Location, skip: str | Iterable[str] = ()) -> M:
    """Copies safetensors weights into `model` by their `state_dict` names, all or nothing, and returns the model.

    `path` is a file or a model's folder, by path or URI, or a Hugging Face name such as "timm/resnet18.a1_in1k", to
    which "@revision" may be added. `skip` names weights or whole layers, with `*` as a wildcard, that are ignored in
    the file and stay as they are in the model.
    """
    if not isinstance(model, Module):
        kind = f"{type(model).__module__}.{type(model).__name__}".removeprefix("builtins.")
        hint = " Wrap it in a TorchModule." if hasattr(model, "state_dict") else ""
        raise TypeError(f"load_weights takes a distnn Module and then a path, but got a {kind}.{hint}")
    skipped = _Skipped([skip] if isinstance(skip, str) else skip)
    given: dict[str, Array] = {}
    for file in weight_files(path):
        given.update(read_arrays(file, lambda name: name not in skipped))
    _spread_over_ties(given, model)
    # Our files and older ones of PyTorch's lack batch norm's count, which a TorchModule has.
    kept = {name: array for name, array in model._state() if name in skipped or name.endswith("num_batches_tracked")}
    shown = storage.without_credentials(path)
    if skipped.unused:
        raise ValueError(f"skip has {', '.join(map(repr, skipped.unused))}, but neither the model nor '{shown}' does.")
    if quantized := _quantized(given, model):
        raise ValueError(
            f"Cannot load '{shown}', as '{quantized}' holds {given[quantized].dtype}. Quantized integers are not a "
            "float layer's weights. Load the float version of the model, or multiply them by their scales first."
        )
    try:
        model.load_state_dict(kept | given)
    except ValueError as error:
        hint = "To leave out a layer, such as a new head, name it in skip=[...]."
        raise ValueError(f"Cannot load '{shown}'. {error}\n{hint}") from None
    return model


def _quantized(given: dict[str, Array], model: Module) -> str | None:
    """A weight that is given as integers. A buffer, such as a mask that the model holds as floats, may be."""
    weights = (name for name, parameter in model.named_parameters() if parameter.forward.dtype.kind == "f")
    return next((name for name in weights if name in given and given[name].dtype.kind in "iu"), None)


class _Skipped:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = list(patterns)
        self.unused = list(self._patterns)

    def __contains__(self, name: str) -> bool:
        matches = [each for each in self._patterns if fnmatchcase(f"{name}.", f"{each.removesuffix('.')}.*")]
        self.unused = [each for each in self.unused if each not in matches]
        return bool(matches)


def _spread_over_ties(given: dict[str, Array], model: Module) -> None:
    """A tied weight has several names, of which a safetensors file usually keeps one."""
    ties = defaultdict(list)
    for name, array in model._state():
        ties[array.ctypes.data, array.shape, array.strides].append(name)
    for names in ties.values():
        if len(names) > 1 and (found := [name for name in names if name in given]):
            if not all(np.array_equal(given[name], given[found[0]], equal_nan=True) for name in found[1:]):
                raise ValueError(f"The model ties {' and '.join(found)}, but their weights differ. Skip all but one.")
            given.update(dict.fromkeys(names, given[found[0]]))
