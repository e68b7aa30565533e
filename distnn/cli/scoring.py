"""`distnn evaluate` and `distnn predict`."""

import math
from typing import Any

import click
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from distnn import storage
from distnn.cli import labels, output
from distnn.cli.names import listed
from distnn.cli.options import Dialect
from distnn.cli.publishing import publishing
from distnn.cli.read import find_source
from distnn.cli.scorer import PREDICTION, PROBABILITIES, TRUTH, Scored, Scorer

_MOST_PROBABILITIES = 100
_SHOWN_ROWS = 20


def evaluate(model: str, data: str, label: str | None, dialect: Dialect) -> dict[str, Any]:
    scorer, source = Scorer(model), find_source(data, dialect.format)
    scored = scorer.score(source, dialect, label or scorer.stage.label_col).frame
    kept = [name for name in (TRUTH, PREDICTION, PROBABILITIES) if name in scored.columns]
    cached = scored.select(*kept).persist()
    click.get_current_context().call_on_close(cached.unpersist)
    name, classes = label or scorer.stage.label_col, scorer.stage.labels
    rows = labels.labelled(cached.withColumnRenamed(TRUTH, name), name, source.place).withColumnRenamed(name, TRUTH)
    if classes is None:
        scores = _regression_scores(rows.withColumn(TRUTH, F.col(TRUTH).cast("double")))
    else:
        truth = labels.class_index(rows, TRUTH, classes, source.place).cast("double")
        scores = _class_scores(rows.select(truth.alias(TRUTH), PROBABILITIES), len(classes))
    return {"rows": rows.count()} | {name: value if math.isfinite(value) else None for name, value in scores.items()}


def _regression_scores(rows: DataFrame) -> dict[str, float]:
    evaluator = RegressionEvaluator(predictionCol=PREDICTION, labelCol=TRUTH)
    return {name: evaluator.evaluate(rows, {evaluator.metricName: name}) for name in ("rmse", "mae", "r2")}


def _class_scores(rows: DataFrame, classes: int) -> dict[str, float]:
    chances = F.col(PROBABILITIES)
    guess = F.expr(f"array_position({PROBABILITIES}, array_max({PROBABILITIES})) - 1").cast("double")
    rows = rows.withColumn(PREDICTION, guess)
    right, surprise = guess == F.col(TRUTH), -F.log(F.greatest(chances[F.col(TRUTH).cast("int")], F.lit(1e-15)))
    [(accuracy, log_loss, seen)] = rows.agg(F.avg(right.cast("int")), F.avg(surprise), F.countDistinct(TRUTH)).collect()
    f1 = MulticlassClassificationEvaluator(predictionCol=PREDICTION, labelCol=TRUTH, metricName="f1").evaluate(rows)
    scores = {"accuracy": accuracy, "f1": f1, "log_loss": log_loss}
    if classes == 2:
        auc = BinaryClassificationEvaluator(rawPredictionCol=PREDICTION, labelCol=TRUTH, numBins=0)
        scores["auc"] = auc.evaluate(rows.withColumn(PREDICTION, chances[1])) if seen == 2 else math.nan
    return scores


def predict(model: str, data: str, out: str | None, overwrite: bool, dialect: Dialect) -> None:
    scorer, source = Scorer(model), find_source(data, dialect.format)
    if out is None:
        frame, names = _with_predictions(scorer, scorer.score(source, dialect))
        frame.toDF(*names).show(_SHOWN_ROWS)
        return
    named_format = output.file_format(out)
    format = named_format or (source.format if source.format in ("csv", "json") else "parquet")
    with publishing(out, overwrite, output.FILE if named_format else output.PARTS, [model, data]) as draft:
        frame, names = _with_predictions(scorer, scorer.score(source, dialect))
        output.write(frame, names, format, draft, one_file=named_format is not None)
    click.echo(f"Wrote the predictions to {storage.without_credentials(out)}")


def _with_predictions(scorer: Scorer, scored: Scored) -> tuple[DataFrame, list[str]]:
    """Returns the data's columns, as the files have them, and the new ones, with the names of both."""
    added, classes = {"prediction": F.col(PREDICTION)}, scorer.stage.labels
    if classes is not None:
        added["confidence"] = F.array_max(PROBABILITIES)
        if len(classes) <= _MOST_PROBABILITIES:
            added |= {f"probability_{value}": F.col(PROBABILITIES)[index] for index, value in enumerate(classes)}
    own = scored.written
    if taken := [name for name in own if name.lower() in map(str.lower, added)]:
        raise ValueError(f"The data already has the columns {listed(taken)}. Remove or rename them.")
    return scored.frame.select(*own.values(), *added.values()), [*own, *added]
