"""The driver's side of one fit: its snapshot, records, callbacks and checkpoints."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from time import perf_counter

import numpy as np

from distnn.callbacks import Callback
from distnn.kernels.memory import Array
from distnn.nn.flat import split_flat
from distnn.nn.module import Module
from distnn.train.checkpoint import Checkpoints, Fingerprint
from distnn.train.config import Plan, Recipe
from distnn.train.evaluation import Scores, combine
from distnn.train.history import History, Record
from distnn.train.loop import PHASES, Report
from distnn.train.progress import Progress, Resources, advise
from distnn.train.replica import Blueprint
from distnn.train.state import Snapshot

logger = logging.getLogger("distnn")


def record_names(recipe: Recipe, validated: bool) -> list[str]:
    scores = [*(f"val_{name}" for name in recipe.score_names), "validation_s"] if validated else []
    return ["epoch", "loss", *scores, "lr", "samples", "samples_per_s", "seconds", *PHASES]


class Run:
    """Holds the latest good `snapshot`, from which the fit can be launched again at any time."""

    resources: Resources  # Set by whoever launches the tasks.

    def __init__(
        self,
        model: Module,
        blueprint: Blueprint,
        plan: Plan,
        snapshot: Snapshot,
        callbacks: Sequence[Callback],
        checkpoints: Checkpoints | None,
        fingerprint: Fingerprint,
        progress: bool | None,
    ) -> None:
        self.model, self.blueprint, self.plan, self.snapshot = model, blueprint, plan, snapshot
        self.history = History([dict(record) for record in snapshot.records], replicas=plan.replicas)
        self._callbacks = _by_name(callbacks)
        self._checkpoints, self._fingerprint = checkpoints, fingerprint
        self._advised: set[str] = set()
        self._saved_at = perf_counter()
        for name, callback in self._callbacks.items():
            callback.model, callback.settings, callback.stopping = model, _settings(model, fingerprint), False
            callback.on_fit_begin()
            if state := snapshot.callback_states.get(name):
                callback.load_state_dict(state)
        self._heed_callbacks()
        self.bar = Progress(plan, progress)

    @property
    def finished(self) -> bool:
        return self._stopped or self.snapshot.position.epoch >= self.plan.epochs

    def save(self, reports: Sequence[Report]) -> list[Array]:
        """Makes the tasks' reports the new snapshot, and keeps their arrays. Gives the average extra parameters."""
        [lead] = [report for report in reports if report.weights is not None]
        assert lead.weights is not None
        by_replica = {index: arrays for report in reports for index, arrays in report.extras.items()}
        extras = [np.stack(arrays) for arrays in zip(*(by_replica[index] for index in range(self.plan.replicas)))]
        step = lead.position.step
        # A buffer such as an attention mask may have been infinite from the start.
        turned_infinite = (np.isfinite(old) & ~np.isfinite(new) for old, new in zip(self.snapshot.extras, extras))
        if not np.isfinite(lead.weights).all() or any(map(np.any, turned_infinite)):
            raise FloatingPointError(
                f"The weights or batch statistics are not finite after step {step}, although the loss was. "
                "Lower the learning rate, scale the features, or look for an infinite gradient, such as sqrt's at 0."
            )
        if len({report.checksum for report in reports}) > 1:
            raise RuntimeError(
                f"The tasks' weights differ after step {step}. A layer or an optimizer must not change weights by "
                "anything that depends on its own rows, and all executors need the same library versions."
            )
        seconds = {
            phase: self.snapshot.seconds.get(phase, 0.0) + sum(each.seconds[phase] for each in reports) / len(reports)
            for phase in PHASES
        }
        self.snapshot = replace(
            self.snapshot,
            position=lead.position,
            weights=lead.weights,
            optimizer_state=lead.optimizer_state,
            extras=extras,
            seconds=seconds,
        )
        self.bar.show(lead.position)
        self._saved_at = perf_counter()
        return self.snapshot.average_extras()

    def end_epoch(self, scores: dict[int, Scores]) -> Record:
        """Closes the epoch whose last step was just saved."""
        record = self._record(scores)
        self.history.epochs.append(dict(record))
        self._announce(record)
        if self._callbacks:
            self.publish(self.snapshot.average_extras())
        try:
            with ExitStack() as calls:  # Each callback sees the epoch, even if an earlier one raises.
                for callback in reversed(self._callbacks.values()):
                    calls.callback(callback.on_epoch_end, dict(record))
        finally:
            self.snapshot = replace(
                self.snapshot,
                position=self.snapshot.position.next_epoch(),
                records=[*self.snapshot.records, record],
                callback_states={name: callback.state_dict() for name, callback in self._callbacks.items()},
                seconds={},
            )
        self._heed_callbacks()
        return record

    def checkpoint_if_due(self) -> None:
        """Call it after `save` and `end_epoch`, once the tasks are under way again."""
        position, plan = self.snapshot.position, self.plan
        if position.step_in_epoch == plan.steps_per_epoch:
            return  # The epoch's record is still to come.
        every_epoch = plan.checkpoint_every is None and position.step_in_epoch == 0
        if every_epoch or self.finished or plan.is_checkpoint_step(position.step):
            self.checkpoint()

    def checkpoint(self) -> None:
        if self._checkpoints and self.snapshot.position.step:
            self._checkpoints.save(self.snapshot, self._fingerprint)

    def publish(self, extras: Iterable[Array]) -> None:
        """Copies the snapshot's weights, and these extra parameters, into the user's model."""
        self.model.predict_transform = self.plan.recipe.transform
        for parameter, weight in zip(self.model.parameters(), split_flat(self.snapshot.weights, self.model)):
            parameter.forward[...] = weight
        for own, given in zip(self.model.extra_parameters(), extras, strict=True):
            own[...] = given

    def finish(self, extras: Iterable[Array]) -> None:
        self.publish(extras)
        with ExitStack() as calls:
            for callback in reversed(self._callbacks.values()):
                calls.callback(callback.on_fit_end)

    def abandon(self, error: BaseException) -> None:
        for name, callback in self._callbacks.items():
            try:
                callback.on_fit_error(error)
            except Exception:  # It must not hide the fit's own error, or cost the last checkpoint.
                logger.exception("Callback %s failed in on_fit_error.", name)

    def _heed_callbacks(self) -> None:
        """Only between epochs, whenever and on whichever thread one asked to stop."""
        self._stopped = any(callback.stopping for callback in self._callbacks.values())

    def _record(self, scores: dict[int, Scores]) -> Record:
        position, seconds = self.snapshot.position, sum(self.snapshot.seconds.values())
        validation = combine(scores, self.plan.recipe) if scores else {}
        return {
            "epoch": position.epoch + 1,
            "loss": position.loss_sum / position.loss_weight if position.loss_weight else math.nan,
            **{f"val_{name}": value for name, value in validation.items()},
            "lr": position.lr,
            "samples": position.rows,
            "samples_per_s": position.rows / seconds,
            "seconds": seconds,
            **self.snapshot.seconds,
            **({"validation_s": perf_counter() - self._saved_at} if scores else {}),
        }

    def _announce(self, record: Record) -> None:
        self.bar.end_epoch(record)
        for setting, advice in advise(record, self.plan, self.resources, self.snapshot.weights.nbytes).items():
            if setting not in self._advised:
                self._advised.add(setting)
                logger.warning(advice)


def _settings(model: Module, fingerprint: Fingerprint) -> dict[str, str]:
    recipe = {name: fact for name, fact in fingerprint.items() if name.isidentifier() and name != "buffers"}
    return recipe | {"parameters": str(sum(math.prod(parameter.shape) for parameter in model.parameters()))}


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Names by which their states find them again, even if callbacks of other classes come or go."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        kind = type(callback).__name__
        named[f"{kind}.{seen[kind]}"] = callback
        seen[kind] += 1
    return named
