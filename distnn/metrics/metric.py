"""Defines `Metric`. Each batch gives a partial result, a flat float64 array, and merged partials give the value."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.kernels.memory import Array


class Metric:
    """The base of metrics. Set `name`, and write `summarize` and `value`, and `combine` unless partials add up."""

    name: str
    _place = 0  # Of the output and the label that it measures.

    def observe(self, output: Any, labels: Any, weights: Array | None = None) -> Array:
        """Returns the partial result for one batch. Of several outputs or labels, it measures one."""
        output, labels = _one_of(output, self._place, "outputs"), _one_of(labels, self._place, "labels")
        if len(output) == 0:
            return np.empty(0)
        per_row = np.ones(len(output)) if weights is None else np.asarray(weights, np.float64).reshape(len(output))
        return np.asarray(self.summarize(output, labels, per_row), np.float64).ravel()

    def merge(self, *partials: Array) -> Array:
        """Returns the partial result for the rows of all `partials`. An empty one stands for no rows."""
        filled = [partial for partial in partials if len(partial)]
        return self.combine(filled) if filled else np.empty(0)

    def summarize(self, output: Array, labels: Array, weights: Array) -> Any:
        """Returns the numbers that describe a batch of at least one row. `weights` has one for each row."""
        raise NotImplementedError(f"{type(self).__name__} must define summarize(output, labels, weights).")

    def combine(self, partials: Sequence[Array]) -> Array:
        return np.sum(partials, axis=0)

    def value(self, partial: Array) -> float:
        """Returns the metric's value. By default the partial result is (sum, weight), and this is their ratio."""
        return float(partial[0] / partial[1]) if len(partial) and partial[1] else math.nan

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def _one_of(values: Any, place: int, kind: str) -> Array:
    several = values if isinstance(values, (tuple, list)) else [values]
    if not several:
        raise ValueError("Metrics need labels, but the data has none.")
    if place >= len(several):
        raise ValueError(
            f"A metric is given for position {place}, but there are {len(several)} {kind}, counted from 0."
        )
    return np.asarray(several[place])
