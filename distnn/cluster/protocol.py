"""Lists every message between a task and the driver, in the order in which they are sent.

A launch is one attempt to run a fit's tasks, from a snapshot. Messages travel as JSON and raw arrays, never as pickles.
"""

from __future__ import annotations

import socket
import traceback
import typing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from distnn.exchange import Address, Channel, ChannelTimeout, Credentials, connect
from distnn.kernels.memory import Array
from distnn.train.evaluation import Scores
from distnn.train.history import Record
from distnn.train.loop import Report
from distnn.train.replica import ReplicaError
from distnn.train.state import Position

# A task connects once for control, and once more to the driver's sum. A reserve holds a free slot for the fit.
Role = Literal["task", "sum", "reserve"]

# Who saw a connection fail. "peers" are tasks that were connecting to each other.
Witness = Literal["driver", "sum", "peers", "task"]

_MAX_ERROR_CHARACTERS = 20_000
_ERROR_TYPES: tuple[type[Exception], ...] = (FloatingPointError, ValueError, TypeError, MemoryError, RuntimeError)


@dataclass(frozen=True)
class ConnectInfo:
    """What a task needs to join one launch. It comes with the task, and is not a message."""

    address: Address
    credentials: Credentials
    launch: int
    timeout_s: float

    def connect(self, role: Role, task: int) -> Channel:
        channel = connect(self.address, self.credentials, self.timeout_s)
        channel.name = f"the driver ({self.address})"
        send(channel, Hello(self.launch, role, task, socket.gethostname()))
        return channel


@dataclass(frozen=True)
class Hello:
    """Opens every connection to the driver."""

    launch: int
    role: Role
    task: int
    host: str


@dataclass(frozen=True)
class Admission:
    """Answers a task's `Hello`. A second attempt of the same task is not admitted."""

    admitted: bool


@dataclass(frozen=True)
class Heartbeat:
    """A task sends it regularly, and the driver echoes it. `ticks` grows whenever the task has done some work."""

    ticks: int
    position: Position | None


@dataclass(frozen=True)
class Ready:
    """The task has loaded the rows of these replicas. With the peer exchange, it listens at `address`."""

    replicas: list[int]
    address: Address | None


@dataclass(frozen=True)
class Start:
    """Answers `Ready`, once every task has sent it. `root` is task 0's address."""

    root: Address | None


@dataclass(frozen=True)
class Resume:
    """Answers a task's `Report` of a snapshot, with the extra parameters averaged over all replicas."""

    extras: list[Array]


@dataclass(frozen=True)
class Validated:
    """The task has ended an epoch, with these validation scores for its replicas."""

    scores: dict[int, Scores]


@dataclass(frozen=True)
class NextEpoch:
    """Answers `Validated` with the epoch's record, or with None if training is over."""

    record: Record | None


@dataclass(frozen=True)
class ConnectionLost:
    """A connection has failed. Another launch may well succeed."""

    text: str
    timed_out: bool
    seen_by: Witness

    @classmethod
    def of(cls, error: Exception, seen_by: Witness) -> ConnectionLost:
        return cls(str(error), isinstance(error.__cause__ or error, ChannelTimeout), seen_by)


@dataclass(frozen=True)
class Raised:
    """A task has raised an error that another launch would only repeat."""

    type_name: str
    text: str

    @classmethod
    def of(cls, error: BaseException, task: int) -> Raised:
        place = f"Task {task}"
        if isinstance(error, ReplicaError) and error.__cause__:
            place, error = f"Replica {error.replica}", error.__cause__
        elif isinstance(error, FloatingPointError):  # It comes from the step loop, so every task raises it alike.
            return cls(FloatingPointError.__name__, str(error))
        kind = next((kind for kind in _ERROR_TYPES if isinstance(error, kind)), RuntimeError)
        summary = f"{place} on {socket.gethostname()} raised {type(error).__name__}: {error}"[:_MAX_ERROR_CHARACTERS]
        trace = "".join(traceback.format_exception(error))[-_MAX_ERROR_CHARACTERS:]
        return cls(kind.__name__, f"{summary}\n\nOn the executor:\n{trace}")

    def error(self) -> Exception:
        return next(kind for kind in _ERROR_TYPES if kind.__name__ == self.type_name)(self.text)


ToDriver = Hello | Heartbeat | Ready | Report | Validated | ConnectionLost | Raised
ToTask = Admission | Heartbeat | Start | Resume | NextEpoch
Message = ToDriver | ToTask

_RECORD_TYPES = {kind.__name__: kind for kind in (*typing.get_args(Message), Position, Address)}


def send(channel: Channel, message: Message) -> None:
    arrays: dict[str, np.ndarray] = {}
    channel.send(_encode(message, arrays), arrays)


def receive(channel: Channel) -> Message:
    return _decode(*channel.receive())


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Returns JSON in which each object has one key, which names its type. Arrays are moved into `arrays`."""
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = value
        return {"array": name}
    if isinstance(value, dict):
        return {"dict": [[key, _encode(each, arrays)] for key, each in value.items()]}
    if type(value) in _RECORD_TYPES.values():
        fields = value if isinstance(value, tuple) else vars(value).values()
        return {type(value).__name__: _encode(list(fields), arrays)}
    return [_encode(each, arrays) for each in value] if isinstance(value, list | tuple) else value


def _decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if not isinstance(value, dict):
        return [_decode(each, arrays) for each in value] if isinstance(value, list) else value
    [(kind, content)] = value.items()
    if kind == "array":
        return arrays[content]
    return dict(_decode(content, arrays)) if kind == "dict" else _RECORD_TYPES[kind](*_decode(content, arrays))
