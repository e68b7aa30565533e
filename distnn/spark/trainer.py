"""Training on a Spark cluster."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

from pyspark import RDD
from pyspark.sql import SparkSession

from distnn import storage
from distnn.callbacks import Callback
from distnn.data.batch import Transform
from distnn.data.readers import InputShape
from distnn.exchange import DropRule, SumSpec
from distnn.kernels.memory import Array
from distnn.metrics import Metric
from distnn.nn.loss import Loss
from distnn.nn.module import Module
from distnn.optim.optimizer import Optimizer
from distnn.spark import cluster, images, scoring, task
from distnn.spark.broadcast import ModelBroadcast
from distnn.spark.frames import Names
from distnn.spark.ingest import ShardedRows, ingest
from distnn.spark.job import run_job
from distnn.spark.launch_jobs import Setup
from distnn.spark.messages import unpack_error
from distnn.spark.recovery import train_to_the_end
from distnn.spark.shipping import is_connect, ship_distnn
from distnn.train.base import BaseTrainer
from distnn.train.evaluation import combine
from distnn.train.history import History
from distnn.train.loop import sum_spec
from distnn.train.recipe import whole_number
from distnn.train.run import Run
from distnn.train.trainer import predict_arrays


class SparkTrainer(BaseTrainer):
    """Trains `model` in place on the active Spark session. It takes every option of `distnn.Trainer`, and these:

    - `exchange`: who sums the gradients, the "driver" or each "peer" a slice. Both give the same bits.
    - `compression="bf16"` halves the bytes of a step. The bits then depend on which task hosts which replicas.
    - `drop_percentage`, such as 0.04, is the share of batches that the driver may leave out for being late. It gives up
      the same bits.
    - `timeout`: after so many seconds without a sign of life or a finished batch, a task counts as lost.
    - `max_restarts`: how many losses in a row, with no progress between them, the fit outlasts.
    - `port`: where the driver listens. 0 takes any that is free.
    """

    def __init__(
        self,
        model: Module,
        loss: Loss | Callable[..., Any] | None,
        optimizer: Optimizer,
        *,
        batch_size: int = 128,
        replicas: int | None = None,
        seed: int = 0,
        metrics: Sequence[str | Metric] = (),
        transform: Sequence[Transform] | None = None,
        augment: Sequence[Transform] = (),
        clip_grad_norm: float | None = None,
        clip_grad_value: float | None = None,
        callbacks: Sequence[Callback] = (),
        checkpoint_dir: storage.Location | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int = 2,
        strict_resume: bool = True,
        progress: bool | None = None,
        exchange: str = "driver",
        compression: str | None = None,
        drop_percentage: float = 0.0,
        timeout: float = 120,
        max_restarts: int = 10,
        port: int = 0,
    ) -> None:
        super().__init__(
            model,
            loss,
            optimizer,
            batch_size=batch_size,
            replicas=replicas,
            seed=seed,
            metrics=metrics,
            transform=transform,
            augment=augment,
            clip_grad_norm=clip_grad_norm,
            clip_grad_value=clip_grad_value,
            callbacks=callbacks,
            checkpoint_dir=checkpoint_dir,
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
            strict_resume=strict_resume,
            progress=progress,
        )
        if exchange not in ("driver", "peer"):
            raise ValueError(f"exchange must be 'driver' or 'peer', but it is {exchange!r}.")
        if not (isinstance(timeout, Real) and 0 < float(timeout) < math.inf):
            raise ValueError(f"timeout must be a positive number of seconds, but it is {timeout!r}.")
        if whole_number("port", port, 0) > 65535:
            raise ValueError(f"port must be from 0 to 65535, but it is {port}.")
        SumSpec(1, 1, 1, compression)  # These two check their arguments.
        DropRule(drop_percentage)
        if drop_percentage and exchange != "driver":
            raise ValueError("drop_percentage needs exchange='driver': with 'peer', every task owns a part of the sum.")
        self._exchange: str = exchange
        self._compression: str | None = compression
        self._drop_percentage: float = drop_percentage
        self._timeout_s: float = float(timeout)
        self._port: int = int(port)
        self._max_restarts: int = whole_number("max_restarts", max_restarts, 0)

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        validation: Any = None,
        *,
        features_col: Names = "features",
        label_col: Names | None = "label",
        weight_col: str | None = None,
        input_shape: InputShape = None,
    ) -> History:
        """Trains until `epochs` are done in all, going on from this trainer's last fit or from `checkpoint_dir`.

        Data is a DataFrame, an RDD of `TensorSample`, or anything that `Trainer` takes. If the fit fails or is
        interrupted, the slots are freed and the model holds the last good weights.
        """
        spark = _session(data, "fit")
        start = self._start(epochs, cluster.cores(spark.sparkContext), validation is not None)
        columns = (features_col, label_col, weight_col, input_shape)
        with contextlib.ExitStack() as stack:
            data, validation = stack.enter_context(images.learning_classes(self.model, data, validation, label_col))

            @functools.cache  # It runs again only if the loss turns out to need another number of replicas.
            def shard(replicas: int) -> list[ShardedRows]:
                return [
                    stack.enter_context(_sharded(spark, rows, replicas, name, *columns))
                    for name, rows in (("training", data), ("validation", validation))
                    if name == "training" or rows is not None
                ]

            sets = shard(start.snapshot.replicas)
            held_out = sets[1].summary if len(sets) > 1 else None
            return self._fit(start, sets[0].summary, held_out, lambda run: self._train(shard(run.plan.replicas), run))

    def _train(self, sets: list[ShardedRows], run: Run) -> list[Array]:
        pieces = functools.reduce(RDD.union, (rows.rdd for rows in sets))
        spec = sum_spec(run.plan, run.blueprint, self._compression, self._timeout_s)
        summaries = [rows.summary for rows in sets]
        setup = Setup(pieces, summaries, spec, self._exchange, self._drop_percentage)
        return train_to_the_end(setup, run, self._port, self._max_restarts)

    def evaluate(
        self,
        data: Any,
        *,
        features_col: Names = "features",
        label_col: Names | None = "label",
        weight_col: str | None = None,
        input_shape: InputShape = None,
    ) -> dict[str, float]:
        """The loss and the metrics of the model as it is, in evaluation mode, computed on the cluster."""
        spark, data = _session(data, "evaluate"), images.as_trained(self.model, data, label_col)
        context, cores = spark.sparkContext, cluster.cores(spark.sparkContext)
        columns = (features_col, label_col, weight_col, input_shape)
        with contextlib.ExitStack() as stack:
            rows = stack.enter_context(_sharded(spark, data, self._choose_replicas(cores), "evaluation", *columns))
            blueprint, weights, recipe, replicas = self._try_evaluation(rows.summary, cores)
            if replicas != rows.replicas:
                rows = stack.enter_context(_sharded(spark, data, replicas, "evaluation", *columns))
            model = ModelBroadcast.send(context, blueprint, recipe, weights)
            try:
                pieces = rows.rdd.coalesce(max(1, min(replicas, cluster.slots(context))))
                scored = pieces.mapPartitionsWithIndex(functools.partial(task.evaluate, model, rows.summary, replicas))
                results = run_job(context, "distnn: evaluating", scored.collect)
            finally:
                model.destroy()
        for _, error in results:
            if error:
                raise unpack_error(error)
        return combine({index: own for scores, _ in results for index, own in scores.items()}, recipe)

    def predict(
        self,
        data: Any,
        *,
        features_col: Names = "features",
        input_shape: InputShape = None,
        output_col: str = "prediction",
    ) -> Any:
        """For a DataFrame, lazily, the same with a column of the model's outputs. For arrays, an array of them."""
        if isinstance(data, RDD):
            raise TypeError("predict takes a DataFrame or arrays, not an RDD. Make a DataFrame of its features first.")
        if not hasattr(type(data), "sparkSession"):
            return predict_arrays(self, data, input_shape)
        data = images.as_trained(self.model, data)
        return scoring.predict(data, self.model, features_col, input_shape, self._recipe.transform, output_col)


def _session(data: Any, method: str) -> SparkSession:
    spark = data.sparkSession if hasattr(type(data), "sparkSession") else SparkSession.getActiveSession()
    spark = spark or SparkSession._instantiatedSession  # The active one is known only to the thread that made it.
    if spark is None and isinstance(data, RDD):
        spark = SparkSession(data.context)
    if spark is None:
        raise RuntimeError(
            "SparkTrainer needs a Spark session. Start one, for example with distnn.spark.local_session(), "
            "or use distnn.Trainer, which needs none."
        )
    if is_connect(spark):
        raise RuntimeError(
            f"SparkTrainer.{method} needs RDDs, which Spark Connect does not have. Run it in a classic session, for "
            "example through spark-submit. `predict` works over Spark Connect."
        )
    return spark


@contextlib.contextmanager
def _sharded(spark: SparkSession, data: Any, replicas: int, name: str, *columns: Any) -> Iterator[ShardedRows]:
    def shard() -> ShardedRows:
        ship_distnn(spark)
        return ingest(spark, data, replicas, name, *columns)

    rows = run_job(spark.sparkContext, f"distnn: sharding the {name} data", shard)
    try:
        yield rows
    finally:
        with contextlib.suppress(Exception):  # A stopped context must not hide the error that it caused.
            rows.release()
