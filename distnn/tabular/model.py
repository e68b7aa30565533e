"""What a fitted ML stage does, with no Spark in it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from distnn.data.arrow import run_by_length
from distnn.data.columns import DataError
from distnn.data.local import plain_errors
from distnn.data.values import flat
from distnn.nn.module import Module
from distnn.tabular.columns import Columns
from distnn.tabular.encoder import Encoder, PlainColumns, chunks
from distnn.tabular.encodings import Time
from distnn.tabular.from_pandas import check_time_zone, to_arrow
from distnn.tabular.targets import Classes, Target

if TYPE_CHECKING:
    import pandas as pd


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
            for encoding, array in zip(getattr(self._encoder, "encodings", ()), arrays):
                if isinstance(encoding, Time):
                    check_time_zone(encoding, array)
            scores = self._score(arrays)
        results = dict(zip((part.name for part in scores.type), scores.flatten()))
        columns = {name: results[result].to_numpy(zero_copy_only=False) for result, name in self._output_cols.items()}
        return pd.DataFrame(columns, frame.index), scores.is_valid().to_numpy(zero_copy_only=False)

    def _score(self, arrays: list[pa.Array], origins: pa.Array | None = None) -> pa.StructArray:
        """The results for each row of the features. Null for a row that is skipped, or that the network cannot take."""
        columns = dict(zip(self._encoder.names, arrays))
        refused = self._refused(columns)
        origin = None if origins is None else "\0"  # No column has this name.
        columns |= {origin: origins} if origin else {}
        if refused.any():
            columns = {name: array.filter(pa.array(~refused)) for name, array in columns.items()}
        shapes = dict(zip(self._encoder.names, getattr(self._encoder, "shapes", ())))
        outputs = run_by_length(columns, shapes, lambda rows: run_network(self.network, self._encoder, rows, origin))
        results = self._target.decode(outputs.reshape(len(outputs), self._target.outputs))
        scores = pa.StructArray.from_arrays(list(results.values()), list(results))
        return scores.take(pa.array(np.cumsum(~refused) - 1, mask=refused)) if refused.any() else scores

    def _refused(self, columns: Columns) -> np.ndarray:
        refused = np.zeros(len(columns[self._encoder.names[0]]), bool)
        if self._handle_invalid == "keep" and not isinstance(self._encoder, PlainColumns):
            return refused
        for name, invalid in self._encoder.invalid(columns):
            if self._handle_invalid == "error" and invalid.any():
                raise DataError(
                    f"Column '{name}' holds {columns[name][int(invalid.argmax())].as_py()!r:.80}, which is missing or "
                    "was not seen in training. Set handleInvalid to 'keep' or 'skip' to allow that."
                )
            refused |= invalid
        return refused


def run_network(network: Module, encoder: Encoder, columns: Columns, origin: str | None = None) -> np.ndarray:
    """Each row's outputs, flat. The column `origin` has the rows' files."""
    results, batch_size = [], 64 if isinstance(encoder, PlainColumns) else 512  # A built network's rows are small.
    for chunk in chunks(columns):
        inputs = encoder.inputs(chunk, chunk[origin] if origin else None)
        outputs = network._predict(inputs, (), batch_size)  # The encoder has applied the transforms.
        if isinstance(outputs, tuple):
            raise ValueError(
                f"The model returns {len(outputs)} outputs, but a column holds one. Return one, or cat them."
            )
        results.append(flat(outputs))
    return np.concatenate(results or [np.empty((0, 0))], dtype=np.float32)
