"""Launching a fit, and launching it again from its snapshot whenever it loses a task or can gain one."""

import logging
import time
from contextlib import closing
from dataclasses import replace

from distnn.kernels.memory import Array
from distnn.spark import cluster
from distnn.spark.coordinator import Coordinator
from distnn.spark.launch import Launch, Relaunch
from distnn.spark.launch_jobs import RETURN_S, LaunchJobs, Setup
from distnn.train.advice import Resources
from distnn.train.run import Run

logger = logging.getLogger("distnn")

_SETTLE_S = 0.2  # Spark takes about half of this to notice that an executor has died.
_MAX_PAUSE_S = 10.0
_CLEAN_UP_S = 15.0


def train_to_the_end(setup: Setup, run: Run, port: int, max_restarts: int) -> list[Array]:
    """Gives the final extra parameters. However it ends, the tasks have been told to return and the port is closed."""
    context = setup.pieces.context
    cores, threads = cluster.cores(context), cluster.task_cpus(context)
    losses = _Losses(max_restarts)
    retired: list[LaunchJobs] = []
    most_tasks = run.plan.replicas
    try:
        with closing(Coordinator(*cluster.listen(context, port, setup.timeout_s))) as coordinator:
            while True:
                tasks = max(1, min(most_tasks, run.plan.replicas, cluster.slots(context)))
                run.resources = Resources(cores, tasks, threads, setup.exchange)
                patient = replace(setup, spec=replace(setup.spec, timeout_s=setup.timeout_s * losses.patience))
                gathering = coordinator.gather(patient.timeout_s)
                jobs = LaunchJobs(patient, run, gathering, tasks, retired)
                grace_s = RETURN_S
                try:
                    return Launch(patient, run, gathering, jobs).run()
                except Relaunch as relaunch:
                    cause, most_tasks, lost = relaunch.cause, relaunch.tasks, relaunch.lost
                    grace_s = 0 if relaunch.stuck else RETURN_S
                finally:
                    retired = [*(earlier for earlier in retired if not earlier.wait_until_clean(0)), jobs]
                    jobs.retire(grace_s)
                if cluster.is_stopped(context):
                    raise RuntimeError(f"Spark ended the fit's job: its context was stopped. {cause}")
                pause_s = losses.count(cause, run) if lost else 0
                run.history.restart_causes.append(cause)
                level = logging.WARNING if lost else logging.INFO
                logger.log(level, "%s Relaunching from step %d.", cause, run.snapshot.position.step)
                jobs.training.wait(_SETTLE_S)
                time.sleep(pause_s)
    finally:
        for jobs in retired:
            jobs.wait_until_clean(_CLEAN_UP_S)


class _Losses:
    """Those since the run last moved on."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._causes: list[str] = []
        self._at = (-1, -1)

    @property
    def patience(self) -> int:
        """A factor on the timeout. If that is too short for cold workers, killing them again would never help."""
        return min(max(len(self._causes), 1), 4)

    def count(self, cause: str, run: Run) -> float:
        """Gives the pause before the next launch, which lets a fault pass, or raises if there have been too many."""
        position = run.snapshot.position
        if self._at != (position.step, position.epoch):
            self._causes, self._at = [], (position.step, position.epoch)
        self._causes.append(cause)
        if len(self._causes) > self._max_restarts:
            raise RuntimeError(
                f"The fit gave up at step {position.step}, after {len(self._causes)} loss(es) without progress "
                f"(max_restarts={self._max_restarts}). The model holds that step's weights, and `fit` goes on from "
                "there. A task that vanishes every time may be out of memory: see the executor's log. The causes:\n"
                + "\n".join(f"  {number}. {cause}" for number, cause in enumerate(self._causes, 1))
            )
        return min(0.25 * 2 ** (len(self._causes) - 3), _MAX_PAUSE_S) if len(self._causes) > 2 else 0.0
