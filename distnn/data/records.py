"""Files of fixed-size byte records, read by range."""

import importlib.resources
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from distnn import storage


@dataclass(frozen=True)
class RecordFile:
    """Where some records are. It holds no open file, so it travels to executors, which each read their own range."""

    location: str
    shape: tuple[int, ...]
    count: int
    header_len: int = 0
    packaged: bool = False
    num_classes: int | None = None  # For labels: every byte must be below it.

    def __len__(self) -> int:
        return self.count

    def read(self, start: int, stop: int) -> np.ndarray:
        """The records from `start` up to `stop`, as uint8 `(stop - start, *shape)`."""
        if not 0 <= start <= stop <= self.count:
            raise ValueError(f"'{self.location}' has {self.count} records, so it has none from {start} to {stop}.")
        size = math.prod(self.shape)
        with _open(self.location, self.packaged) as file:
            file.seek(self.header_len + start * size)
            content = file.read((stop - start) * size)
        if len(content) != (stop - start) * size:
            raise ValueError(f"'{self.location}' had {self.count} records, but now ends before record {stop - 1}.")
        records = np.frombuffer(content, np.uint8).reshape(stop - start, *self.shape)
        if self.num_classes is not None and (wrong := np.flatnonzero(records >= self.num_classes)).size:
            raise ValueError(
                f"Record {start + wrong[0]} of '{self.location}' has the label {records[wrong[0]]}, "
                f"but with {self.num_classes} classes labels run from 0 to {self.num_classes - 1}."
            )
        return records


def find_records(
    path: storage.Location,
    prefix: str,
    shape: tuple[int, ...],
    count: int | None,
    header_len: int,
    num_classes: int | None = None,
) -> RecordFile:
    """The records at `path`, else at `prefix + path`, else in the resource `package/name`, which needs `count`."""
    name = storage.without_credentials(path)
    places = [name] if storage.is_uri(name) else [name, storage.without_credentials(prefix + name)]
    location = next((storage.absolute(place) for place in places if storage.is_file(place)), None)
    packaged = location is None
    if packaged and not _is_resource(name):
        raise FileNotFoundError(
            f"There is no file {' or '.join(map(repr, places))}, and no packaged resource {name!r}."
        )
    location = location or name

    with _open(location, packaged) as file:
        gzipped = file.read(3) == b"\x1f\x8b\x08" and location.lower().endswith(".gz")
        file.seek(0, os.SEEK_END)
        file_bytes = file.tell()
    if gzipped:
        raise ValueError(f"'{location}' is gzipped, so it cannot be read by range. Unpack it first.")
    size = math.prod(shape)
    found, rest = divmod(file_bytes - header_len, size)
    if rest or found < 1:
        raise ValueError(
            f"'{location}' has {file_bytes} bytes, which is not a header of {header_len} and whole records of {size}. "
            "Check header_len and the record's shape; the file may be truncated."
        )
    if packaged:
        if count is None or not 0 < count <= found:
            raise ValueError(
                f"The packaged resource '{name}' needs a field_count from 1 to {found}, but it is {count}."
            )
        found = count
    return RecordFile(location, shape, found, header_len, packaged, num_classes)


def _resource(name: str) -> Any:
    package, _, inner = name.lstrip("/").partition("/")
    return importlib.resources.files(package).joinpath(inner)


def _is_resource(name: str) -> bool:
    try:
        return "/" in name.lstrip("/") and _resource(name).is_file()
    except (ImportError, TypeError, ValueError):
        return False


def _open(location: str, packaged: bool) -> Any:
    return _resource(location).open("rb") if packaged else storage.open_file(location)
