"""Files, by local path or by any URI that `pyarrow.fs` knows (file, HDFS, S3, GCS, Azure)."""

import contextlib
import errno
import functools
import os
import re
import uuid
from collections.abc import Iterator
from typing import BinaryIO
from urllib.parse import quote, unquote

import pyarrow
from pyarrow import fs

Location = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"  # A killed writer leaves such a file behind; nothing reads it.

_URI = re.compile(r"file:/|hdfs:/|[A-Za-z][A-Za-z0-9+.-]+://")
_ROOT_AND_PATH = re.compile(r"([^:]+:(?://[^/]*)?)(.*)", re.DOTALL)


def is_uri(location: Location) -> bool:
    return _URI.match(os.fspath(location)) is not None


def without_credentials(text: Location) -> str:
    """A location or a message as it may be logged: `s3://key:secret@bucket` becomes `s3://bucket`."""
    text = re.sub(r"(?<=[?&]sig=)[^&'\s]+", "...", os.fspath(text))  # Azure's shared access signature.
    return re.sub(r"(?<=://)[^/@:]*:[^@]*@", "", text)


def absolute(location: Location) -> str:
    """The same place, named so that a process with another working directory finds it."""
    return os.fspath(location) if is_uri(location) else os.path.abspath(os.path.expanduser(location))


def resolve(location: Location) -> tuple[fs.FileSystem, str]:
    """The file system that holds `location`, and the path within it."""
    if not is_uri(location):
        return fs.LocalFileSystem(), absolute(location)
    uri = re.sub(r"^s3[an]://", "s3://", os.fspath(location))  # Hadoop's names for S3.
    base, mark, options = uri.partition("?")
    root, inner = _ROOT_AND_PATH.fullmatch(base).groups()  # type: ignore[union-attr]
    try:
        system, top = _connect(f"{root}/{mark}{options}", os.getpid())
    except pyarrow.ArrowInvalid as error:
        raise ValueError(without_credentials(f"Cannot open '{location}': {error}")) from None
    return system, top.rstrip("/") + unquote(inner).rstrip("/") or "/"


@functools.lru_cache(maxsize=16)
def _connect(root: str, pid: int) -> tuple[fs.FileSystem, str]:
    """One client per bucket or host, as making one costs round trips. A forked process must make its own."""
    return fs.FileSystem.from_uri(root)


def join(folder: Location, name: str) -> str:
    """The location of `name` in `folder`. A URI keeps its options (`?region=...`)."""
    if not is_uri(folder):
        return os.path.join(folder, name)
    base, mark, options = os.fspath(folder).partition("?")
    return f"{base.removesuffix('/')}/{quote(name)}{mark}{options}"


def _info(location: Location) -> fs.FileInfo:
    system, path = resolve(location)
    return system.get_file_info(path)


def is_file(location: Location) -> bool:
    return _info(location).type == fs.FileType.File


def is_folder(location: Location) -> bool:
    return _info(location).type == fs.FileType.Directory


def list_files(folder: Location, recursive: bool = False) -> list[str]:
    """The sorted names, relative to `folder`, of the files in it. A missing folder has none."""
    system, path = resolve(folder)
    prefix = path.rstrip("/") + "/"
    found = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
    return sorted(info.path.removeprefix(prefix) for info in found if info.type == fs.FileType.File)


def open_file(location: Location) -> pyarrow.NativeFile:
    """A seekable reader, with `size()` and `read_at(count, offset)`."""
    system, path = resolve(location)
    kind = system.get_file_info(path).type
    if kind == fs.FileType.NotFound:
        raise FileNotFoundError(errno.ENOENT, "No such file", without_credentials(location))
    if kind == fs.FileType.Directory:
        raise IsADirectoryError(errno.EISDIR, "Expected a file, but found a folder", without_credentials(location))
    return system.open_input_file(path)


def read_bytes(location: Location) -> bytes:
    with open_file(location) as file:
        return file.read()


def remove(location: Location) -> None:
    """Deletes a file, if it is there."""
    system, path = resolve(location)
    with contextlib.suppress(FileNotFoundError):
        system.delete_file(path)


@contextlib.contextmanager
def write_atomically(location: Location) -> Iterator[BinaryIO]:
    """A binary writer whose bytes appear at `location` all at once, when the block ends without an error.

    Missing folders are made. Until then, and after any failure, a file that was there stays whole.
    """
    system, path = resolve(location)
    local = isinstance(system, fs.LocalFileSystem)
    if local:
        path = os.path.realpath(path)  # Write through a link, which a rename would replace.
    kind = system.get_file_info(path).type
    if kind == fs.FileType.Directory:
        raise IsADirectoryError(errno.EISDIR, "Expected a file, but found a folder", without_credentials(location))
    if kind == fs.FileType.Unknown:
        raise ValueError(f"Cannot write '{location}': it is a device or a pipe. Give the name of a file.")
    folder = os.path.dirname(path)
    partial = os.path.join(folder, f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        if system.type_name not in ("s3", "gcs", "abfs"):  # An object store needs no folders, and may forbid them.
            system.create_dir(folder)
        with open(partial, "wb") if local else system.open_output_stream(partial, compression=None) as file:
            yield file
            if local:
                file.flush()
                os.fsync(file.fileno())  # Or a power cut could keep the new name and lose the bytes.
        system.move(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            system.delete_file(partial)
        if isinstance(error, OSError) and error.errno:
            raise OSError(
                error.errno, f"Cannot write '{without_credentials(location)}': {os.strerror(error.errno)}"
            ) from error
        raise
