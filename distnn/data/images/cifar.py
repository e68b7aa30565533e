"""Reads CIFAR-10's binary files. A record is a label byte, then the red, green and blue planes of a 32x32 image."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from distnn import storage
from distnn.data.images.processing import SIZE_HEADER, ByteRecord, LabeledImage, as_bgr
from distnn.data.transforms import Normalize, RandomCrop, RandomHorizontalFlip
from distnn.data.values import FULL_SCALE, scale_bytes

TRAIN_FILES = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
TEST_FILES = ("test_batch.bin",)
CLASSES = 10
SIDE = 32
RECORD_BYTES = 1 + 3 * SIDE * SIDE

_ARCHIVE_FOLDER = "cifar-10-batches-bin"
_CHUNK_IMAGES = 256

Split = tuple[np.ndarray, np.ndarray]


def load_cifar10(folder: storage.Location) -> tuple[Split, Split]:
    """Returns `(x, y), (x_test, y_test)`: float32 RGB images `(N, 3, 32, 32)` in [0, 1], and int64 labels 0 to 9."""
    (x, y), (x_test, y_test) = read_split(folder, TRAIN_FILES), read_split(folder, TEST_FILES)
    return (scale_bytes(x), y), (scale_bytes(x_test), y_test)


def read_split(folder: storage.Location, names: Sequence[str]) -> Split:
    """Reads the images of these files as uint8 `(N, 3, 32, 32)`, and their labels."""
    folder = storage.without_credentials(folder)
    unpacked = storage.join(folder, _ARCHIVE_FOLDER)
    if not storage.is_file(storage.join(folder, names[0])) and storage.is_folder(unpacked):
        folder = unpacked
    records = np.concatenate([_read_records(folder, name) for name in names])
    return records[:, 1:].reshape(-1, 3, SIDE, SIDE), records[:, 0].astype(np.int64)


def _read_records(folder: storage.Location, name: str) -> np.ndarray:
    path = storage.join(folder, name)
    if not storage.is_file(path):
        raise FileNotFoundError(
            f"'{folder}' has no {name}. Unpack CIFAR-10's binary version (cifar-10-binary.tar.gz) there; "
            "the Python version holds pickles, which are not read."
        )
    content = storage.read_bytes(path)
    count, rest = divmod(len(content), RECORD_BYTES)
    if rest or not count:
        raise ValueError(
            f"'{path}' is truncated or is not CIFAR-10: it should hold whole records of {RECORD_BYTES} bytes, "
            f"but it has {count} and {rest} bytes more."
        )
    records = np.frombuffer(content, np.uint8).reshape(count, RECORD_BYTES)
    if (wrong := np.flatnonzero(records[:, 0] >= CLASSES)).size:
        raise ValueError(f"Record {wrong[0]} of '{path}' has the label {records[wrong[0], 0]}, but labels are 0 to 9.")
    return records


class AugmentedImages:
    """Yields labelled BGR images in file order, and draws their augmentation anew on each pass.

    Pass number n gives `epoch(n)`, which depends on the seed and n alone.
    """

    def __init__(self, split: Split, transforms: Sequence[Callable], seed: int) -> None:
        self._images, self._labels = split
        self._transforms = transforms
        self._seed = seed
        self._passes = itertools.count()

    def __len__(self) -> int:
        return len(self._labels)

    def __iter__(self) -> Iterator[LabeledImage]:
        return self.epoch(next(self._passes))

    def epoch(self, number: int) -> Iterator[LabeledImage]:
        rng = np.random.default_rng([self._seed, number])
        for start in range(0, len(self), _CHUNK_IMAGES):
            rows = slice(start, start + _CHUNK_IMAGES)
            batch = scale_bytes(self._images[rows])
            for transform in self._transforms:
                batch = transform(batch, rng)
            yield from map(LabeledImage, as_bgr(batch), self._labels[rows].tolist())


class Cifar10DataLoader:
    """Reads CIFAR-10 image by image, as Analytics Zoo does. The statistics are in R, G, B order."""

    resize_w = resize_h = SIDE
    normalize = FULL_SCALE
    logger = logging.getLogger("distnn")
    train_mean = (0.4913996898739353, 0.4821584196221302, 0.44653092422369434)
    train_std = (0.24703223517429462, 0.2434851308749409, 0.26158784442034005)
    test_mean = (0.4942142913295297, 0.4851314002725445, 0.45040910258647154)
    test_std = (0.2466525177466614, 0.2428922662655766, 0.26159238066790275)

    @staticmethod
    def load_train(dir: storage.Location) -> list[ByteRecord]:
        """Returns the training records in file order, each as `bytes_to_labeled_bgr_image` takes it."""
        return _byte_records(*read_split(dir, TRAIN_FILES))

    @staticmethod
    def load_test(dir: storage.Location) -> list[ByteRecord]:
        """Returns the test records in file order, each as `bytes_to_labeled_bgr_image` takes it."""
        return _byte_records(*read_split(dir, TEST_FILES))

    @classmethod
    def load_train_data(cls, dir: storage.Location, seed: int = 0) -> AugmentedImages:
        """Returns the training images, normalised. Each pass flips them at random, and crops with a padding of 4."""
        transforms: list[Callable] = [
            Normalize(cls.train_mean, cls.train_std),
            RandomHorizontalFlip(),
            RandomCrop(SIDE, padding=4),
        ]
        return AugmentedImages(read_split(dir, TRAIN_FILES), transforms, seed)

    @classmethod
    def load_test_data(
        cls, dir: storage.Location, mean: Sequence[float] = train_mean, std: Sequence[float] = train_std
    ) -> list[LabeledImage]:
        """Returns the test images, normalised as the training images are."""
        return list(AugmentedImages(read_split(dir, TEST_FILES), [Normalize(mean, std)], seed=0))


def _byte_records(images: np.ndarray, labels: np.ndarray) -> list[ByteRecord]:
    header = SIZE_HEADER.pack(SIDE, SIDE)
    return [ByteRecord(header + pixels.tobytes(), label) for pixels, label in zip(as_bgr(images), labels.tolist())]
