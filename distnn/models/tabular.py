"""The network that the ML stages build from a table's columns."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from distnn import autodiff, nn
from distnn.autodiff import DifferentiableField

_EMBEDDING_SIZE = 8
_LARGE_EMBEDDING_SIZE, _MANY_IDS = 32, 1000
_MAX_DENSE_WEIGHTS = 2**21  # A limit for each layer, as every step sends and updates all dense weights.


class Ramps(nn.Module):
    """Encodes numbers piecewise-linearly (Gorishniy et al., 2022): p becomes `clamp(p - j, 0, 1)` for each ramp j.

    The input starts with one such position p for each of `means`, which centre the ramps. Its other numbers pass
    through.
    """

    def __init__(self, means: Sequence[np.ndarray]) -> None:
        super().__init__()
        self.positions, self.ramps = len(means), sum(map(len, means))
        self.sources = np.repeat(np.arange(len(means)), [len(each) for each in means])
        self.starts = np.concatenate([np.arange(len(each)) for each in means]).astype(np.float32)
        self.means = np.concatenate(means).astype(np.float32)

    def forward(self, numbers: DifferentiableField) -> list[DifferentiableField]:
        heights = autodiff.clamp(numbers[:, self.sources] - self.starts, 0, 1)
        return [heights - self.means, numbers[:, self.positions :]]


class TabularNetwork(nn.Module):
    """Applies dense layers to encoded numbers, embeddings of the ids, and a projection of each wide vector.

    `forward` takes the numbers, the ids and the wide vectors, leaving out what the table lacks. Embeddings start at
    zero, so an id that training never saw adds nothing.
    """

    def __init__(
        self,
        number_count: int,
        ramp_means: Sequence[np.ndarray],
        id_counts: Sequence[int],
        wide_sizes: Sequence[int],
        hidden_layers: Sequence[int],
        dropout: float,
        outputs: int,
    ) -> None:
        super().__init__()
        self.ramps = Ramps(ramp_means) if number_count else None
        width = number_count - self.ramps.positions + self.ramps.ramps if self.ramps else 0
        size = _LARGE_EMBEDDING_SIZE if max(id_counts, default=0) >= _MANY_IDS else _EMBEDDING_SIZE
        sparse = sum(id_counts) * size > _MAX_DENSE_WEIGHTS
        self.embedding = nn.Embedding(sum(id_counts), size, sparse=sparse) if id_counts else None
        if self.embedding:
            self.embedding.weight.forward[...] = 0
        first = [*hidden_layers, outputs][0]
        self.projections = [
            nn.Linear(inputs, min(first, max(16, _MAX_DENSE_WEIGHTS // inputs)), bias=False) for inputs in wide_sizes
        ]
        width += size * len(id_counts) + sum(layer.out_features for layer in self.projections)
        self.layers = nn.Sequential()
        for inputs, units in pairwise([width, *hidden_layers]):
            self.layers.extend([nn.Linear(inputs, units), nn.ReLU(), nn.Dropout(dropout)])
        self.layers.append(nn.Linear([width, *hidden_layers][-1], outputs))

    def forward(self, *inputs: DifferentiableField) -> DifferentiableField:
        given = iter(inputs)
        parts = self.ramps(next(given)) if self.ramps else []
        if self.embedding:
            parts.append(autodiff.flatten(self.embedding(next(given)), 1))
        parts += [project(rows) for project, rows in zip(self.projections, given)]
        return self.layers(autodiff.cat(parts, 1))
