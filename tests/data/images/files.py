"""Small data files, written without distnn's help."""

import io
import struct

import numpy as np
from PIL import Image

CIFAR_FILES = [f"data_batch_{number}.bin" for number in range(1, 6)] + ["test_batch.bin"]


def random_bytes(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_cifar(folder, per_file=3):
    """Writes the six files, and returns all their images and labels in order."""
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = random_bytes(6 * per_file, 3, 32, 32), np.arange(6 * per_file) % 10
    for name, rows in zip(CIFAR_FILES, np.arange(len(labels)).reshape(6, -1)):
        (folder / name).write_bytes(b"".join(bytes([labels[row]]) + images[row].tobytes() for row in rows))
    return images, labels


def encode(image, format="PNG", **options):
    stream = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(stream, format, **options)
    return stream.getvalue()


def mutations(content, count, head=64, seed=0):
    """Damaged copies of `content`: cut, lengthened, or with bytes changed, mostly within the first `head`."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        damaged, kind = bytearray(content), rng.integers(5)
        place = rng.integers(min(head, len(content)) if rng.random() < 0.8 else len(content))
        if kind == 0:
            del damaged[place:]
        elif kind == 1:
            damaged[place:place] = rng.bytes(rng.integers(1, 9))
        elif kind == 2:
            damaged[place : place + 4] = b"\x7f\xff\xff\xff"
        elif kind == 3:
            damaged[place] ^= 1 << int(rng.integers(8))
        else:
            damaged[place] = rng.integers(256)
        yield bytes(damaged)
