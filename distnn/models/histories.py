"""The network that `NeuralRecommender` trains, which makes a user's vector from the items in the user's history."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distnn import nn
from distnn.autodiff import DifferentiableField, constant
from distnn.autodiff.ops.histories import fading_sums
from distnn.kernels.memory import FLOAT, Array
from distnn.models.ensemble import TableInputs, TabularEnsemble

_DECAYS = (0.0, 0.6, 0.9, 1.0)  # The last event, the last few, about the last ten, and all.
_TOWER_LAYERS = (128,)
_FEATURES_LENGTH = 0.5  # Of the vector of an item that is known by its features alone.
_USER_FEATURES_GAIN = 0.1  # At first a user's features count for less than the history.
_SHARPNESS = 4.5  # A score is this many times a cosine, which bounds what a few events can claim.
_RATING_GAIN = 2.5
_NEUTRAL_EVENTS = 5  # A mean of a user's ratings is taken as if there were so many more, each as expected.


class Contexts(NamedTuple):
    """Spans of events, from `starts` up to `stops`. An event has a row among the items' vectors, and a weight.

    With ratings it also has a `surprise`: its rating less the item's mean, in standard deviations of all ratings.
    """

    rows: Array
    weights: Array
    surprises: Array | None
    starts: Array
    stops: Array

    def sums(self, vectors: DifferentiableField, decays: Array) -> DifferentiableField:
        weights = self.weights if self.surprises is None else self.weights * self.surprises
        return fading_sums(vectors, self.rows, weights, self.starts, self.stops, decays)

    def totals(self, weights: Array, decays: Array) -> Array:
        one = constant(np.ones((1, 1), FLOAT))
        return fading_sums(one, np.zeros_like(self.rows), weights, self.starts, self.stops, decays).forward

    def leniency(self) -> Array:
        """Returns how far each context's ratings lie above the items' means."""
        assert self.surprises is not None
        total, count = (self.totals(self.weights * each, np.ones(1)).ravel() for each in (self.surprises, 1))
        return total / (count + _NEUTRAL_EVENTS)


class HistoryNetwork(nn.Module):
    """Mixes means of a history's item vectors. If the events have an order, the means fade at several rates.

    No user has weights of their own, so a new user needs no training. Features go through a small network for each
    side. An item's embedding is not held here, as a fitted model keeps the finished vectors.
    """

    def __init__(self, width: int, ordered: bool, users: TableInputs | None, items: TableInputs | None) -> None:
        super().__init__()
        self.ordered, self.decays = ordered, np.array(_DECAYS if ordered else _DECAYS[-1:], FLOAT)
        self.mix = nn.Linear(len(self.decays) * width, width)
        self.mix.load_state_dict(
            {"weight": np.tile(np.eye(width), len(self.decays)) / len(self.decays), "bias": np.zeros(width)}
        )
        self.user_tower, self.item_tower = (
            None if inputs is None else TabularEnsemble(inputs, _TOWER_LAYERS, 0.0, 1, width, False)
            for inputs in (users, items)
        )

    def item_vectors(self, embeddings: Any, trust: Array, features: Sequence[Any]) -> DifferentiableField:
        """An embedding gives only a direction, and `trust`, from 0 to 1, its length. Features make up for the rest."""
        vectors = _scaled(embeddings, trust[:, None])
        if self.item_tower is None:
            return vectors
        return vectors + _scaled(self.item_tower(*features), _FEATURES_LENGTH * np.sqrt(1 - trust[:, None] ** 2))

    def forward(
        self, vectors: DifferentiableField, contexts: Contexts, features: Sequence[Any], owners: Array
    ) -> DifferentiableField:
        """Returns a vector for each context. `owners` has its user's row among the `features`."""
        has_ratings = contexts.surprises is not None
        counts = contexts.totals(contexts.weights, self.decays) + (_NEUTRAL_EVENTS if has_ratings else 1)
        users = self.mix((contexts.sums(vectors, self.decays) * (1 / counts)).flatten(1))
        if self.user_tower is not None:
            users = users + nn.functional.embedding(owners, self.user_tower(*features)) * _USER_FEATURES_GAIN
        return users * _RATING_GAIN if has_ratings else _scaled(users, _SHARPNESS)


def _scaled(rows: DifferentiableField, length: Any) -> DifferentiableField:
    return rows * ((rows.square().sum(1, keepdim=True) + 1e-6).rsqrt() * length)
