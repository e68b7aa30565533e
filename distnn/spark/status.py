"""Shows a fit's epoch and loss in the Spark UI."""

import contextlib
import math
from time import monotonic

from py4j.protocol import Py4JError
from pyspark import SparkContext

from distnn.train.progress import Progress

MIN_GAP_S = 1.0  # The UI keeps the last 1,000 jobs, and the user's own should stay among them.
_DESCRIPTION = "spark.job.description"


class Status:
    """A job's description is fixed when it starts, and one job runs all epochs. So each line is a job of its own.

    That job has no tasks: Spark lists it and ends it at once, although the fit may hold every slot.
    """

    def __init__(self, context: SparkContext, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self._line, self._posted_at = progress.line, -math.inf

    def post(self, at_once: bool = False) -> None:
        """Lists the latest line, if it is new."""
        if self._progress.line == self._line or not (at_once or monotonic() - self._posted_at >= MIN_GAP_S):
            return
        self._line, self._posted_at = self._progress.line, monotonic()
        with contextlib.suppress(Py4JError, AttributeError):  # The training job reports a stopped context.
            before = self._context.getLocalProperty(_DESCRIPTION)
            self._context.setLocalProperty(_DESCRIPTION, f"distnn: {self._line}")
            try:
                self._context._jsc.emptyRDD().count()
            finally:
                self._context.setLocalProperty(_DESCRIPTION, before)  # type: ignore[arg-type]
