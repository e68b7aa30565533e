"""Naming a task that keeps the others waiting."""

import logging
import math
from collections.abc import Mapping
from statistics import median_low

from distnn.train.loop import Report

logger = logging.getLogger("distnn")

SLOWER_BY = 1.5
MIN_REPORTS = 3
MIN_LOST_S = 2.0


class Stragglers:
    """Warns once of each task that is slow, for its share of the replicas, in several reports in a row."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._streaks: dict[int, tuple[int, float]] = {}  # Reports, and the seconds lost in them.
        self._named: set[int] = set()

    def observe(self, reports: Mapping[int, Report], names: Mapping[int, str]) -> None:
        working_s = {
            task: (report.seconds["data_s"] + report.seconds["compute_s"])
            / math.ceil(len(report.extras) / self._threads)
            for task, report in reports.items()
        }
        usual_s = median_low(working_s.values())
        for task, own_s in working_s.items():
            count, lost_s = self._streaks.pop(task, (0, 0.0))
            if task in self._named or not own_s > SLOWER_BY * usual_s > 0:
                continue
            count, lost_s = self._streaks[task] = count + 1, lost_s + own_s - usual_s
            if count >= MIN_REPORTS and lost_s >= MIN_LOST_S:
                self._named.add(task)
                logger.warning(
                    "The fit waits for %s, which persistently takes %.1f times as long as the others. "
                    "Look for other load on that host, or pass drop_percentage=0.04 to skip it when it is late.",
                    names[task],
                    own_s / usual_s,
                )
