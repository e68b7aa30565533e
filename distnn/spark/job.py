"""A Spark action on a thread of its own."""

import contextlib
import threading
import uuid
from collections.abc import Callable
from typing import Any

from pyspark import SparkContext


class Job:
    """Starts `action` at once, and calls `on_end` when it has its `result` or `error`.

    Ctrl-C on a thread that is inside `collect` leaves the job running, so no caller of ours waits there. The job
    inherits the caller's scheduler pool and job group, and is cancelled by a tag of its own.
    """

    def __init__(
        self,
        context: SparkContext,
        description: str,
        action: Callable[[], Any],
        on_end: Callable[[], None] | None = None,
    ) -> None:
        self.result: Any = None
        self.error: Exception | None = None
        self._context = context
        self._tag = f"distnn-{uuid.uuid4().hex}"
        self._ended = threading.Event()
        properties = context._jsc.sc().getLocalProperties().clone()
        arguments = (properties, description, action, on_end)
        threading.Thread(target=self._run, args=arguments, name="distnn-job", daemon=True).start()

    def _run(self, properties: Any, description: str, action: Callable[[], Any], on_end: Callable | None) -> None:
        try:
            self._context._jsc.sc().setLocalProperties(properties)
            self._context.addJobTag(self._tag)
            self._context.setJobDescription(description)
            self.result = action()
        except Exception as error:
            self.error = error
        self._ended.set()
        if on_end:
            on_end()

    def wait(self, timeout_s: float | None) -> bool:
        """Whether the job has ended."""
        return self._ended.wait(timeout_s)

    def cancel(self) -> None:
        # A job that is not yet submitted misses a cancellation, hence the repeats. A stopped context has no jobs.
        with contextlib.suppress(Exception):
            for _ in range(50):
                if self.wait(0):
                    return
                self._context.cancelJobsWithTag(self._tag)
                self.wait(0.1)

    def running_tasks(self) -> int:
        """How many tasks of its last stage Spark is running, as Spark's listener last heard."""
        tracker = self._context.statusTracker()
        jobs = list(self._context._jsc.sc().statusTracker().getJobIdsForTag(self._tag))
        job = tracker.getJobInfo(max(jobs)) if jobs else None
        stage = tracker.getStageInfo(max(job.stageIds)) if job else None
        return stage.numActiveTasks if stage else 0


def run_job(context: SparkContext, description: str, action: Callable[[], Any]) -> Any:
    """The result of `action`. Ctrl-C cancels its jobs."""
    job = Job(context, description, action)
    try:
        job.wait(None)
    finally:
        job.cancel()
    if job.error:
        raise job.error
    return job.result
