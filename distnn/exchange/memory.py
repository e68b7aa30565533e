"""Arrays that processes on one host share.

They have no name in any file system and are passed over a channel, so only a proven peer can map one, and the kernel
frees it with its last process, however that ends.
"""

from __future__ import annotations

import mmap
import os

import numpy as np

from distnn.exchange.channel import Channel


class SharedRows:
    """A 2-D `array` to `lend` over local channels; unless `shared`, an ordinary one. Unwritten rows cost nothing."""

    def __init__(self, rows: int, size: int, dtype: type, shared: bool) -> None:
        self._file = None
        if shared:
            self._file = open(os.memfd_create("distnn"), "r+b", buffering=0)  # noqa: SIM115
            self._file.truncate(max(rows * size * np.dtype(dtype).itemsize, 1))
        self.array = _map(self._file.fileno(), rows, size, dtype) if self._file else np.empty((rows, size), dtype)

    def lend(self, channel: Channel) -> None:
        assert self._file
        channel.send_descriptor(self._file.fileno())

    def __enter__(self) -> SharedRows:
        return self

    def __exit__(self, *_: object) -> None:
        """End the lending. The array lives for as long as anyone refers to it."""
        if self._file:
            self._file.close()


def borrow(channel: Channel, rows: int, size: int, dtype: type) -> np.ndarray:
    """The array that the other end lends."""
    fd = channel.receive_descriptor()
    try:
        return _map(fd, rows, size, dtype)
    finally:
        os.close(fd)


def _map(fd: int, rows: int, size: int, dtype: type) -> np.ndarray:
    return (
        np.frombuffer(mmap.mmap(fd, 0), dtype, rows * size).reshape(rows, size) if size else np.empty((rows, 0), dtype)
    )
