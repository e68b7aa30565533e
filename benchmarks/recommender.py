"""NeuralRecommender's NDCG@10 on a log, beside the best of a grid of implicit ALS, and the most popular items.

The log is a Parquet file with the columns `user` and `item`, and for the split "last", `time`. "random" holds out a
fifth of the distinct pairs. "last" holds out each user's last event, drawn at random among those of one time, and
gives distnn `timeCol`. Every item that the user has not had is ranked. ALS's setting is chosen on the test rows, and
distnn has its defaults. Then each is fitted in a fresh application on local[2], and timed from the call.
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from pyspark.ml.recommendation import ALS

from benchmarks import spark_support as support
from distnn.spark import NeuralRecommender

SPLITS, TOP = ("random", "last"), 10
GRID = {"rank": (16, 64, 128), "regParam": (0.1, 0.5), "alpha": (1.0, 8.0)}


def add_arguments(parser):
    parser.add_argument("log", help="a Parquet file")
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=SPLITS)
    parser.add_argument("--models", nargs="+", choices=("distnn", "ALS"), default=("distnn", "ALS"))
    parser.add_argument("--seed", type=int, default=0, help="of the split")


def run(args):
    for name in args.splits:
        train, test = split(pd.read_parquet(args.log), name, args.seed)
        popular = train.groupby("item").user.nunique().sort_values(ascending=False, kind="stable").index
        had = train.groupby("user").item.agg(set)
        lists = {user: list(itertools.islice((i for i in popular if i not in own), TOP)) for user, own in had.items()}
        yield {"split": name, "model": "most popular", "ndcg": ndcg(lists, test)}
        with tempfile.TemporaryDirectory() as folder:
            train.to_parquet(path := Path(folder, "train.parquet"), index=False)
            if "distnn" in args.models:
                yield {"split": name, "model": "distnn", **support.in_new_process(_ours, path, test)}
            if "ALS" in args.models:
                settings = [dict(zip(GRID, values)) for values in itertools.product(*GRID.values())]
                best = max(support.in_new_process(_als, path, test, settings), key=lambda each: each["ndcg"])
                [fresh] = support.in_new_process(_als, path, test, [{key: best[key] for key in GRID}])
                yield {"split": name, "model": "ALS", **fresh}


def split(log, name, seed):
    """Ids become whole numbers, as ALS needs. Users who have no training event are not tested."""
    rng = np.random.default_rng(seed)
    events = pd.DataFrame({column: pd.factorize(log[column], sort=True)[0] for column in ("user", "item")})
    if name == "random":
        events = events.drop_duplicates()
        is_test = rng.random(len(events)) < 0.2
    else:
        events = events.assign(time=log.time.to_numpy()).sample(frac=1, random_state=rng)
        events = events.sort_values("time", kind="stable")
        is_test = ~events.duplicated("user", keep="last")
    return events[~is_test], events[is_test & events.user.isin(events.user[~is_test])]


def ndcg(lists, test):
    """The mean over the tested users, as RankingEvaluator's `ndcgAtK` has it."""
    gains = 1 / np.log2(2 + np.arange(TOP))
    wanted = test.groupby("user").item.agg(set).items()
    found = [
        sum(g for g, item in zip(gains, lists[user]) if item in own) / gains[: len(own)].sum() for user, own in wanted
    ]
    return float(np.mean(found))


def _ours(path, test):
    with support.default_session("4g") as spark:
        train = spark.read.parquet(path.as_uri())
        stage = NeuralRecommender(
            timeCol="time" if "time" in train.columns else None, trainerOptions={"progress": False}
        )
        model, fit_s = support.timed(stage.fit, train)
        lists = model.recommendForAllUsers(TOP, exclude=train).select("user", "recommendations.item").collect()
        return {"ndcg": ndcg(dict(lists), test), "fit_s": fit_s}


def _als(path, test, settings):
    """ALS cannot exclude items, so its factors are ranked here. With a block for each core it is at its fastest."""
    results, had = [], pd.read_parquet(path)
    with support.default_session("4g") as spark:
        train = spark.read.parquet(path.as_uri()).selectExpr("*", "1.0F rating")
        for each in settings:
            stage = ALS(implicitPrefs=True, numUserBlocks=2, numItemBlocks=2, seed=0, **each)
            model, fit_s = support.timed(stage.fit, train)
            users, items = (
                frame.toPandas().set_index("id").features for frame in (model.userFactors, model.itemFactors)
            )
            scores = np.stack(users) @ np.stack(items).T
            scores[users.index.get_indexer(had.user), items.index.get_indexer(had.item)] = -np.inf
            lists = dict(zip(users.index, items.index.to_numpy()[np.argsort(-scores)[:, :TOP]]))
            results.append({"ndcg": ndcg(lists, test), "fit_s": fit_s, **each})
    return results
