import datetime
import decimal
import gc
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RankingEvaluator, RegressionEvaluator
from pyspark.ml.recommendation import ALS
from pyspark.ml.tuning import TrainValidationSplit
from pyspark.sql import functions as F

from benchmarks import spark_support
from distnn.callbacks import Callback
from distnn.interop import load_recommender, load_stage
from distnn.spark import NeuralRecommender, NeuralRecommenderModel
from tests.recommend import logs
from tests.spark.fits import assert_idle, cached_rdds, wait_for_slots, wait_until

slow = pytest.mark.slow
LOG = logs.tastes()
FEATURES = {"userFeaturesCols": ["club"], "itemFeaturesCols": ["genre"]}


def recommender(**params):
    return NeuralRecommender(**{"trainerOptions": {"progress": False}, **params})


def matrix(factors):
    rows = sorted(factors.collect())
    return pd.DataFrame([row.features for row in rows], [row.id for row in rows], dtype=np.float32)


def lists(found):
    return {key: [tuple(each) for each in own] for key, own in found.collect()}


def bits(model):
    return matrix(model.userFactors).to_numpy().tobytes(), model.stage.item_factors.tobytes()


def assert_best(found, scores, k):
    """`scores` has a row for each key, with NaN for what is excluded."""
    assert found.keys() == set(scores.index)
    for key, own in found.items():
        ids, values = map(list, zip(*own))
        row = scores.loc[key]
        np.testing.assert_allclose(values, row.nlargest(k), atol=1e-4)
        np.testing.assert_allclose(values, row[ids], atol=1e-4)
        assert len(set(ids)) == k


@pytest.fixture(scope="module")
def saved(sessions, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("recommender") / "model")
    recommender().fit(sessions.get().createDataFrame(LOG)).save(folder)
    return folder


@pytest.fixture
def model(spark, saved):
    return NeuralRecommenderModel.load(saved)


def test_every_search_agrees_with_the_products_of_the_factors(spark, model):
    clicks, users, items = spark.createDataFrame(LOG), matrix(model.userFactors), matrix(model.itemFactors)
    scores = users @ items.T
    unseen = scores.mask(pd.crosstab(LOG.user, LOG.item) > 0)
    found = lists(model.recommendForAllUsers(5, exclude=clicks))
    assert_best(found, unseen, 5)
    assert (
        np.mean([item % logs.TASTES == int(user[1:]) % logs.TASTES for user in found for item, _ in found[user]]) > 0.99
    )
    assert_best(lists(model.recommendForAllItems(4, exclude=clicks)), unseen.T, 4)

    some = spark.createDataFrame([("u1", 3), ("u1", 3), ("u7", 9), ("new", 999), (None, None)], "user string, item int")
    assert_best(lists(model.recommendForUserSubset(some, 10**12)), scores.loc[["u1", "u7"]], logs.ITEMS)
    assert_best(lists(model.recommendForItemSubset(some, 3)), scores.T.loc[[3, 9]], 3)
    units = items.iloc[:, :-1].div(np.linalg.norm(items.iloc[:, :-1], axis=1), axis=0)
    assert_best(lists(model.similarItems(3)), (units @ units.T).mask(np.eye(logs.ITEMS) > 0), 3)

    scored = model.transform(some)
    predictions = {row.user: row.prediction for row in scored.collect()}
    assert (
        scored.dtypes == [*some.dtypes, ("prediction", "float")]
        and np.isnan([predictions["new"], predictions[None]]).all()
    )
    assert predictions["u7"] == pytest.approx(scores.loc["u7", 9], abs=1e-4)
    assert sorted(row.user for row in model.setColdStartStrategy("drop").transform(some).collect()) == [
        "u1",
        "u1",
        "u7",
    ]


def test_a_history_without_spark_gives_what_spark_gives(spark, model, saved):
    own, stage = list(LOG.item[LOG.user == "u3"]), load_recommender(saved)
    assert len(set(own)) < len(own)
    np.testing.assert_allclose(stage.user_factors([*own, 999]), matrix(model.userFactors).loc["u3"], atol=1e-5)
    assert {item % logs.TASTES for item, _ in stage.recommend([4, 24], exclude=[4, 24])} == {4}
    assert len(stage.recommend([])) == 10
    with pytest.raises(TypeError, match="ids of the type int64"):
        stage.recommend(["4"])
    with pytest.raises(ValueError, match="load_recommender"):
        load_stage(saved)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"userCol": "who"}, "no column 'who'. Set userCol"),
        ({"itemCol": "USER"}, "Each needs a column of its own"),
        ({"timeCol": "club"}, "Convert text with to_timestamp"),
        ({"ratingCol": "club"}, "ratingCol takes numbers"),
        ({"itemCol": "tags"}, "Spark cannot compare"),
        ({"itemFeaturesCols": ["kind"]}, "Set itemFeaturesCols"),
        ({"textCols": ["club"]}, "userFeaturesCols or itemFeaturesCols"),
        ({"ratingCol": "huge"}, "holds inf, and the limit"),
        ({"timeCol": "none"}, "'none' has only nulls"),
    ],
)
def test_bad_columns_are_named(spark, params, message):
    columns = "id user", "id item", "'a' club", "map(1, 2) tags", "double('inf') huge", "int(null) none"
    with pytest.raises((ValueError, TypeError), match=message):
        recommender(**params).fit(spark.range(5).selectExpr(*columns))


def test_bad_arguments_of_a_model_are_named(spark, model):
    numbers = spark.range(3).selectExpr("id user", "id item")
    for call, message in [
        (lambda: model.transform(numbers), "the model's ids are string"),
        (lambda: model.recommendForAllUsers(0), "numItems"),
        (lambda: model.recommendForAllUsers(3, exclude=[1]), "takes a DataFrame"),
        (lambda: model.withItems(numbers), "without itemFeaturesCols"),
        (lambda: model.transform(numbers.withColumn("Prediction", F.lit(1))), "already has a column"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@slow
def test_the_schemas_are_those_of_als_and_its_evaluator_works(spark):
    clicks = spark.createDataFrame(LOG).selectExpr("int(substr(user, 2)) user", "int(item) item").distinct()
    train, test = clicks.where("hash(user, item) % 5 != 0"), clicks.where("hash(user, item) % 5 = 0")
    ours, theirs = (
        recommender().fit(train),
        ALS(implicitPrefs=True, maxIter=1).fit(train.withColumn("rating", F.lit(1))),
    )
    for result in (
        lambda model: model.userFactors,
        lambda model: model.itemFactors,
        lambda model: model.recommendForAllUsers(3),
        lambda model: model.recommendForAllItems(3),
        lambda model: model.recommendForUserSubset(test, 3),
        lambda model: model.recommendForItemSubset(test, 3),
        lambda model: model.transform(test),
    ):
        assert result(ours).dtypes == result(theirs).dtypes
    found = ours.recommendForAllUsers(25, train).select(
        "user", F.col("recommendations.item").cast("array<double>").alias("prediction")
    )
    wanted = test.groupBy("user").agg(F.collect_list(F.col("item").cast("double")).alias("label"))
    assert RankingEvaluator(metricName="recallAtK", k=25).evaluate(found.join(wanted, "user")) > 0.95


@slow
def test_time_gives_the_next_item_and_new_users_need_no_fit(spark):
    log, following = logs.walks()
    model = recommender(timeCol="at").fit(spark.createDataFrame(log))
    found = lists(model.recommendForAllUsers(1, exclude=spark.createDataFrame(log)))
    assert np.mean([found[user][0][0] == item for user, item in enumerate(following)]) > 0.95

    events = [
        (user, item, at) for user, items in ((0, [9, 8, 7]), (5000, [20, 21, 777, 22])) for at, item in enumerate(items)
    ]
    later = spark.createDataFrame([*events, (5001, 777, 0)], "user long, item long, at int")
    updated = model.withEvents(later)
    found = lists(updated.recommendForUserSubset(later, 1, exclude=later))
    assert (found[0][0][0], found[5000][0][0], len(found)) == (6, 23, 3)
    assert (model.userFactors.count(), updated.userFactors.count()) == (1000, 1002)
    np.testing.assert_allclose(model.stage.user_factors([9, 8, 7]), matrix(updated.userFactors).loc[0], atol=1e-5)


@slow
def test_features_place_new_users_and_new_items(spark, tmp_path):
    recommender(**FEATURES).fit(spark.createDataFrame(LOG)).save(str(tmp_path / "model"))
    model = NeuralRecommenderModel.load(str(tmp_path / "model"))
    rows = [(f"new{taste}", 1000 + taste, f"g{taste}", f"c{taste}") for taste in range(logs.TASTES)]
    new = spark.createDataFrame(rows, "user string, item long, genre string, club string")
    for user, own in lists(model.recommendForUserSubset(new, 5)).items():
        assert {item % logs.TASTES for item, _ in own} == {int(user[3:])}
    found = lists(model.recommendForItemSubset(new, 5))
    assert len(found) == logs.TASTES
    assert all(int(user[1:]) % logs.TASTES == item % logs.TASTES for item in found for user, _ in found[item])

    pairs = new.select("user", "club").crossJoin(new.select("item", "genre"))
    scores = model.transform(pairs).toPandas().pivot(index="user", columns="item", values="prediction")
    assert all(item == 1000 + int(user[3:]) for user, item in scores.idxmax(axis=1).items())
    assert model.transform(pairs.drop("genre")).where("not isnan(prediction)").count() == 0
    blank = spark.createDataFrame([("u1", None, "g1"), ("u1", 999, None)], "user string, item long, genre string")
    assert model.transform(blank).where("not isnan(prediction)").count() == 0
    wider = model.withItems(new)
    assert (model.itemFactors.count(), wider.itemFactors.count()) == (logs.ITEMS, logs.ITEMS + logs.TASTES)
    best = dict(wider.stage.recommend([], 700, features={"club": "c3"}))
    assert best[1003] == pytest.approx(scores.loc["new3", 1003], abs=1e-4)


@slow
def test_ratings_are_predicted_in_a_tuned_pipeline_that_saves_and_loads(spark, tmp_path):
    train, test = (spark.createDataFrame(logs.ratings(seed=seed)) for seed in (0, 1))
    stage, evaluator = recommender(ratingCol="stars", coldStartStrategy="drop"), RegressionEvaluator(labelCol="stars")
    stage.save(str(tmp_path / "stage"))
    stage = NeuralRecommender.load(str(tmp_path / "stage"))
    grid = [{stage.learningRate: 0.0}, {stage.rank: 16}]
    tuner = TrainValidationSplit(
        estimator=Pipeline(stages=[stage]), estimatorParamMaps=grid, evaluator=evaluator, seed=0
    )
    tuner.fit(train).bestModel.save(str(tmp_path / "best"))
    best = PipelineModel.load(str(tmp_path / "best"))
    assert best.stages[0].getRank() == 16 and evaluator.evaluate(best.transform(test)) < 0.45  # Biases alone give 1.04.
    with pytest.raises(ValueError, match="a finite number for each of the 2 items"):
        best.stages[0].stage.recommend([1, 2])
    liked = best.stages[0].stage.recommend(range(20), ratings=[2, 0] * 10)
    assert {item % 2 for item, _ in liked} == {0}


@slow
def test_repeats_count_as_strength_and_unusable_rows_are_left_out(spark, model, caplog):
    counts = LOG.groupby(["user", "item"]).size().astype(float).rename("plays").reset_index()
    unusable = [
        (None, 1, 1.0),
        ("u1", None, 1.0),
        ("u1", 2, None),
        ("u1", 2, float("nan")),
        ("u1", 2, 0.0),
        ("x", 2, -1.0),
    ]
    rows = spark.createDataFrame(
        [*unusable, *counts.sample(frac=1).to_numpy().tolist()], "user string, item long, plays double"
    )
    assert bits(recommender(ratingCol="plays", implicitPrefs=True).fit(rows.repartition(7))) == bits(model)
    assert "Leaving out 1 of" in caplog.text and "Leaving out 2 of" in caplog.text


@slow
@pytest.mark.parametrize("time_col", [None, "at"])
def test_a_user_with_one_event_and_users_with_a_million(spark, time_col):
    clicks = spark.createDataFrame(LOG).selectExpr("user", "item", "monotonically_increasing_id() at")
    others = [("'once'", "5L", 1), ("'stuck'", "7L", 10**6), ("'crawler'", "id", 10**6)]
    for user, item, events in others:
        clicks = clicks.union(spark.range(events).selectExpr(user, item, "id"))
    model = recommender(timeCol=time_col).fit(clicks)
    found = lists(model.recommendForAllUsers(5))
    assert len(model.stage.item_ids) <= logs.ITEMS + 10_000 and len(found) == 1003
    tastes = {"once": 5, "stuck": 7} | {f"u{user}": user % logs.TASTES for user in range(1000)}
    is_right = {
        user: all(item < logs.ITEMS and item % logs.TASTES == taste for item, _ in found[user])
        for user, taste in tastes.items()
    }
    assert is_right["once"] and is_right["stuck"] and np.mean(list(is_right.values())) > 0.97


@slow
@pytest.mark.parametrize(
    ("kind", "ids"),
    [
        ("binary", [b"\0", b"", b"ab"]),
        ("double", [0.5, -1.0, 1e300]),
        ("decimal(30, 2)", [decimal.Decimal(each) for each in ("1.10", "2.00", "1e25")]),
        ("timestamp", [datetime.datetime(2024, 1, day) for day in (1, 2, 3)]),
        ("struct<shop: string, n: int>", [("a", 1), ("a", 2), ("b", None)]),
    ],
)
def test_ids_of_any_type_under_any_name(spark, tmp_path, kind, ids):
    rows = spark.createDataFrame([(user, item) for user in ids[:2] for item in ids], f"`a.b` {kind}, `c d` {kind}")
    recommender(userCol="a.b", itemCol="c d", epochs=1).fit(rows).save(str(tmp_path / "model"))
    model = NeuralRecommenderModel.load(str(tmp_path / "model"))
    for found, keys, entries in (
        (model.recommendForAllUsers(5), ids[:2], ids),
        (model.recommendForAllItems(5), ids, ids[:2]),
    ):
        assert all(
            key in keys and all(each[0] in entries for each in own) and len(own) == len(entries)
            for key, own in found.collect()
        )
        assert found.count() == len(keys)
    assert model.transform(rows).where("isnan(prediction)").count() == 0
    assert [own for _, own in model.recommendForAllUsers(5, exclude=rows).collect()] == [[], []]
    first = model.stage.item_ids[0].as_py()
    assert len(model.stage.recommend([first], exclude=[first])) == 2


def assert_unmoved_by_writes_to_its_log(spark, path):
    spark.range(200).selectExpr("1152921504606846976 + id % 40 user", "id % 7 item").write.parquet(path)
    model = recommender(epochs=1).fit(spark.read.parquet(path))
    expected = bits(model)
    spark.range(10).selectExpr("id user", "id item").write.mode("overwrite").parquet(path)
    assert bits(model) == expected and model.userFactors.count() == 40
    return model


@slow
def test_writes_to_the_log_change_no_model_and_floats_merge_no_ids(spark, tmp_path):
    model = assert_unmoved_by_writes_to_its_log(spark, str(tmp_path / "log"))
    floats = spark.createDataFrame([(2.0**60, 1.0), (5.0, 2.0), (5.5, 2.0)], "user double, item double")
    assert np.isnan([row.prediction for row in model.transform(floats).collect()]).tolist() == [True] * 3
    users = model.withEvents(floats).userFactors
    assert (users.dtypes[0], users.count()) == (("id", "bigint"), 41)


@slow
def test_the_users_factors_outlive_an_executor(cluster):
    wait_for_slots(cluster, 2)
    model = recommender(epochs=1).fit(cluster.createDataFrame(LOG))
    expected, context = bits(model), cluster.sparkContext._jsc.sc()
    assert context.killAndReplaceExecutor(context.getExecutorIds().head())
    wait_for_slots(cluster, 1)
    wait_for_slots(cluster, 2)
    assert bits(model) == expected


@slow
def test_one_event_is_enough_and_none_is_an_error(spark):
    rows = spark.createDataFrame([(1, 2, 0.0)], "user int, item int, stars double")
    assert recommender(ratingCol="stars", epochs=3).fit(rows).transform(rows).first().prediction == pytest.approx(
        0, abs=0.1
    )
    assert lists(recommender(timeCol="stars").fit(rows).recommendForAllUsers(3))[1][0][0] == 2
    with pytest.raises(ValueError, match="has no rows"):
        recommender().fit(rows.limit(0))


class KillsWorkers(Callback):
    def on_epoch_end(self, record):
        if record["epoch"] == 4:
            processes = spark_support.worker_processes()
            for pid in processes:
                if int(Path(f"/proc/{pid}/stat").read_text().split()[3]) in processes:  # It is not a daemon.
                    os.kill(pid, signal.SIGKILL)


class Interrupts(Callback):
    def __init__(self, epoch):
        self.epoch, self.seen = epoch, []

    def on_epoch_end(self, record):
        self.seen.append(record["epoch"])
        if record["epoch"] == self.epoch:
            raise KeyboardInterrupt


@slow
def test_a_fit_has_the_same_bits_after_a_kill_or_from_a_checkpoint_and_leaves_nothing(spark, tmp_path):
    before, clicks = cached_rdds(spark), spark.createDataFrame(LOG.assign(at=np.arange(len(LOG)) % 5))
    stage = recommender(timeCol="at", replicas=3, **FEATURES)
    expected = bits(stage.fit(clicks))
    survivor = stage.fit(clicks.repartition(5), {stage.trainerOptions: {"callbacks": [KillsWorkers()]}})
    assert survivor.history.restarts and bits(survivor) == expected
    stage.setCheckpointDir(str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        stage.fit(clicks, {stage.trainerOptions: {"callbacks": [Interrupts(6)]}})
    watcher = Interrupts(None)
    assert bits(stage.fit(clicks, {stage.trainerOptions: {"callbacks": [watcher]}})) == expected and watcher.seen[0] > 4
    del survivor
    gc.collect()
    wait_until(lambda: cached_rdds(spark) <= before)
    assert_idle(spark)


@slow
def test_a_table_too_large_for_a_task_is_refused_before_ingest(start_spark, monkeypatch):
    spark = start_spark("local[2]", {"spark.executor.pyspark.memory": "6g"})
    monkeypatch.setattr("distnn.spark.SparkTrainer.fit", None)
    with pytest.raises(
        ValueError, match=r"100,000 items with rank=4096 takes 10,938 MiB.* Raise spark.executor.pyspark.memory"
    ):
        recommender(rank=4096).fit(spark.range(100_000).selectExpr("id % 100 user", "id item"))


@slow
def test_saving_replaces_a_model_and_loading_notices_lost_users(spark, model, tmp_path):
    path = str(tmp_path / "model")
    model.save(path)
    with pytest.raises(FileExistsError):
        model.save(path)
    NeuralRecommenderModel.load(path).setItemCol("film").write().overwrite().save(path)
    again = NeuralRecommenderModel.load(path)
    assert again.getItemCol() == "film" and bits(again) == bits(model)
    max((tmp_path / "model" / "users").glob("*.parquet"), key=os.path.getsize).unlink()
    with pytest.raises(ValueError, match="where 1,000 were saved"):
        NeuralRecommenderModel.load(path)
