import json

import pandas as pd
import pytest

from distnn.interop import load_recommender
from tests.recommend import logs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--user", "user"], "needs both --user and --item"),
        (["--user", "user", "--item", "item", "--label", "club"], "--label does not apply to a click log"),
        (["--user", "user", "--item", "USER"], "each need a column of their own"),
        (["--user", "user", "--item", "item", "--time", "club"], "--time takes times"),
    ],
)
def test_mistakes_are_named(distnn, options, message):
    logs.tastes(5).to_csv("log.csv", index=False)
    assert message in distnn("train", "log.csv", *options, "--out", "model", fails=True)


def test_a_click_log_from_training_to_recommendations(distnn):
    log, following = logs.walks(400)
    log = log.assign(user=log.user.map("{:03}".format), at=log["at"].dt.strftime("%d.%m.%Y %H:%M"))
    # With a gap in its column, pandas writes the item 7 as 7.0.
    pd.concat([log, log[:1].assign(item=None)]).astype({"item": float}).to_csv("log.csv", sep=";", index=False)
    printed = distnn(
        "train", "log.csv", "--user", "User", "--item", "item", "--time", "at", "--dates", "day-first", "--out", "model"
    )
    assert "Learned 400 users and 200 items" in printed and "Leaving out 1 of" in printed
    assert "among 200 items with 64 factors, from clicks in order" in distnn("inspect", "model")
    assert load_recommender("model").recommend(["5", "6", "7"], 1, exclude=["5", "6", "7"])[0][0] == "8"

    test = pd.DataFrame({"ITEM": following, "user": [f"{user:03}" for user in range(400)]})
    test.to_csv("test.csv", index=False)
    distnn("recommend", "model", "--top", "3", "--exclude", "log.csv", "--out", "best.csv")
    best = pd.read_csv("best.csv", dtype={"user": str})
    assert list(best.columns) == ["user", "rank", "item", "score"] and len(best) == 1200
    assert (best[best["rank"] == 1].sort_values("user").item.to_numpy() == following).mean() > 0.9
    scores = json.loads(distnn("evaluate", "model", "test.csv", "--exclude", "log.csv", "--json"))
    assert scores["users"] == 400 and 0.93 < scores["ndcg@10"] <= scores["recall@10"]

    pairs = best[:3].filter(["user", "item", "score"])
    pd.concat([pairs, pairs[:1].assign(user="nobody")]).to_csv("pairs.csv", index=False)
    distnn("predict", "model", "pairs.csv", "--out", "scored.csv")
    scored = pd.read_csv("scored.csv").set_index("user")
    assert pd.isna(scored.prediction["nobody"]) and (scored.score - scored.prediction).abs().max() < 1e-4


def test_ratings_and_features_from_parquet(distnn):
    for name, seed in ("train", 0), ("test", 1):
        log = logs.ratings(seed=seed)
        log.assign(side=log.user % 2).to_parquet(f"{name}.parquet")
    options = "--user", "user", "--item", "item", "--rating", "stars", "--user-features", "side", "--out", "model"
    distnn("train", "train.parquet", *options, "--epochs", "1")
    distnn("train", "train.parquet", *options, "--overwrite")
    assert json.loads(distnn("evaluate", "model", "test.parquet", "--json"))["rmse"] < 0.45
    pd.DataFrame({"user": [9000, 9001], "side": [0, 1]}).to_csv("new.csv", index=False)
    distnn("recommend", "model", "--users", "new.csv", "--out", "best.parquet")
    best = pd.read_parquet("best.parquet")
    assert len(best) == 20 and (best.user % 2 == best.item % 2).all()


def test_long_ids_stay_apart_and_other_text_is_an_unknown_id(distnn):
    pd.DataFrame({"user": [2**60 + user for user in range(40)] * 2, "item": ["1", "1.0"] * 40}).to_parquet(
        "log.parquet"
    )
    assert "40 users and 2 items" in distnn(
        "train", "log.parquet", "--user", "user", "--item", "item", "--out", "model"
    )
    pd.DataFrame({"user": [2**60 + 1, "guest"], "item": 1}).to_csv("pairs.csv", index=False)
    distnn("predict", "model", "pairs.csv", "--out", "scored.csv")
    assert pd.read_csv("scored.csv").set_index("user").prediction.isna().to_dict() == {
        str(2**60 + 1): False,
        "guest": True,
    }
