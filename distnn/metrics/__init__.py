"""Metrics over all rows of a data set. Each equals scikit-learn's, however the rows are split into batches."""

import copy
import re
from collections.abc import Iterable

from distnn.metrics.classes import AUC, F1, Accuracy, AveragePrecision, ClassMetric, TopKAccuracy
from distnn.metrics.metric import Metric
from distnn.metrics.ranking import NDCG, HitRatio
from distnn.metrics.values import MAE, R2, RMSE

__all__ = [
    "AUC",
    "F1",
    "MAE",
    "NDCG",
    "R2",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "HitRatio",
    "Metric",
    "TopKAccuracy",
]

_BY_NAME = {kind.name: kind for kind in (Accuracy, AUC, AveragePrecision, F1, MAE, RMSE, R2)}


def resolve_metrics(metrics: Iterable[str | Metric] | str | Metric | None, loss: object = None) -> list[Metric]:
    """Makes metrics from names or objects. Those with the default `ignore_index` take that of `loss`."""
    given = [metrics] if isinstance(metrics, (str, Metric)) else metrics or []
    resolved = [metric if isinstance(metric, Metric) else _named(metric) for metric in given]
    for place, metric in enumerate(resolved):
        if isinstance(metric, ClassMetric) and metric.ignore_index == -100:
            resolved[place] = metric = copy.copy(metric)
            metric.ignore_index = getattr(loss, "ignore_index", -100)
    names = ["loss"]
    for metric in resolved:
        if not hasattr(metric, "name"):
            raise TypeError(f"{type(metric).__name__} needs a `name`, under which its value is recorded.")
        if metric.name in names:
            raise ValueError(f"The name {metric.name!r} would be recorded twice. Drop one, or give it another name=.")
        names.append(metric.name)
    return resolved


def _named(name: object) -> Metric:
    if not isinstance(name, str):
        raise TypeError(f"A metric is a name such as 'accuracy', or a Metric object, but got {name!r}.")
    if name in _BY_NAME:
        return _BY_NAME[name]()
    if top := re.fullmatch(r"top_?(\d+)(_accuracy)?", name):
        return TopKAccuracy(int(top[1]), name=name)
    if top := re.fullmatch(r"(hit_ratio|ndcg)(?:_at_(\d+))?", name):
        return (NDCG if top[1] == "ndcg" else HitRatio)(int(top[2] or 10), name=name)
    known = [*_BY_NAME, "top_5_accuracy", "hit_ratio_at_10", "ndcg_at_10"]
    raise ValueError(f"Unknown metric {name!r}. The names are {known}.")
