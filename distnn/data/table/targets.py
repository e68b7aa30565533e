"""A label column as what a network is trained to give, and a network's outputs as predictions."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distnn.data.columns import DataError
from distnn.data.table import cells
from distnn.data.table.sketches import MAX_COUNTED

_SPARE_CLASSES = 100  # How many numbers may go unused, for a label to be its own place in `probability`.


@dataclass(frozen=True)
class Classes:
    """`values` has each output's label: strings, booleans, or whole numbers as int or float."""

    name: str
    values: list[Any]

    @classmethod
    def of(cls, name: str, counts: Counter[str] | None, kind: type, least_count: int | None = 0) -> Classes:
        """Sorted. Small numbers from 0 up are their own places, as in MLlib, and then `least_count` at least.

        With a `least_count` of None, only the numbers that were seen are classes.
        """
        if counts is None:
            raise DataError(f"Column '{name}' holds over {MAX_COUNTED:,} labels. For a quantity, use NeuralRegressor.")
        if kind is bool:
            return cls(name, [False, True])
        if kind is str:
            return cls(name, sorted(counts))
        if fractions := [text for text in counts if not text.removeprefix("-").isdigit()]:
            raise DataError(
                f"Column '{name}' holds the label {min(fractions)}, which is not a whole number. "
                "For a quantity, use NeuralRegressor. For classes, cast the column to string."
            )
        numbers = sorted(map(int, counts))
        if (
            least_count is not None
            and numbers[0] >= 0
            and numbers[-1] < max(least_count, len(numbers) + _SPARE_CLASSES)
        ):
            numbers = list(range(max(numbers[-1] + 1, least_count, 2)))
        return cls(name, list(map(kind, numbers)))

    @property
    def outputs(self) -> int:
        return len(self.values)

    @property
    def texts(self) -> pa.Array:
        return cells.texts(self.name, pa.array(self.values))

    def encode(self, array: pa.Array) -> np.ndarray:
        """Each label's place in `values`, or their count for one that is not there."""
        return (
            pc.index_in(cells.texts(self.name, array), self.texts).fill_null(self.outputs).to_numpy().astype(np.int64)
        )

    def indexed(self, array: pa.Array) -> pa.Array:
        """True labels on the scale of `prediction`."""
        numbers = cells.numbers(self.name, array) if self.numeric else self.encode(array).astype(np.float64)
        return pa.array(numbers, mask=cells.missing(array))

    def decode(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        # Spark's binary evaluator ranks by the second raw score alone, so the scores are centred.
        logits = outputs.astype(np.float64)
        raw, places = logits - logits.mean(axis=1, keepdims=True), logits.argmax(axis=1)
        powers = np.exp(raw - raw.max(axis=1, keepdims=True))
        labels = pa.array(self.values).take(places)
        return {
            "rawPrediction": cells.lists(raw),
            "probability": cells.lists(powers / powers.sum(axis=1, keepdims=True)),
            "prediction": (labels if self.numeric else pa.array(places)).cast(pa.float64(), safe=False),
            "predictedLabel": labels,
        }

    @property
    def numeric(self) -> bool:
        return type(self.values[0]) in (int, float)


@dataclass(frozen=True)
class Quantity:
    """The network learns `(label - mean) / deviation`."""

    name: str
    mean: float = 0.0
    deviation: float = 1.0

    @property
    def outputs(self) -> int:
        return 1

    def encode(self, array: pa.Array) -> np.ndarray:
        return ((cells.numbers(self.name, array) - self.mean) / (self.deviation or 1)).astype(np.float32)

    def decode(self, outputs: np.ndarray) -> dict[str, pa.Array]:
        return {"prediction": pa.array(outputs[:, 0].astype(np.float64) * self.deviation + self.mean)}


Target = Classes | Quantity
