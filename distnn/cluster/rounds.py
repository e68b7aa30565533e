"""Trains one round in tasks that cannot reach the driver, as over Spark Connect.

A round is a job that starts from a snapshot, trains for a while, and returns later snapshots. Meanwhile task 0 takes
the driver's place: it sums the reports, writes the epochs' records and keeps the others' deadlines.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

from distnn.cluster import worker
from distnn.cluster.backend import Advanced, TaskFailure
from distnn.cluster.background import Background
from distnn.cluster.connected import ConnectedBackend, ExchangeSettings
from distnn.cluster.coordinator import follow_launch
from distnn.cluster.protocol import ConnectInfo, Raised
from distnn.cluster.worker import Assignment, Task, Unfinished, Work
from distnn.data.summary import Summary
from distnn.exchange import Address, ChannelError, Credentials, Listener, LocalSum
from distnn.kernels.memory import Array
from distnn.pytorch.module import free_gpu_memory
from distnn.train.config import Resources
from distnn.train.history import Record
from distnn.train.loop import REFRESH_S, sum_spec
from distnn.train.run_state import InProcess, RunState
from distnn.train.state import Position

MOST_BYTES = 2**28  # A round ends early once it holds this much in snapshots.

Share = Callable[[str], str]  # Every task calls it with a text, and gets task 0's.


class Isolated(TaskFailure):
    """The tasks cannot connect to each other."""


@dataclass(frozen=True)
class Terms:
    """The settings that are sent with each task of a round.

    It ends at the first snapshot after `seconds`. It returns only that one or, with `keeps_all`, also those of every
    epoch's end and every checkpoint's step.
    """

    summaries: list[Summary]
    replicas: int
    tasks: int
    settings: ExchangeSettings
    credentials: Credentials
    timeout_s: float
    seconds: float
    keeps_all: bool


@dataclass
class Outcome:
    """What task 0 returns: the snapshots, how long it trained, and any error that ended the round."""

    reached: list[Advanced] = field(default_factory=list)
    seconds: float = 0.0
    error: Exception | None = None


def train(
    task: Task, terms: Terms, outline: Work, fetch: Callable[[], Work], host: Callable[[], str], share: Share
) -> Outcome | None:
    """Runs in each task. It may raise `TaskFailure`, which must end all the round's tasks.

    `outline` is the work without its arrays, which `fetch` can give only once the rows are read. `host` gives task 0's.
    """
    if task.number:
        _follow(task, terms, outline, fetch, json.loads(share("")))
        return None
    state = _Round(outline, fetch, terms)
    try:
        if terms.tasks == 1:
            _train_alone(task, terms, state)
        else:
            with closing(_Leader(task, terms, state.fetch, host(), share)) as leader:
                follow_launch(state, leader, terms.timeout_s)
    except _RoundOver:
        pass
    except TaskFailure:
        raise
    except Exception as error:
        state.outcome.error = Raised.of(error, 0).error() if terms.tasks == 1 else error
    return state.outcome


def _follow(task: Task, terms: Terms, outline: Work, fetch: Callable[[], Work], leader: list[Any] | None) -> None:
    if leader is None:
        return
    info = ConnectInfo(Address(*leader), terms.credentials, 0, terms.timeout_s)
    spec = sum_spec(outline.plan, outline.blueprint, terms.settings.compression, terms.timeout_s)
    result = worker.train(task, Assignment(info, terms.summaries, terms.tasks, terms.settings.exchange, spec), fetch)
    if isinstance(result, Unfinished) and result.unreachable:
        raise Isolated(result.reason)


def _train_alone(task: Task, terms: Terms, state: _Round) -> None:
    """Needs no socket. The loop has a thread of its own, so that this one can notice a layer that hangs."""
    with ExitStack() as stack:
        stack.callback(free_gpu_memory)
        try:
            loop, work = worker.prepare(task, terms.summaries, terms.replicas, state.fetch, stack, lambda: None)
        except (ChannelError, worker.InputLost) as error:
            raise TaskFailure(str(error)) from None
        own_sum = LocalSum(sum_spec(work.plan, work.blueprint, terms.settings.compression))
        job = Background(lambda: loop.run(own_sum, InProcess(state), task.threads, work.until))
        while not job.wait(REFRESH_S):
            if monotonic() - state.progressed_at > terms.timeout_s:
                raise TaskFailure(f"No task finished a batch within {terms.timeout_s:g} s.")
        job.result()


class _RoundOver(Exception):
    """Leaves the loop at a snapshot."""


class _Round(RunState):
    """Keeps the snapshots that the driver needs, and ends the round."""

    def __init__(self, outline: Work, fetch: Callable[[], Work], terms: Terms) -> None:
        super().__init__(outline.blueprint, outline.plan, outline.snapshot)
        self.outcome, self._fetch, self._terms = Outcome(), fetch, terms

    def fetch(self) -> Work:
        """Returns the whole work, and starts the round's clock."""
        work = self._fetch()
        self.snapshot = work.snapshot
        self.progressed_at = self._began_at = monotonic()
        return work

    def progressed(self, position: Position) -> None:
        self.progressed_at = monotonic()

    def tasks_resumed(self) -> None:
        position = self.snapshot.position
        if position.step_in_epoch == self.plan.steps_per_epoch:
            return  # The epoch's record is still to come.
        self.outcome.seconds = monotonic() - self._began_at
        held_bytes = len(self.outcome.reached) * self.snapshot.nbytes * self._terms.keeps_all
        is_over = self.outcome.seconds >= self._terms.seconds or held_bytes >= MOST_BYTES
        if position.step_in_epoch and (is_over or self.plan.is_checkpoint_step(position.step)):
            self._keep(None)
        if is_over:
            raise _RoundOver

    def _close_epoch(self, record: Record) -> None:
        self._keep(record)
        super()._close_epoch(record)

    def _keep(self, record: Record | None) -> None:
        if not self._terms.keeps_all:
            self.outcome.reached.clear()
        self.outcome.reached.append(Advanced(self.snapshot, record))


class _Leader(ConnectedBackend):
    """Task 0's view of the round as a launch. Its tasks are running already, and only need to learn the address."""

    def __init__(self, task: Task, terms: Terms, fetch: Callable[[], Work], host: str, share: Share) -> None:
        super().__init__(terms.settings)
        self._task, self._terms, self._fetch, self._host, self._share = task, terms, fetch, host, share

    def shard(self, rows: Any, name: str, replicas: int) -> Summary:
        return next(summary for summary in self._terms.summaries if summary.name == name)

    def summaries(self, replicas: int) -> list[Summary]:
        return self._terms.summaries

    def listen(self, timeout_s: float) -> tuple[Listener, Credentials]:
        try:
            return Listener(self._terms.credentials, self._host, timeout_s=timeout_s), self._terms.credentials
        except OSError as error:
            self._share("null")  # If Spark cancels a task that waits for this, its whole executor dies.
            raise Isolated(str(error)) from None

    def slots(self) -> int:
        return self._terms.tasks

    def resources(self, tasks: int) -> Resources:
        return Resources(tasks * self._task.threads, tasks, self._task.threads)

    def submit(self, assignment: Assignment, work: Work, on_end: Callable[[], None]) -> _OwnTraining:
        self._share(json.dumps(assignment.info.address))
        return _OwnTraining(partial(worker.train, self._task, assignment, self._fetch), on_end, assignment.tasks)


class _OwnTraining(Background):
    """Task 0's own training, which stands for a job of so many `tasks`."""

    def __init__(self, action: Callable[[], Any], on_end: Callable[[], None], tasks: int) -> None:
        self._tasks = tasks
        super().__init__(action, on_end)

    def running_tasks(self) -> int:
        return self._tasks

    def result(self) -> list[Array] | Unfinished:
        try:
            result = super().result()
        except worker.InputLost as error:
            raise TaskFailure(str(error)) from None
        if isinstance(result, Unfinished) and result.unreachable:
            raise Isolated(result.reason)
        return result if isinstance(result, Unfinished) else []

    def cancel(self) -> None:
        """Does nothing: a thread that hangs ends with its process, when the task fails."""
