"""Resolves paths and URIs, shows them without credentials, and reads the files that they name."""

import contextlib
import errno
import functools
import os
import re
from urllib.parse import quote, unquote

import pyarrow
from pyarrow import fs

Location = str | os.PathLike[str]

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+:/"  # One letter is a Windows drive.
_ROOT_AND_PATH = re.compile(r"([^:]+:(?://[^/]*)?)(.*)", re.DOTALL)
# A password may hold any character, so it runs to the last "@". Digits are a port, which a bucket does not have.
_LOGIN = re.compile(r"^(s3\w?:/+(?=[^/?]*:)|(?!(?:file|hdfs):/[^/])[^:]+://?(?=[^/?\[]*:(?!\d+(?:[/?]|$)))).*@", re.S)
_PUBLIC_OPTION = re.compile(r"(region|scheme|endpoint_override|project_id|user|allow_\w+)=((?!@|%40).)*")


class _Redacted(str):
    """A URI that shows no credentials when it is printed or saved as text. Only `_full` reads them."""

    full: str


def without_credentials(location: Location) -> str:
    """Returns a location that is safe to show or save: `s3://key:secret@bucket?sig=secret` becomes `s3://bucket`.

    The result still opens with those credentials, also after `join`, `absolute` or pickling, but not after `str`.
    """
    full = _full(location)
    if not is_uri(full):
        return full
    # Where it is unclear what follows the password, the rest might name someone else's bucket.
    public = f"{full.partition(':')[0]}://..." if _is_ambiguous(full) else _LOGIN.sub(r"\1", full)
    base, _, query = public.partition("?")
    options = "&".join(filter(_PUBLIC_OPTION.fullmatch, query.split("&")))
    shown = _Redacted(f"{base}?{options}" if options else base)
    shown.full = full
    return full if shown == full else shown


def hide_credentials(text: str) -> str:
    """Returns `text` with the credentials removed from each URI in it."""
    return re.sub(rf"{_SCHEME}[^\s'\"]*", lambda uri: without_credentials(uri[0]), text)


def _is_ambiguous(uri: str) -> bool:
    return bool((login := _LOGIN.match(uri)) and re.search("[/?]", login[0][login.end(1) :]))


def _full(location: Location) -> str:
    return location.full if isinstance(location, _Redacted) else os.fspath(location)


def is_uri(location: Location) -> bool:
    return re.match(_SCHEME, os.fspath(location)) is not None


def absolute(location: Location) -> str:
    """Returns the same location in a form that does not depend on the working directory."""
    return without_credentials(location) if is_uri(location) else os.path.abspath(os.path.expanduser(location))


def join(folder: Location, name: str) -> str:
    """Returns the location of `name` in `folder`. A URI keeps its options (`?region=...`)."""
    return extend(folder, f"/{name}") if is_uri(folder) else os.path.join(folder, name)


def extend(location: Location, suffix: str) -> str:
    """Returns the location with `suffix` appended to its path."""
    if not is_uri(location):
        return os.fspath(location) + suffix
    base, mark, options = _full(location).partition("?")
    return without_credentials(f"{base.removesuffix('/')}{quote(suffix)}{mark}{options}")


def split(location: Location) -> tuple[str, str]:
    """Returns the folder that holds `location`, and its name there. A URI's root is its own folder, with no name."""
    if not is_uri(location):
        return os.path.split(absolute(location))
    base, mark, options = _full(location).partition("?")
    root, inner = _ROOT_AND_PATH.fullmatch(base).groups()  # type: ignore[union-attr]
    folder, _, name = inner.rstrip("/").rpartition("/")
    return without_credentials(f"{root}{folder}/{mark}{options}"), unquote(name)


def resolve(location: Location) -> tuple[fs.FileSystem, str]:
    """Returns the file system that holds `location`, and the path within it."""
    if not is_uri(location):
        return fs.LocalFileSystem(), absolute(location)
    uri = re.sub(r"^s3[an]:", "s3:", _full(location))  # Hadoop's names for S3.
    base, mark, options = uri.partition("?")
    root, inner = _ROOT_AND_PATH.fullmatch(base).groups()  # type: ignore[union-attr]
    if root.lower().startswith("dbfs:"):
        problem = "Only Spark knows dbfs:. Give the path as /dbfs/... or /Volumes/..., which Databricks mounts."
    elif "//" not in root and root not in ("file:", "hdfs:"):
        problem = f"'{root}/' is no scheme that distnn knows. For a URI, write '{root}//', in a str and not a Path."
    elif _is_ambiguous(uri) or root.count("@") > 1:
        problem = "Its password is ambiguous. Percent-encode it, and write any other '@' as %40."
    else:
        try:
            system, top = _connect(f"{root}/{mark}{options}", os.getpid())
            return system, top.rstrip("/") + unquote(inner).rstrip("/") or "/"
        except pyarrow.ArrowInvalid as error:  # It repeats the URI, so it must not become this error's context.
            problem = hide_credentials(str(error).replace(root, without_credentials(root)))
    raise ValueError(f"Cannot open '{without_credentials(location)}': {problem}")


@functools.lru_cache(maxsize=16)
def _connect(root: str, pid: int) -> tuple[fs.FileSystem, str]:
    """Returns a cached client for a bucket or host, as making one is slow. `pid` gives a forked process its own."""
    if root.rstrip("/") in ("hdfs:", "viewfs:"):  # `from_uri` would not look up Hadoop's fs.defaultFS.
        return fs.HadoopFileSystem("default", 0), "/"
    return fs.FileSystem.from_uri(re.sub(r"^file://[^/]*@", "file://", root))  # A local file needs no login.


def _info(location: Location) -> fs.FileInfo:
    system, path = resolve(location)
    return system.get_file_info(path)


def is_file(location: Location) -> bool:
    return _info(location).type == fs.FileType.File


def is_folder(location: Location) -> bool:
    return _info(location).type == fs.FileType.Directory


def list_files(folder: Location, recursive: bool = False) -> list[str]:
    """Returns the sorted names, relative to `folder`, of the files in it. A missing folder has none."""
    system, path = resolve(folder)
    prefix = path.replace(os.sep, "/").rstrip("/") + "/"  # On Windows too, Arrow lists with forward slashes.
    found = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
    return sorted(info.path.removeprefix(prefix) for info in found if info.type == fs.FileType.File)


def open_file(location: Location) -> pyarrow.NativeFile:
    """Returns a seekable reader, with `size()` and `read_at(count, offset)`."""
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
