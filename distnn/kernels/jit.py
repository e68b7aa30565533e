"""Compiles kernels with numba, once per host and version.

numba's own cache does not serve. It is keyed by the source file's path, which Spark changes for every application, and
its index can get corrupted when two workers write at once. This cache has one file per kernel, named by a digest.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

logger = logging.getLogger("distnn")

_OPTIONS: Any = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `function` on first use. It releases the GIL, checks no bounds, and may close over integers only."""
    dispatcher = numba.njit(**_OPTIONS, nogil=True)(_with_unique_name(function))
    dispatcher._cache = _KernelCache(function)
    return dispatcher


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `function` into the kernels that call it."""
    return numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True)(_with_unique_name(function))  # type: ignore[call-overload]


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a large `function` once for the kernels that call it from several places."""
    return numba.njit(**_OPTIONS, no_cpython_wrapper=True)(_with_unique_name(function))  # type: ignore[call-overload]


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function for kernels to call, from `definition(context, *types) -> (signature, code generator)`."""
    return numba.extending.intrinsic(prefer_literal=True)(definition)


def cache_folder() -> Path:
    """Returns where compiled kernels are kept: $DISTNN_CACHE_DIR, or `distnn` in the user's cache folder.

    A user without a writable home, as on YARN, gets a private folder among the host's temporary files.
    """
    if chosen := os.environ.get("DISTNN_CACHE_DIR"):
        return Path(chosen)
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distnn")
    with contextlib.suppress(OSError):
        (usual / _version()).mkdir(mode=0o700, parents=True, exist_ok=True)
        return usual
    with contextlib.suppress(OSError, AttributeError):  # Windows has no user ids.
        spare = Path(tempfile.gettempdir(), f"distnn-kernels-{os.getuid()}")
        spare.mkdir(mode=0o700, exist_ok=True)
        found = spare.lstat()  # Cached kernels are code, so a folder that someone else has prepared will not do.
        if (found.st_uid, found.st_mode & ~stat.S_ISGID) == (os.getuid(), stat.S_IFDIR | 0o700):
            return spare
    return usual


def version_folder() -> Path:
    """Returns the part of the cache that belongs to this version of the kernels."""
    return cache_folder() / _version()


def _with_unique_name(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds a closure's values to its name, because its variants need distinct cache files and symbols."""
    function.__qualname__ += "".join(f"_{cell.cell_contents}" for cell in function.__closure__ or ())
    return function


class _KernelCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            content = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            content = b""
        checksum, payload = content[:32], content[32:]
        if hashlib.sha256(payload).digest() != checksum:
            _announce_compiling()
            return None
        rtsys.initialize(context)  # Loaded code needs only this, so numba's slow compiler is not loaded.
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        path, payload = self._path(signature, result.codegen), serialize.dumps(result._reduce())
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as drafts:  # A full disk is left no partial file.
                draft = Path(drafts, path.name)
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                draft.replace(path)
        except OSError:
            _announce_unwritable()

    def _path(self, signature: Any, codegen: Any) -> Path:
        key = repr((self._name, tuple(map(str, signature)), codegen.magic_tuple()))
        return version_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]


@functools.cache
def _version() -> str:
    """Returns a digest of everything that compiled code depends on, apart from the CPU."""
    sources = sorted(_sources(resources.files(__package__)))
    return hashlib.sha256(repr((sources, numba.__version__, sys.version)).encode()).hexdigest()[:16]


def _sources(folder: Any) -> Iterator[bytes]:
    """Yields the content of every Python file in and below `folder`, which may be inside a zip."""
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _sources(entry)
        elif entry.name.endswith(".py"):
            yield entry.read_bytes()


@functools.cache
def _announce_compiling() -> None:
    logger.warning("distnn is compiling its kernels for this host. It does so once, and takes up to half a minute.")


@functools.cache
def _announce_unwritable() -> None:
    logger.warning(
        "Cannot write to %s, so every process will compile distnn's kernels anew. "
        "Set DISTNN_CACHE_DIR to a folder that only this user can write to.",
        cache_folder(),
    )
