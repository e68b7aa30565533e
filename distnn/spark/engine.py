"""`Engine` is what a fit needs of a Spark session, be it a classic one or Spark Connect.

It runs the passes over the rows that come before and after training. If a process fails, the pass is run again.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from time import monotonic
from typing import Any, Protocol, TypeVar

from pyspark.sql import DataFrame

from distnn.cluster.backend import Backend, TaskFailure
from distnn.cluster.background import Background
from distnn.cluster.connected import ExchangeSettings
from distnn.cluster.coordinator import listed_causes
from distnn.kernels.memory import Array
from distnn.spark.columns import Selection
from distnn.spark.frames import ArrowFrame
from distnn.train.config import Recipe
from distnn.train.evaluation import Scores
from distnn.train.replica import Blueprint

T = TypeVar("T")

logger = logging.getLogger("distnn")

TIMEOUT_S, MAX_RESTARTS = 120, 10
POLL_S = 1.0
QUEUED_S = 10.0  # A job that has had no running task for this long says what it waits for.

_OWN_FAILURE = re.compile(r"distnn\.[\w.]+\.(?:TaskFailure|Isolated|InputLost): (.*)")
_LOST_PROCESS = re.compile(
    r"(?:Python (?:worker|daemon) (?:exited unexpectedly|failed to)|ExecutorLostFailure|\w*FetchFailed|"
    r"java\.io\.EOFException|java\.[\w.]+: (?:Connection reset|Broken pipe)|[Ee]xecutor decommission).*"
)


class Job(Background, ABC):
    """An action that runs Spark jobs, which can be watched and cancelled by a tag of their own.

    Ctrl-C on a thread that is inside `collect` leaves the job running, so callers wait here instead.
    """

    def __init__(self, action: Callable[[], Any], on_end: Callable[[], None]) -> None:
        self._tag = f"distnn-{uuid.uuid4().hex}"

        def tagged_action() -> Any:
            with self._tagging():
                return action()

        super().__init__(tagged_action, on_end)

    def cancel(self) -> None:
        # A job that is not yet submitted misses a cancellation, hence the repeats. A stopped session has no jobs.
        with contextlib.suppress(Exception):
            for _ in range(50):
                if self.wait(0):
                    return
                self._interrupt()
                self.wait(0.1)

    @abstractmethod
    def task_counts(self) -> tuple[int, int]:
        """Returns how many tasks have ended in the stage that is running, and how many it has. (0, 0) if none runs."""

    @abstractmethod
    def _tagging(self) -> contextlib.AbstractContextManager[None]:
        """Gives the tag to the jobs that this thread starts within the block."""

    @abstractmethod
    def _interrupt(self) -> None: ...


class SparkBackend(Backend, Protocol):
    def evaluate(self, blueprint: Blueprint, recipe: Recipe, weights: Array, replicas: int) -> dict[int, Scores]:
        """Returns each replica's scores on the one data set that has been sharded."""

    def close(self) -> None:
        """Frees the rows, and whatever else the fit has held."""


class Engine(ABC):
    """`timeout_s` and `max_restarts` are `SparkTrainer`'s, as is `progress`."""

    def __init__(
        self,
        spark: Any,
        timeout_s: float = TIMEOUT_S,
        max_restarts: int = MAX_RESTARTS,
        progress: bool | None = False,
    ) -> None:
        self.spark, self.timeout_s, self.max_restarts, self.progress = spark, timeout_s, max_restarts, progress

    @abstractmethod
    def cores(self) -> int:
        """Returns the cores that a fit can count on."""

    @abstractmethod
    def frame(self, df: DataFrame, names: Sequence[str], keep: bool = False) -> ArrowFrame: ...

    @abstractmethod
    def backend(self, selection: Selection, exchange: ExchangeSettings, port: int, keeps_all: bool) -> SparkBackend:
        """`keeps_all` says whether callbacks or checkpoints need the weights of every epoch."""

    @abstractmethod
    def pinned(self, df: DataFrame) -> DataFrame:
        """Returns rows that are kept once computed, for as long as the result exists. It may run jobs.

        Spark would compute a cached DataFrame again from its source, whenever something is written there.
        """

    @abstractmethod
    def start(self, description: str, action: Callable[[], Any]) -> Job: ...

    @abstractmethod
    def sweep(self) -> Job:
        """Starts tasks that call `watchdog.kill_stopped`, for processes that no task of the fit is watching."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """Says what a job without any running task waits for, if it does wait."""

    @contextlib.contextmanager
    def status(self) -> Iterator[Callable[[str], None]]:
        """Yields a function that shows a line of progress in Spark's UI, where that is possible."""
        yield lambda line: None

    def run(self, phase: str, action: Callable[[], T]) -> T:
        """Returns the result of `action`, and meanwhile shows the `phase`. Ctrl-C cancels its jobs."""
        causes = []
        while True:
            try:
                return self._attempt(phase, action)
            except Exception as error:
                if not (cause := lost_process(error)):
                    raise disk_error(error, phase) or error  # noqa: B904
            causes.append(cause)
            if len(causes) > self.max_restarts:
                raise RuntimeError(
                    f"distnn gave up {phase}, after {len(causes)} failure(s) (max_restarts={self.max_restarts}). "
                    + listed_causes(causes)
                )
            logger.warning("A task failed while %s, which is run again. %s", phase, cause)

    def follow(self, job: Job) -> Generator[float, None, None]:
        """Waits for the job, and cancels it if closed before. Each second it yields how long no task has been running.

        A stage in which no task ends may be slow or stuck. A sweep ends only the processes that are stuck.
        """
        counts, sweep, has_warned = (0, 0), None, False
        ran_at = changed_at = monotonic()
        try:
            while not job.wait(POLL_S):
                with contextlib.suppress(Exception):  # The job reports a stopped session.
                    if counts != (counts := job.task_counts()):
                        changed_at = monotonic()
                    if counts[1]:
                        ran_at = monotonic()
                        if ran_at - changed_at > self.timeout_s:
                            if sweep:
                                sweep.cancel()
                            sweep, changed_at = self.sweep(), monotonic()
                    elif monotonic() - ran_at > QUEUED_S and not has_warned and (obstacle := self.obstacle()):
                        has_warned = True
                        logger.warning("The fit is waiting for %s", obstacle)
                yield monotonic() - ran_at
        finally:
            for each in filter(None, (job, sweep)):
                each.cancel()

    def _attempt(self, phase: str, action: Callable[[], T]) -> T:
        from distnn.train.progress import Phase  # Workers import this file, and should not wait for tqdm.

        job = self.start(f"distnn: {phase}", action)
        with contextlib.closing(self.follow(job)) as seconds, contextlib.closing(Phase(phase, self.progress)) as shown:
            for _ in seconds:
                with contextlib.suppress(Exception):
                    shown.update(job.task_counts)
        return job.result()


def message_of(error: Exception) -> str:
    """Returns the text of an error from Spark, with that of its cause in the JVM."""
    if not hasattr(error, "java_exception"):
        return str(error)
    return "\n".join(filter(None, (error.java_exception.getMessage(), str(error))))


def lost_process(error: Exception) -> str | None:
    """Returns the cause in one line, if a job has failed in a way that another attempt may escape."""
    if isinstance(error, TaskFailure):
        return str(error)
    if not type(error).__module__.startswith(("py4j.", "pyspark.")):
        return None
    text = message_of(error)
    if own := _OWN_FAILURE.search(text):
        return own[1]
    lost = _LOST_PROCESS.search(text)
    return lost and f"Spark reports: {lost[0][:300]}"


def disk_error(error: Exception, phase: str) -> OSError | None:
    if "No space left on device" not in message_of(error):
        return None
    return OSError(
        errno.ENOSPC,
        f"Spark's scratch disk filled up while {phase}. A fit keeps up to five copies of its columns on the "
        "executors' disks. Free some space, or point spark.local.dir at a larger disk.",
    )
