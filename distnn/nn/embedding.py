"""A learned table of vectors."""

import numpy as np

from distnn.autodiff.embedding import embedding
from distnn.autodiff.field import DifferentiableField, parameter
from distnn.nn.module import Module
from distnn.nn.random import generator


class Embedding(Module):
    """Maps ids of any shape to vectors, on a new last axis. Row `padding_idx` starts at zero and is not learned."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__()
        if num_embeddings < 1 or embedding_dim < 1:
            raise ValueError(f"Embedding's sizes must be at least 1, but got {num_embeddings} and {embedding_dim}.")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx={padding_idx} is not a row of a table with {num_embeddings} rows.")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.weight = parameter(generator().standard_normal((num_embeddings, embedding_dim), np.float32))
        if padding_idx is not None:
            self.weight.forward[padding_idx] = 0

    def forward(self, ids: DifferentiableField) -> DifferentiableField:
        return embedding(ids, self.weight, self.padding_idx)
