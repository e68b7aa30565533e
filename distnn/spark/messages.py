"""What tasks and the driver tell each other, as frames: JSON and raw arrays, never pickle."""

import dataclasses
import socket
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from distnn.exchange import ChannelTimeout
from distnn.kernels.memory import Array
from distnn.train.crew import ReplicaError
from distnn.train.loop import Report
from distnn.train.snapshot import Position

Message = dict[str, Any]
Arrays = dict[str, Array]

_MAX_ERROR_CHARACTERS = 20_000
_KEPT_KINDS: tuple[type[Exception], ...] = (FloatingPointError, ValueError, TypeError, MemoryError, RuntimeError)


def pack_report(report: Report) -> tuple[Message, Arrays]:
    arrays = pack_by_replica(report.extras)
    if report.weights is not None:
        arrays |= {"weights": report.weights, **{f"optimizer/{k}": v for k, v in report.optimizer_state.items()}}
    position = dataclasses.asdict(report.position)
    message = {"position": position, "seconds": report.seconds, "checksum": report.checksum}
    return message | {"replicas": list(report.extras)}, arrays


def unpack_report(message: Message, arrays: Arrays) -> Report:
    extras = unpack_by_replica(arrays)
    return Report(
        Position(**message["position"]),
        message["seconds"],
        message["checksum"],
        {replica: extras.get(replica, []) for replica in message["replicas"]},
        arrays.get("weights"),
        {name.removeprefix("optimizer/"): array for name, array in arrays.items() if name.startswith("optimizer/")},
    )


def pack_by_replica(lists: Mapping[int, Sequence[Array]]) -> Arrays:
    return {f"replica/{index}/{place}": array for index, own in lists.items() for place, array in enumerate(own)}


def unpack_by_replica(arrays: Arrays) -> dict[int, list[Array]]:
    lists = defaultdict(list)
    for name, array in arrays.items():  # A frame keeps their order.
        if name.startswith("replica/"):
            lists[int(name.split("/")[1])].append(array)
    return dict(lists)


def pack_loss(error: Exception) -> Message:
    """A failed connection, which another launch may well outlast."""
    return {"text": str(error), "silent": isinstance(error, ChannelTimeout)}


def pack_error(error: BaseException, task: int) -> Message:
    """An error that another launch would only repeat, with where it happened and its traceback."""
    place = f"Task {task}"
    if isinstance(error, ReplicaError) and error.__cause__:
        place, error = f"Replica {error.replica}", error.__cause__
    elif isinstance(error, FloatingPointError):  # The loop's own, which every task raises alike.
        return {"error": FloatingPointError.__name__, "text": str(error)}
    kind = next((kind for kind in _KEPT_KINDS if isinstance(error, kind)), RuntimeError)
    summary = f"{place} on {socket.gethostname()} raised {type(error).__name__}: {error}"[:_MAX_ERROR_CHARACTERS]
    trace = "".join(traceback.format_exception(error))[-_MAX_ERROR_CHARACTERS:]
    return {"error": kind.__name__, "text": f"{summary}\n\nOn the executor:\n{trace}"}


def unpack_error(message: Message) -> Exception:
    return next(kind for kind in _KEPT_KINDS if kind.__name__ == message["error"])(message["text"])
