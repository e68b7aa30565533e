"""Adding a model's outputs to a DataFrame, lazily, with nothing but the DataFrame API."""

from __future__ import annotations

import functools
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

from distnn.data.arrow import ColumnRoles, name_rows, read_column
from distnn.data.batch import MiniBatch, Transform, apply_transforms
from distnn.data.local import plain_errors
from distnn.data.readers import InputShape
from distnn.data.values import flat, offsets_of, take
from distnn.nn.flat import compact, make_meta_model, make_up_model
from distnn.nn.module import Module
from distnn.spark.frames import Names, select_columns
from distnn.spark.shipping import ship_distnn

Score = Callable[[Sequence[pa.Array]], pa.Array]

_OUTPUT_TYPE = T.ArrayType(T.FloatType())
_CHUNK_ROWS = 1024  # Converted and predicted at a time.
_ENCODED_CHUNK_ROWS = 64  # Images grow many times over when they are decoded.


def predict(
    df: DataFrame,
    model: Module,
    features_col: Names = "features",
    input_shape: InputShape = None,
    transform: Sequence[Transform] = (),
    output_col: str = "prediction",
) -> DataFrame:
    """`df` with one more column: the model's output for each row, flat, as array<float>. Null features give null.

    It starts no job, works on streams and over Spark Connect, and uses the weights as they are at this call.
    """
    roles, inputs = select_columns(df, features_col, input_shape=input_shape)
    if output_col.lower() in map(str.lower, df.columns):
        raise ValueError(f"The DataFrame already has a column '{output_col}'. Drop or rename it first.")
    ship_distnn(df.sparkSession, check=False)
    weights = [parameter.forward for parameter in model.parameters()]
    package = cloudpickle.dumps((make_meta_model(model), weights, list(transform)), protocol=5)
    return _with_scores(df, inputs, functools.partial(_score, package, roles), output_col)


def _with_scores(df: DataFrame, inputs: list[Column], score: Score, output_col: str) -> DataFrame:
    """From Spark 4.1 only the inputs go to Python, and only the outputs come back. Before it, whole rows do."""
    if hasattr(F, "arrow_udf"):

        def distnn_predict(*arrays: pa.Array) -> pa.Array:
            return score(arrays)

        scores: Any = F.arrow_udf(distnn_predict, _OUTPUT_TYPE)  # type: ignore[call-overload]
        return df.select("*", scores(*inputs).alias(output_col))
    return _map_whole_rows(df, inputs, score, output_col)


def _map_whole_rows(df: DataFrame, inputs: list[Column], score: Score, output_col: str) -> DataFrame:
    count = len(df.columns)
    names = [f"column{index}" for index in range(count + len(inputs))]  # mapInArrow trips over dots and repeats.
    kept = [
        T.StructField(name, field.dataType, field.nullable, field.metadata) for name, field in zip(names, df.schema)
    ]
    schema = T.StructType([*kept, T.StructField(names[count], _OUTPUT_TYPE)])

    def append_scores(batches: Any) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield pa.record_batch([*batch.columns[:count], score(batch.columns[count:])], names=names[: count + 1])

    return df.select("*", *inputs).toDF(*names).mapInArrow(append_scores, schema).toDF(*df.columns, output_col)


@functools.lru_cache(maxsize=2)
def _load(package: bytes) -> tuple[Module, list[Transform]]:
    """A worker makes a model up once, and keeps it from task to task."""
    meta, weights, transform = cloudpickle.loads(package)
    model = make_up_model(meta, weights)
    compact(model)  # Pickling loses the memory order that the kernels want.
    return model, transform


def _score(package: bytes, roles: ColumnRoles, arrays: Sequence[pa.Array]) -> pa.Array:
    table = pa.record_batch(list(arrays), names=roles.names)
    present = functools.reduce(pc.and_, (table[name].is_valid() for name in roles.features))
    absent = ~present.to_numpy(zero_copy_only=False)
    table = table.filter(present) if absent.any() else table
    encoded = any(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) for kind in table.schema.types)
    step, task = _ENCODED_CHUNK_ROWS if encoded else _CHUNK_ROWS, TaskContext.get()
    model, transform = _load(package)
    with threadpool_limits(task.cpus() if task else 1), plain_errors():
        chunks = [_outputs(model, transform, roles, table.slice(start, step)) for start in range(0, len(table), step)]
    outputs = np.concatenate(chunks or [np.empty((0, 0))], dtype=np.float32)
    offsets = pa.array(offsets_of(np.where(absent, 0, outputs.shape[1])), pa.int32())
    return pa.ListArray.from_arrays(offsets, pa.array(outputs.ravel()), mask=pa.array(absent))


def _outputs(model: Module, transform: list[Transform], roles: ColumnRoles, table: pa.RecordBatch) -> np.ndarray:
    stored = [read_column(name, table[name], shape) for name, shape in zip(roles.features, roles.shapes)]
    rows = np.arange(len(table))  # Taking them makes a copy that a transform may write to, as Arrow's is read-only.
    features = tuple(found.for_batch(take(values, rows), found.is_sparse(len(rows))) for found, values in stored)
    origins = np.array(name_rows(table[roles.origin], range(len(table)), "a batch"), object) if roles.origin else None
    batch = apply_transforms(MiniBatch(features, origins=origins), transform, (), np.random.default_rng(0))
    outputs = model.predict(*batch.features)
    if isinstance(outputs, tuple):
        raise ValueError(f"The model returns {len(outputs)} outputs, but a column holds one. Return one, or cat them.")
    return flat(outputs)
