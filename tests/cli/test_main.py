"""The help is quick, and a mistake is reported in one line."""

import subprocess
import sys
from pathlib import Path

import pytest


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


def test_help_does_not_wait_for_spark():
    command = [sys.executable, "-X", "importtime", "-m", "distnn", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--label" in result.stdout and "click" in result.stderr and "pyspark" not in result.stderr
