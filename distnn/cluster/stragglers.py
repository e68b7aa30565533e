"""Warns of a task that keeps the others waiting."""

import logging
import math
from collections.abc import Mapping
from statistics import median_low

from distnn.train.loop import Report

logger = logging.getLogger("distnn")

SLOWER_BY = 1.5
MIN_REPORTS = 3
MIN_DELAY_S = 2.0


class Stragglers:
    """Warns once of each task that is slow, for its share of the replicas, in several reports in a row."""

    def __init__(self) -> None:
        self._streaks: dict[str, tuple[int, float]] = {}  # The number of slow reports, and the delay that they caused.
        self._named: set[str] = set()

    def observe(self, reports: Mapping[str, Report], threads: int) -> None:
        """Takes each task's report, by the task's name. A task runs `threads` replicas at once."""
        working_s = {
            task: (report.seconds["data_s"] + report.seconds["compute_s"]) / math.ceil(len(report.extras) / threads)
            for task, report in reports.items()
        }
        usual_s = median_low(working_s.values())
        for task, own_s in working_s.items():
            count, delay_s = self._streaks.pop(task, (0, 0.0))
            if task in self._named or not own_s > SLOWER_BY * usual_s > 0:
                continue
            count, delay_s = self._streaks[task] = count + 1, delay_s + own_s - usual_s
            if count >= MIN_REPORTS and delay_s >= MIN_DELAY_S:
                self._named.add(task)
                logger.warning(
                    "The fit waits for %s, which persistently takes %.1f times as long as the others. Stop the other "
                    "load on that host, or remove its executor: the fit goes on without it, to the same bits.",
                    task,
                    own_s / usual_s,
                )
