"""Ends a fit that has stopped improving."""

import logging
import math
import re
from typing import Any

from distnn.callbacks.callback import Callback

logger = logging.getLogger("distnn")


class EarlyStopping(Callback):
    """Stops after `patience` epochs in a row in which `monitor` has not beaten its best by more than `min_delta`.

    `mode` says whether "min" or "max" is best; "auto" minimises losses and errors, and maximises the other stock
    metrics. With `restore_best_weights`, the model ends with the weights of `best_epoch`, stopped early or not.
    """

    _LOWER_IS_BETTER = re.compile(r"\w*loss|errors?|mae|r?mse")
    _HIGHER_IS_BETTER = re.compile(r"accuracy|auc|precision|recall|f1(score)?|r2|top\d*|hit|ndcg")

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str = "auto",
        restore_best_weights: bool = True,
    ) -> None:
        if patience < 0 or min_delta < 0:
            raise ValueError(f"patience and min_delta must not be negative, but they are {patience} and {min_delta}.")
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"mode must be 'auto', 'min' or 'max', but it is {mode!r}.")
        self.monitor = monitor
        self.patience = patience
        self.min_delta = min_delta
        self.mode = self._mode_of(monitor) if mode == "auto" else mode
        self.restore_best_weights = restore_best_weights
        self.on_fit_begin()

    def _mode_of(self, monitor: str) -> str:
        for word in reversed(re.split(r"[\W_]+", monitor.lower())):  # The last decides, as in "top_5_error".
            if self._LOWER_IS_BETTER.fullmatch(word):
                return "min"
            if self._HIGHER_IS_BETTER.fullmatch(word):
                return "max"
        raise ValueError(f"Is a higher or a lower {monitor!r} better? Pass mode='max' or mode='min'.")

    def on_fit_begin(self) -> None:
        self.best: float | None = None
        self.best_epoch: int | None = None
        self._stale_epochs = 0
        self._best_weights: dict[str, Any] = {}

    def on_epoch_end(self, record: dict[str, Any]) -> None:
        if self._improves(record[self.monitor]):
            self.best, self.best_epoch, self._stale_epochs = record[self.monitor], record["epoch"], 0
            self._best_weights = self.model.state_dict() if self.restore_best_weights else {}
        else:
            self._stale_epochs += 1
        self._stop_if_stale()

    def on_fit_end(self) -> None:
        if self.restore_best_weights and self._best_weights:
            self.model.load_state_dict(self._best_weights)
            logger.info("Restored the weights of epoch %d, with %s %.4g.", self.best_epoch, self.monitor, self.best)

    def _improves(self, value: float) -> bool:
        if self.best is None:
            return not math.isnan(value)
        return (self.best - value if self.mode == "min" else value - self.best) > self.min_delta

    def _stop_if_stale(self) -> None:
        if self._stale_epochs >= max(self.patience, 1):
            logger.info("Stopping early: %s has not improved for %d epochs.", self.monitor, self._stale_epochs)
            self.stop_training()

    def state_dict(self) -> dict[str, Any]:
        weights = {f"weights.{name}": array for name, array in self._best_weights.items()}
        counts = {"best": self.best, "best_epoch": self.best_epoch, "stale_epochs": self._stale_epochs}
        return {"monitor": self.monitor, **counts, **weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["monitor"] != self.monitor:
            return
        self.best, self.best_epoch, self._stale_epochs = state["best"], state["best_epoch"], state["stale_epochs"]
        self._best_weights = {
            name.removeprefix("weights."): array for name, array in state.items() if name.startswith("weights.")
        }
        self._stop_if_stale()
