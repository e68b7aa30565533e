"""Public names that load on first use. Every Python worker imports the package, and needs only a part of it."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_names(module: str, **homes: str) -> Callable[[str], Any]:
    """A `__getattr__` for `module`. Each name's home is the module that has it, or that it is."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home = importlib.import_module(homes[name])
        return home if homes[name] == f"{module}.{name}" else getattr(home, name)

    return find
