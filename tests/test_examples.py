"""Runs the scripts and examples as a user does."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distnn
from distnn import data
from distnn.interop import load_recommender
from tests.data.images.files import encode, random_bytes, write_cifar

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "examples" / "fashion-mnist"


def run(folder, script, *arguments, **environment):
    environment = {**os.environ, "SPARK_LOCAL_IP": "127.0.0.1", **environment}
    command = [ROOT / "scripts" / script, *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def submit(folder, example, *arguments, master="local[2]"):
    options = "--master", master, "--conf", "spark.ui.enabled=false"
    return run(folder, "submit", *options, ROOT / "examples" / example, *arguments)


def accuracy(output):
    return float(re.search(r"Test accuracy: ([\d.]+)%", output)[1])


@pytest.mark.slow
def test_a_job_runs_on_executors_through_spark_submit(tmp_path):
    output = submit(tmp_path, "custom_layer.py", SAMPLE, "--epochs", "1", master="local-cluster[2,1,1024]")
    assert "GatedResidual" in output and accuracy(output) > 60


def test_submit_adds_distnn_to_the_users_own_files(tmp_path):
    launcher = tmp_path / "bin" / "spark-submit"
    launcher.parent.mkdir()
    launcher.write_text(f"#!{sys.executable}\nimport sys\nprint(*sys.argv[1:], sep='\\n')")
    launcher.chmod(0o755)
    given = ["--py-files", "a.py", "-v", "--name", "my job", "--py-files=b.zip", "job.py", "--py-files", "mine"]
    *options, py_files, job, flag, value = run(tmp_path, "submit", *given, SPARK_HOME=str(tmp_path)).splitlines()
    assert options[-4:] == ["-v", "--name", "my job", "--py-files"] and [job, flag, value] == given[-3:]
    archive, *own = py_files.split(",")
    assert own == ["a.py", "b.zip"] and "distnn/nn/module.py" in zipfile.ZipFile(archive).namelist()


@pytest.mark.slow
def test_the_quickstart_saves_the_model_that_it_scored(tmp_path):
    printed = accuracy(run(tmp_path, "quickstart"))
    _, (x, y) = data.load_mnist(SAMPLE)
    guesses = distnn.load(tmp_path / "lenet.safetensors").predict(x).argmax(axis=1)
    assert printed > 78 and printed == pytest.approx(100 * (guesses == y).mean(), abs=0.2)


@pytest.mark.slow
def test_lenet(tmp_path):
    output = submit(tmp_path, "lenet.py", SAMPLE)
    assert "guess" in output and accuracy(output) > 45


@pytest.mark.slow
def test_the_autoencoder_beats_the_mean_image(tmp_path):
    error, baseline = map(
        float, re.findall(r"0\.\d+", submit(tmp_path, "autoencoder.py", SAMPLE, "--epochs", "3"))[-2:]
    )
    assert error < baseline / 2


@pytest.mark.slow
@pytest.mark.parametrize(("options", "classes"), [([], 10), (["--images"], 2)])
def test_cifar_resnet(tmp_path, options, classes):
    write_cifar(tmp_path)
    for seed, name in enumerate(["train/cat/a", "train/cat/b", "train/dog/a", "test/dog/a"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.jpg").write_bytes(encode(random_bytes(30 + seed, 40, 3, seed=seed), "JPEG"))
    output = submit(tmp_path, "cifar_resnet.py", ".", *options, "--depth", "8", "--epochs", "1", "--out", "model")
    assert "Test accuracy" in output
    images = [(tmp_path / "test/dog/a.jpg").read_bytes()] if options else random_bytes(1, 3, 32, 32) / 255
    assert distnn.load(tmp_path / "model").predict(images).shape == (1, classes)


@pytest.mark.slow
def test_the_recommender_finds_each_users_taste(tmp_path):
    rng = np.random.default_rng(0)
    users = rng.integers(400, size=12_000)
    items = users % 20 * 15 + rng.integers(15, size=len(users))  # Twenty tastes, each with its own items.
    pd.DataFrame({"user": [f"user {user}" for user in users], "item": 10**12 + items}).to_parquet(tmp_path / "clicks")
    output = submit(tmp_path, "recommender.py", "clicks")
    assert float(re.search(r"NDCG@10: (\d\.\d+)", output)[1]) > 0.7  # Chance gives 0.02.
    assert len(load_recommender(tmp_path / "recommender").item_ids) == 300


@pytest.mark.slow
def test_a_hugging_face_model_is_fine_tuned(tmp_path):
    words = [["awful", "dull", "terrible", "boring"], ["great", "lovely", "superb", "fun"]]
    things = ["film", "book", "café", "hotel", "song", "game", "meal", "trip", "show", "play"]
    forms = ["The {} was {}.", "I found this {} really {}", "What a {}: so {}!"]
    rows = [
        (form.format(x, word), label) for label in (0, 1) for word in words[label] for x in things for form in forms
    ]
    pd.DataFrame(rows, columns=["text", "label"]).to_parquet(tmp_path / "reviews")
    assert accuracy(submit(tmp_path, "finetune_text.py", "reviews")) > 90
    assert (tmp_path / "finetuned" / "model.safetensors").exists()


@pytest.mark.slow
def test_the_character_model_learns_a_repeating_text(tmp_path):
    (tmp_path / "text").write_text("to be, or not to bé? " * 3000, encoding="utf-8")
    output = submit(tmp_path, "char_model.py", "text", "--epochs", "2")
    assert "to be, or not to bé? " * 2 in output and accuracy(output) > 90
