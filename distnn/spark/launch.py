"""One launch: a job of long-lived tasks that takes the run from its snapshot to the end, unless something happens."""

from __future__ import annotations

import contextlib
import logging
import queue
import re
from collections import defaultdict
from dataclasses import dataclass
from time import monotonic

from pyspark import SparkContext

from distnn.kernels.memory import Array
from distnn.spark import cluster
from distnn.spark.coordinator import Event, Gathering
from distnn.spark.launch_jobs import LaunchJobs, Setup
from distnn.spark.messages import unpack_by_replica, unpack_error, unpack_report
from distnn.spark.status import Status
from distnn.spark.stragglers import Stragglers
from distnn.train.run import Run
from distnn.train.timing import REFRESH_S

logger = logging.getLogger("distnn")

SLOT_PATIENCE_S = 5.0  # Longer than Spark's own 3 s wait for a slot beside the data.
MIN_START_UP_S = 60.0  # A new Python worker must import distnn first, however short the timeout.
_ECHO_S = 0.05  # One loss sets off others, and the first to be heard may not be the cause.
_BLAME = ("error", "cut", "broken", "lost", "job")  # From the most telling kind of bad news to the least.


@dataclass(eq=False)
class Relaunch(Exception):
    """Ends a launch. The next has at most `tasks` tasks."""

    cause: str
    tasks: int
    lost: bool = False  # Rather than planned.
    stuck: bool = False  # Some task will not return by itself.


class Launch:
    """Runs on the thread that called `fit`. `run` gives the final extra parameters, or raises."""

    def __init__(self, setup: Setup, run: Run, gathering: Gathering, jobs: LaunchJobs) -> None:
        self._setup, self._run, self._gathering, self._jobs = setup, run, gathering, jobs
        self._context: SparkContext = setup.pieces.context
        self._tasks = jobs.tasks
        self._heard: defaultdict[str, dict[int, Event]] = defaultdict(dict)
        self._said_queued = False
        self._status = Status(self._context, run.bar)

    def run(self) -> list[Array]:
        addresses = self._hear_all("ready")
        if sum(len(event.message["hosted"]) for event in addresses.values()) != self._run.plan.replicas:
            raise Relaunch("A task did not get all of its rows.", self._tasks, lost=True)
        if self._tasks > 1 and self._setup.exchange == "driver":
            self._hear_all("sum")
            self._gathering.aggregate(self._setup.spec, self._setup.drop_percentage)
        if self._run.finished:  # Only the collection was lost.
            self._gathering.seal()
        self._gathering.tell({"root": addresses[0].message["address"]})
        logger.info("Training on %d task(s), from step %d.", self._tasks, self._run.snapshot.position.step)
        if not self._run.finished:
            self._jobs.scout()
        stragglers = Stragglers(cluster.task_cpus(self._context))
        while not self._run.finished:
            self._take_snapshot(stragglers)
            if self._run.snapshot.position.step_in_epoch == self._run.plan.steps_per_epoch:
                self._end_epoch()
        return self._collect()

    def _take_snapshot(self, stragglers: Stragglers) -> None:
        reports = {task: unpack_report(e.message, e.arrays) for task, e in sorted(self._hear_all("snapshot").items())}
        extras = self._run.save(list(reports.values()))
        self._gathering.tell({}, {str(place): array for place, array in enumerate(extras)})
        self._status.post()
        stragglers.observe(reports, {task: channel.name for task, channel in self._gathering.tasks.items()})
        self._run.checkpoint_if_due()

    def _end_epoch(self) -> None:
        heard = self._hear_all("scores").values()
        record = self._run.end_epoch({k: v for event in heard for k, v in unpack_by_replica(event.arrays).items()})
        spares = 0 if self._run.finished else len(self._gathering.spares)
        if self._run.finished:
            self._gathering.seal()
            self._jobs.stop_scouting()  # Or the scouts would take the slots that the tasks are about to leave.
        if not spares:
            self._gathering.tell({"record": None if self._run.finished else record})
        self._run.checkpoint_if_due()
        self._status.post(at_once=self._run.finished or spares > 0)
        if spares:
            raise Relaunch(f"{spares} more slot(s) came free.", self._tasks + spares)

    def _collect(self) -> list[Array]:
        """The tasks leave, and their replicas' extra parameters come from the trained RDD."""
        self._gathering.moved_at = monotonic()
        while not self._jobs.training.wait(REFRESH_S):
            self._allow_for_queue()
            self._check_deadline("The final collection did not end", MIN_START_UP_S)
        if self._jobs.extras is None:
            raise self._job_failure()
        return self._jobs.extras

    def _hear_all(self, kind: str) -> dict[int, Event]:
        """A message of this kind from every task. Meanwhile it watches for all that can go wrong."""
        gathering = self._gathering
        gathering.moved_at = monotonic()
        while len(self._heard[kind]) < self._tasks:
            try:
                event = gathering.events.get(timeout=REFRESH_S)
            except queue.Empty:
                self._watch()
                continue
            if event.kind in _BLAME:
                raise self._explain(event)
            self._heard[event.kind][event.task] = event
            gathering.moved_at = monotonic()
        return self._heard.pop(kind)

    def _watch(self) -> None:
        gathering, joined = self._gathering, len(self._gathering.tasks)
        if gathering.position:
            self._run.bar.show(gathering.position)
        self._status.post()
        if joined == self._tasks:
            return self._check_deadline("No task finished a batch")
        if not joined:
            self._allow_for_queue()
        elif (slots := cluster.slots(self._context)) < self._tasks:
            raise Relaunch(f"Only {slots} slot(s) are left for {self._tasks} tasks.", slots)
        elif self._jobs.earlier_are_running():
            gathering.joined_at = monotonic()
        elif monotonic() - gathering.joined_at > SLOT_PATIENCE_S:
            placed = max(joined, self._jobs.training.running_tasks())
            if placed < self._tasks:
                raise Relaunch(f"Only {placed} of {self._tasks} tasks found a free slot.", placed)
        self._check_deadline(f"Only {joined} of {self._tasks} tasks joined", MIN_START_UP_S)

    def _allow_for_queue(self) -> None:
        """Standing in Spark's queue behind tasks that are at work, as any job may, is not a fault."""
        if not self._jobs.training.running_tasks() and cluster.is_busy(self._context):
            self._gathering.moved_at = monotonic()
            if not self._said_queued and monotonic() - self._gathering.joined_at > 2 * SLOT_PATIENCE_S:
                self._said_queued = True
                logger.warning("The fit is waiting for a slot: other tasks of this application hold them all.")

    def _check_deadline(self, what: str, at_least_s: float = 0) -> None:
        limit_s = max(self._setup.timeout_s, at_least_s)
        if monotonic() - self._gathering.moved_at > limit_s:
            raise Relaunch(f"{what} within {limit_s:g} s.", self._tasks, lost=True, stuck=True)

    def _explain(self, first: Event) -> Exception:
        news, deadline = [first], monotonic() + _ECHO_S
        with contextlib.suppress(queue.Empty):
            while True:
                news.append(self._gathering.events.get(timeout=max(deadline - monotonic(), 0)))
        event = min((event for event in news if event.kind in _BLAME), key=lambda event: _BLAME.index(event.kind))
        if event.kind == "error":
            return unpack_error(event.message)
        if event.kind == "job":
            return self._job_failure()
        return Relaunch(event.message["text"], self._tasks, lost=True, stuck=event.message["silent"])

    def _job_failure(self) -> Exception:
        error, absences = self._jobs.training.error, self._jobs.absences
        if error is None:
            if self._gathering.invitation.launch == 0 and not self._gathering.tasks and absences[0].unreachable:
                return ConnectionError(
                    f"The executors cannot reach the driver at {self._gathering.invitation.address}. "
                    f"{absences[0].reason} Set spark.driver.host to an address that they can reach, "
                    "and pass a port= that the firewall allows."
                )
            return Relaunch(absences[0].reason, self._tasks, lost=True)
        text = error.java_exception.getMessage() if hasattr(error, "java_exception") else str(error)
        if re.search(r"Job \d+ cancelled|SparkContext.* (shut ?down|stopped)", text or ""):
            return RuntimeError(f"Spark ended the fit's job: {text}")
        return Relaunch(f"Spark's job failed: {(text or repr(error)).splitlines()[0]}", self._tasks, lost=True)
