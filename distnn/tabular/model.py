"""What a fitted ML stage does, with no Spark in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from distnn.data.columns import DataError, plain_errors
from distnn.nn.module import Module
from distnn.tabular.columns import Columns
from distnn.tabular.encoder import Encoder, PlainColumns
from distnn.tabular.encodings import Time
from distnn.tabular.from_pandas import check_time_zone, to_arrow
from distnn.tabular.targets import Classes, Target

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Processing:
    """What a stage does around its network: it turns columns into inputs, and outputs into predictions.

    `output_cols` names the column for each of the target's results that is wanted.
    """

    encoder: Encoder
    target: Target
    output_cols: dict[str, str]
    handle_invalid: str

    def score(self, network: Module, arrays: Sequence[pa.Array], origins: pa.Array | None = None) -> pa.StructArray:
        """Returns the results for each row of the feature `arrays`, or null for a row that is left out."""
        columns = dict(zip(self.encoder.names, arrays))
        left_out = self._left_out(columns)
        encoder = self.encoder
        if origins is not None and isinstance(encoder, PlainColumns):
            encoder, columns["\0"] = encoder.with_origin("\0"), origins  # No feature has this name.
        if left_out.any():
            columns = {name: array.filter(pa.array(~left_out)) for name, array in columns.items()}
        outputs = encoder.predict(network, columns)
        results = self.target.decode(outputs.reshape(len(outputs), self.target.outputs))
        scores = pa.StructArray.from_arrays(list(results.values()), list(results))
        return scores.take(pa.array(np.cumsum(~left_out) - 1, mask=left_out)) if left_out.any() else scores

    def _left_out(self, columns: Columns) -> np.ndarray:
        """Marks the invalid rows. Under "keep" only a user's network loses any, as it cannot take a missing value."""
        left_out = np.zeros(len(columns[self.encoder.names[0]]), bool)
        if self.handle_invalid == "keep" and not isinstance(self.encoder, PlainColumns):
            return left_out
        for name, invalid in self.encoder.invalid(columns):
            if self.handle_invalid == "error" and invalid.any():
                raise DataError(
                    f"Column '{name}' holds {columns[name][int(invalid.argmax())].as_py()!r:.80}, which is missing or "
                    "was not seen in training. Set handleInvalid to 'keep' or 'skip' to allow that."
                )
            left_out |= invalid
        return left_out


@dataclass(frozen=True, eq=False)
class FittedStage:
    """A network with the encoding of its columns and labels. `load_stage` reads one that Spark has saved.

    `history` has a record for each epoch. `features` names the columns that it reads.
    """

    network: Module
    features: list[str]
    history: list[dict[str, Any]] = field(repr=False)
    _encoder: Encoder = field(repr=False)
    _target: Target = field(repr=False)
    _output_cols: dict[str, str] = field(repr=False)  # The column for each of the target's results that is wanted.
    _handle_invalid: str = field(repr=False)

    @property
    def labels(self) -> list[Any] | None:
        """A classifier's labels, in the order of `probability`."""
        return list(self._target.values) if isinstance(self._target, Classes) else None

    @property
    def label_col(self) -> str:
        return self._target.name

    def describe(self) -> dict[str, str]:
        """How each column is read."""
        return dict(zip(self.features, self._encoder.describe().values()))

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The columns that the stage adds in Spark, with `frame`'s index. Vectors are NumPy arrays."""
        return self._predict(frame)[0]

    def transform(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A copy of `frame` with those columns, and without the rows that `handleInvalid` skips."""
        results, scored = self._predict(frame)
        if taken := [name for name in results.columns if name in frame.columns]:
            raise ValueError(f"The frame already has a column '{taken[0]}'. Drop or rename it first.")
        whole = frame.copy()
        for name in results.columns:
            whole[name] = results[name].to_numpy()
        return whole[scored] if self._handle_invalid == "skip" else whole

    def _predict(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        import pandas as pd  # Training tasks import this module, and have no other use for pandas.

        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"A stage scores a pandas DataFrame, not a {type(frame).__name__}.")
        with plain_errors():
            arrays = [to_arrow(frame, name) for name in self.features]
            for encoding, array in zip(self._encoder.encodings, arrays):
                if isinstance(encoding, Time):
                    check_time_zone(encoding, array)
            scores = processing_of(self).score(self.network, arrays)
        results = dict(zip((part.name for part in scores.type), scores.flatten()))
        columns = {name: results[result].to_numpy(zero_copy_only=False) for result, name in self._output_cols.items()}
        return pd.DataFrame(columns, frame.index), scores.is_valid().to_numpy(zero_copy_only=False)


def processing_of(stage: FittedStage) -> Processing:
    """Returns a stage's encoder, target and settings. It is no method, so that they stay out of the public API."""
    return Processing(stage._encoder, stage._target, stage._output_cols, stage._handle_invalid)
