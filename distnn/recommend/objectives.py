"""What a recommender learns from a batch of histories: to predict some of each user's events from the others.

Without an order, a random share of the events is hidden. With one, a history is cut at random places, and the next few
events are predicted. Ratings have a squared error. Other events have a softmax over a sample of the catalogue, which
every replica draws alike and no other row of the batch is part of. So a row's loss does not depend on the replicas.

Where the vectors have a second part, that learns by ALS's squared error, which ranks better on dense logs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from distnn import nn
from distnn.autodiff import DifferentiableField, stack
from distnn.autodiff.ops.dense import SparseField
from distnn.autodiff.ops.histories import log_partition, pair_products
from distnn.autodiff.ops.indexing import SparseParameter, embedding, sum_by_bag
from distnn.data.values import Values, offsets_of, take
from distnn.kernels.memory import FLOAT, Array
from distnn.kernels.sparse import SparseRows
from distnn.models.histories import Contexts, HistoryNetwork
from distnn.nn.layers.basic import Constant
from distnn.nn.random import generator, shared_generator
from distnn.recommend.histories import Histories

_SHOWN, _SHOWN_IN_ORDER = 0.6, 0.8  # The share of a context's events that the network sees.
_CUT_SHARE, _LEAST_CUTS = 0.3, 1.5
_NEXT_WEIGHTS = np.array([1.0, 0.5, 0.25], FLOAT)  # Of the events after a cut.
_LENGTH_POWER = 0.6  # A user weighs this power of their events, so that a few busy ones do not decide the model.
_HALF_TRUSTED = 12  # With so many users, an item's embedding has half of its full squared length.
_AS_NEW = 0.15  # The share of users and items that a step knows by their features alone, if they have any.
_CONFIDENCE, _PENALTY = 2.0, 3.0  # In the squared error, an event's extra weight, and that of an item's length.
_INITIAL_SCALE = 0.1


class _Questions(NamedTuple):
    """Contexts with the user of each, and the events to predict, each with its context and its weight in the loss."""

    contexts: Contexts
    owners: Array
    events: Array
    asked_by: Array
    weights: Array


def contexts_of(histories: Histories, priors: Array, spread: float | None) -> Contexts:
    """Returns each whole history as a context. `spread` is the ratings' standard deviation, or None without ratings."""
    items, values, bounds = histories.items, histories.values, (histories.offsets[:-1], histories.offsets[1:])
    if spread is None:
        return Contexts(items, np.log2(1 + values), None, *bounds)
    return Contexts(items, np.ones_like(values), (values - priors[items]) / FLOAT.type(spread), *bounds)


class Learner(nn.Module):
    """Trains a `HistoryNetwork` and the items' embeddings. For each user it returns the summed loss and its weight.

    `users` counts each item's users. `priors` are the items' scores before anything is known of a user, and `features`
    their encoded features. `samples` says about how many items a step samples for each part of the vectors.
    """

    def __init__(
        self,
        network: HistoryNetwork,
        users: Array,
        priors: Array,
        features: Sequence[Values],
        spread: float | None,
        samples: Sequence[int],
    ) -> None:
        super().__init__()
        self.network, self.spread, self.samples = network, spread, list(samples)
        self.embeddings = SparseParameter(
            generator().standard_normal((len(users), network.width), FLOAT) * FLOAT.type(_INITIAL_SCALE)
        )
        self.priors, self.trust = Constant(priors), Constant(np.sqrt(users / (users + _HALF_TRUSTED)))
        # Each item has a stretch of whole numbers, one for each of its users.
        self.stretches = Constant(offsets_of(users))
        self.features = list(map(_ConstantRows, features))

    def item_vectors(self, items: Array) -> list[DifferentiableField]:
        trust = self.trust.value[items]
        if self.training and self.features:
            trust = trust * (generator().random(len(items)) >= _AS_NEW)
        features = [each.take(items) for each in self.features]
        return self.network.item_vectors(embedding(items, self.embeddings), trust, features)

    def forward(self, items: SparseField, values: SparseField, *features: DifferentiableField) -> DifferentiableField:
        histories = Histories.from_rows(items.rows, values.rows)
        samples = list(map(self._sample, self.samples))
        used = [histories.items, *(items for items, _ in samples)]
        touched, rows = np.unique(np.concatenate(used), return_inverse=True)
        rows, *sampled_rows = np.split(rows, np.cumsum(list(map(len, used[:-1]))))
        whole = contexts_of(histories, self.priors.value, self.spread)._replace(rows=rows)
        contexts, owners, events, asked_by, weights = self._ask(histories, whole)

        vectors, priors = self.item_vectors(touched), self.priors.value[touched]
        users = self.network(vectors, contexts, features, owners)
        scores = pair_products(users[0], asked_by, vectors[0], rows[events])
        if whole.surprises is not None:
            losses = (scores - (whole.surprises[events] - contexts.leniency()[asked_by])).square()
        else:
            barred = self._seen(histories, contexts, sampled_rows[0], len(touched))
            offsets = priors[sampled_rows[0]] - np.log(samples[0][1])
            all_items = log_partition(users[0], embedding(sampled_rows[0], vectors[0]), offsets, barred)
            losses = nn.functional.softplus(all_items[asked_by] - scores - priors[rows[events]])
        totals = sum_by_bag(stack([losses * weights, weights], 1), histories.owners[events], len(histories))
        if len(users) == 1:
            return totals
        sample = embedding(sampled_rows[1], vectors[1]) * (samples[1][1][:, None] ** -0.5).astype(FLOAT)
        errors = self._squared_errors(histories, whole, events, users[1], vectors[1], sample)
        return totals + errors * np.array([1, 0], FLOAT)

    def _squared_errors(
        self,
        histories: Histories,
        whole: Contexts,
        hidden: Array,
        users: DifferentiableField,
        items: DifferentiableField,
        sample: DifferentiableField,
    ) -> DifferentiableField:
        """Returns a column of the users' errors: a hidden item should score 1, and one outside the history 0.

        The squares of all scores come from the Gram matrix of the `sample`, and those of the history are taken back.
        """
        scores, confidence = pair_products(users, histories.owners, items, whole.rows), np.zeros_like(whole.weights)
        confidence[hidden] = 1 + _CONFIDENCE * whole.weights[hidden]
        ends = self.stretches.value
        shares = (_PENALTY / (ends[histories.items + 1] - ends[histories.items])).astype(FLOAT)
        own = (scores - 1).square() * confidence - scores.square() + items.square().sum(1)[whole.rows] * shares
        everything = ((users @ (sample.transpose(0, 1) @ sample)) * users).sum(1, keepdim=True)
        errors = everything + sum_by_bag(own.unsqueeze(1), histories.owners, len(histories))
        return errors * _event_weights(histories.lengths[:, None])

    def _sample(self, count: int) -> tuple[Array, Array]:
        """Returns items that lie at equal steps along the stretches, and the chance that each had of being taken."""
        ends = self.stretches.value
        if len(ends) - 1 <= count:
            return np.arange(len(ends) - 1), np.ones(len(ends) - 1)
        step = ends[-1] / count
        points = ((np.arange(count) + shared_generator().random()) * step).astype(np.int64)
        items = np.unique(np.searchsorted(ends, points.clip(max=ends[-1] - 1), "right") - 1)
        return items, np.minimum(1, (ends[items + 1] - ends[items]) / step)

    def _ask(self, histories: Histories, whole: Contexts) -> _Questions:
        rng, owners, lengths = generator(), histories.owners, histories.lengths[histories.owners]
        is_shown = rng.random(len(owners)) < (_SHOWN_IN_ORDER if self.network.ordered else _SHOWN)
        if self.network.user_tower is not None:
            is_shown &= (rng.random(len(histories)) >= _AS_NEW)[owners]
        contexts = whole._replace(weights=whole.weights * is_shown)
        weights = whole.weights * _event_weights(lengths)
        if not self.network.ordered:
            hidden = np.flatnonzero(~is_shown)
            return _Questions(contexts, np.arange(len(histories)), hidden, owners[hidden], weights[hidden])
        chances = np.clip(_LEAST_CUTS / lengths, _CUT_SHARE, 1).astype(FLOAT)
        cuts = np.flatnonzero(rng.random(len(owners)) < chances)
        asked_by, ahead = np.nonzero(np.arange(len(_NEXT_WEIGHTS)) < (lengths - histories.positions)[cuts, None])
        events, contexts = cuts[asked_by] + ahead, contexts._replace(starts=whole.starts[owners[cuts]], stops=cuts)
        return _Questions(contexts, owners[cuts], events, asked_by, (weights / chances)[events] * _NEXT_WEIGHTS[ahead])

    def _seen(self, histories: Histories, contexts: Contexts, sampled_rows: Array, rows: int) -> tuple[Array, Array]:
        """Returns each user's sampled items that are in the context. Without an order, no item can come twice."""
        if self.network.ordered:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        places = np.full(rows, -1)
        places[sampled_rows] = np.arange(len(sampled_rows))
        seen = np.flatnonzero((places[contexts.rows] >= 0) & (contexts.weights > 0))
        return histories.owners[seen], places[contexts.rows[seen]]


def _event_weights(lengths: Array) -> Array:
    return (lengths ** (_LENGTH_POWER - 1)).astype(FLOAT)


class LearnerLoss(nn.Loss):
    """Adds up what a `Learner` returns."""

    def total(self, output: Any, *labels: Any, weights: ArrayLike | None = None) -> tuple[DifferentiableField, float]:
        return output[:, 0].sum(), float(output.forward[:, 1].sum(dtype=np.float64))


class _ConstantRows(nn.Module):
    """Holds dense or sparse rows as constants, which a task's replicas share."""

    def __init__(self, rows: Values) -> None:
        super().__init__()
        self.width = rows.width if isinstance(rows, SparseRows) else None
        arrays = (rows.offsets, rows.indices, rows.values) if isinstance(rows, SparseRows) else (rows,)
        self.parts = list(map(Constant, arrays))

    def take(self, rows: Array) -> Values:
        first, *others = (each.value for each in self.parts)
        return take(first if self.width is None else SparseRows(first, others[0], others[1], self.width), rows)
