"""Moving bytes on many channels at once, from one thread."""

from __future__ import annotations

import os
import select
from collections import deque
from collections.abc import Iterable, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

from distnn.exchange.errors import ChannelTimeout

if TYPE_CHECKING:
    from distnn.exchange.channel import Channel

PIECE_BYTES = 64 << 20  # Keeps each system call below 2 GiB.
_RECHECK_S = 0.25  # A descriptor that is closed and reused under a waiting thread would never wake it.


def transfer(
    sends: Mapping[Channel, Iterable[Any]],
    receives: Mapping[Channel, Iterable[Any]],
    timeout_s: float,
    spin_s: float = 0.0,
) -> None:
    """Send and fill all the buffers, interleaved, so that two ends which both send first do not deadlock.

    When no byte has moved for `timeout_s`, the unfinished channels are closed and named in a ChannelTimeout.
    """
    unsent = {channel: rest for channel, buffers in sends.items() if not channel.push(rest := _pieces(buffers))}
    unread = {channel: rest for channel, buffers in receives.items() if not channel.pull(rest := _pieces(buffers))}
    while unsent or unread:
        wanted = dict.fromkeys(unread, select.POLLIN)
        for channel in unsent:
            wanted[channel] = wanted.get(channel, 0) | select.POLLOUT
        ready = wait_for(wanted, timeout_s, spin_s)
        if not ready:
            for channel in wanted:
                channel.close()
            raise silence(wanted, timeout_s)
        for channel in ready:
            if channel in unsent and channel.push(unsent[channel]):
                del unsent[channel]
            if channel in unread and channel.pull(unread[channel]):
                del unread[channel]


def wait_for(wanted: Mapping[Channel, int], wait_s: float, spin_s: float = 0.0) -> list[Channel]:
    """The channels whose poll events occur, or that are closed, within `wait_s`.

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


def silence(channels: Iterable[Channel], timeout_s: float) -> ChannelTimeout:
    names = [channel.name for channel in channels]
    others = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ChannelTimeout(f"No response from {', '.join(names[:5])}{others} for {timeout_s:g} s.")


def _pieces(buffers: Iterable[Any]) -> deque[memoryview]:
    pieces: deque[memoryview] = deque()
    for buffer in buffers:
        view = memoryview(buffer)
        if view.nbytes:
            view = view.cast("B")
            while len(view) > PIECE_BYTES:
                pieces.append(view[:PIECE_BYTES])
                view = view[PIECE_BYTES:]
            pieces.append(view)
    return pieces
