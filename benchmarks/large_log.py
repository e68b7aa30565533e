"""NeuralRecommender on a large generated log, beside implicit ALS: the times of the fit and of recommendForAllUsers.

Each gets a fresh application on local[2], and is timed from the call. Every item is in one of 500 groups, and a user
takes four items in five from two groups of their own, by popularity. The hit ratio is that of one more such event for
a sample of the users, among ten recommended items. ALS has a block for each core, and otherwise its defaults.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.recommendation import ALS
from pyspark.sql import functions as F

from benchmarks import spark_support as support
from distnn.spark import NeuralRecommender

MODELS = ("distnn", "distnn-time", "ALS-10", "ALS-64")
GROUPS, EVENTS_PER_USER, TESTED_USERS, TOP = 500, 10, 10_000, 10


def add_arguments(parser):
    parser.add_argument("--events", type=int, default=10_000_000, help=f"a user has {EVENTS_PER_USER} on average")
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="ALS's number is its rank")
    parser.add_argument("--share", type=float, default=1.0, help="of the users to recommend for")
    parser.add_argument("--memory", default="8g", help="for the JVM")


def run(args):
    with tempfile.TemporaryDirectory() as scratch:
        write_log(Path(scratch), args.events, args.items)
        for name in args.models:
            yield {"model": name, **support.in_new_process(_application, name, Path(scratch), args)}


def write_log(folder, events, items):
    rng, users = np.random.default_rng(0), events // EVENTS_PER_USER
    tastes = rng.integers(GROUPS, size=(users, 2))

    def draw(owners):
        own = tastes[owners, rng.integers(2, size=len(owners))]
        groups = np.where(rng.random(len(owners)) < 0.8, own, rng.integers(GROUPS, size=len(owners)))
        ranks = ((items // GROUPS + 1) ** rng.random(len(owners))).astype(int) - 1
        return pa.table(
            {"user": owners, "item": ranks * GROUPS + groups, "time": rng.integers(2**30, size=len(owners))}
        )

    activity = rng.lognormal(size=users)
    owners = np.concatenate([np.arange(users), rng.choice(users, events - users, p=activity / activity.sum())])
    pq.write_table(draw(rng.permutation(owners)), folder / "train.parquet", row_group_size=250_000)
    pq.write_table(draw(np.arange(min(users, TESTED_USERS))), folder / "test.parquet")


def _application(name, folder, args):
    with support.default_session(args.memory) as spark, support.worker_peaks() as peaks:
        train, test = (spark.read.parquet((folder / f"{part}.parquet").as_uri()) for part in ("train", "test"))
        model, fit_s = support.timed(_stage(name).fit, train.withColumn("rating", F.lit(1.0)))
        users = spark.range(round(args.share * args.events / EVENTS_PER_USER)).toDF("user")
        lists = model.recommendForAllUsers(TOP) if args.share == 1 else model.recommendForUserSubset(users, TOP)
        _, recommend_s = support.timed(lists.write.parquet, path := (folder / name).as_uri())
        hits = (
            spark.read.parquet(path).join(test, "user").select(F.array_contains("recommendations.item", F.col("item")))
        )
        hit_ratio = float(np.mean(hits.collect()))
    return {"fit_s": fit_s, "recommend_s": recommend_s, "hit_ratio": hit_ratio, "worker_mib": max(peaks, default=0)}


def _stage(name):
    if name.startswith("distnn"):
        return NeuralRecommender(timeCol="time" if name == "distnn-time" else None)
    return ALS(implicitPrefs=True, rank=int(name[4:]), numUserBlocks=2, numItemBlocks=2, seed=0)
