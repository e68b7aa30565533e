import datetime as dt
import functools
import pickle
from collections import Counter
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from distnn.data.arrow import VECTOR_TYPE
from distnn.data.columns import DataError
from distnn.data.table import cells, sketches
from distnn.data.table.scale import Scale
from distnn.data.table.sketches import NumberSketch
from distnn.data.table.targets import Classes
from distnn.data.values import to_dense
from tests.data.tables import encoder_of, roles_of, survey

RNG = np.random.default_rng(0)


def vectors(matrix, sparse):
    def cell(row, is_sparse):
        indices = np.flatnonzero(row)
        if is_sparse:
            return {"type": 0, "size": len(row), "indices": indices, "values": row[indices]}
        return {"type": 1, "values": row}

    return pa.array(list(map(cell, matrix, np.broadcast_to(sparse, len(matrix)))), VECTOR_TYPE)


def encoded(encoder, **columns):
    columns = {name: each if isinstance(each, pa.Array) else pa.array(each) for name, each in columns.items()}
    return [to_dense(values, values.shape[1:]) for values in encoder.encode(columns)]


def test_what_is_learned_does_not_depend_on_order_or_partitioning():
    rows = 9000
    heavy = np.where(RNG.random(rows) < 0.6, RNG.choice([0.0, -0.0], rows), RNG.lognormal(0, 3, rows))
    columns = {
        "heavy": pa.array(heavy, mask=RNG.random(rows) < 0.1),
        "time": pa.array(RNG.integers(0, 2**50, rows), pa.timestamp("us", "UTC")),
        "word": pa.array(RNG.zipf(1.5, rows).astype(str)),
        "narrow": pa.array(list(RNG.normal(size=(rows, 3))), mask=np.arange(rows) < 50),
        "wide": vectors(RNG.normal(size=(rows, 300)) * (RNG.random((rows, 300)) < 0.01), RNG.random(rows) < 0.7),
    }
    whole = encoder_of(columns, max_categories=40)
    assert len(np.unique(heavy)) > sketches.SAMPLE_SIZE and not whole.encodings[2].complete
    for order, cuts in (np.arange(rows), [0, 1, 40]), (RNG.permutation(rows), [5, 3000, 3000, 8000]):
        assert repr(encoder_of(columns, np.split(order, cuts), max_categories=40)) == repr(whole)


def test_a_survey_of_ids_stays_small():
    def size(rows):
        ids = np.arange(rows)
        columns = {"text": pa.array(ids).cast(pa.string()), "number": pa.array(ids), "label": pa.array(ids % 2)}
        roles = roles_of(columns)
        found = survey(columns, roles, np.array_split(ids, 10))
        assert found.uncounted(roles) == ["text"]
        return len(pickle.dumps(found))

    assert max(size(60_000), size(200_000)) < 55_000


def test_long_texts_are_kept_apart_but_not_kept():
    essays = ["a" * 5000, "a" * 4999 + "b"]
    encoder = encoder_of({"x": pa.array(essays * 3)})
    assert len(repr(encoder)) < 300 and sorted(encoded(encoder, x=[*essays, "a" * 4000])[0].ravel()) == [0, 2, 3]


def test_knots_are_quantiles_of_the_distinct_values():
    values = np.concatenate([np.zeros(50_000), RNG.lognormal(0, 2, 20_000)])
    [scale] = encoder_of({"x": pa.array(values)}).encodings[0].scales
    distinct = np.unique(values)
    ranks = np.searchsorted(distinct, scale.knots) / len(distinct)
    np.testing.assert_allclose(ranks, np.linspace(0, 1, 65), atol=0.04)
    assert (scale.knots[0], scale.knots[-1]) == (0, values.max())


@pytest.mark.parametrize(
    "column",
    [
        lambda x: pa.array(x, pa.int8()),
        lambda x: pa.array(x, pa.float32()),
        lambda x: pa.array(x + 10**15),
        lambda x: pa.array(x * 1e-30),
        lambda x: pa.array(x * 1e60),
        lambda x: pa.array([Decimal(int(each)) / 1000 for each in x], pa.decimal128(38, 18)),
        lambda x: pa.array(x, pa.duration("us")),
        lambda x: pa.array(x.astype(np.int32), pa.date32()),
        lambda x: pa.array(x + 1_700_000_000, pa.timestamp("s")),
        lambda x: pa.array(list(x.reshape(-1, 1))),
    ],
)
def test_numbers_of_any_type_and_scale_give_the_same_inputs(column):
    x = np.random.default_rng(1).integers(-100, 100, 400)
    numbers, plain = (encoded(encoder_of({"x": each}), x=each)[0] for each in (column(x), pa.array(x)))
    np.testing.assert_allclose(numbers, plain, atol=2e-3)
    np.testing.assert_allclose(plain[:, 1], (x - x.mean()) / x.std(), atol=1e-6)


def test_a_missing_number_is_the_median_and_is_flagged_if_training_saw_one():
    odd = [None, np.nan, np.inf, 3.0, -1e308]
    [complete] = encoded(encoder_of({"x": pa.array([1.0, 3, 9])}), x=odd)
    assert complete.shape == (5, 2) and (complete[:3] == complete[3]).all() and complete[4].tolist() == [0, -5]
    [flagged] = encoded(encoder_of({"x": pa.array([1.0, 3, 9, None])}), x=odd)
    assert flagged[:, 2].tolist() == [1, 1, 1, 0, 0]


def test_constant_and_empty_columns_give_zeros():
    encoder = encoder_of({"same": pa.array([7, 7]), "none": pa.nulls(2, pa.float64())})
    assert not encoded(encoder, same=[7, 1e9], none=[None, 3])[0].any()


def test_categories_by_count_with_rare_null_and_unseen_ones():
    column = pa.array([*"bbbaacc", "d", None])
    new = {"x": pa.array([*"bacdz", None])}
    encoder = encoder_of({"x": column})
    assert encoded(encoder, **new)[0].ravel().tolist() == [2, 3, 4, 0, 0, 1]
    assert dict(encoder.invalid(new))["x"].tolist() == [False] * 4 + [True] * 2
    capped = encoder_of({"x": column}, max_categories=2)
    assert encoded(capped, **new)[0].ravel().tolist() == [2, 3, 0, 0, 0, 1]
    assert dict(capped.invalid(new))["x"].tolist() == [False] * 5 + [True]


def test_a_code_is_the_same_in_any_type_and_large_ones_stay_apart():
    big = 2**53
    encoder = encoder_of({"x": pa.array([7, 7, 7, big, big, big + 1, big + 1])}, codes=["x"])
    for sevens in [7], [7.0], ["7"], [Decimal("7.00")], pa.array([7], pa.float32()):
        assert encoded(encoder, x=sevens)[0].item() == 2
    assert encoded(encoder, x=[big, big + 1])[0].ravel().tolist() == [3, 4]
    assert encoded(encoder, x=[7.5, np.nan])[0].ravel().tolist() == [0, 1]


def test_the_calendar_is_that_of_the_trainings_zone():
    times = pd.to_datetime(RNG.integers(-(10**9), 2 * 10**9, 200), unit="s", utc=True)
    local = times.tz_convert("America/New_York")
    encoder = encoder_of({"t": pa.array(times)}, zone="America/New_York")
    numbers, ids = encoded(encoder, t=pa.array(times))
    expected = np.stack([local.month, 13 + 1 + (local.day_of_week + 4) % 7, 13 + 8 + 1 + local.hour], 1)
    np.testing.assert_array_equal(ids, expected)
    naive = local.tz_localize(None)
    for same in times.tz_convert("Asia/Tokyo"), naive, list(naive.astype(str)), list(times.strftime("%FT%TZ")):
        np.testing.assert_array_equal(encoded(encoder, t=pa.array(same))[0], numbers)
    assert encoded(encoder, t=pa.array([None, dt.date(2020, 1, 2)]))[1].tolist() == [[0, 13, 21], [1, 14, 22]]


@pytest.mark.parametrize("size", [5, 3000])
def test_dense_sparse_and_mixed_vectors_and_arrays_are_the_same(size):
    matrix = RNG.normal(size=(60, size)) * (RNG.random((60, size)) < 0.3)
    matrix[:, 0] = 2000 + RNG.random(60)
    forms = [*(vectors(matrix, sparse) for sparse in (False, True, np.arange(60) % 2)), pa.array(list(matrix))]
    encoders = [encoder_of({"x": form}) for form in forms]
    assert len(set(map(repr, encoders))) == 1
    gapped = [form.take(pa.array([3, None, *range(60)])) for form in forms]
    first, *others = (encoded(encoders[0], x=form)[0] for form in gapped)
    assert all((first == other).all() for other in others) and (first[0] == first[5]).all()
    if size > sketches.NARROW:
        assert not first[1].any() and (np.abs(first).max(axis=0) == 1).all() and np.ptp(first[2:, 0]) == 1


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        (["007", "007"], [7], "'x' holds values of type int64, but the model takes text"),
        ([1.5, 2], ["1,5"], "takes numbers in column 'x'.*1,5"),
        ([dt.date(2020, 1, 1)], ["1/2/2020"], "takes dates or times in column 'x'"),
        ([dt.date(2020, 1, 1)], [20200101], "takes dates or times"),
        ([[1, 2]], [[1, 2, 3]], "'x' holds 3 numbers a row, but had 2"),
        ([[1, 2]], [1], "takes vectors or arrays"),
        ([[1, 2], [1]], [], r"'x' holds rows of shape \(1,\) and of shape \(2,\)"),
    ],
)
def test_a_column_that_would_be_misread_is_refused(trained, given, message):
    with pytest.raises(DataError, match=message):
        encoded(encoder_of({"x": pa.array(trained)}), x=given)


def test_missing_finds_elements_at_any_depth():
    nested = pa.array([[[9.0]], [[1.0, 2.0]], None, [[1.0], [np.nan]], [[None]], [None], []]).slice(1)
    assert cells.missing(nested).tolist() == [False, True, True, True, True, False]


@pytest.mark.parametrize(
    ("labels", "values", "predictions"),
    [
        (["b", "a", "c"], ["a", "b", "c"], [1, 0, 2]),
        ([True], [False, True], [1]),
        ([3.0, 1.0], [0.0, 1.0, 2.0, 3.0], [3, 1]),
        ([1, -1], [-1, 1], [1, -1]),
        ([10_001, 200], [200, 10_001], [10_001, 200]),
    ],
)
def test_classes(labels, values, predictions):
    column = pa.array(labels)
    classes = Classes.of("y", Counter(cells.texts("y", column).to_pylist()), type(labels[0]))
    results = classes.decode(np.eye(len(values))[classes.encode(column)])
    assert repr(classes.values) == repr(values) and results["predictedLabel"].to_pylist() == labels
    assert results["prediction"].to_pylist() == classes.indexed(column).to_pylist() == predictions


def test_the_second_raw_score_ranks_rows_as_the_probability_does():
    results = Classes("y", [0, 1]).decode(RNG.normal(size=(50, 2)) * 5)
    raw, probability = (np.array(results[name].to_pylist()) for name in ("rawPrediction", "probability"))
    assert (raw[:, 1].argsort() == probability[:, 1].argsort()).all()
    np.testing.assert_allclose(np.exp(raw) / np.exp(raw).sum(axis=1, keepdims=True), probability)


def test_numbers_that_were_read_as_text_are_noticed():
    columns = {"a": ["1.5", " -2e3", None], "b": ["1", "2", "two"], "c": [1, 2, 3], "label": ["0", "1", "0"]}
    columns = {name: pa.array(values) for name, values in columns.items()}
    roles = roles_of(columns, codes=["c"])
    assert survey(columns, roles).numbers_as_text(roles) == ["a"]


@pytest.mark.parametrize("common", [0.0, 7.0, -3.0])
def test_a_value_that_most_rows_have_counts_among_many_distinct_ones(common):
    rng = np.random.default_rng(0)
    numbers = rng.permutation(np.concatenate([np.full(90_000, common), rng.normal(150, 100, 10_000)]))
    sketch = NumberSketch.of(numbers)
    scale = Scale.of(sketch, 8)
    assert (scale.median, scale.mean, scale.deviation) == pytest.approx((common, numbers.mean(), numbers.std()), 0.01)
    for parts in np.array_split(numbers, 7), np.array_split(np.sort(numbers), 40):
        assert Scale.of(functools.reduce(NumberSketch.merge, map(NumberSketch.of, parts)), 8) == scale


def test_times_as_text_may_have_an_offset_or_not_from_row_to_row():
    texts = pa.array(["1970-01-01T01:00:00Z", "1970-01-01 02:00:00", "1970-01-01", "", None])
    np.testing.assert_array_equal(cells.seconds("at", texts, "Europe/Berlin"), [7200, 7200, 0, np.nan, np.nan])
