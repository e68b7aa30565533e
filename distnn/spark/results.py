"""Saves a stage or a table that Spark writes, atomically. It replaces only distnn's own results, and only if asked."""

import contextlib
import functools
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from distnn import storage
from distnn.storage.writing import Store, replacing, store_of

_PART = re.compile(  # The group is the id of the job that wrote it.
    r"part-\d{5,}-([\w-]*?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})[\w-]*"
    r"\.((csv|json|txt)(\.(gz|bz2|deflate|snappy|lz4|zst))?|(\w+\.)?parquet)"
)
_BOOKKEEPING = re.compile(r"_SUCCESS|_(started|committed)_(vacuum)?\d+|\.DS_Store")  # Hadoop's, Databricks', macOS's.


class Result(NamedTuple):
    """Describes the files that distnn writes at one location.

    `tables` are the folders that each hold the parts of one Spark job, such as "/data", or "" for the place itself.
    `files` are its other files. With neither it is one file. An earlier result is recognised by `marker`.
    """

    noun: str
    marker: str = ""
    tables: tuple[str, ...] = ()
    files: tuple[str, ...] = ()

    def check(self, shown: str, advice: str | None, names: Iterable[str]) -> None:
        """Raises unless the place is free, is an empty folder or, if `advice` is None, holds an earlier result."""
        jobs: dict[str, str] = {}
        found = []
        for name in names:
            if name != "/" and not self._owns(name, jobs):
                what = f"a folder with other files in it, such as {name[1:]!r}" if name else "a file"
                raise FileExistsError(f"{shown!r} is {what}. Only {self.noun} is replaced, so save under a new name.")
            found.append(name)
        if found in ([], ["/"]):
            return
        if self.marker not in found:
            raise FileExistsError(
                f"{shown!r} is a folder with other files in it than {self.noun}. Save under a new name."
            )
        if advice:
            raise FileExistsError(f"{shown!r} exists. {advice}")

    def _owns(self, name: str, jobs: dict[str, str]) -> bool:
        if not name or not self.tables:
            return not name and not self.tables
        folder, _, file = name.rpartition("/")
        file = re.sub(r"^\.(.+)\.crc$", r"\1", file)
        if part := _PART.fullmatch(file):  # Parts that someone has appended are another job's.
            return folder in self.tables and jobs.setdefault(folder, part[1]) == part[1]
        if not file:
            return folder in self.tables
        return f"{folder}/{file}" in self.files or bool(_BOOKKEEPING.fullmatch(file))


@contextlib.contextmanager
def saving(location: str, result: Result, advice: str | None, spark: Callable[[], Any]) -> Iterator[str]:
    """Yields where to write `result`, which then moves to `location`. `advice` is None to replace an earlier one.

    A path without a scheme is local. For any other, `spark` gives the session whose file systems are used.
    """
    check = functools.partial(result.check, location, advice)
    if not _is_local(location):
        path = spark_path(location).removesuffix("/")
        with replacing(HadoopStore(spark(), path), path, location, check) as draft:
            yield storage.extend(location, draft.removeprefix(path))
        return
    with replacing(*store_of(location), location, check) as draft:
        yield draft
        if not all(any(map(_PART.fullmatch, storage.list_files(draft + table))) for table in result.tables):
            raise OSError(f"The executors' files did not arrive at {location!r}. Save to a place that all hosts share.")


def spark_path(location: str) -> str:
    """Returns a URI, as Spark would look for a bare path on its default file system.

    Spark takes no escapes or options in it, and has credentials of its own.
    """
    if _is_local(location):
        return f"file://{storage.resolve(location)[1]}"
    return unquote(storage.without_credentials(location).partition("?")[0])


def escape_pattern(path: str) -> str:
    """Escapes the brackets and stars in a name, which Spark's readers would take for a pattern."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)


def _is_local(location: str) -> bool:
    return not storage.is_uri(location) or location.lower().startswith("file:")


class HadoopStore(Store):
    """Reaches the Hadoop file system of `location` through a classic session's JVM."""

    moves_over_files = False

    def __init__(self, spark: Any, location: str) -> None:
        self._hadoop = spark._jvm.org.apache.hadoop.fs
        self._path = self._hadoop.Path
        super().__init__(self._path(location).getFileSystem(spark._jsparkSession.sessionState().newHadoopConf()))

    def qualified(self, path: str) -> str:
        """Returns `path` as Spark resolves it: a URI, or a local path."""
        whole = self._system.makeQualified(self._path(path))
        return whole.toUri().getPath() if whole.toUri().getScheme() == "file" else whole.toUri().toString()

    def mode(self, path: str) -> int:
        return _mode(self._system.getFileStatus(self._path(path))) if self._system.exists(self._path(path)) else 0

    def modes(self, folder: str) -> dict[str, int]:
        return {status.getPath().getName(): _mode(status) for status in self._system.listStatus(self._path(folder))}

    def set_mode(self, path: str, mode: int) -> None:
        self._system.setPermission(self._path(path), self._hadoop.permission.FsPermission(mode & 0o1777))

    def copy_access(self, source: str, target: str) -> None:
        old, new = (self._system.getFileStatus(self._path(path)) for path in (source, target))
        if old.getGroup() != new.getGroup():
            self._system.setOwner(new.getPath(), None, old.getGroup())
        if old.hasAcl():
            listed = self._system.getAclStatus(old.getPath()).getEntries()
            whole = self._hadoop.permission.AclUtil.getAclFromPermAndEntries(old.getPermission(), listed)
            self._system.setAcl(new.getPath(), whole)
        elif _mode(old) != _mode(new):
            self.set_mode(target, _mode(old))

    def make_folder(self, path: str) -> None:
        self._system.mkdirs(self._path(path))

    def move(self, source: str, target: str) -> None:
        if not self._system.rename(self._path(source), self._path(target)):
            raise OSError(f"Spark's file system would not rename '{source}' to '{target}'.")

    def delete(self, path: str) -> None:
        self._system.delete(self._path(path), True)


def _mode(status: Any) -> int:
    return (stat.S_IFDIR if status.isDirectory() else stat.S_IFREG) | status.getPermission().toShort()
