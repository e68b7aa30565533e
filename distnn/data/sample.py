"""Holds one record of a data set, and stacks many into a column."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from distnn.data.values import Values, offsets_of, row_of_each
from distnn.kernels.sparse import SparseRows


class TensorSample:
    """An ordered list of feature tensors and a possibly empty list of label tensors, held by reference.

    `features` and `labels` are each one tensor or a list of them. A tensor is a contiguous ndarray, a SciPy sparse
    array, a Spark vector, `SparseRows`, or the `bytes` of an encoded image. A number stands for a tensor of shape (1,).
    Each tensor keeps its own element type.

    >>> sample = TensorSample(np.zeros((1, 28, 28), np.float32), 7)
    >>> sample.feature_shapes, sample.label()
    ([(1, 28, 28)], array([7]))
    """

    __slots__ = ("features", "labels")

    def __init__(self, features: Any, labels: Any = None) -> None:
        self.features = _tensors(features, "feature")
        self.labels = [] if labels is None else _tensors(labels, "label")
        if not self.features:
            raise ValueError("A TensorSample needs at least one feature.")

    @classmethod
    def create(cls, features: Any, labels: Any = None) -> TensorSample:
        """Calls the constructor. This is BigDL's name for it."""
        return cls(features, labels)

    @property
    def num_features(self) -> int:
        return len(self.features)

    @property
    def num_labels(self) -> int:
        return len(self.labels)

    @property
    def feature_shapes(self) -> list[tuple[int, ...]]:
        return list(map(shape_of, self.features))

    @property
    def label_shapes(self) -> list[tuple[int, ...]]:
        return list(map(shape_of, self.labels))

    def feature(self, index: int | None = None) -> Any:
        """Returns the feature at `index`, or the only one."""
        return _pick(self.features, index, "feature")

    def label(self, index: int | None = None) -> Any:
        """Returns the label at `index`, or the only one, or None if there is none."""
        return None if index is None and not self.labels else _pick(self.labels, index, "label")

    def feature_length(self, index: int) -> int:
        """Returns the number of elements in a feature."""
        return math.prod(shape_of(self.feature(index)))

    def label_length(self, index: int) -> int:
        """Returns the number of elements in a label."""
        return math.prod(shape_of(self.label(index)))

    def __repr__(self) -> str:
        return f"TensorSample(features={self.feature_shapes}, labels={self.label_shapes})"


def shape_of(tensor: Any) -> tuple[int, ...]:
    """Returns a tensor's shape. A sparse matrix of one row counts as a vector, and bytes as a single value."""
    if isinstance(tensor, np.ndarray):
        return tensor.shape
    if isinstance(tensor, bytes):
        return ()
    if _is_spark_vector(tensor):
        return (len(tensor),)
    shape = tuple(tensor.shape)
    return shape[1:] if len(shape) == 2 and shape[0] == 1 else shape


def stack(tensors: Sequence[Any]) -> Values:
    """Stacks tensors of one shape as the rows of a column. If any is sparse, all become flat sparse rows."""
    if isinstance(tensors[0], bytes):
        return np.array(tensors, object)
    if all(isinstance(tensor, np.ndarray) for tensor in tensors):
        return np.array(tensors)
    indices, values = zip(*map(_nonzeros, tensors))
    offsets = offsets_of([len(each) for each in indices])
    return SparseRows(offsets, np.concatenate(indices), np.concatenate(values), math.prod(shape_of(tensors[0])))


def is_scipy_sparse(tensor: Any) -> bool:
    return hasattr(tensor, "tocoo")


def _is_spark_vector(tensor: Any) -> bool:
    return hasattr(tensor, "toArray") and hasattr(tensor, "numNonzeros")


def _nonzeros(tensor: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the flat indices of the non-zeros, and their values."""
    if isinstance(tensor, SparseRows):
        return row_of_each(tensor.offsets) * tensor.shape[1] + tensor.indices, tensor.values
    if is_scipy_sparse(tensor):
        entries = tensor.tocoo()
        return entries.row.astype(np.int64) * entries.shape[-1] + entries.col, entries.data
    if hasattr(tensor, "indices"):
        return tensor.indices, tensor.values
    indices = np.flatnonzero(tensor)
    return indices, tensor.ravel()[indices]


def _tensors(given: Any, role: str) -> list[Any]:
    if not isinstance(given, list | tuple):
        return [_tensor(given, role)]
    if len(given) > 1 and all(isinstance(each, numbers.Real) for each in given):
        raise TypeError(f"The {role}s are a list of numbers, which could be one tensor or many. Use np.array(...).")
    return [_tensor(each, role) for each in given]


def _tensor(given: Any, role: str) -> Any:
    if isinstance(given, np.ndarray):
        if given.dtype.kind not in "fiub":
            raise TypeError(f"A {role} must hold numbers, not {given.dtype}.")
        if not given.flags.c_contiguous:
            raise ValueError(f"A dense {role} must be contiguous. Pass np.ascontiguousarray({role}).")
        return given
    if isinstance(given, numbers.Real | np.bool_):
        return np.array([given], np.float32 if isinstance(given, float) else None)
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if _is_spark_vector(given):
        return given if hasattr(given, "indices") else given.toArray()
    if isinstance(given, SparseRows) or is_scipy_sparse(given):
        return given
    raise TypeError(f"A {role} must be an ndarray, a sparse tensor, bytes or a number, not {type(given).__name__}.")


def _pick(tensors: list[Any], index: int | None, role: str) -> Any:
    if index is None and len(tensors) != 1:
        raise ValueError(f"This sample has {len(tensors)} {role}s, so {role}() needs an index.")
    if not 0 <= (index or 0) < len(tensors):
        raise IndexError(f"This sample has {len(tensors)} {role}(s), and none at index {index}.")
    return tensors[index or 0]
