"""A folder of images as a DataFrame."""

import functools
import logging
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import BinaryType, LongType, StringType, StructField, StructType

from distnn import storage
from distnn.data.decoding import decode
from distnn.data.image_folder import list_image_folder
from distnn.spark.shipping import ship_distnn

_BATCH_BYTES = 16 << 20

logger = logging.getLogger("distnn")


def read_image_folder(
    spark: SparkSession, path: storage.Location, classes: Sequence[str] | None = None, skip_corrupt: bool = False
) -> DataFrame:
    """The images in `path/class/...`, as the columns `path`, `label`, `class_name` and `features` (the file's bytes).

    Labels count the subfolders in sorted order, or follow `classes`; the names are also in the metadata of `label`,
    under "classes". A folder without subfolders gives `path` and `features` alone. Executors read the files, lazily.
    One that cannot be decoded is an error that names it, or is left out with `skip_corrupt`.
    """
    # Spark's own readers silently drop empty files, and names that start with "_", as many cameras' do.
    folder = list_image_folder(path, classes)
    fields, columns = [StructField("path", StringType())], [folder.locations]
    if folder.classes:
        fields += [StructField("label", LongType(), metadata={"classes": folder.classes})]
        fields += [StructField("class_name", StringType())]
        columns += [folder.labels, [folder.classes[label] for label in folder.labels]]  # type: ignore[list-item]
    ship_distnn(spark, check=False)
    files = spark.createDataFrame(list(zip(*columns)), StructType(fields))
    read = functools.partial(_read_images, skip_corrupt=skip_corrupt)
    return files.mapInArrow(read, StructType([*fields, StructField("features", BinaryType())]))


def _read_images(batches: Iterator[pa.RecordBatch], skip_corrupt: bool) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        rows, contents, held_bytes = [], [], 0
        for row, location in enumerate(batch.column("path").to_pylist()):
            if (content := _read_image(location, skip_corrupt)) is not None:
                rows.append(row)
                contents.append(content)
                held_bytes += len(content)
            if rows and (held_bytes >= _BATCH_BYTES or row == len(batch) - 1):
                columns = [*batch.take(rows).columns, pa.array(contents, pa.binary())]
                yield pa.RecordBatch.from_arrays(columns, [*batch.schema.names, "features"])
                rows, contents, held_bytes = [], [], 0


def _read_image(location: str, skip_corrupt: bool) -> bytes | None:
    content = storage.read_bytes(location)
    try:
        decode(content, size=(8, 8))  # Tiny, as a JPEG is then checked at a fraction of the cost.
    except ValueError as error:
        if not skip_corrupt:
            raise ValueError(f"The image '{location}' {error} Remove it, or pass skip_corrupt=True.") from None
        logger.warning("Left out the image '%s', which %s", location, error)
        return None
    return content
