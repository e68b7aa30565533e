from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from distnn.tabular.columns import as_text
from distnn.tabular.targets import Classes

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("labels", "values", "predictions"),
    [
        (["b", "a", "c"], ["a", "b", "c"], [1, 0, 2]),
        ([True], [False, True], [1]),
        ([3.0, 1.0], [0.0, 1.0, 2.0, 3.0], [3, 1]),
        ([1, -1], [-1, 1], [1, -1]),
        ([10_001, 200], [200, 10_001], [10_001, 200]),
    ],
)
def test_classes(labels, values, predictions):
    column = pa.array(labels)
    classes = Classes.of("y", Counter(as_text("y", column).to_pylist()), type(labels[0]))
    results = classes.decode(np.eye(len(values))[classes.encode(column)])
    assert repr(classes.values) == repr(values) and results["predictedLabel"].to_pylist() == labels
    assert results["prediction"].to_pylist() == classes.indexed(column).to_pylist() == predictions


def test_the_second_raw_score_ranks_rows_as_the_probability_does():
    results = Classes("y", [0, 1]).decode(RNG.normal(size=(50, 2)) * 5)
    raw, probability = (np.array(results[name].to_pylist()) for name in ("rawPrediction", "probability"))
    assert (raw[:, 1].argsort() == probability[:, 1].argsort()).all()
    np.testing.assert_allclose(np.exp(raw) / np.exp(raw).sum(axis=1, keepdims=True), probability)
