"""Which files a path stands for, and in what format."""

import errno
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from pyarrow import fs

from distnn import storage

TABLE_ENDINGS = {
    "csv": (".csv", ".tsv", ".tab", ".txt", ".data", ".test"),
    "parquet": (".parquet", ".pq"),
    "json": (".jsonl", ".ndjson", ".json"),
    "libsvm": (".libsvm", ".svm"),
}

_IMAGE_NAMES = {
    "idx": r"images[-._]idx3[-._]ubyte(\.gz)?$",
    "cifar": r"(data_batch_1|test_batch)(\.bin)?$",
    "images": r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[pg]m)$",
}


class Source(NamedTuple):
    """`files` are those of a table, and are empty for images."""

    path: str
    format: str
    files: list[str]

    @property
    def place(self) -> str:
        return repr(storage.without_credentials(self.path))

    @property
    def is_table(self) -> bool:
        return self.format in TABLE_ENDINGS


def find_source(path: str, format: str | None) -> Source:
    place = storage.without_credentials(path)
    if storage.is_file(path):
        if not _is_visible(PurePosixPath(path).name):
            raise ValueError(f"Spark ignores files whose names start with '_' or '.', as {place!r} does. Rename it.")
        if not (format := format or table_format(path)):
            raise ValueError(
                f"The name {place!r} does not say what the file holds. Pass --format with one of "
                f"{', '.join(TABLE_ENDINGS)}. Save a workbook as CSV; for images, give their folder."
            )
        return Source(path, format, _readable([path]))
    if not storage.is_folder(path):
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", place)

    names = storage.list_files(path, recursive=True)
    images = (kind for kind, pattern in _IMAGE_NAMES.items() if any(re.search(pattern, n, re.I) for n in names))
    format = format or next(images, None)
    if format in _IMAGE_NAMES:
        return Source(path, format, [])
    names = [name for name in names if all(map(_is_visible, name.split("/")))]
    formats = {format or table_format(name) for name in names}
    if len(formats) != 1 or not (format := formats.pop()):
        raise ValueError(
            f"The folder {place!r} must hold images, or a table's parts in one format, but it has "
            f"{sorted({PurePosixPath(name).suffix for name in names}) or 'no files'}. Name one file, or pass --format."
        )
    return Source(path, format, _readable([storage.join(path, name) for name in names]))


def _readable(files: list[str]) -> list[str]:
    for file in files:
        system, path = storage.resolve(file)
        if isinstance(system, fs.LocalFileSystem) and ":" in PurePosixPath(path).name:
            raise ValueError(f"Spark cannot read a file with a colon in its name, as {file!r} has. Rename it.")
    return files


def table_format(name: str) -> str | None:
    ending = PurePosixPath(re.sub(r"\.(gz|bz2)$", "", name.lower())).suffix
    return next((format for format, endings in TABLE_ENDINGS.items() if ending in endings), None)


def spark_path(location: str) -> str:
    """Spark would look for a bare path on its default file system, which may be HDFS."""
    system, path = storage.resolve(location)
    return f"file://{path}" if isinstance(system, fs.LocalFileSystem) else location


def spark_pattern(location: str) -> str:
    """Spark's readers take brackets and stars in a name for a pattern."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", spark_path(location))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "_"))
