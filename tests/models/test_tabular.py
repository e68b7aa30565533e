"""The stages' defaults, beside scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import train_test_split

from tests.tabular.tables import fit_locally


@pytest.mark.parametrize(
    ("load", "classifies"),
    [
        (lambda: datasets.load_iris(return_X_y=True), True),
        (lambda: datasets.load_wine(return_X_y=True), True),
        (lambda: datasets.load_breast_cancer(return_X_y=True), True),
        (lambda: datasets.load_digits(return_X_y=True), True),
        (lambda: datasets.load_diabetes(return_X_y=True), False),
        (lambda: datasets.make_friedman1(6000, noise=1, random_state=0), False),
    ],
)
def test_the_defaults_are_as_good_as_boosted_trees(load, classifies):
    x, x_test, y, y_test = train_test_split(*load(), test_size=0.3, random_state=0)
    stage = fit_locally(pd.DataFrame(x).add_prefix("x").assign(label=y), classifies)
    predictions = stage.predict(pd.DataFrame(x_test).add_prefix("x")).prediction
    ours = np.mean(predictions == y_test) if classifies else r2_score(y_test, predictions)
    trees = (HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor)(max_iter=40)
    assert ours > trees.fit(x, y).score(x_test, y_test) - 0.03


def test_each_kind_of_column_is_learned_from_and_an_id_does_no_harm():
    rng, rows = np.random.default_rng(0), 3000
    label = rng.random(rows) < 0.5
    mondays = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * rng.integers(100, size=rows), "D")
    columns = {
        "category": (2 * rng.integers(30, size=rows) + label).astype(str),
        "weekday": mondays + pd.to_timedelta(label * 1, "D"),
        "absence": np.where(label, np.nan, rng.normal(size=rows)),
        "wide": list(np.eye(300, dtype=np.float32)[2 * rng.integers(100, size=rows) + label]),
    }
    for name, column in columns.items():
        frame = pd.DataFrame({name: column, "id": np.arange(rows).astype(str), "label": label})
        scores = np.stack(fit_locally(frame[:2000]).predict(frame[2000:]).probability)[:, 1]
        assert roc_auc_score(label[2000:], scores) > 0.99, name
