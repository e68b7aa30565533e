"""A fitted recommender without Spark: the items' factors, and the network that makes a user's from a history."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distnn.arguments import whole_number
from distnn.autodiff import constant, no_gradient
from distnn.data.columns import DataError, plain_errors
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.top_k import top_k
from distnn.models.histories import HistoryNetwork
from distnn.recommend.histories import MOST_EVENTS, Histories
from distnn.recommend.objectives import contexts_of
from distnn.tabular.frames import cells_of, from_cell
from distnn.tabular.model import TableEncoder

Arrays = Sequence[pa.Array]


@dataclass(frozen=True)
class Scoring:
    """How vectors become factors.

    An item's factors are its vector, and then its prior: the logarithm of its relative popularity, or its mean rating.
    A user's are the parts of the network's vector, each times its `personal` weight, and then 1. With ratings, which
    have the standard deviation `spread`, the user's also end with how leniently they rate, and the item's with 1.
    """

    spread: float | None
    new_prior: float  # That of an item with no events.
    personal: Sequence[float]

    def of_items(self, vectors: Sequence[Any], priors: Array) -> Array:
        ones = [np.ones(len(priors))] * (self.spread is not None)
        return np.column_stack([*map(np.asarray, vectors), priors, *ones]).astype(FLOAT)

    def of_users(self, vectors: Sequence[Any], leniency: Array | None) -> Array:
        unit = self.spread or 1.0
        offsets = [] if leniency is None else [leniency * unit]
        parts = [np.asarray(part) * FLOAT.type(weight * unit) for part, weight in zip(vectors, self.personal)]
        return np.column_stack([*parts, np.ones(len(parts[0])), *offsets]).astype(FLOAT)


@dataclass(frozen=True, eq=False)
class FittedRecommender:
    """Recommends items for one user's history, without Spark. `load_recommender` reads a saved one.

    `item_factors` has a row for each of `item_ids`, an Arrow array. A score is the inner product of a user's factors
    and an item's. `history` has a record for each round of the fit.
    """

    network: HistoryNetwork
    item_ids: pa.Array = field(repr=False)
    item_factors: Array = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    scoring: Scoring = field(repr=False)
    user_encoder: TableEncoder | None = field(repr=False)
    item_encoder: TableEncoder | None = field(repr=False)

    def recommend(
        self,
        items: Iterable[Any],
        k: int = 10,
        *,
        ratings: Iterable[float] | None = None,
        features: Mapping[str, Any] | None = None,
        exclude: Iterable[Any] = (),
    ) -> list[tuple[Any, float]]:
        """Returns the `k` best items that are not in `exclude`, with their scores. `user_factors` takes the rest."""
        k, barred = whole_number("k", k, 1), self._find("exclude", exclude)
        user = self.user_factors(items, ratings=ratings, features=features)
        barred = barred[barred >= 0]
        [places], [scores] = top_k(user[None], self.item_factors, k, (np.zeros_like(barred), barred))
        return list(zip(self.item_ids.take(places[places >= 0]).to_pylist(), scores.tolist()))

    def user_factors(
        self, items: Iterable[Any], *, ratings: Iterable[float] | None = None, features: Mapping[str, Any] | None = None
    ) -> Array:
        """Returns the factors of a user who had these `items`, the oldest first. Unknown items are left out.

        A model that was fitted to ratings needs one for each item, and one with user features needs those by name.
        """
        places = self._find("items", items)
        values = self._checked_ratings(ratings, len(places))
        is_used = (places >= 0) & ((values > 0) | (self.scoring.spread is not None))
        places, values = places[is_used], values[is_used]
        if not self.network.ordered:
            places, repeats, counts = np.unique(places, return_inverse=True, return_counts=True)
            values = np.bincount(repeats, values, len(places)) / (1 if self.scoring.spread is None else counts)
        places, values = places[-MOST_EVENTS:], values[-MOST_EVENTS:].astype(FLOAT)
        names = self.user_encoder.names if self.user_encoder else []
        if features and not names:
            raise ValueError("The model was fitted without userFeaturesCols, so it has no use for features.")
        with plain_errors():
            columns = list(map(from_cell, names, cells_of(features or {}, names)))
            return user_factors(self, Histories(np.array([0, len(places)]), places, values), columns)[0]

    def _checked_ratings(self, ratings: Iterable[float] | None, count: int) -> Array:
        if ratings is None and (self.scoring.spread is None or not count):
            return np.ones(count)
        values = np.array([] if ratings is None else list(ratings), float)
        if values.shape != (count,) or not np.isfinite(values).all():
            raise ValueError(
                f"ratings must have a finite number for each of the {count} items, but it is {ratings!r:.200}."
            )
        return values

    def _find(self, argument: str, ids: Iterable[Any]) -> Array:
        """Returns the items' rows, with -1 for an unknown one."""
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise TypeError(f"{argument} takes a list of item ids, but it is {ids!r:.80}.")
        try:
            given = pa.array(list(ids), self.item_ids.type, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise TypeError(
                f"{argument} must have ids of the type {self.item_ids.type}, as in training: {error}."
            ) from None
        return pc.index_in(_as_keys(given), self._keys).fill_null(-1).to_numpy().astype(np.int64)

    @cached_property
    def _keys(self) -> pa.Array:
        return _as_keys(self.item_ids)


def user_factors(model: FittedRecommender, histories: Histories, features: Arrays) -> Array:
    contexts = contexts_of(histories, model.item_factors[:, model.network.width], model.scoring.spread)
    touched, rows = np.unique(contexts.rows, return_inverse=True)
    inputs = _encoded(model.user_encoder, features)
    with no_gradient():
        vectors = [constant(model.item_factors[touched, part]) for part in model.network.parts]
        users = model.network(vectors, contexts._replace(rows=rows), inputs, np.arange(len(histories)))
        return model.scoring.of_users(users, None if contexts.surprises is None else contexts.leniency())


def new_item_factors(model: FittedRecommender, features: Arrays) -> Array:
    """Returns the factors of items that are known by their features alone."""
    inputs = _encoded(model.item_encoder, features)
    zeros = np.zeros((len(inputs[0]), model.network.width), FLOAT)
    with no_gradient():
        vectors = model.network.item_vectors(constant(zeros), zeros[:, 0], inputs)
    return model.scoring.of_items(vectors, np.full(len(zeros), model.scoring.new_prior))


def with_items(model: FittedRecommender, ids: pa.Array, features: Arrays) -> FittedRecommender:
    """Returns the model with new items after its own."""
    factors = np.concatenate([model.item_factors, new_item_factors(model, features)])
    try:
        ids = ids.cast(model.item_ids.type)
    except pa.ArrowInvalid as error:
        raise DataError(f"A new item's id does not fit the type of the model's ids: {error}.") from None
    return replace(model, item_ids=pa.concat_arrays([model.item_ids, ids]), item_factors=factors)


def _encoded(encoder: TableEncoder | None, features: Arrays) -> tuple[Any, ...]:
    return encoder.inputs(dict(zip(encoder.names, features))) if encoder else ()


def _as_keys(ids: pa.Array) -> pa.Array:
    """Arrow cannot look up structs or arrays, so those are compared as text."""
    return pa.array(map(repr, ids.to_pylist()), pa.string()) if pa.types.is_nested(ids.type) else ids
