"""The observers of a run that call the user's callbacks and write checkpoints."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from distnn.callbacks import Callback
from distnn.train.checkpoint import Checkpoints, Fingerprint
from distnn.train.history import Record
from distnn.train.run import Observer, Run, call_each

logger = logging.getLogger("distnn")


class CallbackCaller(Observer):
    """Passes a run's events on to the user's callbacks."""

    def __init__(self, callbacks: Sequence[Callback], fingerprint: Fingerprint) -> None:
        self._settings = {name: text for name, text in fingerprint.items() if name.isidentifier() and name != "buffers"}
        self._callbacks: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:  # Numbered by class, so that saved states survive the addition of other classes.
            kind = type(callback).__name__
            self._callbacks[f"{kind}.{seen[kind]}"] = callback
            seen[kind] += 1

    def on_start(self, run: Run) -> None:
        size = {"parameters": str(sum(math.prod(parameter.shape) for parameter in run.model.parameters()))}
        for name, callback in self._callbacks.items():
            callback.model, callback.settings, callback.stopping = run.model, self._settings | size, False
            callback.on_fit_begin()
            if state := run.snapshot.callback_states.get(name):
                callback.load_state_dict(state)

    def on_epoch_end(self, run: Run, record: Record) -> None:
        call_each(self._callbacks.values(), lambda callback: callback.on_epoch_end(dict(record)))

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if error is None:
            call_each(self._callbacks.values(), lambda callback: callback.on_fit_end())
            return
        for name, callback in self._callbacks.items():
            try:
                callback.on_fit_error(error)
            except Exception:  # It must not hide the fit's own error.
                logger.exception("Callback %s failed in on_fit_error.", name)

    def states(self) -> dict[str, dict[str, Any]]:
        return {name: callback.state_dict() for name, callback in self._callbacks.items()}

    def wants_to_stop(self) -> bool:
        return any(callback.stopping for callback in self._callbacks.values())


class CheckpointWriter(Observer):
    """Writes a checkpoint after each epoch or every `checkpoint_every` steps, and when the fit ends or fails."""

    def __init__(self, checkpoints: Checkpoints, fingerprint: Fingerprint) -> None:
        self._checkpoints, self._fingerprint = checkpoints, fingerprint

    def on_tasks_resumed(self, run: Run) -> None:
        position, plan = run.snapshot.position, run.plan
        if position.step_in_epoch == plan.steps_per_epoch:
            return  # The epoch's record is still to come.
        every_epoch = plan.checkpoint_every is None and position.step_in_epoch == 0
        if every_epoch or run.finished or plan.is_checkpoint_step(position.step):
            self._write(run)

    def on_end(self, run: Run, error: BaseException | None) -> None:
        # Weights that were about to diverge are not worth keeping, and a disk that failed would fail again.
        if error is not None and not isinstance(error, FloatingPointError | OSError):
            self._write(run)

    def _write(self, run: Run) -> None:
        if run.snapshot.position.step:
            self._checkpoints.save(run.snapshot, self._fingerprint)
