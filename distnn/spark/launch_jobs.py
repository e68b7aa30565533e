"""The Spark jobs of one launch, and their clean-up."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass, replace
from functools import partial

from pyspark import RDD

from distnn.data.summary import Summary
from distnn.exchange import SumSpec
from distnn.kernels.memory import Array
from distnn.nn.flat import make_meta_model
from distnn.spark import cluster, task
from distnn.spark.broadcast import ModelBroadcast
from distnn.spark.coordinator import Event, Gathering
from distnn.spark.extra_parameters import set_extra_parameters_from_model_rdd
from distnn.spark.job import Job
from distnn.spark.task import Absence, Assignment
from distnn.train.run import Run

# Cancelling costs the tasks their warm Python workers, and holds their slots for seconds. So they get time to return.
RETURN_S = 3.0
_SCOUTS_RETURN_S = 0.5


@dataclass(frozen=True)
class Setup:
    """What the launches of a fit have in common."""

    pieces: RDD  # Partition i has replica i's training and validation rows.
    summaries: list[Summary]
    spec: SumSpec
    exchange: str
    drop_percentage: float

    @property
    def timeout_s(self) -> float:
        return self.spec.timeout_s


class LaunchJobs:
    """Submits the training job, which maps the rows to a persisted RDD of `Cache` and takes `extras` from it."""

    def __init__(self, setup: Setup, run: Run, gathering: Gathering, tasks: int, earlier: list[LaunchJobs]) -> None:
        self.tasks = tasks
        self.absences: list[Absence] = []
        self.extras: list[Array] | None = None
        self._context = setup.pieces.context
        self._replicas = run.plan.replicas
        self._gathering = gathering
        self._earlier: list[Job] = [jobs.training for jobs in earlier]
        self._scouts: Job | None = None
        self._cleaner: threading.Thread | None = None
        self._skeleton = make_meta_model(run.blueprint.skeleton)  # A job that is given up must not touch the model.

        snapshot = replace(run.snapshot, records=run.snapshot.records[-1:], callback_states={})
        plan = replace(run.plan, epochs=snapshot.position.epoch) if run.finished else run.plan
        self._model = ModelBroadcast.send(self._context, run.blueprint, plan, snapshot)
        assignment = Assignment(gathering.invitation, self._model, setup.summaries, tasks, setup.exchange, setup.spec)
        self._trained: RDD = setup.pieces.coalesce(tasks).mapPartitionsWithIndex(partial(task.train, assignment))
        self._trained.setName("distnn replicas").persist()
        description = f"distnn: training {self._replicas} replicas, from epoch {snapshot.position.epoch + 1}"
        self.training: Job = Job(self._context, description, self._train, lambda: gathering.events.put(Event("job")))

    def _train(self) -> None:
        self.absences = self._trained.filter(_is_absence).collect()
        if not self.absences:
            # Four bytes an element, and as much again to spare.
            max_size = max(1, min(cluster.result_limit_bytes(self._context), 2**28) // (8 * self._replicas))
            set_extra_parameters_from_model_rdd(self._trained.map(_present), self._skeleton, max_size)
            self.extras = self._skeleton.extra_parameters()

    def scout(self) -> None:
        """Queues a task for each slot that the fit could still use.

        Spark runs them as slots come free, for whatever reason, and their backlog is what makes dynamic allocation
        ask for executors.
        """
        most = min(self._replicas, cluster.slots(self._context)) if cluster.is_local(self._context) else self._replicas
        if (wanted := most - self.tasks) > 0:
            scouts = self._context.parallelize(range(wanted), wanted)
            action = scouts.mapPartitionsWithIndex(partial(task.stand_by, self._gathering.invitation)).collect
            self._scouts = Job(self._context, f"distnn: waiting for {wanted} more slot(s)", action)

    def stop_scouting(self) -> None:
        if self._scouts:
            spares = list(self._gathering.spares)
            for spare in spares:
                spare.close()
            self._scouts.wait(_SCOUTS_RETURN_S if spares else 0)
            self._scouts.cancel()

    def earlier_are_running(self) -> bool:
        return not all(job.wait(0) for job in self._earlier)

    def retire(self, grace_s: float) -> None:
        """Tells the tasks to return, and cleans up behind the next launch."""
        try:
            self.stop_scouting()
        finally:
            self._gathering.close()
            self._cleaner = threading.Thread(target=self._clean, args=(grace_s,), name="distnn-clean", daemon=True)
            self._cleaner.start()

    def wait_until_clean(self, timeout_s: float) -> bool:
        assert self._cleaner
        self._cleaner.join(timeout_s)
        return not self._cleaner.is_alive()

    def _clean(self, grace_s: float) -> None:
        self.training.wait(grace_s)
        self.training.cancel()
        with contextlib.suppress(Exception):  # A stopped context has dropped them already.
            self._trained.unpersist()
            self._model.destroy()


def _is_absence(record: object) -> bool:
    return isinstance(record, Absence)


def _present(record: object) -> object:
    if isinstance(record, Absence):  # Spark computed a lost partition again, and the task was turned away.
        raise RuntimeError("A trained replica was lost before it was collected.")
    return record
