"""Makes the driver's distnn importable on the executors."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.resources
import importlib.util
import io
import marshal
import os
import shutil
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cloudpickle
import pyspark
import xxhash

from distnn import storage
from distnn.kernels.jit import version_folder
from distnn.version import __version__

_shipped: weakref.WeakSet[Any] = weakref.WeakSet()
_checked: weakref.WeakSet[Any] = weakref.WeakSet()


def ship_distnn(spark: Any, check: bool = True) -> None:
    """Sends this package to the executors, once for each application, unless they run on this very installation.

    With `check`, in a classic session, one small job then imports it there, so that a missing dependency is named
    before any work starts. That also has the workers load it and its kernels side by side, and beside the driver.
    """
    if is_connect(spark):
        if spark not in _shipped:
            with tempfile.TemporaryDirectory() as folder:
                spark.addArtifacts(_archive(folder), pyfile=True)
            _shipped.add(spark)
        return
    context = spark.sparkContext
    if context not in _shipped and not _shares_installation(context):
        # Notebooks may share a JVM, which serves the file to new executors. So the file must last as long as the JVM.
        folder = os.path.join(pyspark.SparkFiles.getRootDirectory(), "distnn-archives")
        os.makedirs(folder, exist_ok=True)
        context.addPyFile(_archive(folder))
        _shipped.add(context)
    if check and context not in _checked:
        tasks = min(context.defaultParallelism, 64)
        from distnn.kernels.warm_up import warm_up  # Only a fit needs it, and none runs on Windows.

        with ThreadPoolExecutor(1) as driver:
            driver.submit(warm_up)
            check_executor = executor_check("distnn.spark.rdd.backend", "distnn.kernels.warm_up")
            raise_problems(context.parallelize(range(tasks), tasks).map(check_executor).collect())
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


def executor_check(module: str, warm_up: str | None = None) -> Callable[[Any], str | None]:
    """Returns a function that imports `module` in a task, and says what is wrong with the executor's Python.

    If nothing is, it also runs the function of the module `warm_up`.
    """
    expected = __version__

    def find_problem(_: Any) -> str | None:  # Nested, so that it travels by value and runs without distnn.
        import gc
        import importlib
        import socket
        import sys
        import zipimport

        place = f"{sys.executable} on the executor at {socket.gethostname()}"
        is_new = module not in sys.modules
        gc.disable()  # An import makes many objects and no garbage.
        try:
            importlib.import_module(module)
            found = importlib.import_module("distnn.version").__version__
        except ImportError as error:
            return f"{place} cannot import distnn ({error})."
        finally:
            gc.enable()
        if found != expected:
            return f"{place} has loaded distnn {found}, but the driver has {expected}."
        if warm_up:
            importlib.import_module(warm_up).warm_up()
        if is_new:
            # For every task, pyspark collects garbage and has each zip importer read its whole archive again.
            gc.freeze()
            for path, importer in list(sys.path_importer_cache.items()):
                if isinstance(importer, zipimport.zipimporter):
                    del sys.path_importer_cache[path]
        return None

    return find_problem


def raise_problems(problems: Iterable[str | None]) -> None:
    for problem in filter(None, problems):
        raise RuntimeError(
            f"{problem} Install distnn=={__version__} with its dependencies for that Python, "
            "or set PYSPARK_PYTHON to a Python that has them."
        )


def pickle_code(skeleton: Any, settings: Any) -> bytes:
    """Pickles a model without its arrays, and the user's functions and classes, also those of a script or notebook."""
    try:
        return cloudpickle.dumps((skeleton, settings))
    except Exception as error:  # pyspark, py4j and PyTorch each refuse with an error of their own.
        raise TypeError(
            f"The model, loss, optimizer, metrics and transforms go to the executors, but one cannot be pickled: "
            f"{error}. They must not refer to the Spark session, a DataFrame, a lock or an open file."
        ) from error


def _archive(folder: str) -> str:
    """Returns the package as a zip that is named by its content, and writes that unless `folder` has it already."""
    files = sorted(_files(importlib.resources.files("distnn"), "distnn"))
    digest = xxhash.xxh3_64_hexdigest(marshal.dumps((importlib.util.MAGIC_NUMBER, files), 2))
    path = os.path.join(folder, f"distnn-{__version__}-{digest}.zip")
    if not os.path.exists(path):
        storage.write_bytes(path, _zipped(files, version_folder() / os.path.basename(path)))
    return path


def _zipped(files: list[tuple[str, bytes]], cached: Path) -> bytes:
    """Compiling the files takes a second or more, so the zip is kept beside the kernels for later applications."""
    with contextlib.suppress(OSError):
        return cached.read_bytes()
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, source in files:  # A ZipInfo has a fixed date, so that every process writes the same bytes.
            archive.writestr(zipfile.ZipInfo(name), source)
            if name.endswith(".py"):
                archive.writestr(zipfile.ZipInfo(f"{name}c"), _bytecode(name, source))
    with contextlib.suppress(OSError):
        cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        storage.write_bytes(str(cached), content.getvalue())
    return content.getvalue()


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
