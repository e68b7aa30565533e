"""Images from a folder, or from CIFAR-10's or IDX files, as one kind of DataFrame; and the stock networks for them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

import distnn
from distnn import data, models
from distnn.cli.choices import Choices
from distnn.cli.read import Source
from distnn.data.images import cifar, mnist
from distnn.data.values import scale_bytes
from distnn.spark.images import read_image_folder
from distnn.spark.shipping import ship_distnn

Shape = tuple[int, ...]

_CHUNK_IMAGES = 256
_STATISTICS: dict[int, Any] = {1: (0.5, 0.25), 3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}  # ImageNet's.


class _Network(NamedTuple):
    build: Callable[..., distnn.nn.Module]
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
    """The columns `path` or `index`, `label` if there are classes, and `features` with each image as a file's bytes."""
    if source.format == "images":
        frame = read_image_folder(spark, source.path)
        if labelled and "class_name" not in frame.columns:
            raise ValueError(f"{source.place} has no classes. Put each class's images in a subfolder of its name.")
        return frame.drop("label").withColumnRenamed("class_name", "label")
    if source.format == "idx":
        images, labels = mnist.read_split(source.path, "train" if training else "test")
    else:
        images, labels = cifar.read_split(source.path, cifar.TRAIN_FILES if training else cifar.TEST_FILES)
    files = (_header(image.shape) + image.transpose(1, 2, 0).tobytes() for image in images)
    rows = list(zip(range(len(labels)), labels.tolist(), files))
    return spark.createDataFrame(rows, "index long, label long, features binary")


def network_params(source: Source, choices: Choices, classes: int) -> dict[str, Any]:
    """The stage's Params for a new network. With an `inputShape`, the rows must go through `as_pixels`."""
    name = choices.network or ("lenet5" if source.format == "idx" else "resnet20")
    network = _NETWORKS[name]
    side = choices.image_size or network.side
    if side != network.side and not network.any_side:
        raise ValueError(f"{name} takes only --image-size {network.side}. The ResNets take any.")
    distnn.manual_seed(choices.seed)
    transforms: list[Any] = [data.Normalize(*_STATISTICS[network.channels])]
    params: dict[str, Any] = {"model": network.build(num_classes=classes), "transforms": transforms}
    if source.format == "images" or side > 32:  # Large images are kept encoded until a batch is made.
        transforms.insert(0, data.DecodeImage(side, network.channels))
    else:
        params["inputShape"] = [network.channels, side, side]
    if choices.augment:
        params["augment"] = [data.RandomCrop(side, padding=side // 8), data.RandomHorizontalFlip()]
    return params


def as_pixels(frame: DataFrame, shape: Shape | None) -> DataFrame:
    """With `features`, the last column, decoded to flat arrays of that shape. Without a shape, they stay bytes."""
    if shape is None:
        return frame
    ship_distnn(frame.sparkSession, check=False)
    schema = T.StructType([*frame.schema.fields[:-1], T.StructField("features", T.ArrayType(T.FloatType()))])
    return frame.mapInArrow(functools.partial(_decode, tuple(shape)), schema)


def _decode(shape: Shape, batches: Any) -> Iterator[pa.RecordBatch]:
    header, decode = _header(shape), data.DecodeImage(shape[1:], shape[0])

    def pixels(file: bytes) -> np.ndarray:
        if not file.startswith(header):
            return decode([file])[0]
        return scale_bytes(np.frombuffer(file, np.uint8, offset=len(header)).reshape(*shape[1:], -1).transpose(2, 0, 1))

    for batch in batches:
        for start in range(0, len(batch), _CHUNK_IMAGES):
            *kept, files = batch.slice(start, _CHUNK_IMAGES).columns
            features = pa.array([pixels(file).ravel() for file in files.to_pylist()], pa.list_(pa.float32()))
            yield pa.record_batch([*kept, features], names=batch.schema.names)


def _header(shape: Shape) -> bytes:
    """Before raw bytes, it makes a PGM or PPM file of them, which needs no Pillow to be read at its own size."""
    channels, height, width = shape
    return f"P{5 if channels == 1 else 6} {width} {height} 255\n".encode()
