"""What `Trainer` and `SparkTrainer` share: their settings, and carrying a run on from one `fit` to the next."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distnn import storage
from distnn.arguments import whole_number
from distnn.callbacks import Callback
from distnn.data.batch import Transform
from distnn.data.summary import Summary
from distnn.kernels.memory import Array
from distnn.metrics import Metric, resolve_metrics
from distnn.nn.loss import Loss
from distnn.nn.module import Module
from distnn.optim.optimizer import Optimizer
from distnn.pytorch.module import loss_for
from distnn.train import fingerprint
from distnn.train.checkpoint import Checkpoints, Fingerprint
from distnn.train.config import Plan, Recipe, as_list, transform_list
from distnn.train.history import History
from distnn.train.preflight.checks import check_settings, try_rows, try_training_rows
from distnn.train.preflight.coupling import couples_rows
from distnn.train.preflight.trial import Trial
from distnn.train.replica import Blueprint
from distnn.train.run import Run
from distnn.train.state import Position, Snapshot, checksum, for_each_replica

logger = logging.getLogger("distnn")


@dataclass(frozen=True)
class Start:
    """Where a fit begins, as far as that is known before its rows are read."""

    blueprint: Blueprint
    snapshot: Snapshot
    epochs: int
    checkpoints: Checkpoints | None
    saved_fingerprint: Fingerprint | None
    is_resumed: bool  # The snapshot is the checkpoint's.


@dataclass(frozen=True)
class _LastFit:
    snapshot: Snapshot
    shapes: Fingerprint
    training_rows: str
    validation_rows: str
    model_checksum: str  # Shows whether the user has changed the model since.
    frozen: list[bool]


class BaseTrainer:
    def __init__(
        self,
        model: Module,
        loss: Loss | Callable[..., Any] | None,
        optimizer: Optimizer,
        *,
        batch_size: int = 128,
        replicas: int | None = None,
        seed: int = 0,
        metrics: Sequence[str | Metric] = (),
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
        self._last_fit: _LastFit | None = None

    def _choose_replicas(self, cores: int) -> int:
        if self._last_fit:
            return self._last_fit.snapshot.replicas
        return self._replicas or self._recipe.default_replicas(cores)

    def _splitting(self, trial: Trial, replicas: int, is_settled: bool) -> int:
        """How many ways to split a batch: by default one, if more would change the loss."""
        if replicas == 1 or not couples_rows(trial):
            return replicas
        cause = (
            "The loss is not a mean of each row's own, as with in-batch negatives, a sum, or an output of shape (N, 1) "
            "that broadcasts against labels of shape (N,)."
        )
        if self._replicas or is_settled:
            logger.warning("%s Each of the %d replicas computes it from its own share of a batch.", cause, replicas)
            return replicas
        logger.warning("%s So one replica takes each whole batch. To split it among more cores, set replicas.", cause)
        return 1

    def _start(self, epochs: int, cores: int, validated: bool) -> Start:
        """The furthest of this trainer's last fit, the newest checkpoint and the model as it is."""
        epochs = whole_number("epochs", epochs, 0)
        blueprint, weights = Blueprint.of(self.model)
        check_settings(blueprint, self._recipe, self._callbacks, validated)
        checkpoints = Checkpoints(self._checkpoint_dir, self._keep_checkpoints) if self._checkpoint_dir else None
        saved, saved_fingerprint = (checkpoints and checkpoints.load_newest()) or (None, None)
        snapshot = self._carry_on(self._last_fit, weights) if self._last_fit else None
        if checkpoints and saved and (snapshot is None or saved.position.step > snapshot.position.step):
            logger.info("Resuming from step %d, saved in '%s'.", saved.position.step, checkpoints.name)
            snapshot = saved
        if snapshot is None:
            replicas = self._choose_replicas(cores)
            snapshot = Snapshot(Position(), replicas, weights, {}, self._extras(replicas))
        return Start(blueprint, snapshot, epochs, checkpoints, saved_fingerprint, snapshot is saved)

    def _carry_on(self, last: _LastFit, weights: Array) -> Snapshot:
        if last.shapes != fingerprint.shapes(self.model):
            raise ValueError("The model has other parameters than in this trainer's last fit. Make a new trainer.")
        if last.model_checksum == self._model_checksum():
            return last.snapshot
        return replace(last.snapshot, weights=weights, extras=self._extras(last.snapshot.replicas), callback_states={})

    def _fit(
        self, start: Start, training: Summary, validation: Summary | None, train: Callable[[Run], list[Array]]
    ) -> History:
        """`train` takes the run to its end, and gives the final extra parameters."""
        run, identity = self._open_run(start, training, validation)
        self.history = run.history
        try:
            if run.finished:
                logger.warning(
                    "Nothing is left to train: the run has %s after epoch %d. `epochs` (%d) is the total to reach.",
                    "ended" if run.snapshot.position.epoch >= start.epochs else "been stopped by a callback",
                    run.snapshot.position.epoch,
                    start.epochs,
                )
            extras = run.snapshot.average_extras() if run.finished else train(run)
        except BaseException as error:
            run.abandon(error)
            run.publish(run.snapshot.average_extras())
            if not isinstance(error, FloatingPointError | OSError):  # Nothing near a divergence, or on a bad disk.
                run.checkpoint()
            raise
        else:
            run.finish(extras)
        finally:
            run.bar.close()
            rows = identity["training rows"], identity["validation rows"]
            self._last_fit = _LastFit(
                run.snapshot, fingerprint.shapes(self.model), *rows, self._model_checksum(), self._frozen()
            )
        return run.history

    def _open_run(self, start: Start, training: Summary, validation: Summary | None) -> tuple[Run, Fingerprint]:
        recipe, snapshot, checkpoints = self._recipe, start.snapshot, start.checkpoints
        identity = fingerprint.fingerprint(
            self.model, recipe, self._replicas or snapshot.replicas, training, validation
        )
        if checkpoints:
            checkpoints.check_same_run(fingerprint.other_settings(start.saved_fingerprint or identity, identity))
        if self._last_fit:
            snapshot = self._go_on(self._last_fit, start, identity)
        code = fingerprint.recipe_code(self.model, recipe) if checkpoints else {}
        trial = try_training_rows(start.blueprint, snapshot.weights, recipe, training)
        if checkpoints:
            identity |= self._check_program(start, checkpoints, code, trial)
        recipe = trial.recipe
        if validation:
            recipe = try_rows(start.blueprint, snapshot.weights, recipe, validation).recipe
        is_new = not (self._last_fit or start.is_resumed)
        if (replicas := self._splitting(trial, snapshot.replicas, not is_new)) != snapshot.replicas:
            snapshot = replace(snapshot, replicas=replicas, extras=self._extras(replicas))
            identity["replicas"] = str(replicas)
        if is_new:
            logger.info("Training with replicas=%d. Set that to repeat this run anywhere.", replicas)
        position, steps_per_epoch = snapshot.position, training.steps_per_epoch(recipe.batch_size)
        steps_left = (start.epochs - position.epoch) * steps_per_epoch - position.step_in_epoch
        if checkpoints and steps_left > 0:
            checkpoints.check_writable()
        total_steps = position.step + steps_left
        plan = Plan(recipe, snapshot.replicas, start.epochs, steps_per_epoch, total_steps, self._checkpoint_every)
        run = Run(self.model, start.blueprint, plan, snapshot, self._callbacks, checkpoints, identity, self._progress)
        return run, identity

    def _go_on(self, last: _LastFit, start: Start, identity: Fingerprint) -> Snapshot:
        """The snapshot to start from, less what was true only of the last fit's rows."""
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
        if has_other_data:  # A best score on other rows says nothing of these.
            snapshot = replace(snapshot, callback_states={})
        if has_other_rows:  # An epoch that was cut short on other rows begins again.
            snapshot = replace(snapshot, position=Position(snapshot.position.step, done), seconds={})
        return snapshot

    def _check_program(self, start: Start, checkpoints: Checkpoints, code: Fingerprint, trial: Trial) -> Fingerprint:
        """Compares the code, as it was before the trial, and the untrained arrays. Gives the facts of both."""
        afterwards, saved = fingerprint.recipe_code(trial.model, self._recipe), start.saved_fingerprint
        code = {name: fact for name, fact in code.items() if afterwards.get(name) == fact}  # Not counters or caches.
        if saved is None:
            return code | fingerprint.fixed_arrays(self.model)
        if self._strict_resume:
            arrays = fingerprint.other_arrays(saved, start.snapshot, self.model) if start.is_resumed else ()
            checkpoints.check_same_run(
                [*fingerprint.other_code(saved, code), *arrays],
                "\nIf these are random, set a seed. To go on with that run all the same, pass strict_resume=False.",
            )
        return code | fingerprint.inherited_arrays(saved)

    def _try_evaluation(self, summary: Summary, cores: int) -> tuple[Blueprint, Array, Recipe, int]:
        """The model as it is, with the recipe and the number of replicas to score it by."""
        blueprint, weights = Blueprint.of(self.model)
        trial, replicas = try_rows(blueprint, weights, self._recipe, summary), self._choose_replicas(cores)
        if not (self._last_fit or self._replicas):
            replicas = self._splitting(trial, replicas, False)
        return blueprint, weights, trial.recipe, replicas

    def _extras(self, replicas: int) -> list[Array]:
        return for_each_replica(self.model.extra_parameters(), replicas)

    def _frozen(self) -> list[bool]:
        return [not parameter.gradient_consumer for parameter in self.model.parameters()]

    def _model_checksum(self) -> str:
        return checksum([*(parameter.forward for parameter in self.model.parameters()), *self.model.extra_parameters()])


def _instance(name: str, value: Any, kind: type, wanted: str) -> Any:
    if not isinstance(value, kind):
        found = f"the class {value.__name__}" if isinstance(value, type) else f"a {_full_name(type(value))}"
        raise TypeError(f"{name} must be {wanted}, not {found}.")
    return value


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
