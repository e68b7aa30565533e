"""Shows a fit's epoch and loss in the Spark UI."""

import contextlib
import math
from time import monotonic

from pyspark import SparkContext

from distnn.spark.job import Job

MIN_GAP_S = 1.0  # The UI keeps the last 1,000 jobs, and the user's own should stay among them.


class Status:
    """Lists each line of progress as a job, since a job's description is fixed when it starts.

    That job has no tasks, so Spark ends it at once, although the fit may hold every slot.
    """

    def __init__(self, context: SparkContext) -> None:
        self._context = context
        self._waiting: str | None = None
        self._job: Job | None = None
        self._posted_at = -math.inf

    def post(self, line: str) -> None:
        """Lists the line, unless another was listed just before."""
        self._waiting = line
        if monotonic() - self._posted_at >= MIN_GAP_S:
            self._list_waiting()

    def close(self) -> None:
        """Lists the last line in any case."""
        self._list_waiting()
        if self._job:
            self._job.wait(MIN_GAP_S)

    def _list_waiting(self) -> None:
        line, self._waiting, self._posted_at = self._waiting, None, monotonic()
        with contextlib.suppress(Exception):  # The training job reports a stopped context.
            if line:
                self._job = Job(self._context, f"distnn: {line}", lambda: self._context._jsc.emptyRDD().count())
