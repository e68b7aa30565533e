"""Data that one process holds, sharded by the same rule as on Spark."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from distnn.data.blocks import Block, join
from distnn.data.columns import DataError
from distnn.data.keys import rank_order
from distnn.data.readers import (
    InputShape,
    pack_arrays,
    pack_records,
    pack_samples,
    record_files,
)
from distnn.data.sample import TensorSample
from distnn.data.shards import RowsInMemory, Shard
from distnn.data.summary import Packed, Summary, finish, no_rows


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
