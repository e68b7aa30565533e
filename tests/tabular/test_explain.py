import itertools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from distnn import autodiff
from distnn.interop import load_stage
from distnn.tabular import defaults
from distnn.tabular.model import processing_of
from distnn.tabular.stage_format import save_stage
from tests.tabular.tables import fit_locally

SHORT = defaults.Settings("fast", epochs=10)
EFFECTS = {"red": -1.0, "green": 0.0, "blue": 2.0}


def table(rows=3000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["line", "wave", "useless"])
    return frame.assign(colour=rng.choice(list(EFFECTS), rows), constant=1.0)


def effects(frame):
    """Each column's true effect, which is also its Shapley value, as the effects add up."""
    found = pd.DataFrame({"line": 3 * frame.line, "wave": np.sin(2 * frame.wave), "colour": frame.colour.map(EFFECTS)})
    return found - found.mean()


def log_odds(stage, frame):
    probabilities = np.stack(stage.predict(frame).probability)
    others = probabilities @ (1 - np.eye(probabilities.shape[1]))
    return np.log(probabilities / others)


@pytest.fixture(scope="module")
def regressor():
    frame = table()
    return fit_locally(frame.assign(label=100 + effects(frame).sum(axis=1)), classifies=False)


@pytest.fixture(scope="module")
def three_classes():
    frame = table(1000)
    scores = np.stack([2 * frame.line, 2 * frame.wave, frame.colour.map(EFFECTS)], 1)
    labels = (scores + np.random.default_rng(1).gumbel(size=scores.shape)).argmax(axis=1)
    return fit_locally(frame.assign(label=np.array(["b", "c", "a"])[labels]))


def test_additive_effects_are_recovered_and_add_up_to_the_prediction(regressor):
    frame = table()
    found, true = regressor.contributions(frame[:500]), effects(frame)[:500]
    assert ((found[true.columns] - true).abs().mean() < 0.07 * true.std()).all()
    assert found.useless.abs().mean() < 0.03 and not found.constant.any()
    assert regressor.expected_value == pytest.approx(100, abs=0.15)
    predictions = regressor.predict(frame[:500]).prediction
    np.testing.assert_allclose(regressor.expected_value + found.sum(axis=1), predictions, rtol=1e-13)


def test_importances_are_shares_of_the_mean_absolute_effects(regressor):
    sizes = effects(table()).abs().mean()
    found = regressor.feature_importances
    assert list(found) == regressor.features and sum(found.values()) == pytest.approx(1)
    assert found == pytest.approx({**sizes / sizes.sum(), "useless": 0, "constant": 0}, abs=0.02)


@pytest.mark.slow
def test_interactions_get_about_their_exact_shapley_values():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2000, 4)), columns=list("abcd"))
    frame["b"] = 0.7 * (frame.a + frame.b)
    logits = 2 * (frame.a * frame.c + (frame.b > 0) * frame.d + frame.b)
    stage = fit_locally(frame.assign(label=logits + rng.logistic(size=len(frame)) > 0))
    rows, background = frame.to_numpy()[:20], frame.to_numpy()[-400:]

    def worth(known):
        mixed = np.where(np.isin(range(4), known), rows[:, None], background).reshape(-1, 4)
        return log_odds(stage, pd.DataFrame(mixed, columns=frame.columns))[:, 1].reshape(len(rows), -1).mean(axis=1)

    worths = {known: worth(known) for size in range(5) for known in itertools.combinations(range(4), size)}
    exact = np.zeros(rows.shape)
    for order, place in itertools.product(itertools.permutations(range(4)), range(4)):
        before, after = (worths[tuple(sorted(order[:end]))] for end in (place, place + 1))
        exact[:, order[place]] += (after - before) / math.factorial(4)
    found = stage.contributions(frame[:20]).to_numpy()
    assert np.linalg.norm(found - exact) < 0.2 * np.linalg.norm(exact)
    np.testing.assert_allclose(stage.expected_value + found.sum(axis=1), log_odds(stage, frame[:20])[:, 1], atol=1e-9)


def test_several_classes_explain_the_predicted_label(three_classes):
    frame = table(1000)
    odds, found = log_odds(three_classes, frame), three_classes.contributions(frame)
    places, expected = odds.argmax(axis=1), np.array(three_classes.expected_value)
    np.testing.assert_allclose(expected, odds.mean(axis=0), atol=0.1)
    np.testing.assert_allclose(expected[places] + found.sum(axis=1), odds.max(axis=1), atol=1e-9)
    for place, column in (1, "line"), (2, "wave"):  # A column speaks for its own label, and against the others.
        assert found[column][places == place].corr(frame[column]) > 0.9
        assert found[column][places == 0].corr(frame[column]) < -0.7


@pytest.mark.parametrize("name", ["regressor", "three_classes"])
def test_no_row_changes_another_and_a_saved_stage_gives_the_same_bits(name, request, tmp_path):
    stage, frame = request.getfixturevalue(name), table(1100)
    save_stage(stage, tmp_path)
    loaded = load_stage(tmp_path)
    assert (loaded.feature_importances, loaded.expected_value) == (stage.feature_importances, stage.expected_value)
    contributions, vectors = stage.contributions(frame), stage.embed(frame)
    for rows in [], [7], [1099, 3], list(range(500, 1050, 9)):
        pd.testing.assert_frame_equal(
            loaded.contributions(frame.iloc[rows]), contributions.iloc[rows], check_exact=True
        )
        np.testing.assert_array_equal(loaded.embed(frame.iloc[rows]), vectors[rows])


def test_every_kind_of_column_counts_under_its_own_name():
    rng, rows = np.random.default_rng(0), 1500
    bits = pd.DataFrame(rng.integers(0, 2, (rows, 7)), columns=["note", "wide", "tags", "device", "day", "gap", "pair"])
    frame = pd.DataFrame(
        {
            "note": [f"order {row} {'was bad' if bit else 'is fine'}" for row, bit in enumerate(bits.note)],
            "wide": [np.full(300, bit, float) for bit in bits.wide],
            "tags": [["new", "gift" if bit else "sale"] for bit in bits.tags],
            "device": [{"os": "ab"[bit], "inches": rng.random()} for bit in bits.device],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(40 * bits.day, "D"),
            "gap": np.where(bits.gap, np.nan, rng.random(rows)),
            "pair": [np.array([rng.random(), bit]) for bit in bits.pair],
        }
    )
    true = (bits - bits.mean()) * [1, -2, 3, -4, 5, -6, 7]
    stage = fit_locally(frame.assign(label=true.sum(axis=1)), False, settings=SHORT, text=["note"])
    assert ((stage.contributions(frame[:200]) - true[:200]).abs().mean() < 0.2).all()


def test_a_linear_model_and_weights():
    frame = table(2000)[["line", "wave"]]
    weights = np.where(frame.line > 1, 30.0, 1.0)
    rows = frame.assign(label=3 * frame.line, weight=weights)
    stage = fit_locally(rows, classifies=False, settings=defaults.Settings("fast", hidden_layers=[]), weight="weight")
    mean = np.average(rows.label, weights=weights)
    assert stage.expected_value == pytest.approx(mean, abs=0.1)
    assert (stage.contributions(frame).line - (rows.label - mean)).abs().mean() < 0.15


@pytest.mark.parametrize("rows", [12, 45])
def test_a_baseline_is_a_mean_of_ten_rows_or_more(rows):
    frame = pd.DataFrame({"x": np.arange(rows) ** 2.0})
    explainer = processing_of(fit_locally(frame.assign(label=frame.x), classifies=False)).explainer
    scores = ((frame.x - frame.x.mean()) / frame.x.std(ddof=0)).to_numpy()
    assert len(explainer.baselines) <= rows // 10
    assert np.abs(np.array(explainer.baselines)[:, -1:] - scores).min() > 1e-4


def test_a_skipped_row_has_nan(regressor):
    skipping = replace(regressor, _processing=replace(processing_of(regressor), handle_invalid="skip"))
    frame = table(3).assign(line=[0.0, None, 1.0])
    for found, whole in (
        (skipping.contributions(frame), regressor.contributions(frame)),
        (skipping.embed(frame), regressor.embed(frame)),
    ):
        np.testing.assert_array_equal(found, np.where([[True], [False], [True]], whole, np.nan))
    assert skipping.contributions(frame[1:2]).isna().all(axis=None)


def test_row_embeddings_are_the_mean_of_the_members_last_hidden_layer(regressor):
    frame, network = table(50), regressor.network
    columns = {name: pa.array(frame[name].tolist()) for name in frame}
    x = network.embed(*map(autodiff.constant, processing_of(regressor).encoder.inputs(columns))).forward
    hidden = [network.layers.predict(x * scales) for scales in network.input_scales.forward.T]
    np.testing.assert_allclose(regressor.embed(frame), np.mean(hidden, axis=0), atol=1e-5)


def test_categories_that_act_alike_have_near_embeddings():
    rng = np.random.default_rng(0)
    shops = rng.integers(0, 20, 2000)
    frame = pd.DataFrame({"plan": rng.choice(["a", "b"], 2000), "shop": shops, "x": rng.random(2000)})
    stage = fit_locally(frame.assign(label=shops % 2 + rng.normal(0, 0.1, 2000)), False, settings=SHORT, codes=["shop"])
    found = stage.embeddings("shop")
    parity, vectors = found.index.astype(int).to_numpy() % 2, found.to_numpy()
    distances = np.linalg.norm(vectors[:, None] - vectors, axis=2)
    assert len(found) == 20 and distances[parity[:, None] == parity].max() < distances[parity[:, None] != parity].min()
    asked = stage.embeddings("shop", [3, 98, 99]).to_numpy()
    np.testing.assert_array_equal(asked, [found.loc["3"], asked[2], asked[1]])
    with pytest.raises(ValueError, match=r"'x' is not a column of categories.*'plan', 'shop'"):
        stage.embeddings("x")


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_stage_says_to_fit_again(version):
    stage = load_stage(Path(__file__).with_name(f"stage-version-{version}") / "model")
    for ask in lambda: stage.feature_importances, lambda: stage.expected_value, lambda: stage.embeddings("plan"):
        with pytest.raises(ValueError, match=r"earlier version.*Fit it again"):
            ask()


def test_thresholds_change_the_label_that_is_explained(three_classes):
    processing, frame = processing_of(three_classes), table(100)
    target = processing.target.with_thresholds([0.001, 1, 1])
    stage = replace(three_classes, _processing=replace(processing, target=target))
    places, odds = stage.predict(frame).prediction.to_numpy(int), log_odds(stage, frame)
    assert (places != odds.argmax(axis=1)).any()
    totals = np.array(stage.expected_value)[places] + stage.contributions(frame).sum(axis=1)
    np.testing.assert_allclose(totals, odds[range(100), places], atol=1e-9)


def test_a_poisson_model_with_quantiles_explains_its_prediction():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"busy": rng.integers(0, 2, 3000), "useless": rng.random(3000)})
    rows, quantity = frame.assign(label=rng.poisson(2 + 10 * frame.busy)), {"loss": "poisson", "probabilities": [0.9]}
    stage = fit_locally(rows, False, settings=SHORT, quantity=quantity)
    found = stage.contributions(frame[:100])
    np.testing.assert_allclose(found.busy, 10 * (frame.busy - frame.busy.mean())[:100], atol=0.5)
    np.testing.assert_allclose(stage.expected_value + found.sum(axis=1), stage.predict(frame[:100]).prediction)


def test_several_label_columns_have_only_embeddings():
    frame = table(100)[["line", "wave"]]
    rows = frame.assign(up=frame.line > 0, high=frame.wave > 0)
    stage = fit_locally(rows, settings=SHORT, labels=["up", "high"])
    with pytest.raises(ValueError, match="take one label column"):
        stage.contributions(frame)
    assert stage.embed(frame).shape == (100, 64)


def test_a_network_of_your_own_is_refused():
    stage = load_stage(Path(__file__).parents[1] / "released" / "0.1.0" / "own-network")
    with pytest.raises(ValueError, match="Fit without model="):
        _ = stage.feature_importances


def test_too_many_labels_are_refused():
    frame = pd.DataFrame({"x": np.arange(600.0), "label": np.arange(600) // 2})
    stage = fit_locally(frame, settings=defaults.Settings("fast", epochs=1))
    with pytest.raises(ValueError, match="up to 256 labels, but 'label' has 300"):
        stage.contributions(frame)
    assert stage.embed(frame).shape == (600, 64)
