from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors

from distnn.interop import load_stage
from distnn.tabular import stage_format
from distnn.tabular.model import processing_of
from tests.tabular.tables import fit_locally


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
