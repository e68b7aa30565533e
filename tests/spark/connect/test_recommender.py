import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from distnn.spark import NeuralRecommenderModel
from tests.recommend import logs
from tests.spark.ml.test_recommender import (
    FEATURES,
    assert_best,
    assert_unmoved_by_writes_to_its_log,
    bits,
    lists,
    matrix,
    recommender,
)

LOG = logs.tastes(700).assign(at=lambda log: np.arange(len(log)) % 7)
STAGE = {"timeCol": "at", "replicas": 2, "epochs": 8, **FEATURES}

IN_A_CLASSIC_SESSION = """
import pickle, sys
from distnn.spark import local_session
from tests.spark.connect.test_recommender import *
model = recommender(**STAGE).fit(local_session(2).createDataFrame(LOG))
Path(sys.argv[1]).write_bytes(pickle.dumps(bits(model)))
"""


@pytest.mark.slow
def test_it_has_the_bits_of_a_classic_session_and_every_method_works(tmp_path, start_remote):
    subprocess.run(
        [sys.executable, "-c", IN_A_CLASSIC_SESSION, tmp_path / "bits"], cwd=Path(__file__).parents[3], check=True
    )
    remote, path = start_remote("local[2]"), str(tmp_path / "model")
    clicks = remote.createDataFrame(LOG)
    recommender(**STAGE).fit(clicks).save(path)
    NeuralRecommenderModel.load(path).write().overwrite().save(path)
    model = NeuralRecommenderModel.load(path)
    assert bits(model) == pickle.loads((tmp_path / "bits").read_bytes())

    scores = matrix(model.userFactors) @ matrix(model.itemFactors).T
    assert_best(lists(model.recommendForAllUsers(3, exclude=clicks.limit(0))), scores, 3)
    assert_best(lists(model.recommendForAllItems(3)), scores.T, 3)
    new = remote.createDataFrame([("new", 999, "g3", "c3", 0)], clicks.schema)
    assert list(lists(model.recommendForUserSubset(new, 2))) == ["new"]
    assert list(lists(model.recommendForItemSubset(new, 2))) == [999]
    assert np.isfinite(model.transform(new).first().prediction)
    updated = model.withEvents(new)
    assert (updated.userFactors.count(), updated.similarItems(2).count()) == (701, logs.ITEMS + 1)
    assert_unmoved_by_writes_to_its_log(remote, str(tmp_path / "log"))
    with pytest.raises(ValueError, match=r"Raise .*spark.executor.memoryOverhead"):
        recommender(rank=10**8).fit(clicks)
