"""Finds a table's columns by name, and reads them as numbers, times, categories or vectors.

A column changes type on its way through files and pandas: integers become floats beside a null, and dates become text.
Each `as_` function reads equal values alike, whichever of those types they have.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_hexdigest

from distnn.data.arrow import is_list, is_vector, read_vectors, unnest
from distnn.data.columns import DataError
from distnn.data.values import Values, to_dense
from distnn.tabular import text_forms

LARGEST = 1e100  # Beyond it, a variance would overflow.
LONG_TEXT_BYTES = 200
_LISTED = 20
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class ColumnFinder:
    """Finds the positions of a name among `names`. With no exact match, it compares after `fold`, as Spark does."""

    def __init__(self, names: Iterable[str], fold: Callable[[str], str] = str.lower) -> None:
        self._fold = fold
        self._exact: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._exact.setdefault(name, []).append(place)
            self._folded.setdefault(fold(name), []).append(place)

    def find(self, name: str) -> list[int]:
        return self._exact.get(name) or self._folded.get(self._fold(name), [])

    def find_path(self, name: str) -> tuple[list[int], list[str]]:
        """Finds the longest start of a name such as "device.os" that is a column, and also returns the other parts."""
        parts = name.split(".")
        for count in range(len(parts), 0, -1):
            if places := self.find(".".join(parts[:count])):
                return places, parts[count:]
        return [], []


def listed(values: Sequence[object]) -> str:
    more = f" and {len(values) - _LISTED:,} more" if len(values) > _LISTED else ""
    return ", ".join(map(shown, values[:_LISTED])) + more


def shown(value: object) -> str:
    return repr(f"{value[:80]}..." if isinstance(value, str) and len(value) > 80 else value)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _is_number(kind: pa.DataType) -> bool:
    return any(test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def is_blank(array: pa.Array) -> bool:
    """Tells whether a column has only nulls. Its type is then just a reader's guess."""
    return pa.types.is_null(array.type) or 0 < len(array) == array.null_count


def wrong_type(name: str, array: pa.Array, wanted: str) -> DataError:
    return DataError(f"Column '{name}' holds values of type {array.type}, but the model takes {wanted} there. Cast it.")


class MixedSizes(DataError):
    """A column's arrays or vectors differ in size."""


def mixed_sizes(name: str) -> MixedSizes:
    return MixedSizes(
        f"Column '{name}' holds rows of several sizes, but the model takes one size there. Pad or trim them, or fit "
        "on a column of arrays whose lengths vary."
    )


def missing_rows(array: pa.Array) -> np.ndarray:
    """Marks the rows that are null, NaN or infinite, or hold such an element."""
    absent = array.is_null().to_numpy(zero_copy_only=False).copy()
    if pa.types.is_floating(array.type):
        return ~np.isfinite(array.to_numpy(zero_copy_only=False))
    if is_vector(array.type):
        return absent | missing_rows(array.field("values"))
    if is_list(array.type):
        ends = np.cumsum(array.value_lengths().fill_null(0).to_numpy())
        absent[np.searchsorted(ends, np.flatnonzero(missing_rows(array.flatten())), side="right")] = True
    return absent


def as_numbers(name: str, array: pa.Array, mark: str | None = None, allow_words: bool = False) -> np.ndarray:
    """Reads a column as float64, with NaN for missing values. Intervals and times of day become seconds.

    Text is parsed with the decimal `mark`. Text that is not a number is an error or, with `allow_words`, NaN.
    """
    kind, per_unit = array.type, 1.0
    if is_blank(array):
        return np.full(len(array), np.nan)
    if pa.types.is_duration(kind) or pa.types.is_time64(kind):
        array, per_unit = array.cast(pa.int64()), _PER_SECOND[kind.unit]
    elif pa.types.is_decimal(kind):
        array = array.cast(pa.string())  # Arrow's own cast can miss the nearest double, and then 0.1 is not 0.1.
    elif is_text(kind):
        reading = text_forms.Reading("number", mark)
        if allow_words:
            array = pc.if_else(text_forms.strays(text_forms.clean(array), reading), None, array)
        array = _parse(name, array, reading, "numbers")
    elif not (_is_number(kind) or pa.types.is_boolean(kind)):
        raise wrong_type(name, array, "numbers")
    array = array if array.type == pa.float64() else array.cast(pa.float64(), safe=False)
    values = array.to_numpy(zero_copy_only=False)
    values = (values if per_unit == 1 else values / per_unit) + 0.0  # -0.0 + 0.0 is 0.0.
    if (np.abs(values) > LARGEST).any():
        return np.where(np.isinf(values), np.nan, values.clip(-LARGEST, LARGEST))
    return values


def as_seconds(name: str, array: pa.Array, zone: str, order: str | None = None) -> np.ndarray:
    """Reads dates and times as seconds since 1970 in the local time of `zone`.

    A time without a zone is taken to be in `zone`. Text is parsed with this `order` of day and month.
    """
    if is_blank(array):
        return np.full(len(array), np.nan)
    if is_text(array.type):
        instants = _parse(name, array, text_forms.Reading("timestamp", order), "dates or times")
        local = instants.cast(pa.int64()).cast(pa.timestamp("us"))
        return np.where(text_forms.has_zone(array), as_seconds(name, instants, zone), as_seconds(name, local, zone))
    if not (pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)):
        raise wrong_type(name, array, "dates or times")
    offset_s = 0.0
    if getattr(array.type, "tz", None) and zone[0] in "+-":  # Older versions of Arrow know only named zones.
        offset_s = datetime.strptime(zone, "%z").utcoffset().total_seconds()  # type: ignore[union-attr]
    elif getattr(array.type, "tz", None):
        array = pc.local_timestamp(array.cast(pa.timestamp("us", zone), safe=False))
    microseconds = array.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return as_numbers(name, microseconds) / 1e6 + offset_s


def as_text(name: str, array: pa.Array) -> pa.Array:
    """Reads a column as strings, with null for missing values. Equal numbers, such as 7 and 7.0, give equal text."""
    kind = array.type
    if is_blank(array):
        return pa.nulls(len(array), pa.string())
    if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale > 0):
        values = as_numbers(name, array)
        whole = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
        fractions = array if pa.types.is_floating(kind) else pa.array(values)
        spelled = pc.if_else(
            whole, pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string()), fractions.cast(pa.string())
        )
        return pc.if_else(np.isnan(values), None, spelled)
    if not (is_text(kind) or _is_number(kind) or pa.types.is_boolean(kind)):
        raise wrong_type(name, array, "text, numbers or booleans")
    return array.cast(pa.string())


def as_categories(name: str, array: pa.Array) -> pa.Array:
    """Reads a column like `as_text`, but replaces long strings by digests, so that documents take little memory."""
    values = as_text(name, array)
    long = is_long(values)
    if not long.true_count:
        return values
    digests = [xxh3_128_hexdigest(text.encode()) for text in values.filter(long).to_pylist()]
    return pc.replace_with_mask(values, long, pa.array(digests))


def is_long(texts: pa.Array) -> pa.Array:
    return pc.greater(pc.binary_length(texts), LONG_TEXT_BYTES).fill_null(False)


def as_vectors(name: str, array: pa.Array) -> tuple[np.ndarray, Values | None]:
    """Returns a mask of the rows that are not null or empty, and those rows flattened, or None if there are none."""
    if not (is_blank(array) or is_vector(array.type) or is_list(array.type)):
        raise wrong_type(name, array, "vectors or arrays")
    present = pc.greater(array.value_lengths(), 0).fill_null(False) if is_list(array.type) else array.is_valid()
    present, array = present.to_numpy(zero_copy_only=False), array.filter(present)
    rows, title = len(array), f"Column '{name}'"
    if not rows:
        return present, None
    if is_vector(array.type):
        sizes = pc.if_else(pc.equal(array.field("type"), 1), array.field("values").value_lengths(), array.field("size"))
        if len(sizes.unique()) > 1:
            raise mixed_sizes(name)
        return present, read_vectors(title, array)
    try:
        shape, array = unnest(title, array, allow_nulls=True)
    except DataError:
        raise mixed_sizes(name) from None
    return present, (as_numbers(name, array) if len(array) else np.empty(0)).reshape(rows, math.prod(shape))


def as_matrix(name: str, rows: Values) -> np.ndarray:
    """Converts the rows from `as_vectors` to a dense float64 matrix, with NaN for missing values."""
    matrix = to_dense(rows, rows.shape[1:], np.float64)
    return as_numbers(name, pa.array(matrix.ravel())).reshape(matrix.shape)


def list_array(matrix: np.ndarray) -> pa.Array:
    """Converts a matrix to an Arrow array with a list for each row."""
    offsets = np.arange(len(matrix) + 1) * matrix.shape[1]
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), pa.array(matrix.ravel()))


def _parse(name: str, array: pa.Array, reading: text_forms.Reading, wanted: str) -> pa.Array:
    array = text_forms.clean(array)
    try:
        if len(strays := array.filter(text_forms.strays(array, reading))):
            raise ValueError(f"it holds {pc.min(strays).as_py()!r:.80}")
        return text_forms.convert(array, reading)
    except ValueError as error:
        raise DataError(
            f"The model takes {wanted} in column '{name}', but {error}. Correct that value, or make it null."
        ) from None
