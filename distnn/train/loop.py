"""The training loop. `Trainer` runs it once with all the replicas, and on Spark each task runs it with some."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Protocol

import numpy as np

from distnn.data.batch import MiniBatch, apply_transforms
from distnn.data.holdout import HeldOut
from distnn.data.shards import Shard
from distnn.exchange import Sum, SumSpec, Total
from distnn.kernels.memory import Array, empty
from distnn.kernels.rows import Rows
from distnn.nn.random import drawing_from
from distnn.train.config import Plan
from distnn.train.course import Follower
from distnn.train.evaluation import Scores, score_shards
from distnn.train.history import Record
from distnn.train.replica import Blueprint, Cache, Replica, ReplicaThreads
from distnn.train.state import Position, Snapshot, checksum

PHASES = ("data_s", "compute_s", "exchange_s", "waiting_s")
REFRESH_S = 0.25  # How often a fit reports its progress.
MIN_SNAPSHOT_GAP_S = 1.0
SNAPSHOT_SHARE = 0.02

# The fields of a replica's tally, which is summed with its gradient. From _USED on, there is a flag for each parameter.
_LOSS, _WEIGHT, _ROWS, _SNAPSHOT_WANTED, _USED = range(5)
_TRANSFORM_STREAM = 1


@dataclass
class Report:
    """A task's part of a snapshot. Only the task with replica 0 sends the weights and optimizer state."""

    position: Position
    seconds: dict[str, float]  # The time since its last report, by phase.
    checksum: str  # Of the weights, which must be the same in all tasks.
    extras: dict[int, list[Array]]
    weights: Array | None = None
    optimizer_state: dict[str, Array] = field(default_factory=dict)


class Supervisor(Protocol):
    """A task's interface to the driver. Every task calls `save` and `end_epoch` at the same steps, and waits."""

    def tick(self, position: Position) -> None:
        """Shows that the task is alive. Any thread may call it, at each batch. Raises if the task is cancelled."""

    def save(self, report: Report) -> list[Array]:
        """Returns the extra parameters averaged over all replicas. The report's arrays change after this call."""

    def end_epoch(self, scores: dict[int, Scores]) -> Record | None:
        """Takes the validation scores. Returns the epoch's record, or None if training is over."""


def sum_spec(plan: Plan, blueprint: Blueprint, compression: str | None = None, timeout_s: float = 120) -> SumSpec:
    sizes, widths = [math.prod(shape) for _, shape in blueprint.segments], blueprint.widths
    dense = sum(sizes[: len(sizes) - len(widths)])
    spans = zip(blueprint.skeleton.parameters(), pairwise(accumulate(sizes, initial=0)))
    frozen = tuple(span for parameter, span in spans if not (parameter.gradient_consumer or parameter.sparse))
    return SumSpec(plan.replicas, dense, _USED + len(sizes), compression, timeout_s, widths, frozen)


class StepLoop:
    """Trains a replica for each of the `training` shards, from the snapshot `start`, which stays unchanged."""

    def __init__(
        self,
        plan: Plan,
        blueprint: Blueprint,
        start: Snapshot,
        training: dict[int, Shard],
        validation: dict[int, Shard],
    ) -> None:
        self._plan, self._recipe = plan, plan.recipe
        self._position = replace(start.position)
        self._records = list(start.records)
        self._weights = empty(start.weights.shape)
        self._weights[:] = start.weights
        self._updater = plan.recipe.updater(blueprint)
        dense = sum_spec(plan, blueprint).size
        self._follower = plan.course and Follower(plan.course, self._weights, dense, plan.steps_per_epoch)
        for name, array in start.optimizer_state.items():
            self._state[name][...] = array
        if (uploaded := blueprint.upload(self._weights)) is not None:
            from distnn.pytorch.devices import DeviceUpdater

            self._updater = DeviceUpdater(self._updater, uploaded)
        replicas: dict[int, Replica] = {}
        for index in sorted(training):
            replicas[index] = blueprint.make_replica(self._weights, plan.recipe.loss, uploaded)
            replicas[index].load_extras([stacked[index] for stacked in start.extras])
        self.cache = Cache(replicas, self._weights, training, validation)
        self._tallies = {index: np.zeros(_USED + len(blueprint.segments)) for index in replicas}
        self._untouched = [Rows.empty(0, width) for width in blueprint.widths]
        self._touched = dict.fromkeys(replicas, self._untouched)
        self._batches: dict[int, Iterator[MiniBatch]] = {}
        self._splits: dict[int, tuple[Shard, HeldOut]] = {}  # During a course's search.
        self._stopwatch = Stopwatch(replicas)

    @property
    def _state(self) -> dict[str, Array]:
        return self._updater.state | (self._follower.state if self._follower else {})

    def run(self, gradient_sum: Sum, supervisor: Supervisor, threads: int, until: int) -> None:
        """Trains until `until` steps of the whole run are done, and takes a snapshot there.

        It raises FloatingPointError, in every task at the same step, if the loss is not finite.
        """
        self._sum, self._supervisor, self._timer = gradient_sum, supervisor, SnapshotTimer()
        with ReplicaThreads(list(self.cache.replicas), threads) as self._threads:
            while self._plan.has_work(self._position, until):
                self._train_epoch(until)
                average_extras = self._snapshot()
                if self._position.step_in_epoch < self._plan.steps_per_epoch:
                    break
                if (record := supervisor.end_epoch(self._validate(average_extras))) is None:
                    break
                self._records.append(record)
                self._position = self._position.next_epoch()

    def _train_epoch(self, until: int) -> None:
        plan, position = self._plan, self._position
        self._begin_epoch()
        gradients = [replica.gradient for replica in self.cache.replicas.values()]
        tallies = list(self._tallies.values())
        self._stopwatch.restart()
        until = min(until, position.step + plan.steps_per_epoch - position.step_in_epoch)
        while position.step < until:
            self._supervisor.tick(position)
            if self._sum.behind:
                total = self._skip()
            else:
                self._threads.run(self._differentiate)
                if 0 in self._tallies:  # One task's clock decides, and the sum tells the others.
                    tallies[0][_SNAPSHOT_WANTED] = self._timer.is_due()
                total = self._sum.add(gradients, tallies, list(self._touched.values()))
            snapshot_wanted = self._update(total) or plan.is_checkpoint_step(position.step)
            if snapshot_wanted and position.step < until:
                self._snapshot()

    def _begin_epoch(self) -> None:
        """Prepares for the epoch's next step, which after a relaunch may not be its first."""
        plan, recipe, position, follower = self._plan, self._recipe, self._position, self._follower
        if position.step_in_epoch == 0 and self._records:
            self._updater.end_epoch(self._records[-1])
        if follower:
            follower.begin_round(self._records, position.step_in_epoch == 0)
        step = position.epoch * plan.steps_per_epoch + position.step_in_epoch
        for index, shard in self.cache.training.items():
            if not (follower and follower.holds_out):
                self._splits.pop(index, None)
            elif index not in self._splits:
                self._splits[index] = follower.split(shard, recipe.seed, lambda: self._supervisor.tick(position))
            rows = self._splits[index][0] if index in self._splits else shard
            self._batches[index] = rows.passes(recipe.seed, recipe.batch_size, step, recipe.padding)

    def _differentiate(self, index: int) -> None:
        recipe, replica, tally = self._recipe, self.cache.replicas[index], self._tallies[index]
        began = perf_counter()
        batch = next(self._batches[index])
        rows = len(batch)
        if not rows:
            replica.gradient.fill(0)
            tally.fill(0)
            self._touched[index] = self._untouched
            return
        if recipe.transform or recipe.augment:
            rng = np.random.default_rng((recipe.seed, self._position.step, index, _TRANSFORM_STREAM))
            batch = apply_transforms(batch, recipe.transform, recipe.augment, rng)
        fetched = perf_counter()
        with drawing_from(recipe.seed, self._position.step, index):
            tally[_LOSS], tally[_WEIGHT], tally[_USED:] = replica.differentiate(batch)
        tally[_ROWS], self._touched[index] = rows, replica.touched()
        self._stopwatch.add_replica(index, fetched - began, perf_counter() - fetched)

    def _skip(self) -> Total:
        """Skips this task's batches, because the others have taken the step without it. Returns their total."""
        for batches in self._batches.values():
            next(batches)
        return self._sum.skip()

    def _update(self, total: Total) -> bool:
        """Updates the weights. Returns whether a snapshot is wanted after this step."""
        plan, position = self._plan, self._position
        loss, weight, rows, snapshot_wanted = total.tally[:_USED].tolist()
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"The loss is {loss} at step {position.step + 1}, in epoch {position.epoch + 1}. "
                "Lower the learning rate, pass clip_grad_norm, or scale the features."
            )
        used = total.tally[_USED:] > 0
        progress = position.step, plan.total_steps, plan.steps_per_epoch
        factor = self._follower.rate_factor(position.step) if self._follower else 1.0
        position.lr = self._updater.step(self._weights, total.gradient, weight, used, *progress, total.touched, factor)
        if self._follower:
            self._follower.end_step(position.step)
        position.step += 1
        position.step_in_epoch += 1
        position.loss_sum += loss
        position.loss_weight += weight
        position.rows += int(rows)
        self._stopwatch.add_sum(total)
        return snapshot_wanted > 0

    def _snapshot(self) -> list[Array]:
        seconds = self._stopwatch.read()
        with self._timer.taking():
            self._updater.download(self._weights)
            extras = {index: replica.extra_parameters() for index, replica in self.cache.replicas.items()}
            report = Report(replace(self._position), seconds, checksum([self._weights]), extras)
            if 0 in extras:
                report.weights, report.optimizer_state = self._weights, self._state
            average_extras = self._supervisor.save(report)
        self._stopwatch.add_pause(self._timer.latest_s)
        return average_extras

    def _validate(self, average_extras: list[Array]) -> dict[int, Scores]:
        """Scores the validation or held-out rows with the average extra parameters, then restores each replica's."""
        replicas = self.cache.replicas
        held_out = {index: rows for index, (_, rows) in self._splits.items()}
        shards = self.cache.validation or held_out
        if not shards:
            return {}
        own_extras = {index: [array.copy() for array in each.extra_parameters()] for index, each in replicas.items()}
        for replica in replicas.values():
            replica.load_extras(average_extras)
        with self._follower.averaged() if self._follower else nullcontext():
            scores = score_shards(
                replicas, shards, self._recipe, self._threads, lambda: self._supervisor.tick(self._position)
            )
        for index, replica in replicas.items():
            replica.load_extras(own_extras[index])
        return scores


class Stopwatch:
    """Splits a task's wall time into `PHASES`. No result depends on what it measures."""

    def __init__(self, replicas: Iterable[int]) -> None:
        self._replicas = list(replicas)
        self.restart()

    def restart(self) -> None:
        self._began = perf_counter()
        self._data_s = dict.fromkeys(self._replicas, 0.0)  # By replica, so that threads share no counter.
        self._compute_s = dict.fromkeys(self._replicas, 0.0)
        self._exchange_s = self._waiting_s = 0.0

    def add_replica(self, replica: int, data_s: float, compute_s: float) -> None:
        self._data_s[replica] += data_s
        self._compute_s[replica] += compute_s

    def add_sum(self, total: Total) -> None:
        self._exchange_s += total.exchange_s
        self._waiting_s += total.wait_s

    def add_pause(self, seconds: float) -> None:
        self._waiting_s += seconds

    def read(self) -> dict[str, float]:
        """Returns the seconds since the last reading, by phase."""
        working_s = max(perf_counter() - self._began - self._exchange_s - self._waiting_s, 0.0)
        data_s, compute_s = sum(self._data_s.values()), sum(self._compute_s.values())
        data_s *= min(1.0, working_s / ((data_s + compute_s) or 1.0))  # The threads' times overlap.
        seconds = dict(zip(PHASES, (data_s, working_s - data_s, self._exchange_s, self._waiting_s)))
        self.restart()
        return seconds


class SnapshotTimer:
    """Spaces snapshots by their cost, so that they take at most `SNAPSHOT_SHARE` of the time."""

    def __init__(self) -> None:
        self.latest_s = 0.0
        self._cost_s = math.inf
        self._due_at = perf_counter() + MIN_SNAPSHOT_GAP_S

    def is_due(self) -> bool:
        return perf_counter() >= self._due_at

    @contextmanager
    def taking(self) -> Iterator[None]:
        began = perf_counter()
        yield
        self.latest_s = perf_counter() - began
        self._cost_s = min(self.latest_s, 2 * self._cost_s)  # One slow snapshot must not delay the next for minutes.
        self._due_at = perf_counter() + max(MIN_SNAPSHOT_GAP_S, self._cost_s / SNAPSHOT_SHARE)
