"""Makes the driver's distnn importable on the executors."""

from __future__ import annotations

import atexit
import functools
import importlib.metadata
import importlib.resources
import importlib.util
import marshal
import os
import shutil
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from typing import Any

from distnn.version import __version__

_shipped: weakref.WeakSet[Any] = weakref.WeakSet()
_checked: weakref.WeakSet[Any] = weakref.WeakSet()


def ship_distnn(spark: Any, check: bool = True) -> None:
    """Sends this package to the executors, once for each application, unless they run on this very installation.

    With `check`, one small job then imports it there, so that a missing dependency is named before any work starts.
    That also has the workers load it side by side, where a fit's jobs would have them do so in turn.
    """
    if is_connect(spark):
        if spark not in _shipped:
            spark.addArtifacts(_archive(), pyfile=True)
            _shipped.add(spark)
        return
    context = spark.sparkContext
    if context not in _shipped and not _shares_installation(context):
        context.addPyFile(_archive())
        _shipped.add(context)
    if check and context not in _checked:
        _check_executors(context)
        _checked.add(context)


def is_connect(spark: Any) -> bool:
    return type(spark).__module__.startswith("pyspark.sql.connect")


def _shares_installation(context: Any) -> bool:
    python = shutil.which(context.pythonExec) or ""
    same_python = os.path.dirname(python) == os.path.dirname(sys.executable)
    return context.master.partition("[")[0] == "local" and same_python and _installed_version() == __version__


@functools.cache
def _installed_version() -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name="distnn")), None)


def _check_executors(context: Any) -> None:
    expected = __version__

    def find_problem(_: Any) -> str | None:  # Nested, so that it travels by value and runs without distnn.
        import importlib
        import socket
        import sys

        place = f"{sys.executable} on the executor at {socket.gethostname()}"
        try:
            importlib.import_module("distnn.spark.rdd.backend")
            found = importlib.import_module("distnn.version").__version__
        except ImportError as error:
            return f"{place} cannot import distnn ({error})."
        return None if found == expected else f"{place} has loaded distnn {found}, but the driver has {expected}."

    tasks = min(context.defaultParallelism, 64)
    for problem in filter(None, context.parallelize(range(tasks), tasks).map(find_problem).collect()):
        raise RuntimeError(
            f"{problem} Install distnn=={expected} with its dependencies for that Python, "
            "or set PYSPARK_PYTHON to a Python that has them."
        )


@functools.cache
def _archive() -> str:
    folder = tempfile.mkdtemp(prefix="distnn-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = os.path.join(folder, f"distnn-{__version__}-driver.zip")
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in _files(importlib.resources.files("distnn"), "distnn"):
            archive.writestr(name, content)
            if name.endswith(".py"):
                archive.writestr(f"{name}c", _bytecode(name, content))
    return path


def _bytecode(name: str, source: bytes) -> bytes:
    """Returns an unchecked .pyc (PEP 552). Python caches none for a zip, so each new worker would compile the code."""
    header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + importlib.util.source_hash(source)
    return header + marshal.dumps(compile(source, name, "exec", dont_inherit=True))


def _files(folder: Any, prefix: str) -> Iterator[tuple[str, bytes]]:
    """Yields the package's files, which may themselves be in a zip."""
    for entry in folder.iterdir():
        if entry.name.endswith((".pyc", "__pycache__")):
            continue
        if entry.is_file():
            yield f"{prefix}/{entry.name}", entry.read_bytes()
        else:
            yield from _files(entry, f"{prefix}/{entry.name}")
