"""A task's control connection to the driver."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
from dataclasses import asdict, dataclass
from typing import TypeVar

from distnn.exchange import Address, Channel, ChannelError, Credentials, Sum, connect
from distnn.exchange.frames import Frame
from distnn.kernels.memory import Array
from distnn.spark.messages import Arrays, Message, pack_by_replica, pack_report
from distnn.train.evaluation import Scores
from distnn.train.history import Record
from distnn.train.loop import Report
from distnn.train.snapshot import Position
from distnn.train.timing import REFRESH_S

S = TypeVar("S", bound=Sum)

_BEAT_S = 2.0


@dataclass(frozen=True)
class Invitation:
    """Lets a task into one launch."""

    address: Address
    credentials: Credentials
    launch: int
    timeout_s: float

    def connect(self, role: str, task: int) -> Channel:
        channel = connect(self.address, self.credentials, self.timeout_s)
        channel.name = f"the driver ({self.address})"
        channel.send({"launch": self.launch, "role": role, "task": task, "host": socket.gethostname()})
        return channel


class DriverLink:
    """The `Supervisor` of a task's step loop.

    A thread trades heartbeats with the driver, so the loop itself sends nothing between snapshots. The driver ends a
    launch by closing the connection: from then on every wait of the task, in its sum too, raises ChannelError.
    """

    def __init__(self, channel: Channel, task: int) -> None:
        self.own_host = channel.own_host
        self._channel = channel
        self._beat_s = min(REFRESH_S if task == 0 else _BEAT_S, channel.timeout_s / 4)  # Task 0 feeds the progress bar.
        self._replies: queue.Queue[Frame | None] = queue.Queue()
        self._ticks = 0
        self._position: Position | None = None
        self._sum: Sum | None = None
        self._cut: str | None = None
        self._thread = threading.Thread(target=self._listen, name="distnn-link", daemon=True)
        self._thread.start()

    def tick(self, position: Position | None = None) -> None:
        if self._cut:
            raise ChannelError(self._cut)
        self._ticks += 1
        self._position = position

    def save(self, report: Report) -> list[Array]:
        return list(self.ask("snapshot", *pack_report(report)).arrays.values())

    def end_epoch(self, scores: dict[int, Scores]) -> Record | None:
        return self.ask("scores", {}, pack_by_replica(scores)).message["record"]

    def ask(self, kind: str, message: Message, arrays: Arrays | None = None) -> Frame:
        """Waits for as long as the driver answers heartbeats: the deadlines for the other tasks are the driver's."""
        self._channel.send({"kind": kind, **message}, arrays)
        reply = self._replies.get()
        if reply is None:
            raise ChannelError(self._cut)
        return reply

    def guard(self, gradient_sum: S) -> S:
        """Ties the sum's life to the connection's."""
        self._sum = gradient_sum
        self.tick()
        return gradient_sum

    def report(self, kind: str, message: Message) -> None:
        """Says why this task gives up, and stays until the driver has heard: leaving would hide that behind a loss."""
        with contextlib.suppress(ChannelError):
            self._channel.send({"kind": kind, **message})
        self.wait_for_dismissal()

    def wait_for_dismissal(self) -> None:
        self._thread.join()

    def close(self) -> None:
        self._channel.close()
        self._thread.join()
        if self._sum:
            self._sum.close()

    def _listen(self) -> None:
        channel = self._channel
        try:
            while True:
                position = self._position and asdict(self._position)
                channel.send({"kind": "beat", "ticks": self._ticks, "position": position})
                self._take(channel.receive())
                while channel.poll(self._beat_s):
                    self._take(channel.receive())
        except ChannelError as error:
            self._cut = str(error)
        channel.close()
        self._replies.put(None)
        if self._sum:
            self._sum.close()

    def _take(self, frame: Frame) -> None:
        if frame.message.get("kind") != "beat":
            self._replies.put(frame)
