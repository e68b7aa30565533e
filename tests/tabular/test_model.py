import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors

from distnn.interop import load_stage
from distnn.tabular import stage_format
from distnn.tabular.model import processing_of
from tests.tabular.tables import fit_locally

FIXTURE = Path(__file__).parent / "stage-version-1"


def customers(rows=120):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.integers(18, 80, rows), "plan": rng.choice(["free", "paid"], rows)})
    frame["joined"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=rows), "D")
    frame["usage"] = list(rng.random((rows, 2)))
    return frame.assign(label=np.where((frame.age > 40) & (frame.plan == "free"), "leaves", "stays"))


@pytest.fixture(scope="module")
def stage():
    return fit_locally(customers())


def handling_invalid(stage, policy):
    return replace(stage, _processing=replace(processing_of(stage), handle_invalid=policy))


def probabilities(stage, frame):
    return np.stack(stage.predict(frame).probability)


def test_transform_keeps_the_frame_its_index_and_its_order(stage):
    frame = customers().set_index(np.arange(120) // 2)[::-1]
    scored = stage.transform(frame)
    pd.testing.assert_frame_equal(scored[frame.columns], frame)
    assert list(scored.columns[5:]) == ["rawPrediction", "probability", "prediction", "predictedLabel"]
    assert (scored.predictedLabel == frame.label).mean() > 0.9 and "prediction" not in frame
    assert stage.transform(frame[:0]).shape == (0, 9)


def test_a_column_scores_the_same_however_pandas_holds_it(stage, tmp_path):
    frame = customers()
    expected = probabilities(stage, frame)
    for change in [
        {"age": frame.age.astype(float), "plan": frame.plan.astype("category"), "joined": frame.joined.dt.date},
        {
            "age": frame.age.astype("Int32"),
            "plan": frame.plan.astype("string[pyarrow]"),
            "usage": frame.usage.map(list),
        },
        {"age": frame.age.astype(str), "joined": frame.joined.astype(str), "usage": frame.usage.map(Vectors.dense)},
        {"usage": frame.usage.map(lambda row: Vectors.sparse(2, [0, 1], row)), "plan": frame.plan.astype(object)},
        {"usage": frame.usage.map(lambda row: row.reshape(1, 2))},
    ]:
        np.testing.assert_array_equal(probabilities(stage, frame.assign(**change)), expected)
    np.testing.assert_array_equal(probabilities(stage, frame.rename(columns=str.upper).iloc[:, ::-1]), expected)


def test_a_row_of_nothing_scores_and_handle_invalid_skips_or_refuses_it(stage):
    blank = pd.DataFrame({"age": [None], "plan": [np.nan], "joined": [pd.NaT], "usage": [None]})
    assert probabilities(stage, blank).sum() == pytest.approx(1)
    frame = customers(4).assign(age=[20, None, 30, 40], plan=["free", "free", "gold", "paid"])
    kept = handling_invalid(stage, "skip").transform(frame)
    assert list(kept.index) == [0, 3] and (np.stack(kept.probability) == probabilities(stage, frame)[[0, 3]]).all()
    assert handling_invalid(stage, "skip").transform(blank).empty
    with pytest.raises(ValueError, match="Column 'plan' holds 'gold'"):
        handling_invalid(stage, "error").transform(frame[2:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="age"), "needs one column 'age', but the frame has 0"),
        (lambda frame: frame.assign(plan=["free", 1]), "'plan' cannot be read"),
        (lambda frame: frame.assign(prediction=1), "already has a column 'prediction'"),
        (lambda frame: frame.to_numpy(), "pandas DataFrame, not a ndarray"),
    ],
)
def test_a_frame_that_cannot_be_scored(stage, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stage.transform(change(customers(2)))


def test_a_stage_in_many_parts_loads_with_the_same_bits(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(stage_format, "_PART_BYTES", 1000)
    stage_format.save_stage(stage, tmp_path)
    loaded = load_stage(tmp_path.as_uri())
    assert (probabilities(loaded, customers()) == probabilities(stage, customers())).all()
    assert (loaded.labels, loaded.history, loaded.describe()) == (stage.labels, stage.history, stage.describe())


SCORE_THE_FIXTURE = """
import json, sys
import pandas as pd
from distnn.interop import load_stage
scores = load_stage(sys.argv[1] + "/model").predict(pd.read_parquet(sys.argv[1] + "/scored.parquet"))
assert "pyspark" not in sys.modules and "py4j" not in sys.modules
print(json.dumps([list(row) for row in scores.probability]))
"""


def test_version_1_gives_what_it_gave_in_spark_with_pyspark_never_imported():
    result = subprocess.run([sys.executable, "-c", SCORE_THE_FIXTURE, FIXTURE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected = [row["values"] for row in pq.read_table(FIXTURE / "scored.parquet")["probability"].to_pylist()]
    np.testing.assert_allclose(json.loads(result.stdout), expected, atol=1e-5)


def rewrite(folder, change):
    description, _, network = stage_format.parts_of(load_stage(FIXTURE / "model"))
    parts = change(json.loads(description[2]), network)
    (folder / "data").mkdir()
    pq.write_table(pa.table(list(map(list, zip(*parts))), schema=stage_format.SCHEMA), folder / "data" / "0.parquet")


def described(saved):
    return stage_format.pack(saved, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda saved, network: [*described(saved | {"version": 3}), network],
            "version 3, .* reads up to 2",
        ),
        (lambda saved, network: [*described(saved | {"target": {"kind": "eval"}}), network], "damaged.*eval"),
        (lambda saved, network: [described(saved | {"features": []})[0], described(saved)[1], network], "checksum"),
        (lambda saved, network: [("stage.json", 0, b"{"), network], "damaged"),
        (lambda saved, network: described(saved), "network is missing"),
        (lambda saved, network: [*described(saved), (*network[:2], network[2][:-9])], "damaged or truncated"),
        (lambda saved, network: [network], "not one of distnn's stages"),
    ],
)
def test_a_damaged_or_newer_stage_is_refused(tmp_path, change, message):
    rewrite(tmp_path, change)
    with pytest.raises(ValueError, match=f"Cannot load '{tmp_path}', as .*{message}"):
        load_stage(tmp_path)


def test_paths_that_hold_no_stage(tmp_path):
    with pytest.raises(FileNotFoundError):
        load_stage(tmp_path / "nothing")
    with pytest.raises(ValueError, match="Give the folder of one fitted stage"):
        load_stage(tmp_path)
    [table, *_] = Path(shutil.copytree(FIXTURE / "model", tmp_path / "cut")).glob("data/*.parquet")
    table.write_bytes(table.read_bytes()[:-20])
    with pytest.raises(ValueError, match="damaged"):
        load_stage(tmp_path / "cut")
