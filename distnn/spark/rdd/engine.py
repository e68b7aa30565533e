"""The engine of a classic session."""

from __future__ import annotations

import _thread
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pyspark.sql import DataFrame

from distnn.cluster.connected import ExchangeSettings
from distnn.spark import watchdog
from distnn.spark.columns import Selection
from distnn.spark.engine import Engine
from distnn.spark.frames import kept, release
from distnn.spark.rdd import settings
from distnn.spark.rdd.backend import RddBackend
from distnn.spark.rdd.batches import RddFrame
from distnn.spark.rdd.job import RddJob, Status


class RddEngine(Engine):
    def cores(self) -> int:
        return settings.cores(self.spark.sparkContext)

    def frame(self, df: DataFrame, names: Sequence[str], keep: bool = False) -> RddFrame:
        return RddFrame(df, names, keep, self.timeout_s)

    def backend(self, selection: Selection, exchange: ExchangeSettings, port: int, keeps_all: bool) -> RddBackend:
        return RddBackend(self, selection, exchange, port)

    def pinned(self, df: DataFrame) -> DataFrame:
        """An RDD knows nothing of later writes, and still has the lineage from which lost rows are restored."""
        java: Any = df._jdf
        rows = self.spark._jsparkSession.internalCreateDataFrame(java.queryExecution().toRdd(), java.schema(), False)
        cached = kept(DataFrame(rows, self.spark))
        result = cached.select("*")
        # Spark frees a cached DataFrame only when told to. A finalizer may run while this thread is calling Spark.
        weakref.finalize(result, _thread.start_new_thread, release, (cached,)).atexit = False
        return result

    def start(self, description: str, action: Callable[[], Any]) -> RddJob:
        return RddJob(self.spark.sparkContext, description, action)

    def sweep(self) -> RddJob:
        context = self.spark.sparkContext
        tasks = max(2, min(settings.slots(context), 64))
        return self.start(
            "distnn: looking for stopped workers", context.parallelize([], tasks).mapPartitions(_sweep).count
        )

    def obstacle(self) -> str | None:
        return settings.obstacle(self.spark.sparkContext)

    @contextlib.contextmanager
    def status(self) -> Iterator[Callable[[str], None]]:
        with contextlib.closing(Status(self.spark.sparkContext)) as status:
            yield status.post


def _sweep(nothing: Iterable[Any]) -> list[Any]:
    watchdog.kill_stopped()
    return list(nothing)
