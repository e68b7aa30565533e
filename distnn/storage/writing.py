"""Replaces a file or a folder atomically, and keeps its permissions. Every such write goes through `replacing`."""

import contextlib
import errno
import os
import posixpath
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from pyarrow import fs

from distnn.storage.locations import Location, resolve, without_credentials

PARTIAL_SUFFIX = ".partial"  # A killed writer leaves such a file or folder behind; nothing reads it.

Check = Callable[[Iterable[str]], None]


class Store:
    """The operations that `replacing` needs, on one of pyarrow's file systems, which have no permissions.

    A mode is as `os.stat` gives it, with the type and the permissions, or 0 if the path does not exist.
    """

    moves_over_files = True

    def __init__(self, system: Any) -> None:
        self._system = system

    def mode(self, path: str) -> int:
        kinds = {fs.FileType.File: stat.S_IFREG, fs.FileType.Directory: stat.S_IFDIR}
        return kinds.get(self._system.get_file_info(path).type, 0)

    def modes(self, folder: str) -> dict[str, int]:
        """Returns the modes of the folder's entries, by name."""
        raise NotImplementedError

    def set_mode(self, path: str, mode: int) -> None:
        pass

    def copy_access(self, source: str, target: str) -> None:
        """Gives `target` the owner, group and permissions of `source`, as far as that is allowed."""

    def make_folder(self, path: str) -> None:
        if self._system.type_name not in ("s3", "gcs", "abfs"):  # An object store needs none, and may forbid them.
            self._system.create_dir(path)

    def create(self, path: str, private: bool) -> BinaryIO:
        return self._system.open_output_stream(path, compression=None)

    def flush(self, path: str) -> None:
        """Syncs a file to the disk. Otherwise a power cut could keep its new name and lose its bytes."""

    def move(self, source: str, target: str) -> None:
        self._system.move(source, target)

    def delete(self, path: str) -> None:
        (self._system.delete_dir if stat.S_ISDIR(self.mode(path)) else self._system.delete_file)(path)


class LocalStore(Store):
    def __init__(self) -> None:
        super().__init__(fs.LocalFileSystem())

    def mode(self, path: str) -> int:
        return os.lstat(path).st_mode if os.path.lexists(path) else 0

    def modes(self, folder: str) -> dict[str, int]:
        return {name: self.mode(f"{folder}/{name}") for name in os.listdir(folder)}

    def set_mode(self, path: str, mode: int) -> None:
        os.chmod(path, stat.S_IMODE(mode))

    def copy_access(self, source: str, target: str) -> None:
        old, new = os.stat(source), os.stat(target)
        for owner in (-1, old.st_uid) if os.name == "posix" else ():
            with contextlib.suppress(OSError):  # Only a member may set the group, and only root the owner.
                os.chown(target, owner, old.st_gid)
        with contextlib.suppress(OSError) if old.st_mode == new.st_mode else contextlib.nullcontext():
            shutil.copystat(source, target)  # With the access control list. Some mounts have fixed modes, and refuse.
            os.utime(target)
        if os.stat(target).st_gid != old.st_gid:  # Another group gets only what everyone has.
            self.set_mode(target, old.st_mode & (~0o070 | old.st_mode << 3))

    def create(self, path: str, private: bool) -> BinaryIO:
        return open(path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600 if private else 0o666))

    def flush(self, path: str) -> None:
        with open(path, "rb" if os.name == "posix" else "rb+") as file:
            os.fsync(file.fileno())


def store_of(location: Location) -> tuple[Store, str]:
    system, path = resolve(location)
    if isinstance(system, fs.LocalFileSystem):
        return LocalStore(), os.path.realpath(path).replace(os.sep, "/")  # A rename would replace a link itself.
    return Store(system), path


def write_bytes(location: Location, content: bytes) -> None:
    """Writes a whole file with `write_atomically`."""
    with write_atomically(location) as file:
        file.write(content)


@contextlib.contextmanager
def write_atomically(location: Location) -> Iterator[BinaryIO]:
    """Yields a binary file whose bytes appear at `location` all at once, when the block ends without an error.

    Missing folders are made. Until then, and after any failure, a file that was there stays whole.
    """
    (store, path), shown = store_of(location), without_credentials(location)
    if stat.S_ISDIR(mode := store.mode(path)):
        raise IsADirectoryError(errno.EISDIR, "Expected a file, but found a folder", shown)
    with _naming_errors(shown), replacing(store, path, shown) as draft, store.create(draft, private=bool(mode)) as file:
        yield file


@contextlib.contextmanager
def replacing(store: Store, path: str, shown: str, check: Check | None = None) -> Iterator[str]:
    """Yields a free path to write at. If the block ends without an error, what it wrote takes the place of `path`.

    With `check`, the draft may be a folder, and another program such as Spark may write it. It is then made inside a
    scratch folder, which is closed to all who cannot read what it replaces. `check` gets the existing names, as `_walk`
    gives them, before and after the block, and raises if they must not be replaced.
    """
    old, token = _checked_modes(store, path, shown, check), uuid.uuid4().hex
    stem = f"{path}.{token[:8]}" if check else posixpath.join(posixpath.dirname(path), f".{token}")
    scratch = stem + PARTIAL_SUFFIX
    draft, backup = f"{scratch}/new" if check else scratch, f"{scratch}/old"
    try:
        with _naming_errors(shown):  # An unwritable location fails before the work is done.
            store.make_folder(posixpath.dirname(draft))
        default_mode = store.mode(scratch) if check else 0o777
        closed = sum(bits for bits in (0o070, 0o007) if any(bits & 0o044 & ~mode for mode in old.values()))
        if check and closed:
            store.set_mode(scratch, default_mode & ~closed)
        yield draft
    except BaseException:
        with contextlib.suppress(Exception):
            store.delete(scratch)
        raise
    try:
        old = _checked_modes(store, path, shown, check)
        _sync_and_set_access(store, draft, path, old, default_mode)
        if old and (stat.S_ISDIR(old[""]) or not store.moves_over_files):
            store.move(path, backup)
        store.move(draft, path)
    except BaseException as error:
        if not check:
            store.delete(scratch)
            raise
        if store.mode(backup) and not store.mode(path):
            store.move(backup, path)
        if isinstance(error, Exception):
            raise OSError(f"Cannot replace '{shown}', so the result is left at '{draft}': {error}") from error
        raise
    if check:
        store.delete(scratch)


def _walk(store: Store, path: str, name: str = "", mode: int = 0) -> Iterator[tuple[str, int]]:
    """Yields the names and modes of `path` itself (""), and of all below it ("/data", "/data/part-0")."""
    if mode := mode or store.mode(path):
        yield name, mode
    for child, child_mode in sorted(store.modes(path + name).items()) if stat.S_ISDIR(mode) else ():
        yield from _walk(store, path, f"{name}/{child}", child_mode)


def _checked_modes(store: Store, path: str, shown: str, check: Check | None) -> dict[str, int]:
    """Returns the modes of what would be replaced. For `check`, any name but a plain file's ends in a slash."""
    modes: dict[str, int] = {}

    def names() -> Iterator[str]:
        for name, mode in _walk(store, path):
            if not (name or stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                raise ValueError(f"Cannot write '{shown}': it is a device or a pipe. Give the name of a file.")
            modes[name] = mode
            yield name if stat.S_ISREG(mode) else f"{name}/"

    (check or list)(names())
    return modes


def _sync_and_set_access(store: Store, draft: str, path: str, old: dict[str, int], default_mode: int) -> None:
    """Syncs the draft's files, and gives each file or folder the access of the old one of the same name.

    Without one, it gets that of the most private old one of its type, or else at most `default_mode`, as Spark ignores
    the umask.
    """
    strictest = {stat.S_IFMT(old[name]): name for name in sorted(old, key=lambda name: -(old[name] & 0o077))}
    for name, mode in reversed(list(_walk(store, draft))):
        if stat.S_ISREG(mode):
            store.flush(draft + name)
        kind = stat.S_IFMT(mode)
        if (like := name if stat.S_IFMT(old.get(name, 0)) == kind else strictest.get(kind)) is not None:
            store.copy_access(path + like, draft + name)
        elif mode & ~default_mode & 0o077:
            store.set_mode(draft + name, mode & (default_mode | ~0o077))


@contextlib.contextmanager
def _naming_errors(shown: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, f"Cannot write '{shown}': {os.strerror(error.errno)}") from error
