"""Metrics over all rows of a data set. Each equals scikit-learn's, however the rows are split into batches."""

import copy
import re
from collections.abc import Iterable, Mapping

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

Metrics = Iterable[str | Metric] | str | Metric | None

_BY_NAME = {kind.name: kind for kind in (Accuracy, AUC, AveragePrecision, F1, MAE, RMSE, R2)}


def resolve_metrics(metrics: Metrics | Mapping[int, Metrics], loss: object = None) -> list[Metric]:
    """Makes metrics from names or objects, or from a dict of those by the position of an output and its label.

    Those with the default `ignore_index` take that of `loss`.
    """
    by_output = metrics if isinstance(metrics, Mapping) else {0: metrics}
    resolved = [
        _for_output(metric if isinstance(metric, Metric) else _named(metric), place)
        for place, given in by_output.items()
        for metric in ([given] if isinstance(given, (str, Metric)) else given or [])
    ]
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


def _for_output(metric: Metric, place: object) -> Metric:
    if not isinstance(place, int) or place < 0:
        raise TypeError(f"A dict of metrics has the outputs' positions as keys, from 0, but got {place!r}.")
    if place and hasattr(metric, "name"):
        metric = copy.copy(metric)
        metric._place, metric.name = place, f"{metric.name}_{place}"
    return metric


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
