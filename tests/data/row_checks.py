"""Comparing the batches that two routes give."""

import numpy as np

from distnn.kernels.sparse import SparseRows


def contents(batch):
    """Everything that a step would see, in a form that compares exactly."""
    return [_spell(values) for values in (*batch.features, *batch.labels, batch.weights)]


def epoch(shards, batch_size=16, seed=0, number=0):
    """The contents of every replica's batches in one epoch."""
    return [[contents(batch) for batch in shard.batches(seed, number, batch_size)] for shard in shards]


def _spell(values):
    if isinstance(values, SparseRows):
        return "sparse", values.width, _spell(values.offsets), _spell(values.indices), _spell(values.values)
    if values is None or values.dtype == object:
        return None if values is None else values.tolist()
    return values.dtype.str, values.shape, np.ascontiguousarray(values).tobytes()
