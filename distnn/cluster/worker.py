"""Runs in each task: it loads the task's rows, joins the driver, and trains or evaluates the task's replicas.

A task that fails returns, and says why. If it raised, Spark would retry it in vain and drop its warm Python worker, as
it also does with a task that leaves input unread.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from distnn.cluster import protocol
from distnn.cluster.backend import TaskFailure
from distnn.cluster.protocol import ConnectInfo, ConnectionLost, Heartbeat, Raised, Ready, ToDriver, Validated
from distnn.data.shards import IncompleteShard, Piece, Shard, ShardLoader
from distnn.data.summary import Summary
from distnn.exchange import Channel, ChannelError, DriverSum, LocalSum, PeerSum, Sum, SumSpec, Unreachable
from distnn.kernels.memory import Array
from distnn.pytorch.module import free_gpu_memory
from distnn.train.config import Plan, Recipe
from distnn.train.evaluation import Scores, score_shards
from distnn.train.history import Record
from distnn.train.loop import REFRESH_S, Report, StepLoop
from distnn.train.replica import Blueprint, Cache, ReplicaThreads
from distnn.train.state import Position, Snapshot

S = TypeVar("S", bound=Sum)

_HEARTBEAT_S = 2.0
_HEARTBEATS_PER_S = 10  # From all tasks together, as far as the timeout allows.


@dataclass(frozen=True)
class Assignment:
    """The settings that are sent with each task of a launch. They are small."""

    info: ConnectInfo
    summaries: list[Summary]
    tasks: int
    exchange: str
    spec: SumSpec


@dataclass(frozen=True)
class Work:
    """The model and the range of steps to train. They are large, so a task fetches them only once it is admitted."""

    blueprint: Blueprint
    plan: Plan
    snapshot: Snapshot
    until: int

    @classmethod
    def of(cls, blueprint: Blueprint, settings: tuple[Plan, int], snapshot: Snapshot) -> Work:
        return cls(blueprint, settings[0], snapshot, settings[1])


@dataclass(frozen=True)
class Task:
    """What the engine gives one task: its number, its rows, its CPUs, and a folder for rows that exceed memory."""

    number: int
    pieces: Iterator[Piece]
    threads: int = 1
    spill_folder: str | None = None


@dataclass(frozen=True)
class Unfinished:
    """What a task returns in place of its replicas if it did not finish."""

    reason: str
    unreachable: bool = False


class InputLost(Exception):
    """The stream of rows broke off, as it does when Spark kills the task or cannot fetch a block."""


def train(task: Task, assignment: Assignment, fetch: Callable[[], Work]) -> Cache | Unfinished:
    """Takes part in a launch, and returns the task's replicas without their weights."""
    try:
        channel = assignment.info.connect("task", task.number)
    except ChannelError as error:
        result: Cache | Unfinished = Unfinished(str(error), unreachable=True)
    else:
        with closing(DriverLink(channel, task.number == 0, assignment.tasks)) as link:
            result = _take_part(task, assignment, fetch, link)
    free_gpu_memory()
    deque(task.pieces, maxlen=0)
    return result


def prepare(
    task: Task,
    summaries: list[Summary],
    replicas: int,
    fetch: Callable[[], Work],
    stack: ExitStack,
    tick: Callable[[], None],
) -> tuple[StepLoop, Work]:
    """Loads the task's rows, which `stack` frees, and makes its replicas. `tick` is called for each piece."""
    # pyspark takes a broken stream of rows for its end, so missing rows are a failure to retry, not an error.
    try:
        training, *validation = _load(task, summaries, replicas, stack, tick)
    except IncompleteShard as error:
        raise ChannelError(f"Task {task.number} did not get all of its rows. {error}") from None
    if not training or any(shards.keys() != training.keys() for shards in validation):
        raise ChannelError(f"Task {task.number} did not get all of its rows.")
    work = fetch()
    return StepLoop(work.plan, work.blueprint, work.snapshot, training, validation[0] if validation else {}), work


def hold_slot(info: ConnectInfo, number: int) -> None:
    """Holds a slot that has come free, until the fit is ready to move onto it."""
    with contextlib.suppress(ChannelError), closing(DriverLink(info.connect("reserve", number))) as link:
        link.wait_until_dismissed()


def evaluate(
    task: Task, summary: Summary, replicas: int, fetch: Callable[[], tuple[Blueprint, Recipe, Array]]
) -> dict[int, Scores] | Raised:
    """Returns the scores of the task's shards, or the error that kept it from them."""
    with ExitStack() as stack:
        try:
            [shards] = _load(task, [summary], replicas, stack, lambda: None)
            stack.callback(free_gpu_memory)
            blueprint, recipe, weights = fetch()
            with ReplicaThreads(list(shards), task.threads) as threads:
                return score_shards(blueprint.scoring_replicas(shards, weights, recipe.loss), shards, recipe, threads)
        except InputLost:
            raise
        except IncompleteShard as error:
            raise TaskFailure(f"Task {task.number} did not get all of its rows. {error}") from None
        except Exception as error:
            return Raised.of(error, task.number)


def gather_scores(results: Iterable[dict[int, Scores] | Raised], summary: Summary, replicas: int) -> dict[int, Scores]:
    """Joins on the driver what each task's `evaluate` has returned."""
    scores: dict[int, Scores] = {}
    for result in results:
        if isinstance(result, Raised):
            raise result.error()
        scores |= result
    if len(scores) != min(replicas, summary.rows):
        raise TaskFailure("A task did not get all of its rows.")
    return scores


def _take_part(task: Task, assignment: Assignment, fetch: Callable[[], Work], link: DriverLink) -> Cache | Unfinished:
    try:
        if link.reply().admitted:
            return _train(task, assignment, fetch, link)
    except InputLost:
        raise
    except ChannelError as error:
        link.give_up(ConnectionLost.of(error, "peers" if isinstance(error, Unreachable) else "task"))
        return Unfinished(str(error))
    except Exception as error:
        link.give_up(Raised.of(error, task.number))
        return Unfinished(f"Task {task.number} failed.")
    # A speculative copy must not succeed, or Spark would kill the task that it copies, nor fail over and over.
    link.wait_until_dismissed()
    raise RuntimeError(f"Another attempt of task {task.number} took part in the fit.")


def _train(task: Task, assignment: Assignment, fetch: Callable[[], Work], link: DriverLink) -> Cache:
    with ExitStack() as stack:
        loop, work = prepare(task, assignment.summaries, assignment.spec.replicas, fetch, stack, link.tick)
        loop.run(_join_sum(assignment, task.number, list(loop.cache.replicas), link), link, task.threads, work.until)
    return loop.cache.released()


def _load(
    task: Task, summaries: list[Summary], replicas: int, stack: ExitStack, tick: Callable[[], None]
) -> list[dict[int, Shard]]:
    loaders = {summary.name: ShardLoader(summary, replicas, task.spill_folder) for summary in summaries}
    while True:
        try:
            piece = next(task.pieces, None)
        except (EOFError, OSError) as error:
            raise InputLost(f"The stream of rows to task {task.number} broke off.") from error
        if piece is None:
            break
        tick()
        loaders[piece.name].add(piece)
    loaded = [loader.finish() for loader in loaders.values()]
    for shards in loaded:
        for shard in shards.values():
            stack.callback(shard.close)
    return loaded


def _join_sum(assignment: Assignment, task: int, replicas: list[int], link: DriverLink) -> Sum:
    spec, info = assignment.spec, assignment.info
    if assignment.tasks > 1 and assignment.exchange == "peer":
        peer = link.guard(PeerSum(spec, replicas, info.credentials, link.own_host))
        peer.join(task, assignment.tasks, link.ask(Ready(replicas, peer.address)).root)
        return peer
    is_alone = assignment.tasks == 1
    own = link.guard(LocalSum(spec) if is_alone else DriverSum(spec, replicas, info.connect("sum", task)))
    link.ask(Ready(replicas, None))
    return own


class DriverLink:
    """A task's connection to the driver, and the `Supervisor` of its step loop.

    A thread exchanges heartbeats, so the loop itself sends nothing between snapshots. The driver ends a launch by
    closing the connection. From then on every wait of the task, also in its sum, raises ChannelError.
    """

    def __init__(self, channel: Channel, shows_progress: bool = False, tasks: int = 1) -> None:
        self.own_host = channel.own_host
        self._channel = channel
        gap_s = REFRESH_S if shows_progress else max(_HEARTBEAT_S, tasks / _HEARTBEATS_PER_S)
        self._heartbeat_s = min(gap_s, channel.timeout_s / 4)
        self._replies: queue.Queue[object] = queue.Queue()
        self._ticks = 0
        self._position: Position | None = None
        self._sum: Sum | None = None
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._listen, name="distnn-link", daemon=True)
        self._thread.start()

    def tick(self, position: Position | None = None) -> None:
        if self._failure:
            raise ChannelError(self._failure)
        self._ticks += 1
        self._position = position

    def save(self, report: Report) -> list[Array]:
        return self.ask(report).extras

    def end_epoch(self, scores: dict[int, Scores]) -> Record | None:
        return self.ask(Validated(scores)).record

    def ask(self, message: ToDriver) -> Any:
        protocol.send(self._channel, message)
        return self.reply()

    def reply(self) -> Any:
        """Waits for as long as the driver answers heartbeats, as the driver keeps the other tasks' deadlines."""
        if (reply := self._replies.get()) is None:
            raise ChannelError(self._failure)
        return reply

    def guard(self, gradient_sum: S) -> S:
        """Closes the sum when the connection ends."""
        self._sum = gradient_sum
        self.tick()
        return gradient_sum

    def give_up(self, reason: ConnectionLost | Raised) -> None:
        """Says why, and stays until the driver has heard. If the task left, the driver might see only that."""
        with contextlib.suppress(ChannelError):
            protocol.send(self._channel, reason)
        self.wait_until_dismissed()

    def wait_until_dismissed(self) -> None:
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
                protocol.send(channel, Heartbeat(self._ticks, self._position and replace(self._position)))
                self._receive()
                while channel.poll(self._heartbeat_s):
                    self._receive()
        except ChannelError as error:
            self._failure = str(error)
        channel.close()
        self._replies.put(None)
        if self._sum:
            self._sum.close()

    def _receive(self) -> None:
        if not isinstance(message := protocol.receive(self._channel), Heartbeat):
            self._replies.put(message)
