"""Putting a result in its place: whole, never over anything unasked, and never over what is not such a result."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Sequence

from pyarrow import fs

from distnn import storage


@contextlib.contextmanager
def publishing(out: str, overwrite: bool, marker: str, inputs: Sequence[str | None]) -> Iterator[str]:
    """Yields a place to write a file or a folder, which moves to `out` if the block ends without an error.

    A folder is replaced only if it is an earlier result, with the file `marker` and otherwise only Spark's parts. No
    input is ever replaced.
    """
    out = _real(out)
    _check(out, overwrite, marker, inputs)
    base, mark, query = out.partition("?") if storage.is_uri(out) else (out, "", "")
    workshop = f"{base}.{uuid.uuid4().hex[:8]}{storage.PARTIAL_SUFFIX}{mark}{query}"
    system, path = storage.resolve(workshop)
    try:
        system.create_dir(path)  # Now, so that a place that cannot be written is known before the work.
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(storage.without_credentials(f"Cannot write {out!r}: {reason}")) from None
    draft = storage.join(workshop, "new")
    try:
        yield draft
    except BaseException:
        system.delete_dir(path)
        raise
    try:
        _check(out, overwrite, marker, inputs)
    except FileExistsError:
        message = f"{out!r} has appeared meanwhile, so the result is left at {draft!r}."
        raise FileExistsError(storage.without_credentials(message)) from None
    if storage.is_folder(out) or storage.is_file(out):
        move(out, storage.join(workshop, "old"))
    move(draft, out)
    system.delete_dir(path)


def move(source: str, target: str) -> None:
    (system, old), (_, new) = storage.resolve(source), storage.resolve(target)
    if storage.is_folder(source) and system.type_name in ("s3", "gcs", "abfs"):  # These cannot rename a folder.
        fs.copy_files(old, new, source_filesystem=system, destination_filesystem=system)
        system.delete_dir(old)
    else:
        system.move(old, new)


def _check(out: str, overwrite: bool, marker: str, inputs: Sequence[str | None]) -> None:
    place = repr(storage.without_credentials(out))
    for given in map(_real, filter(None, inputs)):
        if f"{given}/".startswith(f"{out.rstrip('/')}/") or out.startswith(f"{given}/"):
            raise ValueError(f"--out {place} overlaps {storage.without_credentials(given)!r}, which is an input.")
    files = storage.list_files(out, recursive=True) if storage.is_folder(out) else None
    foreign = (name for name in files or () if not name.rpartition("/")[2].startswith(("part-", "_", ".")))
    if files and (marker not in files or set(foreign) - {marker}):
        raise FileExistsError(f"{place} is a folder with other files in it. Give --out a new name.")
    if (files or storage.is_file(out)) and not overwrite:
        raise FileExistsError(f"{place} exists. Give --out a new name, or pass --overwrite to replace it.")
    system, path = storage.resolve(out)
    if system.get_file_info(path).type == fs.FileType.Unknown:
        raise ValueError(f"--out {place} is a device or a pipe. Give the name of a file.")


def _real(location: str) -> str:
    system, path = storage.resolve(location)
    return os.path.realpath(path) if isinstance(system, fs.LocalFileSystem) else location.rstrip("/")
