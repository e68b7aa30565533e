"""Runs a fit's tasks as one Spark job, which maps the RDD of sharded rows to a cached RDD of trained replicas."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from pyspark import RDD

from distnn.cluster import worker
from distnn.cluster.backend import Event, Relaunch, TaskFailure
from distnn.cluster.connected import ConnectedBackend, ExchangeSettings
from distnn.cluster.protocol import ConnectInfo
from distnn.cluster.worker import Assignment, Unfinished, Work
from distnn.data.shards import Piece
from distnn.data.summary import Summary
from distnn.exchange import Credentials, Listener
from distnn.kernels.memory import Array
from distnn.nn.flat import make_meta_model
from distnn.spark.columns import Selection
from distnn.spark.engine import Engine, Job, disk_error, message_of
from distnn.spark.rdd import settings
from distnn.spark.rdd.ingest import ShardedRows, ingest
from distnn.spark.rdd.job import RddJob, stages_of, watching
from distnn.spark.rdd.replicas import ModelBroadcast, set_extra_parameters_from_model_rdd
from distnn.spark.sharding import hosted_by, this_task
from distnn.spark.shipping import ship_distnn
from distnn.train.config import Plan, Recipe, Resources
from distnn.train.evaluation import Scores
from distnn.train.replica import Blueprint, Cache
from distnn.train.state import Snapshot

_LAUNCH_TAG = "distnn-launch"  # Every fit gives it to the jobs that hold slots.


class RddBackend(ConnectedBackend):
    """The backend for a classic session."""

    def __init__(self, engine: Engine, selection: Selection, exchange: ExchangeSettings, port: int) -> None:
        super().__init__(exchange)
        self._engine, self._context, self._selection, self._port = engine, engine.spark.sparkContext, selection, port
        self._inputs: dict[str, Any] = {}
        self._sharded: dict[tuple[str, int], ShardedRows] = {}
        self._sweeps: list[Job] = []
        self._newest: Job | None = None

    def shard(self, rows: Any, name: str, replicas: int) -> Summary:
        def shard() -> ShardedRows:
            ship_distnn(self._engine.spark)
            return ingest(self._engine, rows, replicas, name, self._selection)

        self._inputs[name] = rows
        if (name, replicas) not in self._sharded:
            self._sharded[name, replicas] = self._engine.run(f"sharding the {name} data", shard)
        return self._sharded[name, replicas].summary

    def summaries(self, replicas: int) -> list[Summary]:
        return [self.shard(rows, name, replicas) for name, rows in self._inputs.items()]

    def run(
        self, blueprint: Blueprint, plan: Plan, snapshot: Snapshot, until: int, timeout_s: float
    ) -> Generator[Event, None, None]:
        try:
            yield from super().run(blueprint, plan, snapshot, until, timeout_s)
        except Relaunch as cause:
            if settings.is_stopped(self._context):
                raise RuntimeError(f"Spark ended the fit's job: its context was stopped. {cause}") from None
            if self.was_stuck:  # Spark would take minutes to notice a stopped executor.
                self._sweeps.append(self._engine.sweep())
            raise

    def evaluate(self, blueprint: Blueprint, recipe: Recipe, weights: Array, replicas: int) -> dict[int, Scores]:
        [summary], model = self.summaries(replicas), ModelBroadcast.send(self._context, blueprint, recipe, weights)

        def score() -> dict[int, Scores]:
            rows = self._rows(replicas, max(1, min(replicas, self.slots())))
            scored = rows.mapPartitionsWithIndex(functools.partial(_evaluate, model, summary, replicas))
            return worker.gather_scores(watching(scored, self._engine.timeout_s).collect(), summary, replicas)

        try:
            return self._engine.run("evaluating", score)
        finally:
            model.destroy()

    def listen(self, timeout_s: float) -> tuple[Listener, Credentials]:
        return settings.listen(self._context, self._port, timeout_s)

    def slots(self) -> int:
        return settings.slots(self._context)

    def resources(self, tasks: int) -> Resources:
        return Resources(settings.cores(self._context), tasks, settings.task_cpus(self._context))

    def is_busy(self) -> bool:
        return settings.is_busy(self._context)

    def obstacle(self) -> str | None:
        # Lost rows are sharded again in the job's earlier stages.
        is_recomputing = self._newest and self._newest.task_counts()[1]
        return None if is_recomputing else self._engine.obstacle()

    def placement_s(self) -> float:
        has_idle_slots = not settings.is_local(self._context) and settings.running_tasks(self._context) < self.slots()
        return super().placement_s() + (settings.locality_wait_s(self._context) if has_idle_slots else 0)

    def is_blocking(self) -> bool:
        launches = self._context._jsc.sc().statusTracker().getJobIdsForTag(_LAUNCH_TAG)
        others = set(self._context.statusTracker().getActiveJobsIds()).difference(launches)
        is_full = settings.running_tasks(self._context) >= self.slots()
        return is_full and any(not any(s.numActiveTasks for s in stages_of(self._context, job)) for job in others)

    def submit(self, assignment: Assignment, work: Work, on_end: Callable[[], None]) -> _TrainingJob:
        job = self._newest = _TrainingJob(self._rows(work.plan.replicas, assignment.tasks), assignment, work, on_end)
        return job

    def reserve_slots(self, info: ConnectInfo, tasks: int, replicas: int) -> RddJob | None:
        """Spark runs these tasks as slots come free, and their backlog makes dynamic allocation ask for executors."""
        wanted = (min(replicas, self.slots()) if settings.is_local(self._context) else replicas) - tasks
        if wanted <= 0:
            return None
        holders = self._context.parallelize(range(wanted), wanted).mapPartitionsWithIndex(
            functools.partial(_hold_slot, info)
        )

        def hold() -> None:
            self._context.addJobTag(_LAUNCH_TAG)
            holders.collect()

        return RddJob(self._context, f"distnn: waiting for {wanted} more slot(s)", hold)

    def close(self) -> None:
        try:
            super().close()
        finally:
            for sweep in self._sweeps:
                sweep.cancel()
            for rows in self._sharded.values():
                with contextlib.suppress(Exception):  # A stopped context must not hide the error that it caused.
                    rows.release()

    def _rows(self, replicas: int, tasks: int) -> RDD:
        """Each partition has the training and validation rows of one task's replicas."""
        rows = functools.reduce(RDD.union, (self._sharded[name, replicas].rdd for name in self._inputs))
        if tasks in (1, replicas):
            return rows.coalesce(tasks)
        # `coalesce` alone groups partitions by host, and so gives some tasks several times their share.
        return self._context.union([_as_one(rows, hosted_by(task, tasks, replicas)) for task in range(tasks)])


def _as_one(rdd: Any, partitions: range) -> RDD:
    """Returns an RDD of one partition that holds these."""
    jvm = rdd.context._jvm
    is_wanted = jvm.PythonUtils.toSeq(list(partitions)).toSet()  # A Scala set is a function.
    pruned = jvm.org.apache.spark.rdd.PartitionPruningRDD.create(rdd._jrdd.rdd(), is_wanted)
    return RDD(pruned.toJavaRDD().coalesce(1), rdd.context, rdd._jrdd_deserializer)


class _TrainingJob(RddJob):
    """Broadcasts the model, trains its replicas into a cached RDD, and averages their extra parameters from there."""

    def __init__(self, rows: RDD, assignment: Assignment, work: Work, on_end: Callable[[], None]) -> None:
        context, replicas = rows.context, work.plan.replicas
        self._skeleton = make_meta_model(work.blueprint.skeleton)  # A job that is given up must not touch the model.
        self._model = ModelBroadcast.send(context, work.blueprint, (work.plan, work.until), work.snapshot)
        # The driver's deadline comes first, and names the cause. The watchdog covers a task that has yet to connect.
        self._timeout_s = assignment.spec.timeout_s
        trained = rows.mapPartitionsWithIndex(functools.partial(_train, assignment, self._model))
        self._trained = watching(trained, 2 * self._timeout_s)
        self._trained.setName("distnn replicas").persist()
        # An element takes four bytes, and as much again is left to spare.
        self._max_size = max(1, min(settings.result_limit_bytes(context), 2**28) // (8 * replicas))
        description = f"distnn: training {replicas} replicas, from epoch {work.snapshot.position.epoch + 1}"
        super().__init__(context, description, self._collect, on_end)

    def result(self) -> list[Array] | Unfinished:
        try:
            return super().result()
        except Exception as error:
            if full := disk_error(error, "training"):
                raise full from None
            text = message_of(error) or repr(error)
        if re.search(r"Job \d+ cancelled|SparkContext.* (shut ?down|stopped)", text):
            raise RuntimeError(f"Spark ended the fit's job: {text}")
        raise TaskFailure(
            f"Spark's job failed: {(re.findall(r'(?m)^[A-Za-z.]+Error: .*', text) or text.splitlines())[0]}"
        )

    def cancel(self) -> None:
        super().cancel()
        with contextlib.suppress(Exception):  # A stopped context has dropped them already.
            self._trained.unpersist()
            self._model.destroy()

    def _collect(self) -> list[Array] | Unfinished:
        self._context.addJobTag(_LAUNCH_TAG)
        if unfinished := watching(self._trained.filter(_is_unfinished), 2 * self._timeout_s).collect():
            return unfinished[0]
        replicas = self._trained.map(_finished)
        set_extra_parameters_from_model_rdd(replicas, self._skeleton, self._max_size, timeout_s=self._timeout_s)
        return self._skeleton.extra_parameters()


def _train(
    assignment: Assignment, model: ModelBroadcast, number: int, pieces: Iterable[Piece]
) -> Iterator[Cache | Unfinished]:
    yield worker.train(this_task(number, pieces), assignment, lambda: Work.of(*model.value()))


def _evaluate(model: ModelBroadcast, summary: Summary, replicas: int, number: int, pieces: Iterable[Piece]) -> list:
    return [worker.evaluate(this_task(number, pieces), summary, replicas, model.value)]


def _hold_slot(info: ConnectInfo, number: int, elements: Iterable[int]) -> list:
    deque(elements, maxlen=0)  # A worker that leaves input unread is not reused.
    worker.hold_slot(info, number)
    return []


def _is_unfinished(record: object) -> bool:
    return isinstance(record, Unfinished)


def _finished(record: object) -> object:
    if isinstance(record, Unfinished):  # Spark computed a lost partition again, and the driver turned the task away.
        raise RuntimeError("A trained replica was lost before it was collected.")
    return record
