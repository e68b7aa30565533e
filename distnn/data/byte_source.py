"""Reads files of fixed-size byte records.

`ByteDataSource` and `ByteLabelSource` come from cct-nn. Each is an input field of a computation, and steps through its
file in batches, endlessly and without shuffling. A fit takes a pair of them, and reads their files by range.
"""

import importlib.resources
import logging
import math
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from distnn import storage
from distnn.arguments import whole_number
from distnn.autodiff.field import DifferentiableField
from distnn.data.values import scale_bytes

RESOURCE_PATH = "src/main/resources/"

logger = logging.getLogger("distnn")


@dataclass(frozen=True)
class RecordFile:
    """Describes a file of records. It keeps no file open, so it can be sent to executors, which read their ranges."""

    location: str
    shape: tuple[int, ...]
    count: int
    header_len: int = 0
    packaged: bool = False
    num_classes: int | None = None  # If the records are labels, every byte must be below this.

    def __len__(self) -> int:
        return self.count

    def read(self, start: int, stop: int) -> np.ndarray:
        """Reads the records from `start` up to `stop`, as uint8 `(stop - start, *shape)`."""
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


def _find_records(
    path: storage.Location,
    prefix: str,
    shape: tuple[int, ...],
    count: int | None,
    header_len: int,
    num_classes: int | None = None,
) -> RecordFile:
    """Looks for records at `path`, at `prefix + path`, and last in the resource `package/name`, which needs `count`."""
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


class _ByteSource(DifferentiableField):
    """Steps through the batches of a file. A subclass turns a batch of records into the field's value."""

    def __init__(
        self,
        path: storage.Location,
        batch_size: int,
        field_count: int | None,
        update_period: int,
        header_len: int,
        resource_path: str,
        pipelined: bool,
        offset: int,
        stride: int,
        reset_state: int,
        *,
        record_shape: tuple[int, ...],
        num_classes: int | None = None,
    ) -> None:
        super().__init__(np.empty(0, np.float32))
        path = storage.without_credentials(path) if storage.is_uri(path) else path
        self.path, self.resource_path, self.pipelined = path, storage.without_credentials(resource_path), pipelined
        self.field_count = None if field_count is None else whole_number("field_count", field_count, 0)
        self.update_period = whole_number("update_period", update_period, 1)
        self.header_len = whole_number("header_len", header_len, 0)
        self.offset, self.stride = whole_number("offset", offset, 0), whole_number("stride", stride, 1)
        self.reset_state = whole_number("reset_state", reset_state, 0)
        self._batch_size = whole_number("batch_size", batch_size, 1)
        if offset >= stride:
            raise ValueError(f"offset={offset} must be below stride={stride}: worker i of n takes offset=i, stride=n.")

        self.records: RecordFile = _find_records(
            path, resource_path, record_shape, self.field_count, self.header_len, num_classes
        )
        self._cycle_batches, unused = divmod(len(self.records), self._batch_size * self.stride)
        if not self._cycle_batches:
            raise ValueError(
                f"'{path}' has {len(self.records)} records, but batch_size={batch_size} and stride={stride} "
                f"need at least {batch_size * stride}."
            )
        if unused:
            logger.warning(
                "Stepping through '%s' never reaches its last %d records; a fit uses them all.", path, unused
            )
        self._start: int | None = None
        self._ahead: tuple[int, Future[np.ndarray]] | None = None
        self.reset()

    def step(self) -> None:
        """Advances one tick. `forward` becomes another array, so what was computed from the old one stays right."""
        self._go_to(self.tick + 1)

    def reset(self) -> None:
        """Returns to the tick `reset_state`."""
        self._go_to(self.reset_state)

    def _go_to(self, tick: int) -> None:
        start, following = self._first_record(tick), self._first_record(tick + 1)
        if start != self._start:
            ahead, self._ahead = self._ahead, None
            self.forward = ahead[1].result() if ahead and ahead[0] == start else self._read(start)
            self._start, self._total_derivative = start, None
        self.tick = tick
        if self.pipelined and following != start:
            reader = ThreadPoolExecutor(1, "distnn-read-ahead")
            self._ahead = following, reader.submit(self._read, following)
            reader.shutdown(wait=False)  # Its thread ends with the read, so a source needs no closing.

    def _first_record(self, tick: int) -> int:
        batch = tick // self.update_period % self._cycle_batches
        return (self.offset + batch * self.stride) * self._batch_size

    def _read(self, start: int) -> np.ndarray:
        return self._value(self.records.read(start, start + self._batch_size))

    def _value(self, records: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ahead": None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}('{self.path}', shape={self.shape}, tick={self.tick})"


class ByteDataSource(_ByteSource):
    """Gives batches of consecutive records. `forward` is float32 `(B, *field_shape, vector_len)`, each byte / 255.

    After `header_len` bytes, the file holds records of `prod(field_shape) * vector_len` bytes, vector index fastest.
    It is looked for at `path`, then at `resource_path + path`, then as the packaged resource `package/name`, which
    alone needs `field_count`. The source visits every `stride`-th batch from batch `offset`, holds each for
    `update_period` ticks, and wraps around; it starts at tick `reset_state`. `pipelined` reads one tick ahead.
    """

    def __init__(
        self,
        path: storage.Location,
        field_shape: Sequence[int],
        vector_len: int,
        batch_size: int,
        field_count: int | None = None,
        update_period: int = 1,
        header_len: int = 0,
        resource_path: str = RESOURCE_PATH,
        pipelined: bool = True,
        offset: int = 0,
        stride: int = 1,
        reset_state: int = 0,
    ) -> None:
        if np.ndim(field_shape) != 1 or len(field_shape) > 3:
            raise ValueError(
                f"field_shape must be a tuple of 0 to 3 sides, such as (28, 28), but it is {field_shape!r}."
            )
        self.field_shape = tuple(whole_number("Each side of field_shape", side, 1) for side in field_shape)
        self.vector_len = whole_number("vector_len", vector_len, 1)
        schedule = update_period, header_len, resource_path, pipelined, offset, stride, reset_state
        super().__init__(path, batch_size, field_count, *schedule, record_shape=(*self.field_shape, self.vector_len))

    def _value(self, records: np.ndarray) -> np.ndarray:
        return scale_bytes(records)


class ByteLabelSource(_ByteSource):
    """Steps as `ByteDataSource` does, over 0-based label bytes. `forward` is one-hot, `(B, num_classes)`."""

    def __init__(
        self,
        path: storage.Location,
        num_classes: int,
        batch_size: int,
        field_count: int | None = None,
        update_period: int = 1,
        header_len: int = 0,
        resource_path: str = RESOURCE_PATH,
        pipelined: bool = True,
        offset: int = 0,
        stride: int = 1,
        reset_state: int = 0,
    ) -> None:
        self.num_classes = whole_number("num_classes", num_classes, 1)
        if num_classes > 256:
            raise ValueError(f"A label is one byte, so num_classes is at most 256, but it is {num_classes}.")
        schedule = update_period, header_len, resource_path, pipelined, offset, stride, reset_state
        super().__init__(path, batch_size, field_count, *schedule, record_shape=(), num_classes=self.num_classes)

    def _value(self, records: np.ndarray) -> np.ndarray:
        return (records[:, None] == np.arange(self.num_classes)).astype(np.float32)
