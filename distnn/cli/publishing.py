"""The command's --out, which never replaces an input."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager

from pyarrow import fs

from distnn import storage
from distnn.cli.session import start_spark
from distnn.spark.results import Result, saving


def publishing(out: str, overwrite: bool, result: Result, inputs: Sequence[str | None]) -> AbstractContextManager[str]:
    """Yields a place to write `result`, which moves to `out` if the block ends without an error."""
    out = storage.without_credentials(out)
    for given in map(storage.without_credentials, filter(None, inputs)):
        if _real(given).startswith(_real(out)) or _real(out).startswith(_real(given)):
            raise ValueError(f"--out {out!r} overlaps {given!r}, which is an input.")
    advice = None if overwrite else "Give --out a new name, or pass --overwrite to replace it."
    return saving(out, result, advice, start_spark)


def move(source: str, target: str) -> None:
    system, path = storage.resolve(source)
    system.move(path, storage.resolve(target)[1])


def _real(location: str) -> str:
    """The same for each name of a place, and with a slash at the end."""
    system, path = storage.resolve(location)
    path = os.path.realpath(path) if isinstance(system, fs.LocalFileSystem) else path
    return f"{system.type_name}:{path.replace(os.sep, '/').rstrip('/')}/"
