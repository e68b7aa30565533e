"""The engine of a Spark Connect session."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from distnn.cluster.connected import ExchangeSettings
from distnn.spark import watchdog
from distnn.spark.columns import Selection
from distnn.spark.connect.backend import ConnectBackend
from distnn.spark.connect.ingest import ConnectFrame
from distnn.spark.connect.job import Capacity, ConnectJob, probe
from distnn.spark.engine import Engine
from distnn.spark.frames import kept


class ConnectEngine(Engine):
    @cached_property
    def _capacity(self) -> Capacity:
        return probe(self)

    def backend(self, selection: Selection, exchange: ExchangeSettings, port: int, keeps_all: bool) -> ConnectBackend:
        return ConnectBackend(self, self._capacity, selection, exchange, keeps_all)

    def cores(self) -> int:
        return self._capacity.slots * self._capacity.cpus

    def frame(self, df: DataFrame, names: Sequence[str], keep: bool = False) -> ConnectFrame:
        self.cores()  # This ships distnn, and checks that the executors can run it.
        return ConnectFrame(df, names, keep, self.timeout_s)

    def pinned(self, df: DataFrame) -> DataFrame:
        """A client has no way to keep the lineage too, so a lost executor's rows give an error."""
        try:
            return df.localCheckpoint(eager=False)
        except PySparkException:  # The platform allows none.
            return kept(df)

    def start(self, description: str, action: Callable[[], Any]) -> ConnectJob:
        return ConnectJob(self.spark, action)

    def sweep(self) -> ConnectJob:
        def sweep(batches: Any) -> Any:
            watchdog.kill_stopped()
            return batches

        return ConnectJob(self.spark, self.spark.range(64).mapInArrow(sweep, "id long").count)

    def obstacle(self) -> str:
        return (
            "Spark to run its tasks. Other jobs may hold every slot, no executor may have started, or tasks may ask "
            "for a resource that none has, such as a GPU (spark.task.resource.*)."
        )
