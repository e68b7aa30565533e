"""`distnn evaluate` and `distnn predict` on tables."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from distnn.interop import load_stage
from tests.cli.people import QUICK, TEST, TRAIN


def chances(model, frame):
    """What the saved stage gives, through pandas and without the command."""
    return np.stack(load_stage(model).transform(frame).probability)


def test_predictions_are_the_stages_and_the_scores_are_scikit_learns(distnn, model):
    TEST.to_csv("test.csv", index=False)
    distnn("predict", model, "test.csv", "--out", "scored.csv")
    scored = pd.read_csv("scored.csv", dtype={"id": str})
    assert list(scored) == [*TEST, "prediction", "confidence", "probability_high", "probability_low"]
    assert list(scored.id) == list(TEST.id)
    np.testing.assert_allclose(scored[["probability_high", "probability_low"]], chances(model, TEST), atol=1e-6)

    TEST.assign(income=TEST.income.str.title() + ".").to_csv("untidy.csv", index=False)
    *notes, scores = distnn("evaluate", model, "untidy.csv", "--json").splitlines()
    expected = {
        "rows": 80,
        "accuracy": metrics.accuracy_score(TEST.income, scored.prediction),
        "f1": metrics.f1_score(TEST.income, scored.prediction, average="weighted"),
        "log_loss": metrics.log_loss(TEST.income, scored.probability_low),
        "auc": metrics.roc_auc_score(TEST.income, scored.probability_low),
    }
    assert json.loads(scores) == pytest.approx(expected, rel=1e-4) and expected["auc"] > 0.9
    assert notes == ["Reading the label 'High.' as 'high', and 'Low.' as 'low'."]


def test_a_spreadsheets_file_scores_as_the_clean_one_and_its_text_stays_text(distnn, model):
    clean = TEST.drop(columns="income").head(4).assign(id=["=1+1", "@SUM(A1)", "-2+3", "-5"])
    clean.loc[0, ["net.pay", "home town"]] = np.nan, "Genf"
    saved = clean.fillna({"net.pay": -999}).iloc[:, ::-1].rename(columns=str.upper).rename(columns={"SCORE": "=A1"})
    text = saved.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y").replace("-999,0", "-999")
    Path("new.csv").write_bytes(f"Staff list\n\n{text}".encode("cp1252"))
    assert "such as 'Genf' (1 rows)" in distnn("predict", model, "new.csv", "--encoding", "cp1252", "--out", "scored")
    [part] = Path("scored").glob("*.csv")
    scored = pd.read_csv(part)
    np.testing.assert_allclose(scored.probability_low, chances(model, clean)[:, 1], atol=1e-6)
    assert list(scored.ID) == ["'=1+1", "'@SUM(A1)", "'-2+3", "-5"] and scored.columns[0] == "'=A1"


def test_a_file_without_a_header_has_the_training_files_columns(distnn, model):
    TEST.drop(columns="income").to_csv("new.data", index=False, header=False)
    distnn("predict", model, "new.data", "--out", "scored.parquet")
    scored = pd.read_parquet("scored.parquet")
    assert list(scored["net.pay"].astype(float)) == list(TEST["net.pay"]) and list(scored.id) == list(TEST.id)
    np.testing.assert_allclose(scored.probability_low, chances(model, TEST)[:, 1], atol=1e-6)


@pytest.mark.slow
def test_a_model_of_decimal_commas_does_not_take_a_thousand_for_a_fraction(distnn):
    TRAIN[["net.pay", "income"]].to_csv("train.csv", index=False, decimal=",")
    Path("new.csv").write_text("id,net.pay\n1,2.900\n")
    distnn("train", "train.csv", "--label", "income", "--out", "model", *QUICK)
    assert "--decimal" in distnn("predict", "model", "new.csv", fails=True)
    distnn("predict", "model", "new.csv", "--decimal", ",", "--out", "scored.csv")
    assert list(pd.read_csv("scored.csv").prediction) == ["high"]
