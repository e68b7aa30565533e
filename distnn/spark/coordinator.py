"""The driver's end of the control connections. Threads here only read, echo heartbeats and queue what they hear."""

from __future__ import annotations

import contextlib
import queue
import threading
from dataclasses import dataclass, field
from time import monotonic

from distnn.exchange import Channel, ChannelError, ChannelTimeout, Credentials, Listener
from distnn.spark.link import Invitation
from distnn.spark.messages import Arrays, Message
from distnn.train.snapshot import Position


@dataclass
class Event:
    kind: str
    task: int = -1
    message: Message = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)


class Gathering:
    """The tasks of one launch. Closing it tells them all to return."""

    def __init__(self, invitation: Invitation) -> None:
        self.invitation = invitation
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.tasks: dict[int, Channel] = {}
        self.sums: dict[int, Channel] = {}
        self.spares: set[Channel] = set()
        self.position: Position | None = None  # Task 0's, as of its last heartbeat.
        self.joined_at = self.moved_at = monotonic()
        self._channels: list[Channel] = []
        self._lock = threading.Lock()
        self._closed = False

    def serve(self, channel: Channel, hello: Message) -> None:
        """Runs on the connection's own thread, until the connection ends."""
        role, task = hello["role"], hello["task"]
        channel.name = f"task {task} on {hello['host']}"
        with self._lock:
            if self._closed:
                return channel.close()
            self._channels.append(channel)
            if role == "sum":
                self.sums[task] = channel
                return self.events.put(Event("sum", task))
            admitted = role == "task" and self.tasks.setdefault(task, channel) is channel
        if admitted:
            self.joined_at = self.moved_at = monotonic()
        elif role == "spare":
            self.spares.add(channel)
        try:
            self._read(channel, task, admitted)
        except ChannelError as error:
            self.spares.discard(channel)
            if admitted:
                self.events.put(Event("cut", task, {"text": str(error), "silent": isinstance(error, ChannelTimeout)}))
            channel.close()

    def tell(self, message: Message, arrays: Arrays | None = None) -> None:
        for channel in self.tasks.values():
            with contextlib.suppress(ChannelError):  # Its reader reports the loss.
                channel.send(message, arrays)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for channel in self._channels:
            channel.close()

    def _read(self, channel: Channel, task: int, admitted: bool) -> None:
        ticks = 0
        while True:
            message, arrays = channel.receive()
            if message["kind"] == "join":
                channel.send({"admitted": admitted})
            elif message["kind"] == "beat":
                channel.send({"kind": "beat"})
                if message["ticks"] != ticks:
                    ticks, self.moved_at = message["ticks"], monotonic()
                    if task == 0 and message["position"]:
                        self.position = Position(**message["position"])
            elif admitted:
                self.events.put(Event(message["kind"], task, message, arrays))
            del message, arrays  # A snapshot is large, and the next message may be far off.


class Coordinator:
    """One fit's port. It lets the tasks of the newest launch in, and turns those of older ones away at once."""

    def __init__(self, listener: Listener, credentials: Credentials, timeout_s: float) -> None:
        self._listener, self._credentials, self._timeout_s = listener, credentials, timeout_s
        self._newest: Gathering | None = None
        threading.Thread(target=self._accept, name="distnn-coordinator", daemon=True).start()

    def gather(self) -> Gathering:
        launch = self._newest.invitation.launch + 1 if self._newest else 0
        self._newest = Gathering(Invitation(self._listener.address, self._credentials, launch, self._timeout_s))
        return self._newest

    def close(self) -> None:
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(ChannelError):
            while True:
                if channel := self._listener.accept(60):
                    threading.Thread(target=self._route, args=(channel,), name="distnn-control", daemon=True).start()

    def _route(self, channel: Channel) -> None:
        with contextlib.suppress(ChannelError):
            hello = channel.receive().message
            gathering = self._newest
            if gathering and hello.get("launch") == gathering.invitation.launch:
                return gathering.serve(channel, hello)
        channel.close()
