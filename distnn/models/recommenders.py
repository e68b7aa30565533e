"""Recommender networks. Their embeddings are sparse, so a step's cost does not grow with the users and items."""

from collections.abc import Sequence
from typing import TypeVar

from distnn import nn
from distnn.autodiff import DifferentiableField, cat, constant
from distnn.autodiff.field import ShapeError
from distnn.models.plain import mlp

_T = TypeVar("_T", nn.Embedding, nn.EmbeddingBag)
_INITIAL_SCALE = 0.01  # A row that is seldom seen should add next to nothing.


def _scaled_down(table: _T) -> _T:
    table.weight.forward *= _INITIAL_SCALE
    return table


class NCF(nn.Module):
    def __init__(self, num_users: int, num_items: int, embedding_dim: int, hidden_layers: Sequence[int]) -> None:
        super().__init__()
        self.embedding_dim = embedding_dim
        # Half of a row is for the factorisation and half for the MLP, so that an id is looked up once.
        self.users = _scaled_down(nn.Embedding(num_users, 2 * embedding_dim, sparse=True))
        self.items = _scaled_down(nn.Embedding(num_items, 2 * embedding_dim, sparse=True))
        sizes = [2 * embedding_dim, *hidden_layers]
        self.tower = nn.Sequential(*mlp(sizes), nn.ReLU()) if hidden_layers else nn.Identity()
        self.output = nn.Linear(embedding_dim + sizes[-1], 1)

    def forward(self, users: DifferentiableField, items: DifferentiableField) -> DifferentiableField:
        if users.shape[1:] not in ((), (1,)) or items.ndim > 2:
            raise ShapeError(f"Expected a user and one or more items a row, but got {users.shape} and {items.shape}.")
        candidates, half = items.shape[1] if items.ndim == 2 else 1, self.embedding_dim
        if candidates > 1:
            users = users.reshape(-1, 1) + constant([0] * candidates)
        user, item = self.users(users.reshape(-1)), self.items(items.reshape(-1))
        deep = self.tower(cat([user[:, half:], item[:, half:]], 1))
        return self.output(cat([user[:, :half] * item[:, :half], deep], 1)).reshape(-1, candidates)


class WideAndDeep(nn.Module):
    def __init__(
        self, wide_size: int, category_sizes: Sequence[int], num_numbers: int, width: int, layers: Sequence[int]
    ) -> None:
        super().__init__()
        self.wide = _scaled_down(nn.EmbeddingBag(wide_size, layers[-1], mode="sum", sparse=True))
        self.categories = nn.ModuleList(
            [_scaled_down(nn.Embedding(size, width, sparse=True)) for size in category_sizes]
        )
        self.deep = mlp([len(category_sizes) * width + num_numbers, *layers])

    def forward(
        self, wide: DifferentiableField, categories: DifferentiableField, numbers: DifferentiableField | None = None
    ) -> DifferentiableField:
        categories = _columns(categories)
        if categories.shape[1] != len(self.categories):
            raise ShapeError(f"Expected {len(self.categories)} category ids a row, but got {categories.shape[1]}.")
        parts = [table(categories[:, column]) for column, table in enumerate(self.categories)]
        return self.wide(_columns(wide)) + self.deep(cat(parts if numbers is None else [*parts, _columns(numbers)], 1))


def _columns(field: DifferentiableField) -> DifferentiableField:
    return field.unsqueeze(1) if field.ndim == 1 else field


def ncf(num_users: int, num_items: int, embedding_dim: int = 32, hidden_layers: Sequence[int] = (64, 32, 16)) -> NCF:
    """Returns neural collaborative filtering (He et al., 2017), which joins matrix factorisation and an MLP.

    It takes users (N,) and items, (N,) or C candidates a row, and gives logits (N, 1) or (N, C).
    """
    return NCF(num_users, num_items, embedding_dim, hidden_layers)


def wide_and_deep(
    wide_size: int,
    category_sizes: Sequence[int],
    num_numbers: int = 0,
    embedding_dim: int = 16,
    hidden_layers: Sequence[int] = (128, 64),
    num_classes: int = 2,
) -> WideAndDeep:
    """Returns the sum of a linear model over ids and an MLP over embeddings and numbers (Cheng et al., 2016).

    It takes (N, W) ids below `wide_size`, such as hashed crosses of columns; an id for each of `category_sizes`; and,
    if there are any, (N, num_numbers) numbers.
    """
    if not len(category_sizes):
        raise ValueError("wide_and_deep needs the size of at least one category. For numbers alone, use models.mlp.")
    return WideAndDeep(wide_size, category_sizes, num_numbers, embedding_dim, [*hidden_layers, num_classes])
