"""cct-nn's sources: endless, unshuffled streams of batches from files of byte records, as leaves of a computation."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Integral
from typing import Any

import numpy as np

from distnn import storage
from distnn.autodiff.field import DifferentiableField
from distnn.data.pixels import scale_bytes
from distnn.data.records import RecordFile, find_records

RESOURCE_PATH = "src/main/resources/"

logger = logging.getLogger("distnn")


class _ByteSource(DifferentiableField):
    """The schedule that data and labels share. A subclass turns a batch of records into its value."""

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
        self.field_count = None if field_count is None else _whole("field_count", field_count, 0)
        self.update_period = _whole("update_period", update_period, 1)
        self.header_len = _whole("header_len", header_len, 0)
        self.offset, self.stride = _whole("offset", offset, 0), _whole("stride", stride, 1)
        self.reset_state = _whole("reset_state", reset_state, 0)
        self._batch_size = _whole("batch_size", batch_size, 1)
        if offset >= stride:
            raise ValueError(f"offset={offset} must be below stride={stride}: worker i of n takes offset=i, stride=n.")

        self.records: RecordFile = find_records(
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
    """Batches of `batch_size` consecutive records. `forward` is float32 `(B, *field_shape, vector_len)`, byte / 255.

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
        self.field_shape = tuple(_whole("Each side of field_shape", side, 1) for side in field_shape)
        self.vector_len = _whole("vector_len", vector_len, 1)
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
        self.num_classes = _whole("num_classes", num_classes, 1)
        if num_classes > 256:
            raise ValueError(f"A label is one byte, so num_classes is at most 256, but it is {num_classes}.")
        schedule = update_period, header_len, resource_path, pipelined, offset, stride, reset_state
        super().__init__(path, batch_size, field_count, *schedule, record_shape=(), num_classes=self.num_classes)

    def _value(self, records: np.ndarray) -> np.ndarray:
        return (records[:, None] == np.arange(self.num_classes)).astype(np.float32)


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but it is {value!r}.")
    return int(value)
