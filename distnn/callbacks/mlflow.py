"""Logs a fit's settings and each epoch's record to MLflow."""

import logging
import re
from typing import Any

from distnn.callbacks.callback import Callback
from distnn.extras import require

logger = logging.getLogger("distnn")


class MLflow(Callback):
    """Logs the settings as parameters, and each value of an epoch's record as a metric with the epoch as its step.

    Inside `mlflow.start_run()` it logs to that run. Otherwise it starts one named `run_name` and ends it with the fit,
    and a fit that resumes goes on in the same run. `run_id` is the run that it last logged to. The store and the
    experiment are MLflow's current ones.
    """

    def __init__(self, run_name: str | None = None) -> None:
        _library()
        self.run_name = run_name
        self.run_id: str | None = None

    def on_fit_begin(self) -> None:
        _library().search_experiments(max_results=1)  # A store that cannot be reached fails before training.
        self._earlier_id: str | None = None
        self._losses: set[tuple[int, float]] | None = None
        self._owns_run = False

    def on_epoch_end(self, record: dict[str, Any]) -> None:
        if self._losses is None:  # Only now is it known whether the fit has resumed.
            self._losses = self._open_run()
        if (record["epoch"], record["loss"]) not in self._losses:  # Or it was logged, and then lost in a crash.
            metrics = {re.sub(r"[^\w\-. ]", "_", name): value for name, value in record.items() if name != "epoch"}
            _library().log_metrics(metrics, step=record["epoch"], run_id=self.run_id)

    def on_fit_end(self) -> None:
        self._end_run("FINISHED")

    def on_fit_error(self, error: BaseException) -> None:
        self._end_run("FAILED" if isinstance(error, Exception) else "KILLED")

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = self._earlier_id = state["run_id"]

    def _open_run(self) -> set[tuple[int, float]]:
        """Gives the epochs and losses that the run has already."""
        mlflow = _library()
        run = mlflow.active_run()
        if run is None:
            run = self._reopen_run() or mlflow.start_run(run_name=self.run_name)
            self._owns_run = True
        self.run_id = run.info.run_id
        logged = mlflow.get_run(self.run_id).data.params  # MLflow refuses to change a parameter.
        mlflow.log_params({name: text for name, text in self.settings.items() if name not in logged})
        return {(loss.step, loss.value) for loss in mlflow.MlflowClient().get_metric_history(self.run_id, "loss")}

    def _reopen_run(self) -> Any:
        if self._earlier_id is None:
            return None
        mlflow = _library()
        try:
            return mlflow.start_run(self._earlier_id)
        except mlflow.MlflowException as error:  # It is deleted, or in another experiment or store.
            logger.warning("MLflow cannot go on in run %s, so a new one begins: %s", self._earlier_id, error)
            return None

    def _end_run(self, status: str) -> None:
        if self._owns_run:
            self._owns_run = False
            _library().end_run(status)


def _library() -> Any:
    return require("mlflow", "mlflow", "callbacks.MLflow")
