"""From any input to one shard for each replica, kept on the executors' disks.

Data on the cluster takes two jobs. The first checks and keys the rows and shuffles them into key ranges; the second
sorts each range and shuffles the rows on to their replicas. The driver sees only counts.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark import RDD, SparkContext, StorageLevel, TaskContext
from pyspark.sql import DataFrame, SparkSession

from distnn.data.arrow import pack_batches
from distnn.data.columns import DataError
from distnn.data.loading import Piece
from distnn.data.local import LocalRows, plain_errors, read_rows
from distnn.data.ranking import SORT_BYTES, Survey, deal, deal_range
from distnn.data.readers import InputShape, pack_records, pack_samples, record_files
from distnn.data.summary import Packed, Summary, finish
from distnn.spark.frames import Names, select_columns
from distnn.spark.shuffle import Addressed, materialize, shuffle_frame, shuffle_rdd

Reader = Callable[[Iterable[Any], str], Iterable[Packed]]  # From a partition's elements, and its name for errors.


@dataclass(frozen=True)
class ShardedRows:
    """`rdd` has the `Piece`s of replica `i`, at least one, in partition `i`. A `ShardLoader` makes shards of them.

    The union of two such RDDs, for the same number of replicas, has both shards of replica `i` in its partition `i`.
    """

    rdd: RDD
    summary: Summary
    replicas: int

    def release(self) -> None:
        """Free the executors' disks. The shuffle files go when Spark finds the RDD unused."""
        self.rdd.unpersist()


def ingest(
    spark: SparkSession,
    data: Any,
    replicas: int,
    name: str = "training",
    features_col: Names = "features",
    label_col: Names | None = "label",
    weight_col: str | None = None,
    input_shape: InputShape = None,
) -> ShardedRows:
    """Shard a DataFrame, an RDD of `TensorSample`, a pair of byte sources, or what `read_rows` takes.

    A fault in the rows is a ValueError here. `name` goes into such errors, and onto each piece.
    """
    context = spark.sparkContext
    if weight_col is not None and not isinstance(data, DataFrame):
        raise ValueError(f"weight_col is for a DataFrame, but the {name} data is not one. Pass (x, y, weights).")
    with plain_errors():
        if isinstance(data, DataFrame):
            ranges = _scatter_frame(data, replicas, name, features_col, label_col, weight_col, input_shape)
        elif isinstance(data, RDD):
            ranges = _scatter_rdd(data, partial(pack_samples, input_shape=input_shape), replicas, name)
        elif files := record_files(data, name):
            ranges = _scatter_records(context, files, replicas, name, input_shape)
        else:
            return _from_driver(context, read_rows(data, name, input_shape), replicas)
        # The surveys went to one more partition than the key ranges fill.
        [survey] = context.runJob(ranges, _add_surveys, [replicas])
        if isinstance(survey, DataError):
            raise survey
        survey.summary = finish(survey.summary, name)
    return _persist(shuffle_rdd(ranges, partial(_deal, survey, replicas), replicas), survey.summary, replicas)


def spill_folder() -> str | None:
    """In a task, the executor's own scratch folder, which is often far larger than /tmp."""
    folders = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")
    return folders[os.getpid() % len(folders)] or None


def _scatter_frame(df: DataFrame, ranges: int, name: str, *selection: Any) -> RDD:
    if df.isStreaming:
        raise ValueError(
            f"The {name} data is a stream, which has no end to rank its rows by. Write it to a table first."
        )
    roles, columns = select_columns(df, *selection)
    scatter = partial(_scatter, lambda batches, source: pack_batches(batches, roles, source), ranges, name)
    return shuffle_frame(df.select(columns), scatter, ranges + 1)


def _scatter_rdd(rdd: RDD, read: Reader, ranges: int, name: str) -> RDD:
    return shuffle_rdd(rdd, lambda _, elements: _scatter(read, ranges, name, elements), ranges + 1)


def _scatter_records(context: SparkContext, files: Any, ranges: int, name: str, input_shape: InputShape) -> RDD:
    count = len(files[0])
    parts = [range(count * part // ranges, count * (part + 1) // ranges) for part in range(ranges)]

    def read(parts: Iterable[range], source: str) -> Iterator[Packed]:
        for records in parts:
            yield from pack_records(files, records, input_shape)

    return _scatter_rdd(context.parallelize(parts, ranges), read, ranges, name)


def _scatter(read: Reader, ranges: int, name: str, elements: Iterable[Any]) -> Addressed:
    """A fault in the rows travels in the survey's place, so that Spark neither retries it nor wraps it in a trace."""
    task, survey = TaskContext.get(), Survey()
    source = f"partition {task.partitionId() if task else 0} of the {name} data"
    try:
        yield from survey.scatter(read(elements, source), ranges)
    except DataError as error:
        yield ranges, error
    else:
        yield ranges, survey


def _add_surveys(surveys: Iterable[Survey | DataError]) -> list[Survey | DataError]:
    total, errors = Survey(), []
    for survey in surveys:
        try:
            if isinstance(survey, DataError):
                raise survey
            total.merge(survey)
        except DataError as error:
            errors.append(error)
    return [min(errors, key=str) if errors else total]


def _deal(survey: Survey, replicas: int, index: int, elements: Iterable[Any]) -> Addressed:
    if index == replicas:
        list(elements)  # A worker that leaves input unread is not reused.
        return ()
    return _by_replica(deal_range(elements, index, replicas, survey, replicas, spill_folder()))


def _by_replica(pieces: Iterable[Piece]) -> Addressed:
    return ((piece.replica, piece) for piece in pieces)


def _from_driver(context: Any, rows: LocalRows, replicas: int) -> ShardedRows:
    """Rows that the driver holds are ranked there, and need only the last shuffle."""
    name, size, heap = rows.summary.name, rows.block.nbytes, context._jvm.Runtime.getRuntime().maxMemory()
    if size > heap // 2:
        raise ValueError(
            f"The {name} data takes {size / 2**20:,.0f} MiB, over half of the driver's JVM, through which it must pass. "
            f"Set spark.driver.memory to at least {3 * size // 2**30 + 1}g, or read the data as a DataFrame."
        )
    step = rows.block.rows_in(SORT_BYTES)
    groups = [
        list(deal(name, rows.block, rows.order[rank : rank + step], rank, replicas))
        for rank in range(0, len(rows.order), step)
    ]
    groups[0] += [Piece(name, replica) for replica in range(replicas)]
    source = context.parallelize(groups, len(groups))
    pieces = shuffle_rdd(source, lambda _, held: _by_replica(piece for group in held for piece in group), replicas)
    return _persist(pieces, rows.summary, replicas)


def _persist(pieces: RDD, summary: Summary, replicas: int) -> ShardedRows:
    rows = ShardedRows(pieces.persist(StorageLevel.DISK_ONLY), summary, replicas)
    try:
        materialize(pieces)
    except BaseException:
        rows.release()
        raise
    return rows
