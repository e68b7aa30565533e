"""Every metric against scikit-learn, for any split of the rows."""

import math
from functools import partial, reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as sk

from distnn import metrics, nn
from distnn.metrics import resolve_metrics

ROWS = 60
rng = np.random.default_rng(0)
WEIGHTS = rng.uniform(0, 2, ROWS) * (rng.random(ROWS) > 0.2)
# Few distinct scores, so that there are ties.
LOGIT, PAIR = (rng.integers(-3, 4, (ROWS, width)).astype(np.float32) for width in (1, 2))
TIED, SCORES = rng.integers(0, 3, (ROWS, 4)).astype(np.float32), rng.standard_normal((ROWS, 4), np.float32)
BITS, CLASSES = rng.integers(0, 2, ROWS), rng.integers(0, 4, ROWS)
VALUES = (rng.standard_normal((ROWS, 4)) * [1, 2, 3, 4] + SCORES).astype(np.float32)
CHANCES = softmax(SCORES.astype(float), 1)
FAR = 1e9 + VALUES[:, 0].astype(float)
NO_CLASS_3 = SCORES - np.float32([0, 0, 0, 99])

# name: (metric, output, labels, scikit-learn's value given sample_weight)
CASES = {
    "accuracy": ("accuracy", TIED, CLASSES, partial(sk.accuracy_score, CLASSES, TIED.argmax(1))),
    "accuracy of a logit": ("accuracy", LOGIT, BITS * 1.0, partial(sk.accuracy_score, BITS, LOGIT > 0)),
    "accuracy, one-hot": ("accuracy", TIED, np.eye(4)[CLASSES], partial(sk.accuracy_score, CLASSES, TIED.argmax(1))),
    "top 2": ("top_2_accuracy", TIED, CLASSES[:, None], partial(sk.top_k_accuracy_score, CLASSES, TIED, k=2)),
    "auc of a logit": ("auc", LOGIT[:, 0], BITS, partial(sk.roc_auc_score, BITS, LOGIT)),
    "auc of a pair": ("auc", PAIR * 100, BITS, partial(sk.roc_auc_score, BITS, np.diff(PAIR))),
    "auc of four": ("auc", SCORES, CLASSES, partial(sk.roc_auc_score, CLASSES, CHANCES, multi_class="ovr")),
    "ap of a logit": ("average_precision", LOGIT, BITS, partial(sk.average_precision_score, BITS, LOGIT)),
    "ap of four": ("average_precision", SCORES, CLASSES, partial(sk.average_precision_score, CLASSES, CHANCES)),
    "f1 of two": ("f1", PAIR, BITS, partial(sk.f1_score, BITS, PAIR.argmax(1))),
    "f1, a class absent": (
        "f1",
        NO_CLASS_3,
        CLASSES % 3,
        partial(sk.f1_score, CLASSES % 3, NO_CLASS_3.argmax(1), average="macro"),
    ),
    **{
        f"f1 {average}": (
            metrics.F1(average),
            TIED,
            CLASSES,
            partial(sk.f1_score, CLASSES, TIED.argmax(1), average=average),
        )
        for average in ("macro", "micro", "weighted")
    },
    "mae": ("mae", SCORES, VALUES, partial(sk.mean_absolute_error, VALUES, SCORES)),
    "rmse": ("rmse", SCORES, VALUES, partial(sk.root_mean_squared_error, VALUES, SCORES)),
    "rmse of a column": ("rmse", LOGIT, BITS, partial(sk.root_mean_squared_error, BITS, LOGIT)),
    "r2": ("r2", SCORES, VALUES, partial(sk.r2_score, VALUES, SCORES)),
    "r2 far from zero": ("r2", FAR + LOGIT[:, 0], FAR, partial(sk.r2_score, FAR, FAR + LOGIT[:, 0])),
    "r2 of constant labels": ("r2", LOGIT, np.ones(ROWS), partial(sk.r2_score, np.ones(ROWS), LOGIT)),
}


def measure(metric, output, labels, loss=None):
    (metric,) = resolve_metrics([metric], loss)
    return metric.value(metric.observe(np.asarray(output), np.asarray(labels)))


def test_every_metric_has_a_case():
    covered = {type(resolve_metrics(case[0])[0]).__name__ for case in CASES.values()}
    assert covered == set(metrics.__all__) - {"Metric", "HitRatio", "NDCG"}  # Those rank lists, and are tested below.


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(cuts=st.lists(st.integers(0, ROWS), max_size=12), seed=st.integers(0, 99))
def test_any_split_gives_scikit_learns_value(case, weights, cuts, seed):
    given_metric, output, labels, expected = CASES[case]
    (metric,) = resolve_metrics(given_metric)
    parts = np.split(np.random.default_rng(seed).permutation(ROWS), sorted(cuts))
    partials = [metric.observe(output[i], (labels[i],), None if weights is None else weights[i]) for i in parts]
    assert all(p.ndim == 1 and p.dtype == np.float64 for p in partials)
    for merged in (reduce(metric.merge, partials), metric.merge(*partials)):
        assert metric.value(merged) == pytest.approx(expected(sample_weight=weights), rel=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_no_rows_or_no_weight_give_nan(case):
    given_metric, output, labels, _ = CASES[case]
    (metric,) = resolve_metrics(given_metric)
    assert math.isnan(metric.value(metric.merge(metric.observe(output[:0], labels[:0]))))
    assert math.isnan(metric.value(metric.observe(output, labels, np.zeros(ROWS))))


def test_pixels_are_measured_and_the_losss_ignored_label_is_skipped():
    output, labels = SCORES.reshape(5, 4, 3, 4), np.where(BITS, CLASSES, 255).reshape(5, 3, 4)
    expected = (output.argmax(1) == labels)[labels != 255].mean()
    assert measure("accuracy", output, labels, nn.CrossEntropyLoss(ignore_index=255)) == pytest.approx(expected)


def test_auc_of_one_class_or_of_nan_scores_is_nan():
    assert math.isnan(measure("auc", [1.0, 2.0], [1, 1]))
    assert math.isnan(measure("auc", [1.0, np.nan], [0, 1]))


def test_a_users_own_metric():
    class Bias(metrics.Metric):
        name = "bias"

        def summarize(self, output, labels, weights):
            return (weights * (output[:, 0] - labels)).sum(), weights.sum()

    assert measure(Bias(), [[1.0], [4.0]], [0, 1]) == 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: resolve_metrics(["acc"]), "Unknown metric 'acc'.*'accuracy'"),
        (lambda: resolve_metrics([metrics.AUC]), "a Metric object"),
        (lambda: resolve_metrics(["f1", metrics.F1("micro")]), "'f1' would be recorded twice"),
        (lambda: measure("accuracy", SCORES, CLASSES + 1), "holds 4.*0 to 3"),
        (lambda: measure("accuracy", PAIR, VALUES[:, 0]), "whole numbers"),
        (lambda: measure("auc", LOGIT, CLASSES), "'auc' reads one output as two classes.*holds [23]"),
        (lambda: measure("f1", SCORES, VALUES > 0), "one class for each row"),
        (lambda: measure("mae", SCORES, BITS), r"\(60, 4\).*\(60,\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


@pytest.mark.parametrize("k", [1, 3, 20])
@pytest.mark.parametrize("graded", [False, True])
def test_ranking_metrics_equal_scikit_learns(k, graded):
    rng = np.random.default_rng(k)
    scores, weights = rng.integers(5, size=(50, 8)).astype(np.float32), rng.random(50)  # With many ties.
    labels = rng.choice([0, 0, 0, 0, 0, 0, 1, 3], (50, 8)) if graded else rng.integers(8, size=50)
    relevance = labels if graded else np.eye(8)[labels]
    hit_ratio, ndcg = resolve_metrics([f"hit_ratio_at_{k}", f"ndcg_at_{k}"])
    hits = [any(gain for _, gain in sorted(zip(-row, gains > 0))[:k]) for row, gains in zip(scores, relevance)]
    assert hit_ratio.value(hit_ratio.observe(scores, labels, weights)) == pytest.approx(np.average(hits, None, weights))
    expected = sk.ndcg_score(relevance, scores, k=k, sample_weight=weights)
    assert ndcg.value(ndcg.observe(scores, labels, weights)) == pytest.approx(expected)
