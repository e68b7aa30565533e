"""How one number is shown to a network."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from distnn.data.table.sketches import NumberSketch

_MAX_DEVIATIONS = 5


@dataclass(frozen=True)
class Scale:
    """A number becomes a standard score, for trends, and a position among `knots`, for steps and bends.

    The knots are quantiles of the distinct values, so that one very common value does not take them all. A missing
    number becomes the `median`, and sets a flag if training saw any such.
    """

    knots: list[float]
    median: float
    mean: float
    deviation: float
    flagged: bool

    @classmethod
    def of(cls, sketch: NumberSketch, ramps: int, nulls: int = 0) -> Scale:
        if not len(sketch.values):
            return cls([0.0], 0.0, 0.0, 0.0, False)
        distinct = np.union1d(sketch.values, [sketch.least, sketch.greatest])
        knots = np.unique(np.quantile(distinct, np.linspace(0, 1, ramps + 1), method="nearest"))
        values, counts = sketch.histogram.rows()
        median = values[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
        return cls(knots.tolist(), float(median), *moments(sketch), sketch.missing + nulls > 0)

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        """From 0 at the first knot, by one for each."""
        return np.interp(self._filled(numbers), self.knots, np.arange(len(self.knots)))

    def plain(self, numbers: np.ndarray) -> list[np.ndarray]:
        scores = (self._filled(numbers) - self.mean) / (self.deviation or math.inf)
        return [scores.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS), *([np.isnan(numbers)] if self.flagged else [])]

    def ramp_means(self, sketch: NumberSketch) -> np.ndarray:
        """How far up each ramp between two knots the average row is."""
        values, counts = sketch.histogram.rows()
        heights = (self.positions(values) - np.arange(len(self.knots) - 1)[:, None]).clip(0, 1)
        return (heights * counts).sum(axis=1) / max(1, counts.sum())

    def _filled(self, numbers: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(numbers), self.median, numbers)


def moments(sketch: NumberSketch) -> tuple[float, float]:
    """The mean and the standard deviation of the rows."""
    if sketch.least == sketch.greatest:
        return float(sketch.least), 0.0
    values, counts = sketch.histogram.rows()
    mean = np.average(values, weights=counts)
    return float(mean), math.sqrt(np.average((values - mean) ** 2, weights=counts))
