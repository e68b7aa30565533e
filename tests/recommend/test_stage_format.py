"""The fixture was saved by Spark, beside what it gave there for the user "u3". Never write these files again."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from distnn.interop import load_recommender
from distnn.recommend.stage_format import recommender_from
from distnn.spark import NeuralRecommenderModel
from distnn.tabular.stage_format import read_parts

FIXTURE = Path(__file__).parent / "stage-version-3"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_it_recommends_what_it_did_in_spark(name):
    found = load_recommender(FIXTURE / name).recommend(**EXPECTED[name]["history"], k=3)
    np.testing.assert_allclose(found, EXPECTED[name]["best"], atol=1e-4)


@pytest.mark.slow
def test_pyspark_is_never_imported():
    program = "import sys; from distnn.interop import load_recommender; load_recommender(sys.argv[1]).recommend([3])"
    program += "; assert 'pyspark' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, FIXTURE / "clicks"], check=True)


@pytest.mark.slow
def test_it_opens_in_spark_with_its_users_and_params(spark):
    model = NeuralRecommenderModel.load(str(FIXTURE / "clicks"))
    scored = model.transform(spark.sql("SELECT 'u3' user, 999L item, 'g3' genre"))
    assert scored.first().prediction == pytest.approx(EXPECTED["clicks"]["new item"], abs=1e-4)


def test_damaged_items_are_noticed():
    parts = [
        (name, part, content[:-1] if name == "items.arrow" else content)
        for name, part, content in read_parts(FIXTURE / "clicks")
    ]
    with pytest.raises(ValueError, match="damaged"):
        recommender_from(parts)
