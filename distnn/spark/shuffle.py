"""Sending large objects to chosen partitions, at the cost of one pickling and no more.

`RDD.partitionBy` would hold whole lists of them in memory, and could not follow `mapInArrow` without a second Python
stage. So this calls the same JVM classes as it does, which take byte strings that alternate: a partition, an object.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import RDD, SparkContext
from pyspark.serializers import AutoBatchedSerializer, CPickleSerializer, pack_long
from pyspark.sql import DataFrame
from pyspark.sql.types import BinaryType, StructType

Addressed = Iterable[tuple[int, Any]]

_PARTITIONER_ID = 0x64697374  # The same for all, so that a union of two results keeps their partitions.
_RECORD = StructType().add("record", BinaryType())


class Shuffles:
    """Makes shuffles, and deletes their files on request, where Spark would wait for a garbage collection."""

    def __init__(self, context: SparkContext) -> None:
        self._context: Any = context
        self._ids: list[int] = []

    def from_rdd(self, rdd: RDD, address: Callable[[int, Iterable[Any]], Addressed], partitions: int) -> RDD:
        """Deliver what `address(index, elements)` makes of each partition. The order of arrival is not fixed."""
        records: Any = rdd.mapPartitionsWithIndex(lambda index, elements: _records(address(index, elements)))
        records._bypass_serializer = True
        return self._deliver(records._jrdd, partitions)

    def from_frame(self, df: DataFrame, address: Callable[[Iterable[Any]], Addressed], partitions: int) -> RDD:
        """The same, from the Arrow batches of each partition of a DataFrame."""
        records: Any = df.mapInArrow(lambda batches: map(_one_cell, _records(address(batches))), _RECORD)
        as_bytes = getattr(records._jdf, "as")(self._context._jvm.org.apache.spark.sql.Encoders.BINARY())
        return self._deliver(as_bytes.toJavaRDD(), partitions)

    def delete(self) -> None:
        cleaner = self._context._jsc.sc().cleaner()
        while self._ids and cleaner.isDefined():
            cleaner.get().doCleanupShuffle(self._ids.pop(), False)

    def _deliver(self, records: Any, partitions: int) -> RDD:
        jvm = self._context._jvm
        pairs = jvm.PairwiseRDD(records.rdd()).asJavaPairRDD()
        shuffled = pairs.partitionBy(jvm.PythonPartitioner(partitions, _PARTITIONER_ID))
        self._ids.append(shuffled.rdd().dependencies().head().shuffleId())
        return RDD(jvm.PythonRDD.valueOfPair(shuffled), self._context, AutoBatchedSerializer(CPickleSerializer()))


def materialize(rdd: Any) -> None:
    """Compute every partition, without passing any through Python."""
    rdd._jrdd.count()


def _records(addressed: Addressed) -> Iterator[bytes]:
    for partition, element in addressed:
        yield pack_long(partition)
        yield pickle.dumps([element], protocol=5)


def _one_cell(record: bytes) -> pa.RecordBatch:
    buffers = [None, pa.py_buffer(np.array([0, len(record)], np.int32)), pa.py_buffer(record)]
    return pa.record_batch([pa.Array.from_buffers(pa.binary(), 1, buffers)], names=["record"])
