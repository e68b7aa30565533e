"""Asks an executor how much memory a task has, so that a model that cannot fit is refused before its rows are read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pyspark import TaskContext

from distnn.spark.engine import Engine
from distnn.train.replica import machine_cores

_HARMLESS_BYTES = 2**26  # A smaller need is not worth a job.
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def check_fits(engine: Engine, subject: str, need_bytes: int, tasks: int | None, other_fixes: str) -> None:
    """Raises if a task's Python cannot have `need_bytes`. At most `tasks` of them run at once, or else one a core."""
    if need_bytes < _HARMLESS_BYTES:
        return
    try:
        cores = int(engine.spark.conf.get("spark.executor.cores"))
    except Exception:  # It is unset, or the platform hides it. Each kind of session has an error of its own.
        cores = engine.cores()
    probe = engine.frame(engine.spark.range(0, 1, 1, 1), ["id"])
    ask = partial(probe.reduce, partial(_limits, cores, tasks or cores), min)
    limit, setting = engine.run("measuring the executors' memory", ask)
    if need_bytes > limit:
        raise ValueError(
            f"{subject} takes {need_bytes / 2**20:,.0f} MiB in each task to train, but a task has "
            f"{limit / 2**20:,.0f} MiB. Raise {setting}, {other_fixes}."
        )


def _limits(cores: int, most_tasks: int, batches: Iterable[Any]) -> Iterator[tuple[int, str]]:
    """Yields each limit on this task's memory, with the setting that raises it."""
    list(batches)  # A worker that leaves input unread is not reused.
    task = TaskContext.get()
    sharing = max(1, min(most_tasks, min(cores, machine_cores()) // (task.cpus() if task else 1)))
    fewer = " or spark.task.cpus, so that fewer tasks share it" * (sharing > 1)
    if own_mib := max(0, int(os.environ.get("PYSPARK_EXECUTOR_MEMORY_MB", 0))):
        yield own_mib << 20, "spark.executor.pyspark.memory"
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            yield int(Path(path).read_text()) // sharing, f"spark.executor.memoryOverhead{fewer}"
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield host_bytes // sharing, f"the hosts' memory and spark.executor.memoryOverhead{fewer}"
