"""Reading an Arrow column as numbers, times, categories or vectors, whichever of the fitting types it has.

A column changes type on its way through files and pandas: whole numbers turn into floats beside a null, and dates into
text. Equal values read the same in all of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_hexdigest

from distnn.data.arrow import is_vector, read_vectors
from distnn.data.columns import DataError, mixed_shapes
from distnn.data.values import Values, offsets_of
from distnn.tabular import text_forms

Columns = Mapping[str, pa.Array]
Kind = Literal["number", "time", "category", "code", "vector"]

_LARGEST = 1e100  # Beyond it, a variance would overflow.
_LONG_TEXT_BYTES = 200
_OFFSET = r":\d\d(\.\d+)? ?([ap]m ?)?(z|utc|[+-][\d:]+)\s*$"
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def find_columns(name: str, names: Sequence[str], fold: Callable[[str], str] = str.lower) -> list[int]:
    """Returns the positions of `name` in `names`. With no exact match, it compares them after `fold`, as Spark does."""
    exact = [place for place, each in enumerate(names) if each == name]
    return exact or [place for place, each in enumerate(names) if fold(each) == fold(name)]


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_number(kind: pa.DataType) -> bool:
    return any(test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_blank(array: pa.Array) -> bool:
    """Whether it has only nulls, so that its type is some reader's guess."""
    return pa.types.is_null(array.type) or 0 < len(array) == array.null_count


def wrong_type(name: str, array: pa.Array, wanted: str) -> DataError:
    return DataError(f"Column '{name}' holds values of type {array.type}, but the model takes {wanted} there. Cast it.")


def missing(array: pa.Array) -> np.ndarray:
    """Which rows are null, NaN or infinite, or hold such an element."""
    absent = array.is_null().to_numpy(zero_copy_only=False).copy()
    if pa.types.is_floating(array.type):
        return ~np.isfinite(array.to_numpy(zero_copy_only=False))
    if is_vector(array.type):
        return absent | missing(array.field("values"))
    if is_list(array.type):
        rows = np.repeat(np.arange(len(array)), array.value_lengths().fill_null(0).to_numpy())
        absent[rows[missing(array.flatten())]] = True
    return absent


def numbers(name: str, array: pa.Array, mark: str | None = None) -> np.ndarray:
    """As float64, with NaN for what is missing. Intervals and times of day are seconds. Text has the decimal `mark`."""
    kind, per_unit = array.type, 1.0
    if is_blank(array):
        return np.full(len(array), np.nan)
    if pa.types.is_duration(kind) or pa.types.is_time64(kind):
        array, per_unit = array.cast(pa.int64()), _PER_SECOND[kind.unit]
    elif pa.types.is_decimal(kind):
        array = array.cast(pa.string())  # Arrow's own cast can miss the nearest double, and then 0.1 is not 0.1.
    elif is_text(kind):
        array = _parse(name, array, text_forms.Reading("number", mark), "numbers")
    elif not (is_number(kind) or pa.types.is_boolean(kind)):
        raise wrong_type(name, array, "numbers")
    values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / per_unit
    return np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST) + 0.0, np.nan)  # -0.0 + 0.0 is 0.0.


def numbers_among_words(name: str, array: pa.Array, mark: str | None) -> np.ndarray:
    """As `numbers`, with NaN for text that is not a number."""
    if is_text(array.type):
        array = pc.if_else(text_forms.strays(text_forms.clean(array), text_forms.Reading("number", mark)), None, array)
    return numbers(name, array, mark)


def seconds(name: str, array: pa.Array, zone: str, order: str | None = None) -> np.ndarray:
    """Dates and times as seconds since 1970 on the clocks of `zone`, where a time without a zone is taken to be.

    Text has this `order` of day and month.
    """
    if is_blank(array):
        return np.full(len(array), np.nan)
    if is_text(array.type):
        instants = _parse(name, array, text_forms.Reading("timestamp", order), "dates or times")
        has_offset = pc.match_substring_regex(array, _OFFSET, ignore_case=True).fill_null(False)
        local = instants.cast(pa.int64()).cast(pa.timestamp("us"))
        return np.where(has_offset, seconds(name, instants, zone), seconds(name, local, zone))
    if not (pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)):
        raise wrong_type(name, array, "dates or times")
    offset_s = 0.0
    if getattr(array.type, "tz", None) and zone[0] in "+-":  # Older versions of Arrow know only named zones.
        offset_s = datetime.strptime(zone, "%z").utcoffset().total_seconds()  # type: ignore[union-attr]
    elif getattr(array.type, "tz", None):
        array = pc.local_timestamp(array.cast(pa.timestamp("us", zone), safe=False))
    microseconds = array.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return numbers(name, microseconds) / 1e6 + offset_s


def texts(name: str, array: pa.Array) -> pa.Array:
    """Each value's one spelling: 7 and 7.0 are "7". What is missing is null."""
    kind = array.type
    if is_blank(array):
        return pa.nulls(len(array), pa.string())
    if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale > 0):
        values = numbers(name, array)
        whole = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
        fractions = array if pa.types.is_floating(kind) else pa.array(values)
        spelled = pc.if_else(
            whole, pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string()), fractions.cast(pa.string())
        )
        return pc.if_else(np.isnan(values), None, spelled)
    if not (is_text(kind) or is_number(kind) or pa.types.is_boolean(kind)):
        raise wrong_type(name, array, "text, numbers or booleans")
    return array.cast(pa.string())


def categories(name: str, array: pa.Array) -> pa.Array:
    """`texts`, where a digest stands for a long one, so that a column of documents takes little memory."""
    values = texts(name, array)
    long = pc.greater(pc.binary_length(values), _LONG_TEXT_BYTES).fill_null(False)
    if not long.true_count:
        return values
    digests = [xxh3_128_hexdigest(text.encode()) for text in values.filter(long).to_pylist()]
    return pc.replace_with_mask(values, long, pa.array(digests))


def vectors(name: str, array: pa.Array) -> tuple[np.ndarray, Values | None]:
    """Which rows are not null, and those rows, flat, with NaN for a null element. None if there is no such row."""
    if not (is_blank(array) or is_vector(array.type) or is_list(array.type)):
        raise wrong_type(name, array, "vectors or arrays")
    present, array = array.is_valid().to_numpy(zero_copy_only=False), array.drop_null()
    rows, title = len(array), f"Column '{name}'"
    if not rows:
        return present, None
    if is_vector(array.type):
        return present, read_vectors(title, array)
    shape: list[int] = []
    while is_list(array.type) and len(array):
        least, greatest = pc.min_max(array.value_lengths().fill_null(0)).as_py().values()
        if least != greatest:
            raise mixed_shapes(title, (*shape, least), (*shape, greatest))
        shape, array = [*shape, least], array.flatten()
    return present, (numbers(name, array) if len(array) else np.empty(0)).reshape(rows, math.prod(shape))


def lists(matrix: np.ndarray) -> pa.Array:
    """The way back: a list for each row."""
    offsets = offsets_of(np.full(len(matrix), matrix.shape[1]))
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
