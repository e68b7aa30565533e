"""A label column as what a network is trained to give, and a network's outputs as predictions."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from distnn.data.columns import DataError
from distnn.tabular import columns as cells
from distnn.tabular import text_forms
from distnn.tabular.encodings import Category
from distnn.tabular.sketches import MAX_COUNTED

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

    @cached_property
    def spellings(self) -> dict[str, list[Any]]:
        """The labels, grouped by `text_forms.fold`, so that "Yes." and "yes" are together."""
        groups = defaultdict(list)
        for value in self.values:
            groups[text_forms.fold(str(value))].append(value)
        return dict(groups)

    def check_spellings(self) -> None:
        """Two spellings of one label would share its rows, and a rarer class could then outvote both."""
        if alike := next((each for each in self.spellings.values() if len(each) > 1), None):
            raise DataError(
                f"Column '{self.name}' has the labels {', '.join(map(repr, alike[:10]))}, which look like one class. "
                "Spell them in one way or, if they are different classes, list it in categoricalCols."
            )

    @property
    def outputs(self) -> int:
        return len(self.values)

    @property
    def texts(self) -> pa.Array:
        return cells.texts(self.name, pa.array(self.values))

    def encode(self, array: pa.Array) -> np.ndarray:
        """Each label's place in `values`, in any spelling, or their count for one that is not there."""
        places = self._category.ids(cells.texts(self.name, array)) - 2
        return np.where(places < 0, self.outputs, places)

    @cached_property
    def _category(self) -> Category:
        return Category(self.name, [], cells.categories(self.name, self.texts).to_pylist(), None, False)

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
