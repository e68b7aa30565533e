"""The names under which a model file refers to code. Finding one never imports anything."""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from distnn import autodiff, data, models  # noqa: F401 (a file may name any stock class)
from distnn.nn import functional
from distnn.nn.module import Module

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


@dataclass(frozen=True)
class MissingTransform:
    """Stands for a transform of the user's own in a loaded model, which must not be run without it."""

    name: str

    def __call__(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"The model was trained with the transform {self.name}, which is code, so its file holds only the name. "
            "Set model.predict_transform to the fit's whole list of transforms, or to [] if you apply them yourself."
        )


def class_name(cls: type) -> str:
    """`module:Class`. A stock class goes by its package, so that its source file is free to move."""
    parts = cls.__module__.split(".")
    return f"{'.'.join(parts[:2] if parts[0] == 'distnn' else parts)}:{cls.__qualname__}"


def find_class(name: str) -> type:
    """The imported class that `class_name` called `name`."""
    module, _, qualified = name.partition(":")
    namesakes = [cls for cls in dict.fromkeys(_family(Module)) if cls.__qualname__ == qualified]
    found = [cls for cls in namesakes if class_name(cls) == name]
    if not found and not module.startswith("distnn."):
        # A script is `__main__` when it runs, and has its own name when it is imported.
        users = [cls for cls in namesakes if not cls.__module__.startswith("distnn.")]
        found = [cls for cls in users if "__main__" in (module, cls.__module__)]
    if len(modules := sorted({cls.__module__ for cls in found})) > 1:
        raise ValueError(f"it needs the class {qualified} of a script, and the modules {modules} each have one")
    if not found:
        fix = "Upgrade distnn" if module.startswith("distnn.") else "Import or define it first"
        raise ValueError(f"it needs the class {qualified} from '{module}', which is not an imported Module. {fix}")
    # A notebook keeps the older definitions of a class alive.
    current = getattr(sys.modules.get(found[-1].__module__), qualified, None)
    return current if current in found else found[-1]


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)


def stock_functions() -> dict[str, Callable]:
    """The ops that a layer may hold as attributes, by their public names."""
    return {
        f"{package.__name__}:{name}": getattr(package, name)
        for package in (functional, autodiff)
        for name in package.__all__
        if inspect.isfunction(getattr(package, name))
    }
