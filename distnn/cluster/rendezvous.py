"""The driver's end of the tasks' connections. Its threads only read, echo heartbeats and queue the other messages."""

from __future__ import annotations

import contextlib
import queue
import threading
from time import monotonic

from distnn.cluster.protocol import Admission, ConnectInfo, ConnectionLost, Heartbeat, Hello, ToTask, receive, send
from distnn.exchange import Aggregator, Channel, ChannelError, Credentials, DropRule, Listener, SumSpec
from distnn.train.state import Position


class Server:
    """One fit's port. It lets in the tasks of the newest launch, and turns those of older ones away."""

    def __init__(self, listener: Listener, credentials: Credentials) -> None:
        self._listener, self._credentials = listener, credentials
        self._newest: Rendezvous | None = None
        threading.Thread(target=self._accept, name="distnn-server", daemon=True).start()

    def new_launch(self, timeout_s: float) -> Rendezvous:
        launch = self._newest.info.launch + 1 if self._newest else 0
        self._newest = Rendezvous(ConnectInfo(self._listener.address, self._credentials, launch, timeout_s))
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
            hello, rendezvous = receive(channel), self._newest
            if rendezvous and isinstance(hello, Hello) and hello.launch == rendezvous.info.launch:
                return rendezvous.serve(channel, hello)
        channel.close()


class Rendezvous:
    """The connections of one launch. Closing it tells all its tasks to return.

    `inbox` gets each message with the number of its task. A connection to the driver's sum puts its `Hello` there.
    """

    def __init__(self, info: ConnectInfo) -> None:
        self.info = info
        self.inbox: queue.Queue[tuple[int, object]] = queue.Queue()
        self.tasks: dict[int, Channel] = {}
        self.reserves: set[Channel] = set()
        self.position: Position | None = None  # Task 0's, as of its last heartbeat.
        self.joined_at = self.progressed_at = monotonic()
        self._sums: dict[int, Channel] = {}
        self._channels: list[Channel] = []
        self._aggregator: Aggregator | None = None
        self._lock = threading.Lock()
        self._admitting = True

    def serve(self, channel: Channel, hello: Hello) -> None:
        """Runs on the connection's own thread, until the connection ends."""
        channel.timeout_s = self.info.timeout_s
        channel.name = hello.host if hello.role == "sum" else f"task {hello.task} on {hello.host}"
        with self._lock:
            if not self._admitting:
                return channel.close()
            self._channels.append(channel)
            if hello.role == "sum":
                self._sums[hello.task] = channel
                return self.inbox.put((hello.task, hello))
            admitted = hello.role == "task" and self.tasks.setdefault(hello.task, channel) is channel
        if admitted:
            self.joined_at = self.progressed_at = monotonic()
        elif hello.role == "reserve":
            self.reserves.add(channel)
        try:
            send(channel, Admission(admitted))
            self._read(channel, hello.task, admitted)
        except ChannelError as error:
            self.reserves.discard(channel)
            if admitted:
                self.inbox.put((hello.task, ConnectionLost.of(error, "driver")))
            channel.close()

    def aggregate(self, spec: SumSpec, drop_percentage: float) -> None:
        """Starts the thread that sums gradients on the driver. Every task must have connected to the sum."""
        channels = [channel for _, channel in sorted(self._sums.items())]
        drop = DropRule(drop_percentage) if drop_percentage else None
        aggregator = self._aggregator = Aggregator(spec, channels, drop)

        def serve() -> None:
            try:
                aggregator.run()
            except Exception as error:
                self.inbox.put((-1, ConnectionLost.of(error, "sum")))

        threading.Thread(target=serve, name="distnn-sum", daemon=True).start()

    def tell(self, message: ToTask) -> None:
        for channel in self.tasks.values():
            with contextlib.suppress(ChannelError):  # The thread that reads it reports the failure.
                send(channel, message)

    def stop_admitting(self) -> None:
        """Turns away whoever comes from now on, such as a task that Spark runs again to restore a lost partition."""
        with self._lock:
            self._admitting = False

    def close(self) -> None:
        self.stop_admitting()
        for channel in self._channels:
            channel.close()
        if self._aggregator:
            self._aggregator.close()

    def _read(self, channel: Channel, task: int, admitted: bool) -> None:
        ticks = 0
        while True:
            message = receive(channel)
            if isinstance(message, Heartbeat):
                send(channel, message)
                if message.ticks != ticks:
                    ticks, self.progressed_at = message.ticks, monotonic()
                    if task == 0 and message.position:
                        self.position = message.position
            elif admitted:
                self.inbox.put((task, message))
            del message  # A snapshot is large, and the next message may be far off.
