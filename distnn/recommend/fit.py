"""The steps of a recommender's fit that need no Spark: sizing it, building its network, and calibrating the result."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distnn import optim
from distnn.autodiff import no_gradient
from distnn.data.arrow import Columns
from distnn.kernels.memory import Array
from distnn.kernels.top_k import top_k
from distnn.models.ensemble import TableInputs
from distnn.models.histories import HistoryNetwork
from distnn.nn.predicting import in_chunks
from distnn.nn.random import drawing_from
from distnn.recommend.histories import Histories
from distnn.recommend.model import Arrays, FittedRecommender, Scoring, user_factors
from distnn.recommend.objectives import Learner
from distnn.tabular.defaults import Training
from distnn.tabular.model import TableEncoder
from distnn.train.course import Course

HELD_EVERY, MOST_HELD = 10, 5  # A held-out user gives one event in ten, from the end of the history, and at most five.

_USUAL_EVENTS, _USUAL_STEP_EVENTS, _USUAL_STEPS = 100_000, 4096, 450
_MOST_STEP_EVENTS, _LEAST_USERS, _LEAST_PASSES, _ROUNDS = 2**16, 16, 5, 10
_NEGATIVES_PER_EVENT, _LEAST_NEGATIVES, _MOST_NEGATIVES = 32, 512, 2048
_RATE, _DENSE_RATE_FACTOR, _WARMUP_STEPS = 0.03, 0.1, 10
_TOWER_DECAY, _RATING_MIX_FACTOR = 1.0, 0.001
_HELD_SHARE, _LEAST_MISSED_SHARE = 0.03, 0.005
_LEAST_HELD_EVENTS, _MOST_HELD_EVENTS = 200, 4000
_PART_RANK, _DENSE_EVENTS, _MANY_EVENTS = 64, 20, 1_000_000
_USUAL_WEIGHTS, _TRIED_FACTORS = [1.0, 6.0], (1, 0.35, 0.5, 0.7, 1.4, 2, 2.8, 4)
_STANDARD_ERRORS = 1.5
_RANKED = 20
_NEUTRAL_RATINGS = 5  # An item's mean rating is taken as if it had so many more, at the mean of all.
_CHUNK_ITEMS = 4096


class Features(NamedTuple):
    """The encoder of the users' or the items' features, and the sizes of what it gives."""

    encoder: TableEncoder
    inputs: TableInputs


@dataclass(frozen=True)
class Catalogue:
    """The items, with how many users each had, their mean ratings if the log has ratings, and their features."""

    ids: pa.Array
    users: Array
    ratings: Array | None
    features: Columns

    def without(self, hidden: Histories) -> Catalogue:
        """Takes held-out events out of the counts and the means, which would otherwise give them away."""
        counts, sums = (np.bincount(hidden.items, each, len(self.ids)) for each in (None, hidden.values))
        users = np.maximum(self.users - counts, 1)
        if self.ratings is None:
            return replace(self, users=users)
        others = np.where(self.users > counts, (self.ratings * self.users - sums) / users, self.priors()[1])
        return replace(self, users=users, ratings=others)

    def priors(self) -> tuple[Array, float]:
        """Returns each item's score before anything is known of a user, and that of a new item."""
        if self.ratings is None:
            return np.log(self.users / self.users.mean()), 0.0
        mean = float(np.average(self.ratings, weights=self.users))
        return mean + (self.ratings - mean) * self.users / (self.users + _NEUTRAL_RATINGS), mean


@dataclass(frozen=True)
class Design:
    """What a fit's network follows from. `spread` is the ratings' standard deviation, or None without ratings."""

    catalogue: Catalogue
    ordered: bool
    spread: float | None
    user_features: Features | None
    item_features: Features | None

    def learner(self, rank: int, users: int, events: int, seed: int) -> Learner:
        inputs = [each.inputs if each else None for each in (self.user_features, self.item_features)]
        width = rank - (1 if self.spread is None else 2)  # `Scoring` fills the rest of the factors.
        widths = [width // 2, width - width // 2] if _parts(self.ordered, self.spread, users, events) == 2 else [width]
        features = self.item_features.encoder.inputs(self.catalogue.features) if self.item_features else ()
        # Every context is scored against the sample, which so costs about as much as the events themselves.
        negatives = 0 if self.ordered else _NEGATIVES_PER_EVENT * events // users
        negatives = min(max(negatives, _LEAST_NEGATIVES), _MOST_NEGATIVES)
        # In the squared error an item must be sampled about as often as it occurs, or Adam lets it grow in between.
        samples = [] if self.spread else [negatives, max(negatives, _step_events(events) // 2)][: len(widths)]
        with drawing_from(seed):
            network = HistoryNetwork(widths, self.ordered, *inputs)
            return Learner(network, self.catalogue.users, self.catalogue.priors()[0], features, self.spread, samples)

    def fitted(self, learner: Learner, records: list[dict[str, Any]]) -> FittedRecommender:
        (priors, new_prior), items = self.catalogue.priors(), np.arange(len(self.catalogue.ids))
        learner.eval()
        with no_gradient():
            vectors = in_chunks(len(items), _CHUNK_ITEMS, lambda rows: learner.item_vectors(items[rows]))
        scoring = Scoring(self.spread, new_prior, _USUAL_WEIGHTS[: len(vectors)])
        encoders = (each and each.encoder for each in (self.user_features, self.item_features))
        factors = scoring.of_items(vectors, priors)
        return FittedRecommender(learner.network, self.catalogue.ids, factors, records, scoring, *encoders)


def usual_rank(ordered: bool, spread: float | None, users: int, events: int) -> int:
    return _PART_RANK * _parts(ordered, spread, users, events)


def _parts(ordered: bool, spread: float | None, users: int, events: int) -> int:
    """The squared error is for clicks without an order, but on a large, sparse log it only costs time."""
    return 1 if ordered or spread or _MANY_EVENTS <= events < _DENSE_EVENTS * users else 2


def training(
    learner: Learner, users: int, events: int, epochs: int | None, batch_size: int | None, lr: float | None
) -> Training:
    """A larger log gets larger steps, more of them, and fewer passes, down to `_LEAST_PASSES`."""
    batch_size = batch_size or max(round(_step_events(events) * users / events), _LEAST_USERS)
    pass_steps = math.ceil(users / batch_size)
    steps = max(_USUAL_STEPS * (events / _USUAL_EVENTS) ** 0.25, _LEAST_PASSES * pass_steps)
    course = Course(epochs) if epochs else Course(_ROUNDS, math.ceil(steps / _ROUNDS))
    warmup = min(_WARMUP_STEPS, course.rounds * (course.round_steps or pass_steps) / 10)
    rate = optim.Schedule(_RATE if lr is None else lr, warmup=warmup, unit="step")
    groups: dict[str, dict] = {"embeddings": {"lr": rate, "weight_decay": 0.0}}
    if learner.spread is not None:  # For ratings nothing bounds the scores, so growing weights would memorise.
        groups["network.mixes.*.weight"] = {"lr": replace(rate, lr=rate.lr * _RATING_MIX_FACTOR)}
    if learner.network.user_tower or learner.network.item_tower:
        groups["network.*_tower"] = {"weight_decay": _TOWER_DECAY}
    optimizer = optim.AdamW(replace(rate, lr=rate.lr * _DENSE_RATE_FACTOR), (0.9, 0.99), groups=groups)
    return Training(math.ceil(users / pass_steps), course, optimizer)


def topping_up(first: Training, users: int, held_share: float) -> Training | None:
    """Returns a second training, for all the events, unless too few of them were held out to matter."""
    assert isinstance(first.length, Course)
    steps = first.length.rounds * (first.length.round_steps or math.ceil(users / first.batch_size))
    return first._replace(length=Course(1, math.ceil(steps / 2))) if held_share >= _LEAST_MISSED_SHARE else None


def _step_events(events: int) -> int:
    return min(round(_USUAL_STEP_EVENTS * math.sqrt(events / _USUAL_EVENTS)), _MOST_STEP_EVENTS)


def held_out_share(events: int, available: int) -> float:
    """Returns the share of users whose last events calibrate the model. All users together have `available` such."""
    wanted = min(_HELD_SHARE * events, _MOST_HELD_EVENTS, available)
    return wanted / available if wanted >= _LEAST_HELD_EVENTS else 0.0


def calibrated(model: FittedRecommender, known: Histories, hidden: Histories, features: Arrays) -> FittedRecommender:
    """Weighs what is personal in a score against the item's prior, so as to predict `hidden` best from `known`.

    A network that has memorised a small log needs less of it, and one whose bounded scores underfit needs more.
    """
    users, items, width = user_factors(model, known, features), model.item_factors, model.network.width
    if model.scoring.spread is None:
        wanted, had = (each.owners * len(items) + each.items for each in (hidden, known))
        barred, factors = np.divmod(np.setdiff1d(had, wanted), len(items)), []  # An item may come again.
        for part in model.network.parts:
            gains = np.array([_gains(_weighted(users, part, each), items, wanted, barred) for each in _TRIED_FACTORS])
            changes = gains - gains[0]
            # A factor other than 1 must be better by more than chance would make it.
            surely = changes.mean(1) - _STANDARD_ERRORS * changes.std(1) / math.sqrt(len(known))
            factors.append(_TRIED_FACTORS[surely.argmax()])
            users = _weighted(users, part, factors[-1])
    else:
        terms = users[hidden.owners].astype(np.float64) * items[hidden.items]
        own, missed = terms[:, :width].sum(1), hidden.values - terms[:, width:].sum(1)
        factors = [np.clip((own * missed).sum() / ((own * own).sum() or 1), 0, 2)]
    return replace(
        model, scoring=replace(model.scoring, personal=np.multiply(model.scoring.personal, factors).tolist())
    )


def _weighted(users: Array, part: slice, factor: float) -> Array:
    users = users.copy()
    users[:, part] *= factor
    return users


def _gains(users: Array, items: Array, wanted: Array, barred: tuple[Array, Array]) -> Array:
    """Returns each user's discounted gain. A `wanted` pair is given as `user * len(items) + item`."""
    places, _ = top_k(users, items, _RANKED, barred)
    hits = np.isin(np.arange(len(users))[:, None] * len(items) + places, wanted) & (places >= 0)
    return (hits / np.log2(2 + np.arange(hits.shape[1]))).sum(1)
