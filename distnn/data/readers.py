"""Reads arrays, samples and byte records into blocks, and shards them in one process by the same rule as on Spark."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distnn.data.blocks import Block, join, rank_order
from distnn.data.byte_source import RecordFile
from distnn.data.columns import (
    ANY_LENGTH,
    RAGGED_FIX,
    Column,
    DataError,
    Stored,
    mixed_shapes,
    plain_errors,
    row_shape,
    store,
    store_sequences,
    varies,
)
from distnn.data.sample import TensorSample, shape_of, stack
from distnn.data.shards import RowsInMemory, Shard
from distnn.data.summary import Packed, Summary, finish, mixed_counts, no_rows, pack
from distnn.data.values import Values
from distnn.kernels.sparse import SparseRows
from distnn.nn.predicting import as_rows

Shape = Sequence[int]
InputShape = Shape | Sequence[Shape | None] | None

READ_BYTES = 2**22  # This much is packed at a time.


@dataclass(frozen=True)
class LocalRows:
    """Holds a whole data set in one process."""

    summary: Summary
    block: Block
    order: np.ndarray  # The indices of the block's rows, in rank order.

    def shards(self, replicas: int) -> list[Shard]:
        """Returns a shard for each replica. The shards share the rows, and copy none."""
        return [
            Shard(self.summary, replica, replicas, RowsInMemory(self.block, self.order[replica::replicas]))
            for replica in range(replicas)
        ]


def read_rows(data: Any, name: str = "training", input_shape: InputShape = None) -> LocalRows:
    """Checks and ranks `(x, y)`, `(x, y, weights)`, `TensorSample`s or a pair of byte sources.

    `x` and `y` are each an array (NumPy's, or SciPy's sparse), or a tuple of them. `name` is for error messages.
    """
    with plain_errors(name):
        packed = list(_pack_any(data, name, input_shape))
        if not packed:
            raise no_rows(name)
        summaries, blocks = zip(*packed)
        summary = finish(functools.reduce(Summary.merge, summaries), name)
    block = join(blocks)
    return LocalRows(summary, block, rank_order(block.keys))


def input_shapes(input_shape: InputShape, features: int) -> list[tuple[int, ...] | None]:
    """Checks a user's `input_shape`, and returns one shape, or None, for each feature."""
    if input_shape is None:
        return [None] * features
    given: Any = [input_shape] if not isinstance(input_shape, Sequence) or _is_shape(input_shape) else input_shape
    if not all(shape is None or _is_shape(shape) for shape in given):
        raise DataError(
            f"input_shape must be a tuple of positive sizes, such as (1, 28, 28), not {input_shape!r}. "
            "The first may be -1, for sequences of any length."
        )
    if len(given) != features:
        raise DataError(f"There are {features} features, so input_shape must list a shape, or None, for each of them.")
    return [shape if shape is None else tuple(map(int, shape)) for shape in given]


def pack_arrays(data: Sequence[Any], name: str, input_shape: InputShape) -> Packed:
    """Packs `(x, y)` or `(x, y, weights)` with no needless copy. `x` and `y` may each be a tuple of arrays."""
    x, y = (_numbered(role, given, varies(input_shape)) for role, given in zip("xy", data))
    weights = {"The array of weights": data[2]} if len(data) == 3 and data[2] is not None else {}
    arrays = {title: as_values(title, given, varies(input_shape)) for title, given in {**x, **y, **weights}.items()}
    if not x:
        raise DataError(f"The {name} data has no features: x is an empty tuple.")
    (first, rows), *others = ((title, values.shape[0]) for title, values in arrays.items())
    for title, count in others:
        if count != rows:
            raise DataError(f"{first} has {rows} rows, but {title[0].lower()}{title[1:]} has {count}. They must match.")
    if not rows:
        raise no_rows(name)
    features = [store_array(title, arrays[title], shape) for title, shape in zip(x, input_shapes(input_shape, len(x)))]
    as_feature = {id(given): feature for given, feature in zip(x.values(), features)}
    labels = [as_feature.get(id(given)) or _label(title, arrays[title], input_shape) for title, given in y.items()]
    stored_weights = next((store(title, arrays[title]) for title in weights), None)
    return pack(features, labels, stored_weights, lambda: [f"Row {row} of the {name} data" for row in range(rows)])


def store_array(title: str, values: Values, shape: Shape | None) -> Stored:
    if not varies(shape):
        return store(title, values, shape)
    if isinstance(values, SparseRows):
        raise DataError(f"{title} is sparse, so its input_shape cannot start with -1.")
    return store_sequences(title, values, shape)


def pack_samples(samples: Iterable[Any], source: str, input_shape: InputShape) -> Iterator[Packed]:
    """Packs `TensorSample`s, a bounded number at a time. Errors name one as "Sample 3 of <source>"."""
    samples, start, count = iter(samples), 0, 16
    while chunk := list(itertools.islice(samples, count)):
        summary, block = _pack_sample_list(chunk, range(start, start + len(chunk)), source, input_shape)
        yield summary, block
        start, count = start + len(chunk), min(4096, block.rows_in(READ_BYTES))


def record_files(data: Any, name: str) -> tuple[RecordFile, RecordFile] | None:
    """Returns the files of a pair of byte sources, or None if `data` is something else."""
    files = (
        [getattr(each, "records", None) for each in data] if isinstance(data, tuple | list) and len(data) < 3 else []
    )
    found = [file for file in files if isinstance(file, RecordFile)]
    if not found:
        return None
    if len(found) != 2:
        raise TypeError(
            f"The {name} data must pair a ByteDataSource with a ByteLabelSource, or with another of its kind."
        )
    if len(found[0]) != len(found[1]):
        raise DataError(f"The {name} data has {len(found[0])} records of features, but {len(found[1])} of labels.")
    return found[0], found[1]


def pack_records(files: tuple[RecordFile, RecordFile], records: range, input_shape: InputShape) -> Iterator[Packed]:
    """Packs a range of records. Pixels stay bytes, and a label source's records become class ids."""
    [shape] = input_shapes(input_shape, 1)
    step = max(1, READ_BYTES // sum(int(np.prod(file.shape)) for file in files))
    for start in records[::step]:
        try:
            x, y = (file.read(start, min(start + step, records.stop)) for file in files)
        except ValueError as error:
            raise DataError(str(error)) from error
        label = store("The label source", y) if y.ndim == 1 else _pixels("The label source", y, None)
        yield pack([_pixels("The data source", x, shape)], [label])


def as_values(title: str, given: Any, may_vary: bool) -> Values:
    """Converts a user's array. If lengths `may_vary` and do, the result has an object for each row."""
    if np.ma.is_masked(given):
        raise DataError(f"{title} has masked values. Fill or drop them.")
    try:
        array = as_rows(given)
    except ValueError:
        if not may_vary:
            raise DataError(f"{title} holds rows of several shapes. {RAGGED_FIX}") from None
        array = np.fromiter(given, object)
    if not array.shape:
        raise TypeError(f"{title} must be an array with a row for each sample, not {type(given).__name__}.")
    return array


def _is_shape(shape: Any) -> bool:
    if not isinstance(shape, Sequence) or not all(isinstance(size, int | np.integer) for size in shape):
        return False
    return all(size > 0 or (axis, size) == (0, ANY_LENGTH) for axis, size in enumerate(shape))


def _label(title: str, values: Values, input_shape: InputShape) -> Stored:
    is_sequence = varies(input_shape) and isinstance(values, np.ndarray) and values.dtype == object
    return store_sequences(title, values, None) if is_sequence else store(title, values)  # type: ignore[arg-type]


def _numbered(role: str, given: Any, may_vary: bool) -> dict[str, Any]:
    several = isinstance(given, tuple) and (may_vary or all(hasattr(each, "shape") and each.shape for each in given))
    if several:
        return {f"Array {role}[{index}]": each for index, each in enumerate(given)}
    return {} if given is None else {f"Array {role}": given}


def _pack_sample_list(samples: list[Any], places: range, source: str, input_shape: InputShape) -> Packed:
    for place, sample in zip(places, samples):
        if not isinstance(sample, TensorSample):
            raise DataError(
                f"Element {place} of {source} is a {type(sample).__name__}, not a TensorSample. "
                "Wrap each row as TensorSample(features, labels)."
            )
    counts = sorted({(len(sample.features), len(sample.labels)) for sample in samples})
    if len(counts) > 1:
        raise mixed_counts(counts)
    shapes = input_shapes(input_shape, counts[0][0])
    features = [
        _stacked(f"Feature {index}", tensors, shapes[index])
        for index, tensors in enumerate(zip(*(sample.features for sample in samples)))
    ]
    # A sample holds a number as shape (1,), so such labels are batched as a column of numbers.
    labels = [
        store_sequences(f"Label {index}", map(np.atleast_1d, tensors), None)
        if varies(shapes) and all(isinstance(tensor, np.ndarray) for tensor in tensors)
        else _stacked(f"Label {index}", tensors, () if shape_of(tensors[0]) == (1,) else None)
        for index, tensors in enumerate(zip(*(sample.labels for sample in samples)))
    ]
    return pack(features, labels, None, lambda: [f"Sample {place} of {source}" for place in places])


def _stacked(name: str, tensors: Sequence[Any], shape: Shape | None) -> Stored:
    if varies(shape):
        return store_sequences(name, tensors, shape)
    encoded = {isinstance(tensor, bytes) for tensor in tensors}
    if len(encoded) > 1:
        raise DataError(f"{name} holds both bytes and numbers. Give every row the same type.")
    found, *others = set(map(shape_of, tensors))
    if others:
        raise mixed_shapes(name, found, others[0])
    return store(name, stack(tensors), shape if shape is not None or True in encoded else found)


def _pixels(name: str, records: np.ndarray, shape: Shape | None) -> Stored:
    shape = row_shape(name, records.shape[1:], shape)
    return Column(name, "pixels", shape), np.ascontiguousarray(records).reshape(len(records), *shape)


def _pack_any(data: Any, name: str, input_shape: InputShape) -> Iterable[Packed]:
    if files := record_files(data, name):
        return pack_records(files, range(len(files[0])), input_shape)
    if isinstance(data, tuple | list) and len(data) in (2, 3) and not isinstance(data[0], TensorSample):
        return [pack_arrays(data, name, input_shape)]
    if isinstance(data, list | tuple | Iterator):
        return pack_samples(data, f"the {name} data", input_shape)
    raise TypeError(
        f"The {name} data must be (x, y), (x, y, weights), a list of TensorSample or a pair of byte sources, "
        f"not {type(data).__name__}. SparkTrainer also takes a Spark DataFrame or an RDD of TensorSample."
    )
