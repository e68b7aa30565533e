"""Imports the libraries that only some features need."""

import importlib
from types import ModuleType


def require(module: str, extra: str, feature: str) -> ModuleType:
    """Imports `module`, or raises an ImportError that names the extra to install for `feature`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ImportError(
            f'{feature} needs {error.name}. In a clone of distnn, run: pip install ".[{extra}]"'
        ) from None
