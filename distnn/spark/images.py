"""Reads a folder of images as a DataFrame, whose classes keep the numbers that a model was trained on."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import BinaryType, LongType, StringType, StructField, StructType

from distnn import storage
from distnn.data.images.decode import decode
from distnn.data.images.folder import list_image_folder
from distnn.nn.module import Module
from distnn.spark.columns import plain_column
from distnn.spark.shipping import ship_distnn

_BATCH_BYTES = 16 << 20
_CLASSES = "_image_classes"  # The attribute in which a model remembers its classes.

logger = logging.getLogger("distnn")


def read_image_folder(
    spark: SparkSession, path: storage.Location, classes: Sequence[str] | None = None, skip_corrupt: bool = False
) -> DataFrame:
    """Reads the images in `path/class/...` as the columns `path`, `label`, `class_name` and `features` (the bytes).

    Labels count the subfolders in sorted order, or follow `classes`, or those of a folder `train` beside a test folder.
    The names are also in the metadata of `label`, under "classes". A model remembers those that it was trained on, and
    any other folder's labels are renumbered for it. A folder without subfolders gives `path` and `features` alone.
    Executors read the files, lazily. One that cannot be decoded is an error that names it, or is left out with
    `skip_corrupt`.
    """
    # Spark's own readers silently drop empty files, and names that start with "_", as many cameras' do.
    path = storage.absolute(path)
    folder = list_image_folder(path, classes, skip_corrupt)
    fields, columns = [StructField("path", StringType())], [list(map(str, folder.locations))]
    if folder.classes:
        fields += [StructField("label", LongType(), metadata={"classes": folder.classes, "settled": folder.settled})]
        fields += [StructField("class_name", StringType(), metadata={"names_classes": True})]
        columns += [folder.labels, [folder.classes[label] for label in folder.labels]]  # type: ignore[list-item]
    ship_distnn(spark, check=False)
    files = spark.createDataFrame(list(zip(*columns)), StructType(fields))
    read = functools.partial(_read_images, folder=path, skip_corrupt=skip_corrupt)
    return files.mapInArrow(read, StructType([*fields, StructField("features", BinaryType())]))


def _read_images(batches: Iterator[pa.RecordBatch], folder: str, skip_corrupt: bool) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        rows, contents, held_bytes = [], [], 0
        for row, location in enumerate(batch.column("path").to_pylist()):
            if (content := _read_image(_within(folder, location), skip_corrupt)) is not None:
                rows.append(row)
                contents.append(content)
                held_bytes += len(content)
            if rows and (held_bytes >= _BATCH_BYTES or row == len(batch) - 1):
                columns = [*batch.take(rows).columns, pa.array(contents, pa.binary())]
                yield pa.RecordBatch.from_arrays(columns, [*batch.schema.names, "features"])
                rows, contents, held_bytes = [], [], 0


def _within(folder: str, location: str) -> str:
    """Returns a file's location with the credentials of `folder`, which the column `path` does not have."""
    if not storage.is_uri(folder):
        return location
    start = len(folder.partition("?")[0].removesuffix("/"))
    return storage.extend(folder, unquote(location.partition("?")[0][start:]))


def _read_image(location: str, skip_corrupt: bool) -> bytes | None:
    content = storage.read_bytes(location)
    try:
        decode(content, size=(8, 8))  # At a tiny size, a JPEG is checked at a fraction of the cost.
    except ValueError as error:
        if not skip_corrupt:
            raise ValueError(f"The image '{location}' {error} Remove it, or pass skip_corrupt=True.") from None
        logger.warning("Left out the image '%s', which %s", location, error)
        return None
    return content


@contextlib.contextmanager
def learning_classes(model: Module, training: Any, validation: Any, label_col: Any) -> Iterator[tuple[Any, Any]]:
    """Yields a fit's rows with the model's class numbers. The model keeps the classes unless the fit is refused."""
    before = {name: value for name, value in vars(model).items() if name == _CLASSES}
    training = as_training_rows(model, training)
    remember_classes(model, training)
    try:
        yield training, as_trained(model, validation, label_col)
    except (ValueError, TypeError):
        vars(model).pop(_CLASSES, None)
        vars(model).update(before)
        raise


def as_training_rows(model: Module | None, rows: Any) -> Any:
    """Numbers an image folder's classes as the model does, if it knows them all, and otherwise as the folder does."""
    if not (label := _column_with(rows, "settled")):
        return rows
    own, known = label.metadata["classes"], [] if model is None else _known_classes(model)
    return _renumbered(rows, label, known if set(own) <= set(known) else own)


def remember_classes(model: Module, rows: Any) -> None:
    """Puts the classes in an attribute, which a model file keeps. They lapse if the last layer's width changes."""
    vars(model).pop(_CLASSES, None)
    if label := _column_with(rows, "settled"):
        vars(model)[_CLASSES] = {"names": label.metadata["classes"], "width": _width(model)}


def as_trained(model: Module, rows: Any, label_col: Any = None) -> Any:
    """Gives an image folder's rows the labels of the model's training, with new classes last. Other rows pass as is.

    If `label_col` is to be compared with the outputs, its numbers must be known to be the model's.
    """
    if not (label := _column_with(rows, "settled")):
        return rows
    own = label.metadata["classes"]
    if known := _known_classes(model):
        return _renumbered(rows, label, list(dict.fromkeys(known + own)))
    if label_col == label.name and not label.metadata["settled"] and len(own) < max(_width(model), 2):
        raise ValueError(
            f"The folder has only the classes {own!r:.200}, fewer than the model tells apart, and the model does not "
            "say how it numbers them. Pass the training classes, in their order, as read_image_folder(classes=...)."
        )
    return rows


def _known_classes(model: Module) -> list[str]:
    classes = vars(model).get(_CLASSES)
    return classes["names"] if classes and classes["width"] == _width(model) else []


def _width(model: Module) -> int:
    """Returns a classifier's number of outputs, which is the number of rows of its last parameter."""
    return next((int(each.shape[0]) for each in reversed(model.parameters()) if each.shape), 0)


def _column_with(rows: Any, key: str) -> StructField | None:
    """Finds the one column that has this metadata from `read_image_folder`. Changing its values drops that."""
    fields = [field for field in rows.schema if key in field.metadata] if hasattr(type(rows), "sparkSession") else []
    return fields[0] if len(fields) == 1 else None


def _renumbered(rows: DataFrame, label: StructField, classes: list[str]) -> DataFrame:
    """Numbers the labels by `classes`. It prefers `class_name`, as a union has only its first folder's metadata."""
    names = _column_with(rows, "names_classes")
    if not names and label.metadata["classes"] == classes:
        return rows
    name = plain_column(names) if names else _strings(label.metadata["classes"])[plain_column(label).cast("int")]
    place = F.call_function("array_position", _strings(classes), name)
    stray = F.concat(
        F.lit("The class '"), name, F.lit("' is only in a later folder of a union. Pass classes= for each.")
    )
    number = F.when(place == 0, F.raise_error(stray)).otherwise(place - 1)
    return rows.withColumn(label.name, number.alias(label.name, metadata={"classes": classes, "settled": True}))


def _strings(values: list[str]) -> Any:
    """Makes an array from one literal, since each literal costs calls to the JVM."""
    return F.split(F.lit("\0".join(values)), "\0")
