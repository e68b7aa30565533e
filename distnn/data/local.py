"""Data that one process holds, sharded by the same rule as on Spark."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from distnn.data.blocks import Block, join
from distnn.data.columns import DataError
from distnn.data.keys import rank_order
from distnn.data.ragged import by_length, varies
from distnn.data.readers import (
    InputShape,
    as_values,
    input_shapes,
    pack_arrays,
    pack_records,
    pack_samples,
    record_files,
    store_array,
)
from distnn.data.sample import TensorSample
from distnn.data.shards import RowsInMemory, Shard
from distnn.data.summary import Packed, Summary, finish, no_rows
from distnn.data.values import sizes_of, take


@dataclass(frozen=True)
class LocalRows:
    summary: Summary
    block: Block
    order: np.ndarray  # The block's rows by rank.

    def shards(self, replicas: int) -> list[Shard]:
        """A shard for each replica. They share the rows, and copy none."""
        return [
            Shard(self.summary, replica, replicas, RowsInMemory(self.block, self.order[replica::replicas]))
            for replica in range(replicas)
        ]


def read_rows(data: Any, name: str = "training", input_shape: InputShape = None) -> LocalRows:
    """Check and rank `(x, y)`, `(x, y, weights)`, `TensorSample`s or a pair of byte sources.

    `x` and `y` are each an array (NumPy's, or SciPy's sparse), or a tuple of them. `name` is for error messages.
    """
    with plain_errors(name):
        packed = list(_pack(data, name, input_shape))
        if not packed:
            raise no_rows(name)
        summaries, blocks = zip(*packed)
        summary = finish(functools.reduce(Summary.merge, summaries), name)
    block = join(blocks)
    return LocalRows(summary, block, rank_order(block.keys))


def predict_sequences(features: tuple, input_shape: InputShape, predict: Callable[[tuple, InputShape], Any]) -> Any:
    """`predict(features, input_shape)` on the rows of each length in turn, as ordinary arrays."""
    shapes = input_shapes(input_shape, len(features))
    values = [as_values(f"Feature {index}", given, varies(shapes[index])) for index, given in enumerate(features)]
    if len(counts := {len(each) for each in values}) > 1:
        raise DataError(f"predict needs inputs with equally many rows, but they have {sorted(counts)}.")
    if counts == {0}:
        return predict(tuple(values), [shape and (abs(shape[0]), *shape[1:]) for shape in shapes])
    stored = {i: store_array(f"Feature {i}", values[i], shape) for i, shape in enumerate(shapes) if varies(shape)}

    def column(index: int, rows: np.ndarray) -> Any:
        if index not in stored:
            return take(values[index], rows)
        return stored[index][0].for_batch(take(stored[index][1], rows), False)

    fixed = [None if varies(shape) else shape for shape in shapes]
    return by_length(
        [sizes_of(np.asarray(rows)) for _, rows in stored.values()],
        lambda rows: predict(tuple(column(index, rows) for index in range(len(values))), fixed),
    )


@contextmanager
def plain_errors(name: str = "training") -> Iterator[None]:
    """Users see a fault in their rows as a ValueError, with no trace of the reader's insides."""
    try:
        yield
    except DataError as error:
        named = name == "training" or f"{name} data" in str(error)
        raise ValueError(str(error) if named else f"In the {name} data: {error}") from None


def _pack(data: Any, name: str, input_shape: InputShape) -> Iterable[Packed]:
    if files := record_files(data, name):
        return pack_records(files, range(len(files[0])), input_shape)
    if isinstance(data, tuple | list) and len(data) in (2, 3) and not isinstance(data[0], TensorSample):
        return [pack_arrays(data, name, input_shape)]
    if isinstance(data, list | tuple | Iterator):
        return pack_samples(data, f"the {name} data", input_shape)
    raise TypeError(
        f"The {name} data must be (x, y), (x, y, weights), a list of TensorSample or a pair of byte sources, "
        f"not {type(data).__name__}. SparkTrainer also takes a Spark DataFrame or an RDD of TensorSample."
    )
