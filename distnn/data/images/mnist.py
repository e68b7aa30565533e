"""Reads the IDX files of MNIST and its relatives."""

import gzip
import math
import re
import struct
import zlib
from typing import Any

import numpy as np

from distnn import storage
from distnn.data.values import scale_bytes

MAX_IDX_BYTES = 8 << 30  # The largest real file, of MNIST8M, has 6.4 GB.

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK_BYTES = 1 << 22
_SPLIT_NAMES = {"train": "train", "test": "t10k|test"}

Split = tuple[np.ndarray, np.ndarray]


def load_mnist(folder: storage.Location) -> tuple[Split, Split]:
    """Returns `(x, y), (x_test, y_test)` from the four IDX files of MNIST, Fashion-MNIST or the like, gzipped or not.

    Images are float32 `(N, 1, H, W)` in [0, 1], and labels are int64 `(N,)`. The files may lie in a subfolder, as
    torchvision and Kaggle leave them.
    """
    folder = storage.without_credentials(folder)
    if not storage.is_folder(folder):
        raise FileNotFoundError(f"'{folder}' is not a folder. Pass the one that holds train-images-idx3-ubyte.gz.")
    train, test = read_split(folder, "train"), read_split(folder, "test")
    if train[0].shape[1:] != test[0].shape[1:]:
        raise ValueError(
            f"In '{folder}' the training images have shape {train[0].shape[2:]}, "
            f"but the test images have {test[0].shape[2:]}."
        )
    return (scale_bytes(train[0]), train[1]), (scale_bytes(test[0]), test[1])


def read_split(folder: storage.Location, split: str) -> Split:
    """Reads the "train" or "test" images as uint8 `(N, 1, H, W)`, and their labels."""
    image_file, label_file = _find(folder, split, "images"), _find(folder, split, "labels")
    images, labels = read_idx(image_file), read_idx(label_file)
    if images.ndim != 3 or images.dtype != np.uint8:
        raise ValueError(
            f"'{image_file}' holds {images.dtype} of shape {images.shape}, but images are bytes of shape (N, H, W)."
        )
    if labels.ndim != 1 or labels.dtype.kind == "f":
        raise ValueError(
            f"'{label_file}' holds {labels.dtype} of shape {labels.shape}, but labels are integers of shape (N,)."
        )
    if len(images) != len(labels):
        raise ValueError(f"'{image_file}' holds {len(images)} images, but '{label_file}' holds {len(labels)} labels.")
    return images[:, None], labels.astype(np.int64)


def _find(folder: storage.Location, split: str, kind: str) -> str:
    pattern = re.compile(rf"(\w[\w-]*[-_])?({_SPLIT_NAMES[split]})[-_]{kind}[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
    for recursive in (False, True):
        names = [name for name in storage.list_files(folder, recursive) if pattern.fullmatch(name.split("/")[-1])]
        if names:
            break
    else:
        usual = f"{_SPLIT_NAMES[split].split('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise FileNotFoundError(f"'{folder}' has no {split} {kind}: expected a file such as {usual} or {usual}.gz.")
    if len({_data_set(name, pattern) for name in names}) > 1:
        raise ValueError(f"'{folder}' holds several data sets ({', '.join(names)}). Pass a folder that holds one.")
    return storage.join(folder, names[0])


def _data_set(name: str, pattern: re.Pattern[str]) -> tuple[str, ...]:
    """Returns a key for the data set that a file belongs to. An unpacked copy, even in a subfolder, has the same."""
    *folders, file = name.split("/")
    prefix = pattern.sub(r"\1", file)
    return (*(part for part in folders if not pattern.fullmatch(part)), prefix.lower())


def read_idx(path: storage.Location) -> np.ndarray:
    """Reads an IDX file. Gzip is recognised by the content, as browsers unpack files and keep their names."""
    path = storage.without_credentials(path)
    with storage.open_file(path) as file:
        gzipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            return _parse(gzip.GzipFile(fileobj=file, mode="rb") if gzipped else file, path)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"'{path}' is a damaged or truncated gzip file ({error}). Download it again.") from None


def _parse(stream: Any, path: storage.Location) -> np.ndarray:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 8:
        raise ValueError(
            f"'{path}' is not an IDX file: it starts with {magic!r}, not with two zeros, a type and a rank."
        )
    dtype, rank = np.dtype(_TYPES[magic[2]]), magic[3]
    sides = stream.read(4 * rank)
    if len(sides) < 4 * rank:
        raise ValueError(f"'{path}' is truncated: it ends within its header.")
    shape = struct.unpack(f">{rank}I", sides)
    expected = math.prod(shape) * dtype.itemsize
    if not 0 < expected <= MAX_IDX_BYTES:
        raise ValueError(f"'{path}' declares the shape {shape}, but an IDX file must hold from 1 byte to 8 GiB.")

    # The header may be wrong, so memory is taken only for the bytes that arrive.
    content = bytearray()
    while len(content) < expected and (chunk := stream.read(min(_CHUNK_BYTES, expected - len(content)))):
        content += chunk
    if len(content) < expected:
        raise ValueError(f"'{path}' is truncated: the shape {shape} needs {expected} bytes, but it has {len(content)}.")
    if stream.read(1):
        raise ValueError(f"'{path}' has more than the {expected} bytes that its shape {shape} needs.")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
