"""What a stage's save replaces, and what it leaves alone."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from pyspark.sql import DataFrameWriter

from distnn.spark import NeuralClassifier, NeuralClassifierModel

RELEASED = Path(__file__).parents[2] / "released" / "0.1.0"


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def modes(folder):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [folder, *folder.rglob("*")]}


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(RELEASED / "estimator", tmp_path / "stage")


@pytest.fixture(params=["local", "hadoop"])
def where(request, spark, tmp_path):
    """A folder's name for Spark: local, or on a file system that only Hadoop knows, which is mounted on it."""
    if request.param == "local":
        yield str
        return
    spark.conf.set(link := f"fs.viewfs.mounttable.t{abs(hash(tmp_path))}.link./mount", tmp_path.as_uri())
    yield lambda path: f"viewfs://{link.split('.')[3]}/mount/{path.name}"
    spark.conf.unset(link)


PART = "part-00000-11111111-2222-3333-4444-555555555555-c000.snappy.parquet"


@pytest.mark.parametrize("name", ["raw/thesis.txt", ".env", "_notes.txt", "data/part-numbers.xlsx", f"data/{PART}"])
def test_other_files_are_never_overwritten_whether_a_stage_is_there_or_not(spark, saved, tmp_path, where, name):
    for folder in saved, tmp_path / "plain":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
        before = contents(tmp_path)
        with pytest.raises(FileExistsError, match="new name"):
            NeuralClassifier().write().overwrite().save(where(folder))
        assert contents(tmp_path) == before


def test_a_file_and_another_librarys_model_are_not_overwritten(spark, tmp_path):
    (tmp_path / "thesis").write_text("mine")
    shutil.copytree(next(RELEASED.glob("pipeline/stages/0_StringIndexer*")), tmp_path / "indexer")
    before = contents(tmp_path)
    for name in "thesis", "indexer":
        with pytest.raises(FileExistsError, match="new name"):
            NeuralClassifier().write().overwrite().save(str(tmp_path / name))
    assert contents(tmp_path) == before


def test_a_cancelled_save_leaves_the_old_stage(spark, saved, tmp_path, where, monkeypatch):
    def cancel(*_):
        raise KeyboardInterrupt

    before = contents(tmp_path)
    monkeypatch.setattr(DataFrameWriter, "text", cancel)  # The second of the two jobs.
    with pytest.raises(KeyboardInterrupt):
        NeuralClassifier().write().overwrite().save(where(saved))
    assert contents(tmp_path) == before


def test_a_stage_that_cannot_be_moved_in_puts_the_old_one_back_and_is_kept(spark, saved, monkeypatch):
    from distnn.storage.writing import LocalStore

    def move(self, source, target):
        if source.endswith("/new"):
            raise OSError("The disk is gone.")
        os.rename(source, target)

    before = contents(saved)
    monkeypatch.setattr(LocalStore, "move", move)
    with pytest.raises(OSError, match=r"left at '.*partial/new': The disk is gone") as caught:
        NeuralClassifier(seed=7).write().overwrite().save(str(saved))
    assert contents(saved) == before and NeuralClassifier.load(str(caught.value).split("'")[3]).getSeed() == 7


def test_a_replaced_stage_keeps_its_modes(spark, saved, tmp_path, where):
    for path in saved, *saved.rglob("*"):
        path.chmod(0o750 if path.is_dir() else 0o600)
    NeuralClassifier(seed=7).write().overwrite().save(where(saved))
    assert NeuralClassifier.load(str(saved)).getSeed() == 7 and list(tmp_path.iterdir()) == [saved]
    assert modes(saved) == {(True, 0o750), (False, 0o600)}


def test_a_new_stage_heeds_the_umask_and_holds_no_credentials(spark, tmp_path):
    stage = NeuralClassifier(checkpointDir="s3://KEY:s3cret@bucket/runs?region=eu-west-1&sig=s3cret")
    umask = os.umask(0o077)
    try:
        stage.save(f"file://KEY:s3cret@{tmp_path}/stage?sig=s3cret")
    finally:
        os.umask(umask)
    assert modes(tmp_path / "stage") == {(True, 0o700), (False, 0o600)}
    assert "s3cret" not in f"{contents(tmp_path)} {stage.explainParams()} {stage.extractParamMap()}"
    loaded = NeuralClassifier.load(f"file://KEY:s3cret@{tmp_path}/stage")
    assert loaded.getCheckpointDir() == "s3://bucket/runs?region=eu-west-1"


def test_a_stage_that_is_saved_over_the_commands_model_leaves_no_stale_note(spark, tmp_path):
    folder = shutil.copytree(RELEASED / "command", tmp_path / "why? [1]")
    NeuralClassifierModel.load(str(RELEASED / "command")).write().overwrite().save(str(folder))
    assert sorted(os.listdir(folder)) == ["data", "metadata"]


OVER_CONNECT = """
import os, sys
from pathlib import Path
import pytest
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession
from pyspark.sql.connect.readwriter import DataFrameWriter
from distnn.spark import NeuralClassifierModel
builder = SparkSession.builder.remote("local[1]").config("spark.ui.enabled", "false")
spark = builder.config("spark.connect.grpc.binding.address", "127.0.0.1").getOrCreate()
try:
    model, folder = NeuralClassifierModel.load(sys.argv[1]), Path(sys.argv[2])
    for _ in range(2):
        PipelineModel([model]).write().overwrite().save(f"{folder}/pipeline")
    assert PipelineModel.load(f"{folder}/pipeline").stages[0].labels == model.labels

    path = f"{folder}/stage"
    model.setSeed(100).save(path)
    with pytest.raises(FileExistsError, match="overwrite"):
        model.save(path)
    Path(path, ".env").write_text("mine")
    write = DataFrameWriter.text
    for cancelled, seed in (1, 100), (2, 2), (3, 3), (0, 0):  # In the spare copy, in each later job, and never.
        jobs = iter(range(1, 9))
        def text(*arguments):
            if next(jobs) == cancelled:
                raise KeyboardInterrupt
            write(*arguments)
        DataFrameWriter.text = text
        try:
            model.setSeed(cancelled).write().overwrite().save(path)
            assert not cancelled
        except KeyboardInterrupt:
            pass
        assert NeuralClassifierModel.load(path).getSeed() == seed
        assert sorted(os.listdir(folder)) == ["pipeline", "stage"] and Path(path, ".env").exists()

    Path(folder, "mine/data").mkdir(parents=True)
    Path(folder, "mine/data/thesis.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="thesis.txt"):
        model.write().overwrite().save(f"{folder}/mine")
finally:
    spark.stop()
"""


@pytest.mark.slow
def test_over_spark_connect_a_pipeline_is_saved_and_nothing_is_lost(sessions, tmp_path):
    pytest.importorskip("pyspark", "4.0")
    sessions.stop()
    command = [sys.executable, "-c", OVER_CONNECT, RELEASED / "command", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
