"""`Trainer`, which trains in one process, and the settings and rules for resuming that `SparkTrainer` shares."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from distnn import storage
from distnn.arguments import whole_number
from distnn.callbacks import Callback
from distnn.data.batch import Transform
from distnn.data.predict import predict_arrays
from distnn.data.readers import InputShape, LocalRows, read_rows
from distnn.data.shards import Shard
from distnn.data.summary import Summary, with_repeats
from distnn.exchange import LocalSum
from distnn.kernels.memory import Array
from distnn.metrics import Metrics, resolve_metrics
from distnn.nn.loss import Loss
from distnn.nn.module import Module
from distnn.optim.optimizer import Optimizer
from distnn.pytorch.module import loss_for
from distnn.train import fingerprint
from distnn.train.checkpoint import Checkpoints, Fingerprint
from distnn.train.config import Plan, Recipe, Resources, as_list, transform_list
from distnn.train.course import Course
from distnn.train.evaluation import combine, score_shards
from distnn.train.history import History
from distnn.train.loop import StepLoop, sum_spec
from distnn.train.observers import CallbackCaller, CheckpointWriter
from distnn.train.preflight import DryRun, check_settings, couples_rows, try_rows, try_training_rows
from distnn.train.progress import Hints, Progress
from distnn.train.replica import Blueprint, ReplicaError, ReplicaThreads, machine_cores
from distnn.train.run import Observer, Run
from distnn.train.run_state import InProcess
from distnn.train.state import Position, Snapshot, checksum, for_each_replica

logger = logging.getLogger("distnn")

_T = TypeVar("_T", bound="BaseTrainer")


@dataclass(frozen=True)
class Start:
    """Where a fit begins, as far as that is known before its rows are read."""

    blueprint: Blueprint
    snapshot: Snapshot
    epochs: int
    course: Course | None
    checkpoints: Checkpoints | None
    saved_fingerprint: Fingerprint | None
    is_resumed: bool  # Whether the snapshot comes from a checkpoint.


@dataclass(frozen=True)
class _LastFit:
    """What a trainer remembers of its last fit, so that the next can continue from it."""

    snapshot: Snapshot
    shapes: Fingerprint
    training_rows: str
    validation_rows: str
    model_checksum: str  # Shows whether the user has changed the model since.
    frozen: list[bool]


class BaseTrainer:
    """Holds a trainer's settings, and decides where each fit begins. `Trainer` documents the arguments.

    A subclass's `fit` calls `_start`, reads the rows, and then calls `_fit` with a function that does the training.
    """

    def __init__(
        self,
        model: Module,
        loss: Loss | Callable[..., Any] | None,
        optimizer: Optimizer,
        *,
        batch_size: int = 128,
        replicas: int | None = None,
        seed: int = 0,
        metrics: Metrics | Mapping[int, Metrics] = (),
        transform: Sequence[Transform] | None = None,
        augment: Sequence[Transform] = (),
        clip_grad_norm: float | None = None,
        clip_grad_value: float | None = None,
        callbacks: Sequence[Callback] = (),
        checkpoint_dir: storage.Location | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int = 2,
        strict_resume: bool = True,
        progress: bool | None = None,
    ) -> None:
        self.model = _instance("model", model, Module, "a distnn.nn.Module or a distnn.interop.TorchModule")
        loss = loss_for(model, loss)
        self.history = History()
        self._recipe = Recipe(
            loss,
            _instance("optimizer", optimizer, Optimizer, "an optimizer such as distnn.optim.SGD(lr=0.1)"),
            whole_number("batch_size", batch_size, 1),
            whole_number("seed", seed, 0),
            resolve_metrics(metrics, loss),
            transform_list("transform", model.predict_transform if transform is None else transform),
            transform_list("augment", augment),
            clip_grad_norm,
            clip_grad_value,
        )
        self._replicas = None if replicas is None else whole_number("replicas", replicas, 1)
        self._callbacks = [
            _instance("Each callback", callback, Callback, "an instance of a distnn.callbacks.Callback subclass")
            for callback in as_list(callbacks)
        ]
        if checkpoint_every is not None and checkpoint_dir is None:
            raise ValueError(f"checkpoint_every is {checkpoint_every!r}, but there is no checkpoint_dir to write to.")
        self._checkpoint_dir = None if checkpoint_dir is None else storage.absolute(checkpoint_dir)
        self._checkpoint_every = (
            None if checkpoint_every is None else whole_number("checkpoint_every", checkpoint_every, 1)
        )
        self._keep_checkpoints = whole_number("keep_checkpoints", keep_checkpoints, 1)
        self._strict_resume = strict_resume
        self._progress = progress
        self._unhinted: Iterable[str] = ()
        self._last_fit: _LastFit | None = None
        self._training: Summary | None = None

    def _choose_replicas(self, cores: int) -> int:
        if self._last_fit:
            return self._last_fit.snapshot.replicas
        return self._replicas or self._recipe.default_replicas(cores)

    def _replicas_for_loss(self, dry_run: DryRun, replicas: int, is_settled: bool) -> int:
        """Returns how many replicas to use. The default becomes one if splitting a batch would change the loss."""
        if replicas == 1 or not couples_rows(dry_run):
            return replicas
        cause = (
            "The loss is not a mean of per-row losses, as with in-batch negatives, a sum, or an output of shape (N, 1) "
            "that broadcasts against labels of shape (N,)."
        )
        if self._replicas or is_settled:
            logger.warning("%s Each of the %d replicas computes it from its own share of a batch.", cause, replicas)
            return replicas
        logger.warning("%s So one replica takes each whole batch. To split it among more cores, set replicas.", cause)
        return 1

    def _start(self, epochs: int | Course, cores: int, validated: bool) -> Start:
        """Starts from whichever is furthest: this trainer's last fit, the newest checkpoint or the model as it is."""
        course = epochs if isinstance(epochs, Course) else None
        epochs = whole_number("epochs", course.rounds if course else epochs, 0)
        blueprint, weights = Blueprint.of(self.model)
        check_settings(blueprint, self._recipe, self._callbacks, validated)
        checkpoints = Checkpoints(self._checkpoint_dir, self._keep_checkpoints) if self._checkpoint_dir else None
        saved, saved_fingerprint = (checkpoints and checkpoints.load_newest()) or (None, None)
        snapshot = self._continue_from(self._last_fit, weights) if self._last_fit else None
        if checkpoints and saved and (snapshot is None or saved.position.step > snapshot.position.step):
            logger.info("Resuming from step %d, saved in '%s'.", saved.position.step, checkpoints.name)
            snapshot = saved
        if snapshot is None:
            replicas = self._choose_replicas(cores)
            snapshot = Snapshot(Position(), replicas, weights, {}, self._extras(replicas))
        return Start(blueprint, snapshot, epochs, course, checkpoints, saved_fingerprint, snapshot is saved)

    def _continue_from(self, last: _LastFit, weights: Array) -> Snapshot:
        """Returns the last fit's snapshot, with the model's current weights if the user has changed them."""
        if last.shapes != fingerprint.shapes(self.model):
            raise ValueError("The model has other parameters than in this trainer's last fit. Make a new trainer.")
        if last.model_checksum == self._model_checksum():
            return last.snapshot
        return replace(last.snapshot, weights=weights, extras=self._extras(last.snapshot.replicas), callback_states={})

    def _fit(
        self,
        start: Start,
        training: Summary,
        validation: Summary | None,
        train: Callable[[Run], list[Array]],
        on_line: Callable[[str], None] = lambda line: None,
    ) -> History:
        """Checks the data and carries out one fit.

        `train` takes the run to its end, and returns the final extra parameters. `on_line` gets the lines of progress.
        """
        plan, snapshot, identity = self._plan_fit(start, training, validation)
        observers: list[Observer] = [
            Progress(plan, self._progress, on_line),
            Hints(self._unhinted),
            CallbackCaller(self._callbacks, identity),
        ]
        if start.checkpoints:
            observers.append(CheckpointWriter(start.checkpoints, identity))
        run = Run(self.model, start.blueprint, plan, snapshot, observers)
        self.history, self._training = run.history, training
        try:
            if run.finished:
                logger.warning(
                    "Nothing is left to train: the run has %s after epoch %d. `epochs` (%d) is the total to reach.",
                    "ended" if run.is_complete else "been stopped by a callback",
                    run.snapshot.position.epoch,
                    start.epochs,
                )
            extras = run.snapshot.average_extras() if run.finished else train(run)
        except BaseException as error:
            run.fail(error)
            raise
        else:
            run.finish(extras)
        finally:
            rows = identity["training rows"], identity["validation rows"]
            self._last_fit = _LastFit(
                run.snapshot, fingerprint.shapes(self.model), *rows, self._model_checksum(), self._frozen()
            )
        return run.history

    def _plan_fit(
        self, start: Start, training: Summary, validation: Summary | None
    ) -> tuple[Plan, Snapshot, Fingerprint]:
        """Runs the checks that need the data. Returns the plan, the snapshot to start from and the fingerprint."""
        recipe, snapshot, checkpoints = self._recipe, start.snapshot, start.checkpoints
        identity = fingerprint.fingerprint(
            self.model, recipe, self._replicas or snapshot.replicas, training, validation
        )
        if start.course:
            identity["course"] = repr(start.course)
        if checkpoints:
            checkpoints.check_same_run(fingerprint.changed_settings(start.saved_fingerprint or identity, identity))
        if self._last_fit:
            snapshot = self._adapt_to_rows(self._last_fit, start, identity)
        code = fingerprint.recipe_code(self.model, recipe) if checkpoints else {}
        dry_run = try_training_rows(start.blueprint, snapshot.weights, recipe, training)
        if len(dry_run.output_names) != len(self.model.output_names):
            self.model.output_names = dry_run.output_names
        if checkpoints:
            identity |= self._check_code(start, checkpoints, code, dry_run)
        recipe = dry_run.recipe
        if validation:
            recipe = try_rows(start.blueprint, snapshot.weights, recipe, validation).recipe
        is_new = not (self._last_fit or start.is_resumed)
        if (replicas := self._replicas_for_loss(dry_run, snapshot.replicas, not is_new)) != snapshot.replicas:
            snapshot = replace(snapshot, replicas=replicas, extras=self._extras(replicas))
            identity["replicas"] = str(replicas)
        if is_new:
            logger.info("Training with replicas=%d. Set that to repeat this run anywhere.", replicas)
        position, course = snapshot.position, start.course
        steps_per_epoch = (course and course.round_steps) or training.steps_per_epoch(recipe.batch_size)
        steps_left = (start.epochs - position.epoch) * steps_per_epoch - position.step_in_epoch
        if checkpoints and steps_left > 0:
            checkpoints.check_writable()
        total_steps = position.step + steps_left
        lengths = start.epochs, steps_per_epoch, total_steps
        return Plan(recipe, snapshot.replicas, *lengths, self._checkpoint_every, course), snapshot, identity

    def _adapt_to_rows(self, last: _LastFit, start: Start, identity: Fingerprint) -> Snapshot:
        """Returns the snapshot to start from, without the state that applied only to the last fit's rows."""
        snapshot, done = start.snapshot, start.snapshot.position.epoch
        has_other_rows = last.training_rows != identity["training rows"]
        has_other_data = has_other_rows or last.validation_rows != identity["validation rows"]
        has_other_model = (last.model_checksum, last.frozen) != (self._model_checksum(), self._frozen())
        if 0 < start.epochs <= done and (has_other_data or has_other_model):
            raise ValueError(
                f"The {'rows have' if has_other_data else 'model has'} changed since the last fit, but nothing would "
                f"be trained: `epochs` is the total to reach, and this trainer has done {done}. For {start.epochs} "
                f"more, pass epochs={done + start.epochs}, or make a new trainer."
            )
        if has_other_data:  # A best score on other rows says nothing about these.
            snapshot = replace(snapshot, callback_states={})
        if has_other_rows:  # An epoch that was cut short on other rows begins again.
            snapshot = replace(snapshot, position=Position(snapshot.position.step, done), seconds={})
        return snapshot

    def _check_code(self, start: Start, checkpoints: Checkpoints, code: Fingerprint, dry_run: DryRun) -> Fingerprint:
        """Compares the user's code and the untrained arrays with the checkpoint's. Returns their fingerprint.

        `code` was read before the dry run, and only the entries that the dry run left unchanged count.
        """
        afterwards, saved = fingerprint.recipe_code(dry_run.model, self._recipe), start.saved_fingerprint
        code = {name: text for name, text in code.items() if afterwards.get(name) == text}  # Drops counters and caches.
        if saved is None:
            return code | fingerprint.fixed_arrays(self.model)
        if self._strict_resume:
            arrays = fingerprint.changed_arrays(saved, start.snapshot, self.model) if start.is_resumed else ()
            checkpoints.check_same_run(
                [*fingerprint.changed_code(saved, code), *arrays],
                "\nIf these are random, set a seed. To go on with that run all the same, pass strict_resume=False.",
            )
        return code | fingerprint.inherited_arrays(saved)

    def _try_evaluation(self, summary: Summary, cores: int) -> tuple[Blueprint, Array, Recipe, int]:
        """Checks the rows. Returns the model's blueprint and weights, and the recipe and replicas to score it with."""
        blueprint, weights = Blueprint.of(self.model)
        dry_run, replicas = try_rows(blueprint, weights, self._recipe, summary), self._choose_replicas(cores)
        if not (self._last_fit or self._replicas):
            replicas = self._replicas_for_loss(dry_run, replicas, False)
        return blueprint, weights, dry_run.recipe, replicas

    def _extras(self, replicas: int) -> list[Array]:
        return for_each_replica(self.model.extra_parameters(), replicas)

    def _frozen(self) -> list[bool]:
        return [not parameter.gradient_consumer for parameter in self.model.parameters()]

    def _model_checksum(self) -> str:
        return checksum([*(parameter.forward for parameter in self.model.parameters()), *self.model.extra_parameters()])


class Trainer(BaseTrainer):
    """Trains `model` in place on this machine's cores, with exactly the results of `SparkTrainer`.

    - `batch_size` counts the rows of a step over all `replicas`, which default to the cores, at 32 rows or more each.
      For a loss that depends on the whole batch, such as one with in-batch negatives, the default is one replica.
    - `seed` fixes the order of the rows, dropout and augmentation.
    - `metrics` are computed on validation data and by `evaluate`.
    - `transform` and `augment` hold functions `f(batch, rng)`. `augment` applies to training only. The model keeps
      `transform` for its own `predict`, and it is the default in its next trainer.
    - `clip_grad_norm` and `clip_grad_value` bound the whole batch's gradient.
    - `checkpoint_dir` keeps the newest `keep_checkpoints`, written each epoch or every `checkpoint_every` steps.
    - `strict_resume=False` resumes from a checkpoint even if your code or the frozen weights have changed.
    - `progress` is by default a bar in terminals and notebooks, and plain lines elsewhere. False is silent.
    """

    def fit(
        self, data: Any, epochs: int | Course = 1, validation: Any = None, *, input_shape: InputShape = None
    ) -> History:
        """Trains until `epochs` are done in total, continuing from this trainer's last fit or from `checkpoint_dir`.

        Data is `(x, y)`, `(x, y, weights)`, a list of `TensorSample` or a pair of byte sources. If the fit fails or is
        interrupted, the model holds the last good weights.
        """
        start = self._start(epochs, machine_cores(), validation is not None)
        rows = read_rows(data, "training", input_shape)
        if start.course and rows.summary.labels:
            rows = replace(rows, summary=with_repeats(rows.summary, rows.block)[0])
        held_out = None if validation is None else read_rows(validation, "validation", input_shape)
        summary = held_out.summary if held_out else None
        return self._fit(start, rows.summary, summary, lambda run: _train(run, rows, held_out))

    def evaluate(self, data: Any, *, input_shape: InputShape = None) -> dict[str, float]:
        """Returns the loss and the metrics of the current model, in evaluation mode."""
        rows = read_rows(data, "evaluation", input_shape)
        blueprint, weights, recipe, count = self._try_evaluation(rows.summary, machine_cores())
        shards = _shards(rows, count)
        replicas = blueprint.scoring_replicas(shards, weights, recipe.loss)
        with _original_errors(), ReplicaThreads(list(shards), machine_cores()) as threads:
            return combine(score_shards(replicas, shards, recipe, threads), recipe)

    def predict(self, features: Any, *, input_shape: InputShape = None) -> Any:
        """The model's outputs for an array, or a tuple of them, after `transform`."""
        return predict_arrays(self.model, features, input_shape, self._recipe.transform)


def without_hints(trainer: _T, settings: Iterable[str]) -> _T:
    """Keeps a trainer from advising on settings that distnn has chosen for the user."""
    trainer._unhinted = settings
    return trainer


def training_summary(trainer: BaseTrainer) -> Summary:
    """Returns the summary of the rows of a trainer's last fit."""
    assert trainer._training is not None
    return trainer._training


def _train(run: Run, rows: LocalRows, held_out: LocalRows | None) -> list[Array]:
    plan, cores = run.plan, machine_cores()
    run.resources = Resources(cores, tasks=1, threads=cores)
    validation = _shards(held_out, plan.replicas) if held_out else {}
    loop = StepLoop(plan, run.blueprint, run.snapshot, _shards(rows, plan.replicas), validation)
    with _original_errors():
        loop.run(LocalSum(sum_spec(plan, run.blueprint)), InProcess(run), cores, plan.total_steps)
    return run.snapshot.average_extras()


def _shards(rows: LocalRows, replicas: int) -> dict[int, Shard]:
    return dict(enumerate(rows.shards(replicas)))


@contextmanager
def _original_errors() -> Iterator[None]:
    """Unwraps a ReplicaError, so that users get the very exception that their code raised."""
    try:
        yield
    except ReplicaError as failure:
        error = failure.__cause__
        assert error is not None
        raise error from error.__cause__


def _instance(name: str, value: Any, kind: type, wanted: str) -> Any:
    if not isinstance(value, kind):
        found = f"the class {value.__name__}" if isinstance(value, type) else f"a {_full_name(type(value))}"
        raise TypeError(f"{name} must be {wanted}, not {found}.")
    return value


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
