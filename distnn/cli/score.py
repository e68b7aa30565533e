"""Applies a saved model to data, for `distnn evaluate` and `distnn predict`."""

import logging
import math
from contextlib import nullcontext
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from distnn import storage
from distnn.cli import output
from distnn.cli.options import Dialect
from distnn.cli.read import find_source
from distnn.cli.saved import SavedModel
from distnn.spark.ml.review.charts import require_matplotlib
from distnn.spark.ml.review.tallies import output_of, with_outputs
from distnn.tabular.columns import listed
from distnn.tabular.targets import Quantity

logger = logging.getLogger("distnn")

_METRICS = {name: name for name in ("accuracy", "f1", "rmse", "mae", "r2", "coverage")}
_METRICS |= {"logLoss": "log_loss", "areaUnderROC": "auc"}
_MAX_PROBABILITIES = 100


def evaluate(
    folder: str, data: str, label: str | None, weight: str | None, report: str | None, overwrite: bool, dialect: Dialect
) -> dict[str, Any]:
    """Returns the metrics of the model's summary, and writes its report if there is a `report`."""
    if report:
        require_matplotlib("--report")
    elif overwrite:
        raise ValueError("--overwrite needs --report, the file to replace.")
    model, source = SavedModel(folder), find_source(data, dialect.format)
    writing = output.writing(report, overwrite, output.FILE, [folder, data], "--report") if report else nullcontext()
    with writing as draft:
        label = label or model.stage.label_col
        rows = model.labelled_rows(source, dialect, label, weight)
        summary = model.in_spark().setLabelCol(label).setWeightCol(weight).evaluate(rows)
        if draft:
            facts = {"Model": storage.without_credentials(folder), "Data": storage.without_credentials(data)}
            storage.write_bytes(draft, summary.report(facts=facts).encode())
    if report:
        logger.info("Wrote the report to %s", storage.without_credentials(report))
    scores: dict[str, Any] = {_METRICS[name]: value for name, value in summary.metrics.items() if name in _METRICS}
    scores = {name: each if math.isfinite(each) else None for name, each in scores.items()}
    return {"rows": summary.numInstances} | scores


def predict(folder: str, data: str, out: str | None, overwrite: bool, dialect: Dialect) -> None:
    model, source = SavedModel(folder), find_source(data, dialect.format)
    output.deliver(
        lambda: _with_predictions(model, *model.rows(source, dialect)), out, overwrite, source.format, [folder, data]
    )


def _with_predictions(model: SavedModel, rows: DataFrame, own: dict[str, str]) -> tuple[DataFrame, list[str]]:
    """Returns the data's own columns followed by the new ones, and the names of them all."""
    if isinstance(model.target, Quantity):
        results, names = ("prediction", "quantiles"), [f"quantile_{each}" for each in model.target.probabilities]
    else:
        results, names = ("predictedLabel", "probability"), [f"probability_{each}" for each in model.stage.labels]
    frame, added = with_outputs(model.in_spark(), *results).transform(rows), {"prediction": output_of(results[0])}
    numbers = F.unwrap_udt(output_of(results[1]))["values"]
    if model.stage.labels:
        added["confidence"] = F.array_max(numbers)
    if len(names) <= _MAX_PROBABILITIES:
        added |= {name: numbers[index] for index, name in enumerate(names)}
    if taken := [name for name in own if name.lower() in map(str.lower, added)]:
        raise ValueError(f"The data already has the columns {listed(taken)}. Remove or rename them.")
    return frame.select(*own.values(), *added.values()), [*own, *added]
