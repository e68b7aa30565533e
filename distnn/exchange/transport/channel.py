"""Connections on which every wait has a deadline, and `transfer`, which serves many of them from one thread."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import ssl
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from time import monotonic
from typing import Any

import numpy as np

from distnn.exchange.transport import frames

SPIN_S = 3e-4  # How long a task polls in a sum before it sleeps.

_PIECE_BYTES = 64 << 20  # Keeps each system call below 2 GiB.
_PIECES_PER_CALL = 16
_RECHECK_S = 0.25  # A descriptor that is closed and reused under a waiting thread would never wake it.
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class ChannelError(ConnectionError):
    """The other end is gone, unreachable or not authenticated, or this end was closed."""


class ChannelTimeout(ChannelError):
    """The other end made no progress in time."""


class Channel:
    """Carries frames or raw bytes over a connected socket. Get one from `connect` or `Listener.accept`.

    Several threads may `send` while one receives, and any thread may `close`, which ends all waits. A transfer fails
    with ChannelTimeout when no byte has moved for `timeout_s`, and with ChannelError otherwise. Either closes the
    channel.
    """

    def __init__(self, sock: socket.socket, name: str, timeout_s: float) -> None:
        self.name = name
        self.timeout_s = timeout_s
        self.local = sock.family == socket.AF_UNIX  # Both ends are on one host, so they can share memory.
        self.own_host = ""  # Set by `connect`: an address at which others can reach this end's host.
        self.fd = sock.fileno()
        self.closed = False
        self.encrypted = False
        self._socket: Any = sock
        self._socket_lock = threading.Lock()  # OpenSSL allows one call at a time, and none may follow `close`.
        self._send_lock = threading.Lock()
        sock.setblocking(False)
        if not self.local:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Mapping[str, Any], arrays: Mapping[str, np.ndarray] | None = None) -> None:
        buffers = frames.encode(message, arrays or {})
        with self._send_lock:
            self.write(*buffers)

    def receive(self, wait_s: float | None = None) -> frames.Frame:
        """Returns the next frame.

        If none starts within `wait_s`, by default `timeout_s`, this raises ChannelTimeout and the channel stays open.
        """
        wait_s = self.timeout_s if wait_s is None else wait_s
        if not self.poll(wait_s):
            raise ChannelTimeout(f"Nothing came from {self.name} for {wait_s:g} s.")
        try:
            return frames.decode(self.read)
        except ValueError as error:
            self.close()
            raise ChannelError(f"A frame from {self.name} was refused: {error}.") from None

    def poll(self, wait_s: float = 0.0) -> bool:
        """Returns whether data, or the end of the connection, can be read within `wait_s`."""
        with self._socket_lock:
            if self.closed or (self.encrypted and self._socket.pending()):
                return True
        return bool(_wait_for({self: select.POLLIN}, wait_s))

    def write(self, *buffers: Any) -> None:
        """Sends contiguous buffers without a frame, to an end that knows their sizes."""
        transfer({self: buffers}, {}, self.timeout_s)

    def read(self, *buffers: Any) -> None:
        transfer({}, {self: buffers}, self.timeout_s)

    def send_descriptor(self, fd: int) -> None:
        """Passes an open file to the other end of a local channel."""
        self._when_ready(select.POLLOUT, lambda: socket.send_fds(self._socket, [b"\0"], [fd]))

    def receive_descriptor(self) -> int:
        _, fds, _, _ = self._when_ready(select.POLLIN, lambda: socket.recv_fds(self._socket, 1, 1))
        if not fds:
            raise self._lost("it did not share its memory")
        return fds[0]

    def start_tls(self, context: ssl.SSLContext, server: bool) -> None:
        def wrap() -> None:
            self._socket = context.wrap_socket(self._socket, server_side=server, do_handshake_on_connect=False)
            self.encrypted = True

        self._when_ready(select.POLLOUT, wrap)
        self._when_ready(select.POLLIN, self._socket.do_handshake)

    def close(self) -> None:
        with self._socket_lock:
            self.closed = True
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # Unlike close, this wakes a thread that polls it.
            self._socket.close()

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _advance(self, pieces: deque[memoryview], sending: bool) -> bool:
        """Sends or fills `pieces` as far as it can without waiting, and removes them. Returns whether all are done."""
        while pieces:
            try:
                with self._socket_lock:
                    count = self._move(pieces, sending)
            except _WOULD_BLOCK:
                return False
            except OSError as error:
                raise self._lost(error) from None
            if count == 0:
                raise self._lost("the other end closed it")
            while pieces and count >= len(pieces[0]):
                count -= len(pieces.popleft())
            if count:
                pieces[0] = pieces[0][count:]
        return True

    def _move(self, pieces: deque[memoryview], sending: bool) -> int:
        if self.encrypted:
            return self._move_records(pieces, sending)
        if len(pieces) == 1:
            return self._socket.send(pieces[0]) if sending else self._socket.recv_into(pieces[0])
        several = list(islice(pieces, _PIECES_PER_CALL))
        return self._socket.sendmsg(several) if sending else self._socket.recvmsg_into(several)[0]

    def _move_records(self, pieces: deque[memoryview], sending: bool) -> int:
        """Moves TLS records, which OpenSSL does one at a time. TCP_CORK would make this 20 times slower under BBR."""
        call, moved = self._socket.send if sending else self._socket.recv_into, 0
        try:
            for piece in islice(pieces, _PIECES_PER_CALL):
                while piece:
                    if not (count := call(piece)):
                        return moved
                    piece, moved = piece[count:], moved + count
        except _WOULD_BLOCK:
            if not moved:
                raise
        return moved

    def _when_ready(self, event: int, call: Any) -> Any:
        while True:
            try:
                with self._socket_lock:
                    return call()
            except _WOULD_BLOCK as blocked:
                wanted = select.POLLOUT if isinstance(blocked, ssl.SSLWantWriteError) else event
                if not _wait_for({self: wanted}, self.timeout_s):
                    self.close()
                    raise ChannelTimeout(f"Nothing came from {self.name} for {self.timeout_s:g} s.") from None
            except OSError as error:
                raise self._lost(error) from None

    def _lost(self, cause: object) -> ChannelError:
        cause = "this end closed it" if self.closed else cause
        self.close()
        return ChannelError(f"The connection to {self.name} was lost: {cause}.")


def transfer(
    sends: Mapping[Channel, Iterable[Any]],
    receives: Mapping[Channel, Iterable[Any]],
    timeout_s: float,
    spin_s: float = 0.0,
) -> None:
    """Sends and fills all the buffers, interleaved, so that two ends which both send first do not deadlock.

    When no byte has moved for `timeout_s`, the unfinished channels are closed and named in a ChannelTimeout.
    """
    unsent = {end: rest for end, data in sends.items() if not end._advance(rest := _pieces(data), sending=True)}
    unread = {end: rest for end, data in receives.items() if not end._advance(rest := _pieces(data), sending=False)}
    while unsent or unread:
        wanted = dict.fromkeys(unread, select.POLLIN)
        for channel in unsent:
            wanted[channel] = wanted.get(channel, 0) | select.POLLOUT
        ready = _wait_for(wanted, timeout_s, spin_s)
        if not ready:
            for channel in wanted:
                channel.close()
            raise timeout_error(wanted, timeout_s)
        for channel in ready:
            if channel in unsent and channel._advance(unsent[channel], sending=True):
                del unsent[channel]
            if channel in unread and channel._advance(unread[channel], sending=False):
                del unread[channel]


def _wait_for(wanted: Mapping[Channel, int], wait_s: float, spin_s: float = 0.0) -> list[Channel]:
    """Returns the channels whose poll events occur, or that are closed, within `wait_s`.

    For the first `spin_s` the thread stays awake, which saves the time that an idle core takes to wake.
    """
    poller = select.poll()
    channels = {}
    for channel, events in wanted.items():
        poller.register(channel.fd, events)
        channels[channel.fd] = channel
    start = monotonic()
    while True:
        waited_s = monotonic() - start
        spinning = waited_s < spin_s
        if occurred := poller.poll(0 if spinning else 1000 * min(max(wait_s - waited_s, 0), _RECHECK_S)):
            return [channels[fd] for fd, _ in occurred]
        if spinning:
            os.sched_yield()
        elif (closed := [channel for channel in wanted if channel.closed]) or waited_s >= wait_s:
            return closed


def timeout_error(channels: Iterable[Channel], timeout_s: float) -> ChannelTimeout:
    names = [channel.name for channel in channels]
    others = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ChannelTimeout(f"No response from {', '.join(names[:5])}{others} for {timeout_s:g} s.")


def _pieces(buffers: Iterable[Any]) -> deque[memoryview]:
    pieces: deque[memoryview] = deque()
    for buffer in buffers:
        view = memoryview(buffer)
        if view.nbytes:
            view = view.cast("B")
            while len(view) > _PIECE_BYTES:
                pieces.append(view[:_PIECE_BYTES])
                view = view[_PIECE_BYTES:]
            pieces.append(view)
    return pieces
