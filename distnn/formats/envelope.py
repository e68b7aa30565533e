"""The envelope of model files, checkpoints and saved stages: a versioned JSON description, arrays, and a checksum.

To add a stored format, declare a `Format` in the package that owns its contents. Write with its `to_bytes` and
`storage.write_bytes`, and read with its `read` inside `loading(path)`. Raise the version whenever the description
changes, keep reading the older ones, and add a fixture of the new one to the tests.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from distnn import storage

Arrays = Mapping[str, np.ndarray]

_MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors itself.


class DamagedError(ValueError):
    """Raised for bytes that are not a whole file of the expected format."""


def _checksum(text: str, arrays: Arrays) -> str:
    digest = xxhash.xxh3_128(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Format:
    """One kind of stored file. It writes `version`, and reads every version up to that.

    A file is safetensors, with the description and the checksum in its metadata under the two keys. A format with
    another container stores what `seal` returns, and reads it with `unseal`. Of these fields, only `version` may
    change once files exist. `hint` tells a user what to do with a safetensors file of another kind.
    """

    noun: str
    version: int
    description_key: str
    checksum_key: str
    hint: str = ""
    max_header_bytes: int = _MAX_HEADER_BYTES
    dumps: Callable[[Any], str] = functools.partial(json.dumps, separators=(",", ":"))  # noqa: RUF009
    checksum: Callable[[str, Arrays], str] = _checksum

    def seal(self, description: dict[str, Any], arrays: Arrays) -> tuple[str, str]:
        """Returns the description as JSON with the version added, and the checksum in hexadecimal."""
        text = self.dumps({"version": self.version, **description})
        return text, self.checksum(text, arrays)

    def unseal(self, text: str, checksum: Any, arrays: Arrays) -> dict[str, Any]:
        """Returns the description. Raises `DamagedError`, or a plain ValueError for a sound file of a later version."""
        if self.checksum(text, arrays) != checksum:
            raise DamagedError("it is damaged (its checksum does not match)")
        return self._parse(text)

    def to_bytes(self, description: dict[str, Any], arrays: Arrays) -> bytes:
        # safetensors ignores strides, and swaps big-endian bytes, which the checksum would take for damage.
        arrays = {name: np.asarray(each, each.dtype.newbyteorder("="), order="C") for name, each in arrays.items()}
        plain = safetensors.numpy.save(arrays)
        data_start = 8 + int.from_bytes(plain[:8], "little")
        # safetensors would order the metadata at random, and equal contents should give equal files.
        metadata = dict(zip((self.description_key, self.checksum_key), self.seal(description, arrays)))
        entries = {"__metadata__": metadata, **json.loads(plain[8:data_start])}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)  # Keeps the arrays aligned.
        if len(header) > self.max_header_bytes:
            raise ValueError(
                f"The {self.noun}'s description takes {len(header):,} bytes, and the limit is "
                f"{self.max_header_bytes:,}. Keep long lists of numbers as arrays."
            )
        return b"".join((len(header).to_bytes(8, "little"), header, memoryview(plain)[data_start:]))

    def read(self, file: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns the description and the arrays in a seekable file. One of another kind is refused by its header."""
        if (start := file.read(9))[8:] != b"{":
            raise DamagedError(f"it is not a {self.noun}, which is safetensors: it starts with {start!r}")
        metadata = _read_header(file, self.max_header_bytes).get("__metadata__")
        if not isinstance(metadata, dict) or self.description_key not in metadata:
            raise DamagedError(f"it is not a {self.noun} of distnn's. {self.hint}".rstrip(". "))
        text, content = metadata[self.description_key], read_safetensors(file)
        try:
            arrays = safetensors.numpy.load(content)
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            self._parse(text)  # A later version may hold arrays of a type that this one cannot read.
            raise truncated(error) from None
        return self.unseal(text, metadata.get(self.checksum_key), arrays), arrays

    def _parse(self, text: str) -> dict[str, Any]:
        description = _json_object(text)
        if (version := description.get("version")) not in range(1, self.version + 1):
            raise ValueError(
                f"it has format version {version!r:.20}, and this distnn reads up to {self.version}. Upgrade distnn"
            )
        return description


@contextlib.contextmanager
def loading(path: storage.Location) -> Iterator[None]:
    """Names the file in the block's errors. The text of a ValueError must complete "Cannot load it, as ..."."""
    try:
        with reporting_damage():
            yield
    except ValueError as error:
        raise ValueError(f"Cannot load '{storage.without_credentials(path)}', as {str(error).rstrip('.')}.") from error


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    """Turns the errors that come from a description of the wrong structure into `DamagedError`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError, json.JSONDecodeError) as error:
        raise DamagedError(f"it is damaged or malformed ({type(error).__name__}: {str(error)[:200]})") from error


def truncated(cause: object) -> DamagedError:
    return DamagedError(f"it is damaged or truncated ({cause})")


def read_safetensors(file: Any) -> bytes:
    """Returns all bytes of a seekable safetensors file, after checking that its size is what its header says."""
    header = _read_header(file, _MAX_HEADER_BYTES)
    with reporting_damage():
        ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        expected = file.tell() + max(ends, default=0)
    file.seek(0, os.SEEK_END)
    if (size := file.tell()) != expected:
        raise truncated(f"it has {size:,} bytes, where its header describes {expected:,}")
    file.seek(0)
    return file.read()


def _read_header(file: Any, max_bytes: int) -> dict[str, Any]:
    file.seek(0)
    if (header_bytes := int.from_bytes(file.read(8), "little")) > max_bytes:
        raise DamagedError(f"its header has {header_bytes:,} bytes, and the limit is {max_bytes:,}")
    return _json_object(file.read(header_bytes))


def _json_object(text: Any) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise truncated("its header is not valid JSON") from None
