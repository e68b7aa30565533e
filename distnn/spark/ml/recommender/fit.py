"""Fits a recommender to a DataFrame of events, as an estimator's Params say."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from distnn.data.arrow import Columns
from distnn.data.columns import plain_errors, store
from distnn.data.summary import Packed, no_rows, pack
from distnn.recommend import fit as recipe
from distnn.recommend.fit import Catalogue, Design, Features
from distnn.recommend.histories import MOST_ITEMS, Histories
from distnn.recommend.model import FittedRecommender
from distnn.recommend.objectives import Learner, LearnerLoss
from distnn.spark.engine import Engine
from distnn.spark.frames import EncodedFrame, kept, release
from distnn.spark.memory import check_fits
from distnn.spark.ml.fit import category_options, engine_for, survey
from distnn.spark.ml.params import changed_params
from distnn.spark.ml.recommender.events import ITEM, ITEMS, RATING, USER, USERS, VALUES, Log, partitions_for
from distnn.spark.ml.recommender.factors import collected, item_places, pinned_users, user_table
from distnn.spark.ml.rows import reading, rows_checksum
from distnn.spark.ml.schema import feature_roles
from distnn.spark.trainer import SparkTrainer
from distnn.tabular.defaults import Training
from distnn.tabular.fit import TableRoles, fit_encoder, table_inputs
from distnn.tabular.model import TableEncoder
from distnn.train import fingerprint
from distnn.train.history import History
from distnn.train.trainer import without_hints

_HELD = "distnn_held"
_DRAWS = 2**30
_TRAINING_COPIES = 7  # A task has the weights and Adam's two moments, a snapshot of those, and one being sent.
_NOT_IN_FOLDERS = {"trainerOptions", "checkpointDir", "coldStartStrategy", "predictionCol"}


def fit_recommender(stage: Any, df: DataFrame) -> tuple[FittedRecommender, DataFrame, History]:
    """Returns the model, its users' factors, and the record of its training."""
    engine, log = engine_for(stage, df), Log.of(df, stage)
    of_users, of_items = feature_roles(df, stage)
    rows, spread = log.measure(engine)
    ordered = "time" in log.columns
    partitions = partitions_for(engine, rows)
    with ExitStack() as cleanup:

        def cached(frame: DataFrame) -> DataFrame:
            cleanup.callback(release, frame)
            return kept(frame)

        events = cached(log.events(partitions))
        counts = events.agg(F.count_if(F.col("age") == 1), F.count("*"), F.countDistinct(ITEM))
        [(users, count, item_count)] = engine.run("counting the users and items", counts.collect)
        rank = stage.getRank() or recipe.usual_rank(ordered, spread, users, count)
        _check_size(engine, item_count, rank, stage.getReplicas())
        items = log.items(events, of_items.features)
        items = cached(items.repartition(partitions, ITEM)) if of_items.features else items
        catalogue = _catalogue(engine, items, of_items, log.has_ratings)
        places = item_places(df.sparkSession, catalogue.ids)
        histories = cached(log.histories(events, places, of_users.features, partitions))
        marked = _mark_held_out(engine, histories, count, stage.getSeed())

        features = _features(engine, stage, histories, of_users), _features(engine, stage, items, of_items)
        design = Design(catalogue, ordered, spread, *features)
        model, history = _fit(engine, stage, design, marked, rank, (users, count))
        return model, pinned_users(engine, user_table(histories, model, of_users.features)), history


def _fit(
    engine: Engine, stage: Any, design: Design, histories: DataFrame, rank: int, sizes: tuple[int, int]
) -> tuple[FittedRecommender, History]:
    """Trains without the held-out events, calibrates on them, and trains on all. `sizes` counts users and events."""
    held = collected(engine, histories.where(F.col(_HELD) > 0), USER, "reading the held-out events")
    known, hidden = _split(held) if held else (Histories.empty(0), Histories.empty(0))
    first = replace(design, catalogue=design.catalogue.without(hidden))
    learner = first.learner(rank, *sizes, stage.getSeed())
    encoder = design.user_features.encoder if design.user_features else None
    training = recipe.training(learner, *sizes, stage.getEpochs(), stage.getBatchSize(), stage.getLearningRate())
    history = _train(engine, stage, learner, training, histories, encoder)
    model = first.fitted(learner, history.epochs)
    if held:
        model = recipe.calibrated(model, known, hidden, [held[name] for name in (encoder.names if encoder else [])])
    if not (top_up := recipe.topping_up(training, sizes[0], len(hidden.items) / sizes[1])):
        return model, history
    weights, learner = learner.state_dict(), design.learner(rank, *sizes, stage.getSeed())
    learner.load_state_dict(weights)
    more = _train(engine, stage, learner, top_up, histories.withColumn(_HELD, F.lit(0)), encoder)
    records = [*history.epochs, *({**each, "epoch": len(history.epochs) + 1} for each in more.epochs)]
    whole = design.fitted(learner, records)
    history = History(records, replicas=more.replicas, restart_causes=history.restart_causes + more.restart_causes)
    return replace(whole, scoring=replace(whole.scoring, personal=model.scoring.personal)), history


def _check_size(engine: Engine, count: int, rank: int, replicas: int | None) -> None:
    if not count:
        raise no_rows("training")
    if count > MOST_ITEMS:
        raise ValueError(f"The log has {count:,} items, and the limit is {MOST_ITEMS:,}. Leave out the rarest.")
    subject, size = f"The table of {count:,} items with rank={rank}", 4 * count * rank
    check_fits(engine, subject, _TRAINING_COPIES * size, replicas, "lower rank, or leave out rare items")


def _catalogue(engine: Engine, items: DataFrame, roles: TableRoles, has_ratings: bool) -> Catalogue:
    columns = collected(engine, items, ITEM, "reading the items") or {}
    ratings = columns[RATING].to_numpy() if has_ratings else None
    return Catalogue(
        columns[ITEM], columns[USERS].to_numpy(), ratings, {name: columns[name] for name in roles.features}
    )


def _mark_held_out(engine: Engine, histories: DataFrame, events: int, seed: int) -> DataFrame:
    """Adds how many of each user's last events are held out."""
    length = F.size(ITEMS)
    spare = F.when(length > 1, F.least(F.ceil(length / recipe.HELD_EVERY), F.lit(recipe.MOST_HELD))).otherwise(0)
    [[available]] = engine.run("reading the histories", histories.agg(F.sum(spare)).collect)
    draw = F.pmod(F.xxhash64(USER, F.lit(str(seed))), F.lit(_DRAWS))
    is_held = draw < round(recipe.held_out_share(events, available) * _DRAWS)
    return histories.withColumn(_HELD, F.when(is_held, spare).otherwise(0))


def _features(engine: Engine, stage: Any, df: DataFrame, roles: TableRoles) -> Features | None:
    if not roles.features:
        return None
    with reading(engine, [df], roles) as (rows,), plain_errors():
        roles, statistics, _ = survey(roles, rows, None)
        encoder = fit_encoder(roles, statistics, category_options(stage, rows, roles, statistics))
        return Features(encoder, table_inputs(encoder, statistics))


def _train(
    engine: Engine, stage: Any, learner: Learner, training: Training, histories: DataFrame, encoder: TableEncoder | None
) -> History:
    batch_size, course, optimizer = training
    names = [ITEMS, VALUES, _HELD, *(encoder.names if encoder else [])]
    options = {"exchange": "auto", **(stage.getTrainerOptions() or {})}
    options |= {"batch_size": batch_size, "replicas": stage.getReplicas(), "seed": stage.getSeed()}
    if folder := stage.getCheckpointDir():
        facts = sorted((name, repr(stage._value(name))) for name in changed_params(stage) - _NOT_IN_FOLDERS)
        rows = [rows_checksum(engine.run, histories, names)]
        options["checkpoint_dir"] = fingerprint.run_folder(folder, learner, facts, rows, [])
    trainer = without_hints(SparkTrainer(learner, LearnerLoss(), optimizer, **options), ["batch_size", "replicas"])
    return trainer.fit(EncodedFrame(engine.frame(histories, names), partial(_encode, encoder)), course)


def _split(columns: Columns) -> tuple[Histories, Histories]:
    return Histories.from_arrow(columns[ITEMS], columns[VALUES]).split(columns[_HELD].to_numpy())


def _encode(encoder: TableEncoder | None, batches: Iterable[Columns], source: str) -> Iterator[Packed]:
    for columns in batches:
        events = [store("The events", rows) for rows in _split(columns)[0].to_rows()]
        yield pack([*events, *(encoder.read(columns) if encoder else [])], [])
