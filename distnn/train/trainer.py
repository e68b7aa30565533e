"""Training in one process."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import numpy as np

from distnn.data.local import LocalRows, plain_errors, predict_sequences, read_rows
from distnn.data.ragged import varies
from distnn.data.readers import InputShape, input_shapes
from distnn.data.shards import Shard
from distnn.exchange import LocalSum
from distnn.kernels.memory import Array
from distnn.train.base import BaseTrainer
from distnn.train.evaluation import Scores, combine, score_shards
from distnn.train.history import History, Record
from distnn.train.loop import REFRESH_S, Report, StepLoop, sum_spec
from distnn.train.progress import Resources
from distnn.train.replica import Crew, ReplicaError, machine_cores
from distnn.train.run import Run
from distnn.train.state import Position


class Trainer(BaseTrainer):
    """Trains `model` in place on this machine's cores, to the bits that `SparkTrainer` gives.

    - `batch_size` counts the rows of a step over all `replicas`, which default to the cores, at 32 rows or more each.
      For a loss that depends on the whole batch, such as one with in-batch negatives, the default is one replica.
    - `seed` fixes the order of the rows, dropout and augmentation.
    - `metrics` are computed on validation data and by `evaluate`.
    - `transform` and `augment` hold functions `f(batch, rng)`. `augment` applies to training only. The model keeps
      `transform` for its own `predict`, and it is the default in its next trainer.
    - `clip_grad_norm` and `clip_grad_value` bound the whole batch's gradient.
    - `checkpoint_dir` keeps the newest `keep_checkpoints`, written each epoch or every `checkpoint_every` steps.
    - `strict_resume=False` goes on from a checkpoint although your code or the frozen weights have changed.
    - `progress` is by default a bar in terminals and notebooks, and plain lines elsewhere. False is silent.
    """

    def fit(self, data: Any, epochs: int = 1, validation: Any = None, *, input_shape: InputShape = None) -> History:
        """Trains until `epochs` are done in all, going on from this trainer's last fit or from `checkpoint_dir`.

        Data is `(x, y)`, `(x, y, weights)`, a list of `TensorSample` or a pair of byte sources. If the fit fails or is
        interrupted, the model holds the last good weights.
        """
        start = self._start(epochs, machine_cores(), validation is not None)
        rows = read_rows(data, "training", input_shape)
        held_out = None if validation is None else read_rows(validation, "validation", input_shape)
        summary = held_out.summary if held_out else None
        return self._fit(start, rows.summary, summary, lambda run: _train(run, rows, held_out))

    def evaluate(self, data: Any, *, input_shape: InputShape = None) -> dict[str, float]:
        """The loss and the metrics of the model as it is, in evaluation mode."""
        rows = read_rows(data, "evaluation", input_shape)
        blueprint, weights, recipe, count = self._try_evaluation(rows.summary, machine_cores())
        shards = _shards(rows, count)
        replicas = blueprint.scoring_replicas(shards, weights, recipe.loss)
        with _own_errors(), Crew(list(shards), machine_cores()) as crew:
            return combine(score_shards(replicas, shards, recipe, crew), recipe)

    def predict(self, features: Any, *, input_shape: InputShape = None) -> Any:
        """The model's outputs for an array, or a tuple of them, after `transform`."""
        return predict_arrays(self, features, input_shape)


def predict_arrays(trainer: BaseTrainer, features: Any, input_shape: InputShape) -> Any:
    given = features if isinstance(features, tuple) else (features,)
    if varies(input_shape):
        with plain_errors():
            return predict_sequences(given, input_shape, lambda *group: predict_arrays(trainer, *group))
    columns = [_shaped(column, shape) for column, shape in zip(given, input_shapes(input_shape, len(given)))]
    return trainer.model._predict(tuple(columns), trainer._recipe.transform)


def _shaped(rows: Any, shape: tuple[int, ...] | None) -> Any:
    if shape is None:
        return rows
    if len(rows) and math.prod(np.shape(rows)[1:]) != math.prod(shape):
        raise ValueError(f"input_shape is {shape}, but each row has shape {np.shape(rows)[1:]}.")
    return np.reshape(rows, (len(rows), *shape))


def _train(run: Run, rows: LocalRows, held_out: LocalRows | None) -> list[Array]:
    plan, cores = run.plan, machine_cores()
    run.resources = Resources(cores, tasks=1, threads=cores)
    validation = _shards(held_out, plan.replicas) if held_out else {}
    loop = StepLoop(plan, run.blueprint, run.snapshot, _shards(rows, plan.replicas), validation)
    with _own_errors():
        loop.run(LocalSum(sum_spec(plan, run.blueprint)), _InProcess(run), cores, plan.total_steps)
    return run.snapshot.average_extras()


def _shards(rows: LocalRows, replicas: int) -> dict[int, Shard]:
    return dict(enumerate(rows.shards(replicas)))


@contextmanager
def _own_errors() -> Iterator[None]:
    """In one process, users get the very exception that their code raised."""
    try:
        yield
    except ReplicaError as failure:
        error = failure.__cause__
        assert error is not None
        raise error from error.__cause__


class _InProcess:
    """The supervisor of a loop that runs on the driver itself."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._thread = threading.current_thread()
        self._show_at = 0.0

    def tick(self, position: Position) -> None:
        if monotonic() >= self._show_at and threading.current_thread() is self._thread:
            self._show_at = monotonic() + REFRESH_S
            self._run.bar.show(position)

    def save(self, report: Report) -> list[Array]:
        extras = self._run.save([copy.deepcopy(report)])
        self._run.checkpoint_if_due()
        return extras

    def end_epoch(self, scores: dict[int, Scores]) -> Record | None:
        record = self._run.end_epoch(scores)
        self._run.checkpoint_if_due()
        return None if self._run.finished else record
