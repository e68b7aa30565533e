"""Reads Parquet files as one table: through Spark where it can, and otherwise through pyarrow in Spark's tasks."""

import contextlib
import datetime
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from distnn import storage
from distnn.spark.columns import quoted
from distnn.spark.shipping import ship_distnn

EXACT = "_distnn_exact"  # Ends the name of a text copy of a column of times, which keeps their nanoseconds.

_NOT_FOR_SPARK = re.compile(r"timestamp\[ns|time(32|64)\[|duration\[|halffloat|decimal256|arrow\.uuid|BROTLI")
_NEAREST = {
    **dict.fromkeys(["time32", "time64", "decimal256", "large_string", "string_view"], pa.string()),
    **dict.fromkeys(["fixed_size_binary", "large_binary", "binary_view"], pa.binary()),
    **{"uint8": pa.int16(), "uint16": pa.int32(), "uint32": pa.int64(), "uint64": pa.decimal128(20)},
    **{"halffloat": pa.float32(), "duration": pa.duration("us"), "date64": pa.date32()},
}


def read_parquet(spark: SparkSession, load: Callable[..., DataFrame], files: dict[str, Any], place: str) -> DataFrame:
    """Returns the columns of all the files, and then those of their folders' names. `load` runs Spark's reader."""
    schemas, codecs = map(dict.fromkeys, zip(*map(_describe, files)))
    parts = [pa.schema(map(_for_spark, schema)) for schema in schemas]
    try:
        merged = pa.unify_schemas(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise ValueError(f"The columns of {place} conflict: {error}. Give each one name and one type.") from None
    keys = next(iter(files.values()))
    new_keys = [key for key in keys if key not in merged.names]  # Spark would replace such a column of the file.
    folders = pa.table({key: _folder_column([values[key] for values in files.values()]) for key in new_keys})
    agree = all(field.type == merged.field(field.name).type for part in parts for field in part)
    if agree and len(new_keys) == len(keys) and not _NOT_FOR_SPARK.search(str([*schemas, *codecs])):
        casts = {key.name: quoted(key.name).cast(key.dataType) for key in from_arrow_schema(folders.schema)}
        return load(files, mergeSchema=len(parts) > 1).withColumns(casts)

    times = {field.name for schema in schemas for field in schema if str(field.type).startswith("timestamp[ns")}
    copies = [(name + EXACT, pa.string()) for name in times if any(_has_nanoseconds(file, name) for file in files)]
    schema = pa.schema([*merged, *folders.schema, *copies])
    ship_distnn(spark)
    read = functools.partial(_read_files, list(map(storage.absolute, files)), folders, schema)
    return spark.range(len(files), numPartitions=len(files)).mapInArrow(read, from_arrow_schema(schema, True))


def _open(file: str) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(storage.open_file(file), coerce_int96_timestamp_unit="us")
    except pa.ArrowInvalid as error:
        raise ValueError(f"Cannot read {storage.without_credentials(file)!r} as Parquet: {error}") from None


def _describe(file: str) -> tuple[tuple[pa.Field, ...], str]:
    """Returns a file's columns and its compression."""
    parquet = _open(file)
    codec = parquet.metadata.row_group(0).column(0).compression if parquet.num_row_groups else ""
    return tuple(parquet.schema_arrow), codec


def _has_nanoseconds(file: str, name: str) -> bool:
    columns = (column for rows in _open(file).iter_batches(columns=[name]) for column in rows.columns)
    return any(pa.types.is_timestamp(column.type) and pc.max(pc.nanosecond(column)).as_py() for column in columns)


def _for_spark(field: pa.Field) -> pa.Field:
    """Gives a field the nearest type that Spark can take from Arrow."""
    kind = getattr(field.type, "storage_type", field.type)
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_for_spark, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_for_spark(kind.key_field).type, _for_spark(kind.item_field).type)
    elif hasattr(kind, "value_field"):
        kind = pa.list_(_for_spark(kind.value_field).type)
    elif pa.types.is_timestamp(kind):
        kind = pa.timestamp("us", kind.tz and "UTC")
    return pa.field(field.name, _NEAREST.get(re.split(r"\W", str(kind))[0], kind))


def _folder_column(values: list[str | None]) -> pa.Array:
    """Reads folders' values as numbers or dates if that loses nothing of their spelling, so 007 stays text."""
    for parse in int, float, datetime.date.fromisoformat:
        with contextlib.suppress(ValueError, OverflowError):
            if any(values) and all(value is None or str(parse(value)) == value for value in values):
                return pa.array([value and parse(value) for value in values])
    return pa.array(values, pa.string())


def _read_files(files: list[str], folders: pa.Table, schema: pa.Schema, indices: Any) -> Iterator[pa.RecordBatch]:
    for index in (index for batch in indices for index in batch.column(0).to_pylist()):
        for rows in _open(files[index]).iter_batches(batch_size=10_000):
            own = {key: pa.repeat(folders[key][index], len(rows)) for key in folders.column_names}
            own |= dict(zip(rows.schema.names, rows.columns))
            columns = (own.get(name.removesuffix(EXACT), pa.nulls(len(rows))) for name in schema.names)
            casts = (pc.CastOptions(kind, allow_time_truncate=True) for kind in schema.types)
            yield pa.record_batch([column.cast(options=cast) for column, cast in zip(columns, casts)], schema=schema)
