"""Logs a fit's settings and each epoch's record to MLflow."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

from distnn import storage
from distnn.callbacks.callback import Callback
from distnn.extras import require

logger = logging.getLogger("distnn")

_PARENT = "mlflow.parentRunId"


class MLflow(Callback):
    """Logs the settings as parameters, and each value of an epoch's record as a metric with the epoch as its step.

    Inside `mlflow.start_run()` it logs to that run, or, if that has another fit's curves, to a child of it. Otherwise
    it starts a run and ends it with the fit. A new run is named `run_name`, and a fit that resumes continues in the run
    that it had. `run_id` is the run that it last logged to. The store and the experiment are MLflow's current ones.
    """

    def __init__(self, run_name: str | None = None) -> None:
        _library()
        self.run_name = run_name
        self.run_id: str | None = None

    def on_fit_begin(self) -> None:
        _library().search_experiments(max_results=1)  # A store that cannot be reached fails before training.
        self._resumed_id: str | None = None
        self._losses: set[tuple[int, float]] | None = None
        self._end: Callable[[str], None] | None = None  # Set while a run of this fit's own is open.

    def on_epoch_end(self, record: dict[str, Any]) -> None:
        if self._losses is None:  # Only now is it known whether the fit has resumed.
            self._losses = self._open_run()
        if (record["epoch"], record["loss"]) not in self._losses:  # A resumed fit may repeat a logged epoch.
            metrics = {re.sub(r"[^\w\-. ]", "_", name): value for name, value in record.items() if name != "epoch"}
            _library().log_metrics(metrics, step=record["epoch"], run_id=self.run_id)

    def on_fit_end(self) -> None:
        self._end_run("FINISHED")

    def on_fit_error(self, error: BaseException) -> None:
        self._end_run("FAILED" if isinstance(error, Exception) else "KILLED")

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id, "settings": self.settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("settings") in (None, self.settings):  # A run's parameters cannot change.
            self.run_id = self._resumed_id = state["run_id"]

    def _open_run(self) -> set[tuple[int, float]]:
        """Chooses the run and logs the settings. Returns the epochs and losses that the run already has."""
        mlflow = _library()
        client, active = mlflow.MlflowClient(), mlflow.active_run()
        if active is None:
            self.run_id = (self._reopen_run() or mlflow.start_run(run_name=self.run_name)).info.run_id
            self._end = mlflow.end_run
        else:
            self.run_id = self._run_within(client, client.get_run(active.info.run_id))
        logged = client.get_run(self.run_id).data.params  # The user's own parameters stay.
        settings = {name: text for name, text in self.settings.items() if name not in logged}
        mlflow.log_params(settings, run_id=self.run_id)
        return {(loss.step, loss.value) for loss in client.get_metric_history(self.run_id, "loss")}

    def _run_within(self, client: Any, active: Any) -> str:
        """Returns the id of the active run, or of a child if it has another fit's curves. The active run stays so."""
        parent, experiment = active.info.run_id, active.info.experiment_id
        if self._resumed_id == parent or "loss" not in active.data.metrics:
            return parent
        wanted = f"tags.`{_PARENT}` = '{parent}' AND attributes.run_id = '{self._resumed_id}'"
        if self._resumed_id and self._resumed_id.isalnum() and client.search_runs([experiment], wanted):
            child = self._resumed_id
        else:
            child = client.create_run(experiment, tags={_PARENT: parent}, run_name=self.run_name).info.run_id
        self._end = functools.partial(client.set_terminated, child)
        return child

    def _reopen_run(self) -> Any:
        if self._resumed_id is None:
            return None
        mlflow = _library()
        try:
            return mlflow.start_run(self._resumed_id)
        except mlflow.MlflowException as error:  # It is deleted, or in another experiment or store.
            problem = storage.hide_credentials(str(error))
            logger.warning("MLflow cannot go on in run %s, so a new one begins: %s", self._resumed_id, problem)
            return None

    def _end_run(self, status: str) -> None:
        end, self._end = self._end, None
        if end:
            end(status)


def _library() -> Any:
    return require("mlflow", "mlflow", "callbacks.MLflow")
