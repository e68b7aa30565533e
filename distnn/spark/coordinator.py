"""The driver's end of the control connections. Threads here only read, echo heartbeats and queue what they hear."""

from __future__ import annotations

import contextlib
import queue
import threading
from dataclasses import dataclass, field
from time import monotonic

from distnn.exchange import Aggregator, Channel, ChannelError, Credentials, DropRule, Listener, SumSpec
from distnn.spark.link import Invitation
from distnn.spark.messages import Arrays, Message, pack_loss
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
        self.events: queue.Queue[Event] = queue.Queue()
        self.tasks: dict[int, Channel] = {}
        self._sums: dict[int, Channel] = {}
        self.spares: set[Channel] = set()
        self.position: Position | None = None  # Task 0's, as of its last heartbeat.
        self.joined_at = self.moved_at = monotonic()
        self._channels: list[Channel] = []
        self._aggregator: Aggregator | None = None
        self._lock = threading.Lock()
        self._sealed = False

    def serve(self, channel: Channel, hello: Message) -> None:
        """Runs on the connection's own thread, until the connection ends."""
        role, task = hello["role"], hello["task"]
        channel.timeout_s = self.invitation.timeout_s
        channel.name = hello["host"] if role == "sum" else f"task {task} on {hello['host']}"  # A sum adds the number.
        with self._lock:
            if self._sealed:
                return channel.close()
            self._channels.append(channel)
            if role == "sum":
                self._sums[task] = channel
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
                self.events.put(Event("cut", task, pack_loss(error)))
            channel.close()

    def aggregate(self, spec: SumSpec, drop_percentage: float) -> None:
        """Serves the "driver" sum on a thread, once every task has connected to it."""
        channels = [channel for _, channel in sorted(self._sums.items())]
        aggregator = self._aggregator = Aggregator(
            spec, channels, DropRule(drop_percentage) if drop_percentage else None
        )

        def serve() -> None:
            try:
                aggregator.run()
            except Exception as error:
                self.events.put(Event("broken", -1, pack_loss(error)))

        threading.Thread(target=serve, name="distnn-sum", daemon=True).start()

    def tell(self, message: Message, arrays: Arrays | None = None) -> None:
        for channel in self.tasks.values():
            with contextlib.suppress(ChannelError):  # Its reader reports the loss.
                channel.send(message, arrays)

    def seal(self) -> None:
        """Turns away whoever comes from now on, such as Spark's recomputation of a trained partition."""
        with self._lock:
            self._sealed = True

    def close(self) -> None:
        self.seal()
        for channel in self._channels:
            channel.close()
        if self._aggregator:
            self._aggregator.close()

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

    def __init__(self, listener: Listener, credentials: Credentials) -> None:
        self._listener, self._credentials = listener, credentials
        self._newest: Gathering | None = None
        threading.Thread(target=self._accept, name="distnn-coordinator", daemon=True).start()

    def gather(self, timeout_s: float) -> Gathering:
        launch = self._newest.invitation.launch + 1 if self._newest else 0
        self._newest = Gathering(Invitation(self._listener.address, self._credentials, launch, timeout_s))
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
