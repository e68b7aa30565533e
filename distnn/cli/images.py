"""Reads images from a folder, or from CIFAR-10 or IDX files, in the form that a stock network takes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from distnn import data, models, nn
from distnn.cli.read import Source
from distnn.data.images import cifar, mnist
from distnn.data.values import scale_bytes
from distnn.spark.images import read_image_folder
from distnn.spark.shipping import ship_distnn

_CHUNK_IMAGES = 256
_MEAN_AND_STD: dict[int, Any] = {1: (0.5, 0.25), 3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}  # ImageNet's.


class _Network(NamedTuple):
    build: Callable[..., nn.Module]
    channels: int
    side: int
    any_side: bool


_NETWORKS = {
    "lenet5": _Network(models.lenet5, 1, 28, False),
    "resnet20": _Network(models.cifar_resnet, 3, 32, True),
    "vgg": _Network(models.cifar_vgg, 3, 32, False),
    "resnet18": _Network(models.resnet18, 3, 224, True),
    "resnet50": _Network(models.resnet50, 3, 224, True),
}


def read_images(spark: SparkSession, source: Source, training: bool, labelled: bool = False) -> DataFrame:
    """Returns the columns `path` or `index`, `label` if there are classes, and `features`, with each image's bytes.

    Those are a whole file from a folder, and otherwise bare pixels, whose shape is in the column's metadata.
    """
    if source.format == "images":
        frame = read_image_folder(spark, source.path)
        if labelled and "class_name" not in frame.columns:
            raise ValueError(f"{source.place} has no classes. Put each class's images in a subfolder of its name.")
        return frame.drop("label").withColumnRenamed("class_name", "label")
    if source.format == "idx":
        images, labels = mnist.read_split(source.path, "train" if training else "test")
    else:
        images, labels = cifar.read_split(source.path, cifar.TRAIN_FILES if training else cifar.TEST_FILES)
    rows = list(zip(range(len(labels)), labels.tolist(), map(np.ndarray.tobytes, images)))
    frame = spark.createDataFrame(rows, "index long, label long, features binary")
    return frame.withMetadata("features", {"shape": images.shape[1:]})


def network_params(source: Source, name: str | None, side: int | None, augment: bool, classes: int) -> dict[str, Any]:
    """Builds a stock network, and returns the stage's Params for it."""
    name = name or ("lenet5" if source.format == "idx" else "resnet20")
    network = _NETWORKS[name]
    side = side or network.side
    if side != network.side and not network.any_side:
        raise ValueError(f"{name} takes only --image-size {network.side}. The ResNets take any.")
    transforms: list[Any] = [data.Normalize(*_MEAN_AND_STD[network.channels])]
    params: dict[str, Any] = {"model": network.build(num_classes=classes), "transforms": transforms}
    if source.format == "images" or side > 32:  # Large images are kept encoded until a batch is made.
        transforms.insert(0, data.DecodeImage(side, network.channels))
    else:
        params["inputShape"] = [network.channels, side, side]
    if augment:
        params["augment"] = [data.RandomCrop(side, padding=side // 8), data.RandomHorizontalFlip()]
    return params


def as_inputs(frame: DataFrame, shape: Sequence[int] | None) -> DataFrame:
    """Turns `features`, the last column, into flat floats of that shape or, with no shape, into files to decode."""
    own_shape = frame.schema["features"].metadata.get("shape")
    if not (shape or own_shape):
        return frame
    ship_distnn(frame.sparkSession, check=False)
    features = T.StructField("features", T.ArrayType(T.FloatType()) if shape else T.BinaryType())
    convert = functools.partial(_convert, tuple(own_shape or ()), tuple(shape or ()))
    return frame.mapInArrow(convert, T.StructType([*frame.schema.fields[:-1], features]))


def _convert(own_shape: tuple[int, ...], shape: tuple[int, ...], batches: Any) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for start in range(0, len(batch), _CHUNK_IMAGES):
            *kept, column = batch.slice(start, _CHUNK_IMAGES).columns
            images = column.to_pylist()
            if own_shape:
                pixels = np.frombuffer(b"".join(images), np.uint8).reshape(-1, *own_shape)
                images = scale_bytes(pixels) if own_shape == shape else list(map(_as_file, pixels))
            if shape and own_shape != shape:
                images = data.DecodeImage(shape[1:], shape[0])(images)
            features = pa.array([image.ravel() for image in images] if shape else images)
            yield pa.record_batch([*kept, features], names=batch.schema.names)


def _as_file(pixels: np.ndarray) -> bytes:
    """Encodes an image as PGM or PPM, so that it is resized just as the images of a folder are."""
    channels, height, width = pixels.shape
    return f"P{5 if channels == 1 else 6} {width} {height} 255\n".encode() + pixels.transpose(1, 2, 0).tobytes()
