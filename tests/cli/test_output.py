"""The input's cells and the model's classes come out as they went in."""

from pathlib import Path

import click
import pandas as pd
import pytest
from click.testing import CliRunner

from distnn.cli import main
from distnn.cli.options import start_spark
from distnn.cli.output import write_rows

ROWS = pd.DataFrame(
    {
        "id": [str(10**19 + number) for number in range(20)],
        "zip": ["02100", "10001"] * 10,
        "born": ["1/31/55", "2/28/99"] * 10,
        "country": ["NA", "FR"] * 10,
        "test": ["-ve", "+ve"] * 10,
    }
)


@pytest.fixture(scope="module")
def model(sessions, tmp_path_factory):
    sessions.get()
    folder = tmp_path_factory.mktemp("trained")
    ROWS.to_csv(folder / "a.csv", index=False)
    options = "--label", "test", "--out", folder / "model", "--epochs", 1, "--replicas", 1
    result = CliRunner().invoke(main, ["train", str(folder / "a.csv"), *map(str, options)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folder / "model"


@pytest.mark.parametrize(
    ("out", "read"),
    [
        ("o.csv", lambda name: pd.read_csv(name, dtype=str, keep_default_na=False)),
        ("o.jsonl", lambda name: pd.read_json(name, lines=True, dtype=False)),
        ("o.parquet", pd.read_parquet),
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_cells_and_classes_come_out_as_they_went_in(distnn, model, out, read):
    distnn("predict", model, model.parent / "a.csv", "--out", out)
    scored = read(out)
    assert scored[list(ROWS)].to_dict("list") == ROWS.to_dict("list") and set(scored.prediction) <= {"-ve", "+ve"}


def test_times_keep_their_nanoseconds(distnn, model):
    times = {"fine": "2024-01-02 03:04:05.123456789", "coarse": "2024-01-02 03:04:05.123456"}
    rows = ROWS.assign(**{name: pd.Timestamp(text).as_unit("ns") for name, text in times.items()}, none=None)
    rows.to_parquet("a.parquet")
    distnn("predict", model, "a.parquet", "--out", "o.parquet")
    scored = pd.read_parquet("o.parquet")
    assert list(scored)[:8] == list(rows) and scored.fine[0] == times["fine"] and scored.coarse[0] == rows.coarse[0]


def test_only_what_could_run_as_a_formula_gets_an_apostrophe(spark, tmp_path):
    harmless = ["-ve", "+/-", "=", "@ann", "+44 20 7946", "-1 234,5", "-1e-5", "-Inf", "-5%", "-négatif", " a ", "a=b"]
    formulas = ["=a", " =1+1", "\t@SUM(1)", "-2+3", "+cmd|' /C calc'!A0", "-A1", "+$B$2", "-a\n&b", "\uff1d1"]
    cells = harmless + formulas
    frame = spark.newSession().createDataFrame([cells])
    write_rows(frame, cells, "csv", str(tmp_path / "a.csv"), one_file=True)
    written = pd.read_csv(tmp_path / "a.csv", header=None, dtype=str).to_numpy().tolist()
    assert written == [harmless + [f"'{text}" for text in formulas]] * 2


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("tsv", "at\tYes\tyes\n2024-01-02T03:04:05.123456\t a\t\n"),
        ("json", '{"at":"2024-01-02T03:04:05.123456","Yes":" a","yes":null}\n'),
    ],
)
def test_written_cells_and_names_lose_nothing(spark, tmp_path, format, expected):
    with click.Context(main):
        frame = start_spark().sql("SELECT timestamp_ntz'2024-01-02 03:04:05.123456', ' a', NULL")
    write_rows(frame, ["at", "Yes", "yes"], format, str(tmp_path / "a"), one_file=True)
    assert Path(tmp_path / "a").read_text() == expected
