"""What `Trainer` and `SparkTrainer` share: their settings, and carrying a run on from one `fit` to the next."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distnn import storage
from distnn.callbacks import Callback
from distnn.data.batch import Transform
from distnn.data.summary import Summary
from distnn.interop.torch_module import loss_for
from distnn.kernels.memory import Array
from distnn.metrics import Metric, resolve_metrics
from distnn.nn.loss import Loss
from distnn.nn.module import Module
from distnn.optim.optimizer import Optimizer
from distnn.train.checkpoint_format import Fingerprint
from distnn.train.checkpoints import Checkpoints
from distnn.train.fingerprint import fingerprint, shapes
from distnn.train.history import History
from distnn.train.preflight import check_settings, try_rows, try_training_rows
from distnn.train.recipe import Plan, Recipe, as_list, transform_list, whole_number
from distnn.train.replica import Blueprint
from distnn.train.run import Run
from distnn.train.snapshot import Position, Snapshot, checksum, for_each_replica

logger = logging.getLogger("distnn")


@dataclass(frozen=True)
class Start:
    """Where a fit begins, as far as that is known before its rows are read."""

    blueprint: Blueprint
    snapshot: Snapshot
    epochs: int
    checkpoints: Checkpoints | None
    saved_fingerprint: Fingerprint | None


@dataclass(frozen=True)
class _LastFit:
    snapshot: Snapshot
    shapes: Fingerprint
    training_rows: str
    validation_rows: str
    model_checksum: str  # Shows whether the user has changed the model since.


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
        self._progress = progress
        self._last_fit: _LastFit | None = None

    def _choose_replicas(self, cores: int) -> int:
        if self._last_fit:
            return self._last_fit.snapshot.replicas
        return self._replicas or self._recipe.default_replicas(cores)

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
            logger.info("Training with replicas=%d. Set that to repeat this run anywhere.", replicas)
        return Start(blueprint, snapshot, epochs, checkpoints, saved_fingerprint)

    def _carry_on(self, last: _LastFit, weights: Array) -> Snapshot:
        if last.shapes != shapes(self.model):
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
            self._last_fit = _LastFit(run.snapshot, shapes(self.model), *rows, self._model_checksum())
        return run.history

    def _open_run(self, start: Start, training: Summary, validation: Summary | None) -> tuple[Run, Fingerprint]:
        recipe, snapshot, checkpoints = self._recipe, start.snapshot, start.checkpoints
        identity = fingerprint(self.model, recipe, self._replicas or snapshot.replicas, training, validation)
        if checkpoints:
            checkpoints.check_same_run(start.saved_fingerprint or identity, identity)
        last, rows = self._last_fit, (identity["training rows"], identity["validation rows"])
        if last and (last.training_rows, last.validation_rows) != rows:
            snapshot = replace(snapshot, callback_states={})  # A best score on other rows says nothing of these.
        if last and last.training_rows != rows[0]:
            # An epoch that was cut short on other rows begins again.
            snapshot = replace(snapshot, position=Position(snapshot.position.step, snapshot.position.epoch), seconds={})
        try_training_rows(start.blueprint, snapshot.weights, recipe, training)
        if validation:
            try_rows(start.blueprint, snapshot.weights, recipe, validation)
        position, steps_per_epoch = snapshot.position, training.steps_per_epoch(recipe.batch_size)
        steps_left = (start.epochs - position.epoch) * steps_per_epoch - position.step_in_epoch
        if checkpoints and steps_left > 0:
            checkpoints.check_writable()
        total_steps = position.step + steps_left
        plan = Plan(recipe, snapshot.replicas, start.epochs, steps_per_epoch, total_steps, self._checkpoint_every)
        run = Run(self.model, start.blueprint, plan, snapshot, self._callbacks, checkpoints, identity, self._progress)
        return run, identity

    def _extras(self, replicas: int) -> list[Array]:
        return for_each_replica(self.model.extra_parameters(), replicas)

    def _model_checksum(self) -> str:
        return checksum([*(parameter.forward for parameter in self.model.parameters()), *self.model.extra_parameters()])


def _instance(name: str, value: Any, kind: type, wanted: str) -> Any:
    if not isinstance(value, kind):
        found = f"the class {value.__name__}" if isinstance(value, type) else f"a {_full_name(type(value))}"
        raise TypeError(f"{name} must be {wanted}, not {found}.")
    return value


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
