"""The frame format: a length, that many bytes of JSON, then the raw bytes of the arrays that the JSON lists."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

MAX_JSON_BYTES = 16 << 20
MAX_ARRAY_BYTES = 256 << 30
MAX_DIMENSIONS = 32

_LENGTH = struct.Struct("<I")
_DTYPES = ("|b1", "|i1", "|u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<u8", "<f2", "<f4", "<f8")


class Frame(NamedTuple):
    message: dict[str, Any]
    arrays: dict[str, np.ndarray]


def encode(message: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> list[Any]:
    """Returns the buffers to send, in order. Contiguous arrays are not copied."""
    for name, array in arrays.items():
        if array.dtype.str not in _DTYPES:
            raise TypeError(f"Array {name!r} has dtype {array.dtype}, but only booleans and real numbers can be sent.")
    layout = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    text = json.dumps([message, layout]).encode()
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"A message of {len(text)} bytes is over the limit of {MAX_JSON_BYTES}. Send bulk as arrays.")
    return [_LENGTH.pack(len(text)) + text, *map(np.ascontiguousarray, arrays.values())]


def decode(fill: Callable[..., None]) -> Frame:
    """Reads one frame through `fill(*buffers)`. Raises ValueError for a bad one, before allocating any array."""
    prefix = bytearray(_LENGTH.size)
    fill(prefix)
    (length,) = _LENGTH.unpack(prefix)
    if length > MAX_JSON_BYTES:
        raise ValueError(f"its message has {length} bytes, and the limit is {MAX_JSON_BYTES}")
    text = bytearray(length)
    fill(text)
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    match parsed:
        case [dict(message), list(layout)]:
            arrays = _allocate(layout)
        case _:
            raise ValueError("it does not hold a message and a list of arrays")
    fill(*arrays.values())
    return Frame(message, arrays)


def _allocate(layout: list[Any]) -> dict[str, np.ndarray]:
    entries = {name: (shape, dtype) for name, dtype, shape in map(_checked, layout)}
    if len(entries) != len(layout):
        raise ValueError("it names an array twice")
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in entries.values())
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"its arrays have {size} bytes, and the limit is {MAX_ARRAY_BYTES}")
    try:
        # Untouched pages cost nothing, so memory grows only with the bytes that arrive.
        return {name: np.empty(shape, dtype) for name, (shape, dtype) in entries.items()}
    except MemoryError:
        raise ValueError(f"its arrays have {size} bytes, more than this host can hold") from None


def _checked(entry: Any) -> tuple[str, np.dtype, list[int]]:
    match entry:
        case [str(name), str(dtype), list(shape)] if (
            dtype in _DTYPES
            and len(shape) <= MAX_DIMENSIONS
            and all(type(side) is int and 0 <= side <= MAX_ARRAY_BYTES for side in shape)
        ):
            return name, np.dtype(dtype), shape
    raise ValueError("it describes an array without a name, a numeric dtype and a shape")
