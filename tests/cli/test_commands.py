"""The commands on tables, as a user runs them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn import metrics

from distnn.cli import main, train
from distnn.cli.output import Note, load_note
from distnn.interop import load_stage

QUICK = "--epochs", 20, "--hidden", 16, "--replicas", 1, "--lr", 0.02


def people(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": [f"{number:04}" for number in range(rows)],
            "net.pay": rng.uniform(500, 3000, rows).round(2),
            "home town": rng.choice(["Bern", "Zürich"], rows),
            "joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, rows), "D"),
        }
    )
    frame["score"] = (frame["net.pay"] + 1000 * (frame["home town"] == "Bern") + rng.normal(0, 200, rows)).round(1)
    return frame.assign(income=np.where(frame.score > 2200, "high", "low"))


TRAIN, TEST = people(300, 0), people(80, 1)


@pytest.fixture(scope="module")
def model(sessions, tmp_path_factory):
    sessions.get()
    folder = tmp_path_factory.mktemp("trained")
    TRAIN.to_csv(folder / "train.csv", index=False)
    options = "--label", "Income", "--ignore", "id,score", "--na", "-999", "--out", folder / "model", *QUICK
    result = CliRunner().invoke(main, ["train", str(folder / "train.csv"), *map(str, options)], catch_exceptions=False)
    assert result.exit_code == 0 and "Reading as numbers: 'net.pay'." in result.output, result.output
    return folder / "model"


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


def test_the_labels_1_and_2_are_two_classes_and_codes_are_taken_without_a_warning(distnn):
    frame = pd.DataFrame({"zip": [8001, 3011] * 20, "grade": [1, 2] * 19 + [1, np.inf]})
    frame.to_csv("a.csv", index=False)
    output = distnn("train", "a.csv", "--label", "grade", "--categorical", "zip", "--out", "why?", *QUICK)
    assert output.count("Warning") == 1 and "Leaving out the 1 of 40 rows" in output
    assert load_stage("why?").labels == [1, 2] and sorted(map(str, Path().iterdir())) == ["a.csv", "why?"]
    assert json.loads(distnn("evaluate", "why?", "a.csv", "--json").splitlines()[-1])["auc"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--label size --task classify", "has 1.5, which is not whole. If it names a class, pass --categorical 'size'"),
        ("--label size --weight size", "both the label and the weight"),
        ("--label size --weight gaps", "1 rows of 'a.csv' have no weight in 'gaps'"),
        ("--label same", "is 1 in every row"),
    ],
)
def test_a_bad_label_or_weight_is_named_in_the_commands_terms(distnn, options, message):
    Path("a.csv").write_text("size,gaps,same\n1.5,1,1\n2,,1\n")
    assert message in distnn("train", "a.csv", "--out", "model", *options.split(), fails=True)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["EU", "NA", "APAC"], "is 'NA' in 10 rows. If that is a class, pass --categorical 'label'. If .* --na NA"),
        (["Yes", "yes ", "no"], "labels 'Yes', 'yes', which look like one class.*--categorical"),
        (range(101, 999, 37), "25 whole numbers, from 101 to 989.*--task classify or --task regress"),
    ],
)
def test_a_label_that_can_be_read_in_two_ways_is_refused(distnn, labels, message):
    pd.DataFrame({"x": 0.5, "label": [*labels] * 10}).to_csv("a.csv", index=False)
    assert re.search(message, distnn("train", "a.csv", "--out", "model", fails=True))


@pytest.mark.parametrize(
    ("draw", "are_codes"),
    [
        (lambda rng: rng.integers(700, 725, 900), True),
        (lambda rng: rng.integers(1, 27, 900), True),
        (lambda rng: rng.integers(18, 80, 900), False),
        (lambda rng: rng.geometric(0.1, 900), False),
        (lambda rng: rng.integers(1000, 9000, 900), False),
    ],
)
def test_whole_numbers_that_may_be_codes(draw, are_codes):
    assert train._may_be_codes(dict(zip(*np.unique(draw(np.random.default_rng(0)), return_counts=True)))) == are_codes


@pytest.mark.slow
def test_na_is_a_class_or_no_label_as_the_user_says(distnn):
    pd.DataFrame({"x": [0.5, 1.5, 2.5] * 30, "label": ["EU", "NA", "APAC"] * 30}).to_csv("a.csv", index=False)
    for options, rows in (("--categorical", "label"), 90), (("--na", "NA"), 60):
        distnn("train", "a.csv", "--out", "model", "--overwrite", *options, *QUICK)
        scores = json.loads(distnn("evaluate", "model", "a.csv", "--json").splitlines()[-1])
        assert (scores["rows"], scores["accuracy"]) == (rows, 1)


def test_a_column_that_only_numbers_the_rows_is_no_feature(distnn):
    rng, rows = np.random.default_rng(0), np.arange(200)
    ids = {"n": rows, "kept": np.sort(rng.permutation(400)[:200]), "orderId": np.sort(rng.integers(10**9, size=200))}
    features = {"age": rng.integers(18, 80, 200), "date": 45_000 + rows, "pay": rng.permutation(10**5)[:200]}
    pd.DataFrame(ids | features | {"label": rows > 99}).to_csv("a.csv", index=False)
    distnn("train", "a.csv", "--out", "model", "--epochs", 1, "--replicas", 1)
    assert load_stage("model").features == list(features)


def test_inspect(distnn, model):
    described = distnn("inspect", model)
    assert "Classifies 'income' into 'high', 'low'." in described and "epoch 20" in described
    Path("a.csv").write_text("pay,day,size\n1.5,2024-01-02,1\n,2024-01-03,big\n")
    assert distnn("inspect", "a.csv").splitlines()[:3] == [
        "2 rows of csv, with 3 columns:",
        "  pay   double, such as '1.5'; 1 missing",
        "  day   date, such as '2024-01-02'",
    ]


def test_inspect_names_an_impossible_date_and_shows_the_other_columns(distnn):
    Path("a.csv").write_text("due,paid,pay\n2024-02-28,30.04.2024,1\n2024-02-30,31.04.2024,2\n")
    _, due, paid, pay = distnn("inspect", "a.csv").splitlines()
    assert "'2024-02-30' is not a date" in due and "'31.04.2024' is not a date" in paid
    assert pay == "  pay   bigint, such as '1'"


@pytest.mark.slow
def test_a_regression_from_parquet_and_json_lines(distnn):
    TRAIN.to_parquet("train.parquet", coerce_timestamps="us")
    TEST.to_json("test.jsonl", orient="records", lines=True, date_format="iso")
    options = "--features", "net.pay,home town", "--validation", "test.jsonl", "--patience", 5, *QUICK
    output = distnn("train", "train.parquet", "--label", "score", "--out", "model", *options)
    assert "Regressing 'score'" in output and "val_loss" in output
    distnn("predict", "model", "test.jsonl", "--out", "scored.jsonl")
    guesses = pd.read_json("scored.jsonl", lines=True).prediction
    scores = json.loads(distnn("evaluate", "model", "test.jsonl", "--json"))
    assert scores["r2"] == pytest.approx(metrics.r2_score(TEST.score, guesses)) and scores["r2"] > 0.8


@pytest.mark.slow
def test_libsvm_files_of_different_widths(distnn):
    values = np.random.default_rng(0).normal(size=200)
    Path("train.libsvm").write_text("".join(f"{np.sign(value):+.0f} 1:{value} 5:1\n" for value in values))
    Path("new.libsvm").write_text("1 1:2\n-1 1:-2\n")
    distnn("train", "train.libsvm", "--out", "model", "--validation", "new.libsvm", *QUICK)
    distnn("predict", "model", "new.libsvm", "--out", "scored.csv")
    assert list(pd.read_csv("scored.csv").prediction) == [1, -1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train a.csv", "Missing option '--out'. See 'distnn train --help'."),
        ("train a.csv --out m --epochs 0", "--epochs"),
        ("train b.csv --out m", "No such file or folder: 'b.csv'"),
        ("train a.csv --out m", "Pass --label"),
        ("train a.csv --out m --label incom", "Is it 'income'?"),
        ("train a.csv --out m --label income --network vgg", "--network does not apply to a table"),
        ("train a.csv --out m --label income --patience 2", "--patience needs --validation"),
        ("train a.csv --out m --label income", "Column 'day' of 'a.csv' cannot be read: '31/02/2024' is not a date"),
        ("train a.csv --out m --format parquet", "a.csv"),
        ("train a.csv --out a.csv/m", "is an input"),
        ("train a.csv --out . --overwrite", "is an input"),
        ("train a.csv --out mine --overwrite", "is a folder with other files in it"),
        ("train a.csv --out MODEL", "pass --overwrite"),
        ("train mine --out m", "must hold images, or a table's parts"),
        ("predict mine a.csv", "Cannot load 'mine'"),
        ("predict MODEL a.csv --out m", "has no column 'home town'"),
        ("predict MODEL a.csv --out a.csv --overwrite", "is an input"),
        ("predict MODEL a.csv --out m.xlsx", "--out can end in"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(distnn, model, tmp_path, arguments, message):
    Path("a.csv").write_text("day,income\n31/02/2024,low\n01/01/2024,high\n")
    Path("mine").mkdir()
    Path("mine/thesis.tex").touch()
    assert message in distnn(*(model if word == "MODEL" else word for word in arguments.split()), fails=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.csv", "mine", "thesis.tex"]


def test_a_result_is_replaced_when_asked_and_only_by_a_whole_one(distnn, model):
    TEST.head(2).to_csv("new.csv", index=False)
    Path("bad.csv").write_text("a,b\n1,2\n")
    Path("scored.csv").write_text("old")
    distnn("predict", model, "bad.csv", "--out", "scored.csv", "--overwrite", fails=True)
    assert Path("scored.csv").read_text() == "old"
    distnn("predict", model, "new.csv", "--out", "scored.csv", "--overwrite")
    assert len(pd.read_csv("scored.csv")) == 2 and len(list(Path().iterdir())) == 3


def test_a_folder_is_replaced_only_if_it_is_all_an_earlier_result(distnn, model):
    TEST.head(2).to_csv("new.csv", index=False)
    predict = "predict", model, "new.csv", "--overwrite", "--out"
    Path("table").mkdir()
    for name in "_SUCCESS", "part-0.csv":
        Path("table", name).touch()
    assert "other files" in distnn(*predict, "table", fails=True)
    distnn(*predict, "scored")
    distnn(*predict, "scored")
    Path("scored/notes.txt").touch()
    assert "other files" in distnn(*predict, "scored", fails=True)


def test_a_model_of_decimal_commas_does_not_take_a_thousand_for_a_fraction(distnn):
    TRAIN[["net.pay", "income"]].to_csv("train.csv", index=False, decimal=",")
    Path("new.csv").write_text("id,net.pay\n1,2.900\n")
    distnn("train", "train.csv", "--label", "income", "--out", "model", *QUICK)
    assert "--decimal" in distnn("predict", "model", "new.csv", fails=True)
    distnn("predict", "model", "new.csv", "--decimal", ",", "--out", "scored.csv")
    assert list(pd.read_csv("scored.csv").prediction) == ["high"]


def test_the_notes_format(tmp_path):
    shutil.copy(Path(__file__).with_name("command-version-1.json"), tmp_path / "command.json")
    assert load_note(str(tmp_path)) == Note(["age", "income"], ["-999"], ["."])
    (tmp_path / "command.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="Upgrade distnn"):
        load_note(str(tmp_path))


def test_help_does_not_wait_for_spark():
    command = [sys.executable, "-X", "importtime", "-m", "distnn", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--label" in result.stdout and "click" in result.stderr and "pyspark" not in result.stderr
