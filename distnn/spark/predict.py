"""Adds a model's outputs to a DataFrame, lazily, with nothing but the DataFrame API."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from threadpoolctl import threadpool_limits

from distnn.data.arrow import ColumnRoles
from distnn.data.batch import Transform
from distnn.data.columns import plain_errors
from distnn.data.predict import predict_columns
from distnn.data.readers import InputShape
from distnn.data.values import offsets_of
from distnn.nn.flat import compact, make_meta_model, make_up_model
from distnn.nn.module import Module
from distnn.spark.columns import Names, Selection, columns_of
from distnn.spark.shipping import ship_distnn

Score = Callable[[Sequence[pa.Array]], pa.Array]


def predict(
    df: DataFrame,
    model: Module,
    features_col: Names = "features",
    input_shape: InputShape = None,
    transform: Sequence[Transform] | None = None,
    output_col: str = "prediction",
) -> DataFrame:
    """Returns `df` with a column of each row's output, flat, as array<float>. Null features give null.

    Several outputs give a struct of such arrays, whose fields are `model.output_names`. It starts no job, works on
    streams and over Spark Connect, and uses the weights as they are at this call.
    """
    roles = Selection(features_col, None, None, input_shape).roles_in(df)
    if output_col.lower() in map(str.lower, df.columns):
        raise ValueError(f"The DataFrame already has a column '{output_col}'. Drop or rename it first.")
    ship_distnn(df.sparkSession, check=False)
    steps = list(model.predict_transform if transform is None else transform)
    score = functools.partial(_score, pack(model, steps), roles)
    floats = T.ArrayType(T.FloatType())
    kind = T.StructType([T.StructField(name, floats) for name in model.output_names]) if model.output_names else floats
    return with_scores(df, columns_of(df, roles.names), score, T.StructField(output_col, kind))


def with_scores(
    df: DataFrame, inputs: list[Column], score: Score, output: T.StructField, most_rows: int | None = None
) -> DataFrame:
    """Adds the column `output`. From Spark 4.1 only the inputs go to Python. Before it, whole rows do.

    They also do with `most_rows`, which limits how many rows' scores a worker holds: a UDF returns a whole batch's.
    """
    # Spark 4.3 fails in a UDF that reads straight from Parquet, if the rows have a vector or any other UDT.
    if most_rows is None and hasattr(F, "arrow_udf") and '"type":"udt"' not in df.schema.json():

        def distnn_predict(*arrays: pa.Array) -> pa.Array:
            return score(arrays)

        scores: Any = F.arrow_udf(distnn_predict, output.dataType)  # type: ignore[call-overload]
        return df.select("*", scores(*inputs).alias(output.name))
    return _map_whole_rows(df, inputs, score, output, most_rows or sys.maxsize)


def _map_whole_rows(
    df: DataFrame, inputs: list[Column], score: Score, output: T.StructField, most_rows: int
) -> DataFrame:
    count = len(df.columns)
    names = [f"column{index}" for index in range(count + len(inputs))]  # mapInArrow fails on dots and repeats.
    kept = [
        T.StructField(name, field.dataType, field.nullable, field.metadata) for name, field in zip(names, df.schema)
    ]
    schema = T.StructType([*kept, T.StructField(names[count], output.dataType)])

    def append_scores(batches: Any) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for start in range(0, len(batch), most_rows):
                arrays = batch[start : start + most_rows].columns
                yield pa.record_batch([*arrays[:count], score(arrays[count:])], names=names[: count + 1])

    return df.select("*", *inputs).toDF(*names).mapInArrow(append_scores, schema).toDF(*df.columns, output.name)


def pack(model: Module, extra: Any) -> bytes:
    """Pickles the model as it is now, without its gradients, together with anything `extra` that scoring needs."""
    weights = [parameter.forward for parameter in model.parameters()]
    return cloudpickle.dumps((make_meta_model(model), weights, extra), protocol=5)


@contextlib.contextmanager
def unpacked(package: bytes) -> Iterator[tuple[Module, Any]]:
    """Yields what `pack` was given. The block uses no more threads than the task has CPUs."""
    task, contents = TaskContext.get(), _load(package)
    with threadpool_limits(task.cpus() if task else 1), plain_errors():
        yield contents


@functools.lru_cache(maxsize=2)
def _load(package: bytes) -> tuple[Module, Any]:
    """Rebuilds the model. A worker does so once, and keeps it from task to task."""
    meta, weights, extra = cloudpickle.loads(package)
    model = make_up_model(meta, weights)
    compact(model)  # Pickling loses the memory order that the kernels want.
    return model, extra


def _score(package: bytes, roles: ColumnRoles, arrays: Sequence[pa.Array]) -> pa.Array:
    table = pa.record_batch(list(arrays), names=roles.names)
    present = functools.reduce(pc.and_, (table[feature.name].is_valid() for feature in roles.features))
    absent = ~present.to_numpy(zero_copy_only=False)
    columns = dict(zip(roles.names, (table.filter(present) if absent.any() else table).columns))
    with unpacked(package) as (model, transform):
        outputs = predict_columns(model, columns, roles.features, transform)
    if not model.output_names:
        return _as_lists(outputs, absent)
    fields = [_as_lists(each, absent) for each in outputs]
    return pa.StructArray.from_arrays(fields, list(model.output_names), mask=pa.array(absent))


def _as_lists(outputs: np.ndarray, absent: np.ndarray) -> pa.Array:
    is_ragged, sizes = outputs.dtype == object, np.zeros(len(absent), np.int64)
    sizes[~absent] = list(map(len, outputs)) if is_ragged else outputs.shape[1]
    values = pa.array(np.concatenate(outputs) if is_ragged else outputs.ravel())
    return pa.ListArray.from_arrays(pa.array(offsets_of(sizes), pa.int32()), values, mask=pa.array(absent))
