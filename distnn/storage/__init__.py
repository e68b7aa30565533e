"""Reads and writes files by local path, or by any URI that `pyarrow.fs` knows (file, HDFS, S3, GCS, Azure)."""

# ruff: noqa: F401 (there is no `__all__`, as these names are not public)

from distnn.storage.locations import (
    Location,
    absolute,
    extend,
    hide_credentials,
    is_file,
    is_folder,
    is_uri,
    join,
    list_files,
    open_file,
    read_bytes,
    remove,
    resolve,
    split,
    without_credentials,
)
from distnn.storage.writing import PARTIAL_SUFFIX, write_atomically, write_bytes
