"""Trains, evaluates and scores a model on a Spark cluster."""

from __future__ import annotations

import math
import select
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from numbers import Real
from typing import Any

import pyspark
from pyspark.sql import SparkSession

from distnn import storage
from distnn.arguments import check_choice, whole_number
from distnn.callbacks import Callback
from distnn.cluster.connected import ExchangeSettings
from distnn.cluster.coordinator import coordinate
from distnn.data.batch import Transform
from distnn.data.predict import predict_arrays
from distnn.data.readers import InputShape
from distnn.exchange import DropRule, SumSpec
from distnn.metrics import Metrics
from distnn.nn.loss import Loss
from distnn.nn.module import Module
from distnn.optim.optimizer import Optimizer
from distnn.spark import images
from distnn.spark.columns import Names, Selection
from distnn.spark.engine import MAX_RESTARTS, TIMEOUT_S, Engine
from distnn.spark.frames import EncodedFrame
from distnn.spark.predict import predict as predict_frame
from distnn.spark.shipping import is_connect
from distnn.train.course import Course
from distnn.train.evaluation import combine
from distnn.train.history import History
from distnn.train.trainer import BaseTrainer


class SparkTrainer(BaseTrainer):
    """Trains `model` in place on the active Spark session. It takes every option of `distnn.Trainer`, and these:

    - `exchange`: with "driver" the driver sums the gradients, and with "peer" each task sums a slice. "auto" takes
      peers unless the sum is small, or they cannot reach each other. All give the same bits.
    - `compression="bf16"` halves the bytes of a step. The bits then depend on which task hosts which replicas.
    - `drop_percentage` is the fraction of batches, such as 0.04, that the driver may leave out for being late. Results
      are then no longer reproducible.
    - `timeout`: a task has failed after this many seconds without a heartbeat or a finished batch.
    - `max_restarts` is the number of consecutive failures without progress that the fit survives.
    - `port` is the driver's port. 0 takes any that is free.

    Over Spark Connect the tasks cannot reach this process, so `exchange` and `port` have no effect.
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
        metrics: Metrics | Mapping[int, Metrics] = (),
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
        timeout: float = TIMEOUT_S,
        max_restarts: int = MAX_RESTARTS,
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
        check_choice("exchange", exchange, "driver", "peer", "auto")
        if whole_number("port", port, 0) > 65535:
            raise ValueError(f"port must be from 0 to 65535, but it is {port}.")
        SumSpec(1, 1, 1, compression)  # These two check their arguments.
        DropRule(drop_percentage)
        if drop_percentage and exchange == "peer":
            raise ValueError("drop_percentage needs exchange='driver': with 'peer', every task owns a part of the sum.")
        self._exchange: ExchangeSettings = ExchangeSettings(exchange, compression, drop_percentage)
        self._timeout_s, self._max_restarts = check_limits(timeout, max_restarts)
        self._port: int = int(port)

    def fit(
        self,
        data: Any,
        epochs: int | Course = 1,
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
        engine = self._engine(data, self._progress)
        start = self._start(epochs, engine.cores(), validation is not None)
        selection = Selection(features_col, label_col, weight_col, input_shape)
        keeps_all = bool(self._callbacks or self._checkpoint_dir)
        with (
            images.learning_classes(self.model, data, validation, label_col) as (data, validation),
            closing(engine.backend(selection, self._exchange, self._port, keeps_all)) as backend,
            engine.status() as post,
        ):
            training = backend.shard(data, "training", start.snapshot.replicas)
            held_out = None if validation is None else backend.shard(validation, "validation", start.snapshot.replicas)
            limits = self._timeout_s, self._max_restarts
            return self._fit(start, training, held_out, lambda run: coordinate(run, backend, *limits), post)

    def evaluate(
        self,
        data: Any,
        *,
        features_col: Names = "features",
        label_col: Names | None = "label",
        weight_col: str | None = None,
        input_shape: InputShape = None,
    ) -> dict[str, float]:
        """Returns the loss and the metrics of the model in evaluation mode, computed on the cluster."""
        engine, data = self._engine(data, False), images.as_trained(self.model, data, label_col)
        cores, selection = engine.cores(), Selection(features_col, label_col, weight_col, input_shape)
        with closing(engine.backend(selection, self._exchange, self._port, False)) as backend:
            summary = backend.shard(data, "evaluation", self._choose_replicas(cores))
            blueprint, weights, recipe, replicas = self._try_evaluation(summary, cores)
            return combine(backend.evaluate(blueprint, recipe, weights, replicas), recipe)

    def predict(
        self,
        data: Any,
        *,
        features_col: Names = "features",
        input_shape: InputShape = None,
        output_col: str = "prediction",
    ) -> Any:
        """Lazily adds a column of the model's outputs to a DataFrame. For arrays, it returns an array of outputs."""
        if _is_rdd(data):
            raise TypeError("predict takes a DataFrame or arrays, not an RDD. Make a DataFrame of its features first.")
        if not hasattr(type(data), "sparkSession"):
            return predict_arrays(self.model, data, input_shape, self._recipe.transform)
        data = images.as_trained(self.model, data)
        return predict_frame(data, self.model, features_col, input_shape, self._recipe.transform, output_col)

    def _engine(self, data: Any, progress: bool | None) -> Engine:
        return engine_of(_session(data), self._timeout_s, self._max_restarts, progress)


def engine_of(spark: Any, timeout_s: float, max_restarts: int, progress: bool | None) -> Engine:
    """Returns the engine for this kind of session, or says at once why it cannot train."""
    if is_connect(spark):
        if int(pyspark.__version__.split(".")[0]) < 4:
            raise RuntimeError(
                f"A fit over Spark Connect needs Spark 4.0 or later, but the client is {pyspark.__version__}. "
                "Upgrade it, or fit in a classic session. Scoring works as it is."
            )
        from distnn.spark.connect.engine import ConnectEngine

        return ConnectEngine(spark, timeout_s, max_restarts, progress)
    if not hasattr(select, "poll"):
        raise RuntimeError(
            "A fit in a classic Spark session needs Linux or macOS. On Windows, run it in WSL, fit over Spark Connect, "
            "or use distnn.Trainer. Scoring works as it is."
        )
    from distnn.spark.rdd.engine import RddEngine  # A Spark Connect client may have no RDDs to import.

    return RddEngine(spark, timeout_s, max_restarts, progress)


def check_limits(timeout: Any, max_restarts: Any) -> tuple[float, int]:
    if not (isinstance(timeout, Real) and 0 < float(timeout) < math.inf):
        raise ValueError(f"timeout must be a positive number of seconds, but it is {timeout!r}.")
    return float(timeout), whole_number("max_restarts", max_restarts, 0)


def _is_rdd(data: Any) -> bool:
    return isinstance(data, getattr(pyspark, "RDD", ()))


def _session(data: Any) -> SparkSession:
    data = data.columns.df if isinstance(data, EncodedFrame) else data
    spark = data.sparkSession if hasattr(type(data), "sparkSession") else SparkSession.getActiveSession()
    spark = spark or SparkSession._instantiatedSession  # The active one is known only to the thread that made it.
    if spark is None and _is_rdd(data):
        spark = SparkSession(data.context)
    if spark is None:
        raise RuntimeError(
            "SparkTrainer needs a Spark session. Start one, for example with distnn.spark.local_session(), "
            "or use distnn.Trainer, which needs none."
        )
    return spark
