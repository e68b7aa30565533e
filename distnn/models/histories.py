"""The network that `NeuralRecommender` trains, which makes a user's vector from the items in the user's history."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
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
_FREE_SCALE = 0.1  # With it, the part with free lengths can start and learn as the other does.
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

    A vector has a part for each of `widths`. In the first, an item has a fixed length, and its features a share. A
    second part, if there is one, has free lengths, as in a matrix factorisation.
    """

    def __init__(
        self, widths: Sequence[int], ordered: bool, users: TableInputs | None, items: TableInputs | None
    ) -> None:
        super().__init__()
        self.ordered, self.decays = ordered, np.array(_DECAYS if ordered else _DECAYS[-1:], FLOAT)
        self.width, self.parts = sum(widths), [slice(*span) for span in pairwise(accumulate(widths, initial=0))]
        self.mixes = [_mean_of(len(self.decays), width) for width in widths]
        self.user_tower, self.item_tower = (
            None if inputs is None else TabularEnsemble(inputs, _TOWER_LAYERS, 0.0, 1, width, False)
            for inputs, width in ((users, self.width), (items, widths[0]))
        )

    def split(self, vectors: Any) -> list[Any]:
        return [vectors[:, part] for part in self.parts] if len(self.parts) > 1 else [vectors]

    def item_vectors(self, embeddings: Any, trust: Array, features: Sequence[Any]) -> list[DifferentiableField]:
        """Returns the parts. `trust`, from 0 to 1, is the length of the first, and features make up for the rest."""
        first, *others = self.split(embeddings)
        first = _scaled(first, trust[:, None])
        if self.item_tower is not None:
            first = first + _scaled(self.item_tower(*features), _FEATURES_LENGTH * np.sqrt(1 - trust[:, None] ** 2))
        return [first, *(each * _FREE_SCALE for each in others)]

    def forward(
        self, items: Sequence[DifferentiableField], contexts: Contexts, features: Sequence[Any], owners: Array
    ) -> list[DifferentiableField]:
        """Returns the parts of each context's vector. `owners` has its user's row among the `features`."""
        has_ratings = contexts.surprises is not None
        counts = contexts.totals(contexts.weights, self.decays) + (_NEUTRAL_EVENTS if has_ratings else 1)
        sums = (contexts.sums(part, self.decays) * counts**-power for part, power in zip(items, (1, 0.5)))
        users = [mix(each.flatten(1)) for mix, each in zip(self.mixes, sums)]
        if self.user_tower is not None:
            own = nn.functional.embedding(owners, self.user_tower(*features)) * _USER_FEATURES_GAIN
            users = [each + part for each, part in zip(users, self.split(own))]
        return [users[0] * _RATING_GAIN] if has_ratings else list(map(_scaled, users, (_SHARPNESS, 1.0)))


def _mean_of(count: int, width: int) -> nn.Linear:
    """Returns a layer that starts as the mean of `count` vectors."""
    layer = nn.Linear(count * width, width)
    layer.load_state_dict({"weight": np.tile(np.eye(width), count) / count, "bias": np.zeros(width)})
    return layer


def _scaled(rows: DifferentiableField, length: Any) -> DifferentiableField:
    return rows * ((rows.square().sum(1, keepdim=True) + 1e-6).rsqrt() * length)
