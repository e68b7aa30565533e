"""Embedding layers, which look ids up in a learned table of vectors."""

import numpy as np

from distnn.arguments import check_choice
from distnn.autodiff import clamp, gather, where
from distnn.autodiff.field import DifferentiableField, Operand, Parameter, ShapeError, as_field
from distnn.autodiff.ops.indexing import SparseParameter, embedding, padding_row, sum_by_bag
from distnn.kernels.memory import FLOAT, Array
from distnn.nn.module import Module
from distnn.nn.random import generator


class _Table(Module):
    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, sparse: bool = False
    ) -> None:
        super().__init__()
        if num_embeddings < 1 or embedding_dim < 1:
            raise ValueError(f"Embedding's sizes must be at least 1, but got {num_embeddings} and {embedding_dim}.")
        self.num_embeddings, self.embedding_dim, self.sparse = num_embeddings, embedding_dim, sparse
        self.padding_idx = padding_row(padding_idx, num_embeddings)
        values = generator().standard_normal((num_embeddings, embedding_dim), FLOAT)
        if padding_idx is not None:
            values[padding_idx] = 0
        self.weight: Parameter = SparseParameter(values) if sparse else Parameter(values)


class Embedding(_Table):
    """Maps ids of any shape to vectors, on a new last axis. Row `padding_idx` starts at zero and is not learned.

    With `sparse`, a fit sends and updates only the rows that a step looked up.
    """

    def forward(self, ids: DifferentiableField) -> DifferentiableField:
        return embedding(ids, self.weight, self.padding_idx)


class EmbeddingBag(_Table):
    """Takes the "sum", "mean" or "max" of the vectors of each bag of ids. It skips `padding_idx`.

    The bags are the rows of a 2-D input, or the slices of a 1-D one that begin at `offsets`. An empty bag gives zeros.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        check_choice("EmbeddingBag's mode", mode, "sum", "mean", "max")
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse=sparse)
        self.mode = mode

    def forward(
        self, input: DifferentiableField, offsets: Operand | None = None, per_sample_weights: Operand | None = None
    ) -> DifferentiableField:
        return embedding_bag(input, self.weight, offsets, self.mode, per_sample_weights, self.padding_idx)


def embedding_bag(
    input: Operand,
    weight: Operand,
    offsets: Operand | None,
    mode: str,
    per_sample_weights: Operand | None,
    padding_idx: int | None,
) -> DifferentiableField:
    ids = as_field(input)
    if ids.ndim != (2 if offsets is None else 1):
        raise ShapeError(f"Expected ids of shape (bags, ids), or (ids,) with offsets, but got {ids.shape}.")
    vectors = embedding(ids, weight, padding_idx)
    if per_sample_weights is not None:
        scales = as_field(per_sample_weights)
        if mode != "sum" or scales.shape != ids.shape:
            raise ShapeError(
                f"per_sample_weights need mode='sum' and the ids' shape, {ids.shape}, but got "
                f"mode={mode!r} and {scales.shape}."
            )
        vectors = vectors * scales.unsqueeze(-1)
    counted = (ids != (-1 if padding_idx is None else padding_idx)).unsqueeze(-1)
    if offsets is None:
        return _reduce_rows(vectors, counted, mode, padding_idx)
    return _reduce_slices(vectors, counted.forward[:, 0], np.asarray(offsets), mode)


def _reduce_rows(
    vectors: DifferentiableField, counted: DifferentiableField, mode: str, padding_idx: int | None
) -> DifferentiableField:
    sizes = where(counted, 1.0, 0.0).sum(1)
    if mode == "max":
        return where(sizes > 0, where(counted, vectors, -np.inf).amax(1), 0.0)
    sums = (vectors if padding_idx is None else where(counted, vectors, 0.0)).sum(1)
    return sums if mode == "sum" else sums / clamp(sizes, 1)


def _reduce_slices(vectors: DifferentiableField, counted: Array, offsets: Array, mode: str) -> DifferentiableField:
    lengths = np.diff(offsets, append=len(counted))
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or offsets[:1].any() or (lengths < 0).any():
        raise ValueError(f"offsets must be whole numbers that rise from 0 to at most {len(counted)}: {offsets}.")
    bags, vectors = np.arange(len(offsets)).repeat(lengths)[counted], vectors[counted]
    sizes = np.bincount(bags, minlength=len(offsets))
    if mode == "max":
        # In each column, sorted by bag and then by value, a bag's largest comes last.
        by_bag = np.lexsort((vectors.forward, np.broadcast_to(bags[:, None], vectors.shape)), axis=0)
        filled = sizes.nonzero()[0]
        return sum_by_bag(gather(vectors, 0, by_bag[sizes.cumsum()[filled] - 1]), filled, len(offsets))
    sums = sum_by_bag(vectors, bags, len(offsets))
    return sums if mode == "sum" else sums / np.maximum(sizes, 1).astype(FLOAT)[:, None]
