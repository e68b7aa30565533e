"""`ConnectedBackend` is the base of backends whose tasks stay connected to the driver, so one job runs all the steps.

It watches a launch for failures and for changes in the free slots. A subclass shards the rows, opens the port, reports
the slots, and starts the tasks.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, Protocol, TypeVar

from distnn.cluster.backend import EpochEnded, Event, Finished, Joined, Progressed, Resize, SnapshotTaken, TaskFailure
from distnn.cluster.protocol import (
    ConnectInfo,
    ConnectionLost,
    Hello,
    NextEpoch,
    Raised,
    Ready,
    Resume,
    Start,
    Validated,
)
from distnn.cluster.rendezvous import Rendezvous, Server
from distnn.cluster.worker import Assignment, Unfinished, Work
from distnn.data.summary import Summary
from distnn.exchange import Credentials, Listener, SumSpec
from distnn.kernels.memory import Array
from distnn.train.config import Plan, Resources
from distnn.train.history import Record
from distnn.train.loop import REFRESH_S, Report, sum_spec
from distnn.train.replica import Blueprint
from distnn.train.state import Snapshot

M = TypeVar("M")

logger = logging.getLogger("distnn")

MIN_START_UP_S = 60.0  # A new Python worker must import distnn first, however short the timeout.
PLACEMENT_S = 5.0
_CALLBACK_S = 0.5  # After this long, a callback may be waiting for a job of its own.
_RETURN_S = 3.0  # Tasks get this long to return, as cancelling them kills their warm workers and holds their slots.
_RESERVES_RETURN_S = 0.5
_SETTLE_S = 0.2  # Spark takes about half of this to notice that an executor has died.
_WITNESSES = "driver", "sum", "peers", "task"  # Who is likeliest to have seen a failure's cause.
_CLEAN_UP_S = 15.0
_FEW_TASKS, _SMALL_SUM = 4, 2**15  # Up to these tasks and floats in all, the driver adds about as fast as peers.
_FOLLOW_UP_S = 0.05  # One failure sets off others, and the first to be reported may not be the cause.


@dataclass(frozen=True)
class ExchangeSettings:
    """How gradients are summed. The fields are `SparkTrainer`'s arguments."""

    exchange: str = "driver"
    compression: str | None = None
    drop_percentage: float = 0.0

    def for_launch(self, spec: SumSpec, tasks: int) -> str:
        """Returns "driver" or "peer". The driver needs no ports on the executors, so "auto" takes it for small sums."""
        if self.exchange != "auto":
            return self.exchange
        is_small = tasks <= _FEW_TASKS and tasks * spec.sent_size <= _SMALL_SUM and not spec.widths
        return "driver" if is_small or self.drop_percentage else "peer"


class Job(Protocol):
    """A set of tasks that the engine has been asked to run."""

    def wait(self, timeout_s: float | None) -> bool:
        """Returns whether the job has ended."""

    def running_tasks(self) -> int: ...

    def result(self) -> list[Array] | Unfinished:
        """Returns the replicas' average extra parameters once the job has ended. It may raise `TaskFailure`."""

    def cancel(self) -> None:
        """Ends the job if it still runs, and frees what it holds."""


class ConnectedBackend(ABC):
    """Runs each launch as one job. Close it when the fit has ended, to close its port and wait for its tasks."""

    def __init__(self, settings: ExchangeSettings) -> None:
        self.settings = settings
        self.was_stuck = False  # True if a task of the last launch would not return, or found no slot.
        self._server: Server | None = None
        self._most_tasks: int | None = None
        self._retired: list[tuple[Job, threading.Thread]] = []

    @abstractmethod
    def summaries(self, replicas: int) -> list[Summary]:
        """Describes the training rows and any validation rows, once they are split among so many replicas."""

    @abstractmethod
    def listen(self, timeout_s: float) -> tuple[Listener, Credentials]:
        """Opens a port that the tasks can reach."""

    @abstractmethod
    def slots(self) -> int:
        """Returns how many tasks the engine could run at once, if it ran nothing else."""

    @abstractmethod
    def resources(self, tasks: int) -> Resources: ...

    @abstractmethod
    def submit(self, assignment: Assignment, work: Work, on_end: Callable[[], None]) -> Job:
        """Starts `assignment.tasks` tasks that call `worker.train`, each with the rows of its share of the replicas."""

    def reserve_slots(self, info: ConnectInfo, tasks: int, replicas: int) -> Job | None:
        """Queues a task that calls `worker.hold_slot` for each slot that the fit could use beyond its `tasks`."""
        return None

    def placement_s(self) -> float:
        """Returns how long a task may wait for a slot while others have theirs."""
        return PLACEMENT_S

    def is_busy(self) -> bool:
        """Returns whether the engine is running any task."""
        return False

    def obstacle(self) -> str | None:
        """Says what a job without any running task waits for, if that is known."""
        return None

    def is_blocking(self) -> bool:
        """Returns whether a job waits for a slot, other than a fit's launch."""
        return False

    def run(
        self, blueprint: Blueprint, plan: Plan, snapshot: Snapshot, until: int, timeout_s: float
    ) -> Generator[Event, None, None]:
        self._server = self._server or Server(*self.listen(timeout_s))
        for job, _ in self._retired[-1:]:
            job.wait(_SETTLE_S)
        self._retired = [(job, cleaner) for job, cleaner in self._retired if cleaner.is_alive()]
        summaries = self.summaries(plan.replicas)
        tasks = max(1, min(self._most_tasks or plan.replicas, plan.replicas, self.slots()))
        spec = sum_spec(plan, blueprint, self.settings.compression, timeout_s)
        rendezvous = self._server.new_launch(timeout_s)
        assignment = Assignment(rendezvous.info, summaries, tasks, self.settings.for_launch(spec, tasks), spec)
        work = Work(blueprint, plan, replace(snapshot, callback_states={}), until)
        job = self.submit(assignment, work, lambda: rendezvous.inbox.put((-1, _JobEnded())))
        launch = _Launch(self, assignment, rendezvous, job, [earlier for earlier, _ in self._retired])
        try:
            yield from launch.events(work)
        finally:
            self._most_tasks, self.was_stuck = launch.next_tasks, launch.is_stuck or launch.next_tasks < tasks
            try:
                launch.release_slots()
            finally:
                rendezvous.close()
                self._clean_up(job, 0 if launch.is_stuck else _RETURN_S)

    def close(self) -> None:
        if self._server:
            self._server.close()
        for _, cleaner in self._retired:
            cleaner.join(_CLEAN_UP_S)

    def _clean_up(self, job: Job, grace_s: float) -> None:
        """Cancels the job on a thread, so that the next launch need not wait."""

        def clean() -> None:
            job.wait(grace_s)
            job.cancel()

        cleaner = threading.Thread(target=clean, name="distnn-clean", daemon=True)
        cleaner.start()
        self._retired.append((job, cleaner))


class _JobEnded:
    """Is put in the inbox when the engine says that the job has ended."""


class _Launch:
    """Turns one job's messages into the coordinator's events, on the thread that called `fit`."""

    def __init__(
        self, backend: ConnectedBackend, assignment: Assignment, rendezvous: Rendezvous, job: Job, earlier: list[Job]
    ) -> None:
        self.next_tasks = self._tasks = assignment.tasks
        self.is_stuck = False  # True if some task will not return by itself.
        self._backend, self._spec, self._rendezvous = backend, assignment.spec, rendezvous
        self._job, self._earlier_jobs, self._exchange = job, earlier, assignment.exchange
        self._reserving: Job | None = None
        self._received: defaultdict[type, dict[int, Any]] = defaultdict(dict)
        self._is_training = self._said_queued = False

    def events(self, work: Work) -> Generator[Event, None, None]:
        backend, rendezvous, position = self._backend, self._rendezvous, work.snapshot.position
        ready = yield from self._receive_all(Ready)
        if sum(len(each.replicas) for each in ready.values()) != work.plan.replicas:
            raise TaskFailure("A task did not get all of its rows.")
        if self._tasks > 1 and self._exchange == "driver":
            yield from self._receive_all(Hello)
            rendezvous.aggregate(self._spec, backend.settings.drop_percentage)
        self._is_training = work.plan.has_work(position, work.until)
        if not self._is_training:
            rendezvous.stop_admitting()
        rendezvous.tell(Start(ready[0].address))
        yield Joined(replace(backend.resources(self._tasks), exchange=self._exchange))
        if self._is_training:
            self._reserving = backend.reserve_slots(rendezvous.info, self._tasks, work.plan.replicas)

        while self._is_training:
            reports = yield from self._receive_all(Report)
            position = reports[0].position
            named = {rendezvous.tasks[task].name: report for task, report in sorted(reports.items())}
            yield SnapshotTaken(named, lambda extras: rendezvous.tell(Resume(extras)))
            if position.step_in_epoch == work.plan.steps_per_epoch:
                validated = yield from self._receive_all(Validated)
                scores = {replica: own for each in validated.values() for replica, own in each.scores.items()}
                with self._yielding_slots():
                    yield EpochEnded(scores, self._next_epoch)
                if (more := self.next_tasks - self._tasks) > 0:
                    raise Resize(f"{more} more slot(s) came free.")
            self._is_training &= position.step < work.until

        rendezvous.progressed_at = monotonic()
        while not self._job.wait(REFRESH_S):
            self._allow_for_queue()
            self._check_deadline("The final collection did not end", MIN_START_UP_S)
        yield Finished(self._result())

    def release_slots(self) -> None:
        if self._reserving:
            reserves = list(self._rendezvous.reserves)
            for reserve in reserves:
                reserve.close()
            self._reserving.wait(_RESERVES_RETURN_S if reserves else 0)
            self._reserving.cancel()

    @contextlib.contextmanager
    def _yielding_slots(self) -> Iterator[None]:
        """Ends the launch if the block waits for a job of its own, as a callback may, which needs the fit's slots."""
        ended, yielded = threading.Event(), threading.Event()

        def watch() -> None:
            with contextlib.suppress(Exception):  # The callback's job reports a stopped engine.
                while not ended.wait(_CALLBACK_S):
                    if self._backend.is_blocking() and not ended.is_set():
                        yielded.set()
                        self.release_slots()
                        return self._rendezvous.close()

        watcher = threading.Thread(target=watch, name="distnn-callback", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()
        if yielded.is_set():
            raise Resize("The fit gave up its slots to a job that waited during a callback.")

    def _next_epoch(self, record: Record | None) -> None:
        if record is None:
            self._is_training = False
            self._rendezvous.stop_admitting()
            self.release_slots()  # Otherwise the queued placeholder tasks would take the freed slots.
        else:
            self.next_tasks += len(self._rendezvous.reserves)
        if self.next_tasks == self._tasks:
            self._rendezvous.tell(NextEpoch(record))

    def _receive_all(self, kind: type[M]) -> Generator[Event, None, dict[int, M]]:
        """Waits for a message of this type from every task, and meanwhile watches for all that can go wrong."""
        rendezvous = self._rendezvous
        rendezvous.progressed_at = monotonic()
        while len(self._received[kind]) < self._tasks:
            try:
                task, message = rendezvous.inbox.get(timeout=REFRESH_S)
            except queue.Empty:
                self._watch()
                if rendezvous.position:
                    yield Progressed(rendezvous.position)
                continue
            if isinstance(message, Raised | ConnectionLost | _JobEnded):
                self._raise_cause(message)
            self._received[type(message)][task] = message
            rendezvous.progressed_at = monotonic()
        return self._received.pop(kind)

    def _watch(self) -> None:
        rendezvous, joined = self._rendezvous, len(self._rendezvous.tasks)
        if joined == self._tasks:
            return self._check_deadline("No task finished a batch")
        if not joined:
            self._allow_for_queue()
        elif (slots := self._backend.slots()) < self._tasks:
            self.next_tasks = max(slots, 1)
            raise Resize(f"Only {slots} slot(s) are left for {self._tasks} tasks.")
        elif not all(job.wait(0) for job in self._earlier_jobs):
            rendezvous.joined_at = monotonic()
        elif monotonic() - rendezvous.joined_at > self._backend.placement_s():
            placed = max(joined, self._job.running_tasks())
            if placed < self._tasks:
                self.next_tasks = placed
                raise Resize(f"Only {placed} of {self._tasks} tasks found a free slot.")
        self._check_deadline(f"Only {joined} of {self._tasks} tasks joined", MIN_START_UP_S)

    def _allow_for_queue(self) -> None:
        """Waiting in the engine's queue behind tasks that are at work is not a failure."""
        if self._job.running_tasks():
            return
        if self._backend.is_busy():
            self._rendezvous.progressed_at = monotonic()
        if self._said_queued or monotonic() - self._rendezvous.joined_at <= 2 * self._backend.placement_s():
            return
        if obstacle := self._backend.obstacle():
            self._said_queued = True
            logger.warning("The fit is waiting for %s", obstacle)

    def _check_deadline(self, what: str, at_least_s: float = 0) -> None:
        limit_s = max(self._spec.timeout_s, at_least_s)
        if monotonic() - self._rendezvous.progressed_at > limit_s:
            self.is_stuck = True
            raise TaskFailure(f"{what} within {limit_s:g} s.")

    def _raise_cause(self, first: object) -> None:
        """Raises the likeliest cause among the failures that are reported together with `first`."""
        reports, deadline = [first], monotonic() + _FOLLOW_UP_S
        with contextlib.suppress(queue.Empty):
            while True:
                reports.append(self._rendezvous.inbox.get(timeout=max(deadline - monotonic(), 0))[1])
        for message in reports:
            if isinstance(message, Raised):
                raise message.error()
        if lost := [message for message in reports if isinstance(message, ConnectionLost)]:
            cause = min(lost, key=lambda message: _WITNESSES.index(message.seen_by))
            if cause.seen_by == "peers" and (settings := self._backend.settings).exchange == "auto":
                logger.warning("The tasks cannot reach each other, so the driver will sum the gradients.")
                self._backend.settings = replace(settings, exchange="driver")
            self.is_stuck = cause.timed_out
            raise TaskFailure(cause.text)
        self._result()
        raise TaskFailure("The job ended before its tasks had trained.")

    def _result(self) -> list[Array]:
        result, info = self._job.result(), self._rendezvous.info
        if not isinstance(result, Unfinished):
            return result
        if result.unreachable and info.launch == 0 and not self._rendezvous.tasks:
            raise ConnectionError(
                f"The executors cannot reach the driver at {info.address}. {result.reason} Set spark.driver.host to "
                "an address that they can reach, and pass a port= that the firewall allows."
            )
        raise TaskFailure(result.reason)
