import numpy as np
import pytest

from distnn.kernels.top_k import top_k


@pytest.mark.parametrize(
    ("queries", "candidates", "width", "k"),
    [(1, 1, 1, 1), (3, 7, 5, 20), (900, 1500, 64, 10), (40, 3000, 9, 700), (5, 0, 4, 3)],
)
def test_it_agrees_with_a_stable_sort_of_all_scores(queries, candidates, width, k):
    rng = np.random.default_rng(0)
    # Small whole numbers have exact products, and many ties.
    left, right = (rng.integers(-3, 4, (rows, width)).astype(np.float32) for rows in (queries, candidates))
    is_barred = rng.random((queries, candidates)) < rng.random((queries, 1)) ** 0.3
    expected = np.where(is_barred, -np.inf, left @ right.T)
    order = np.argsort(-expected, kind="stable")[:, :k]
    best = np.take_along_axis(expected, order, 1)
    places, scores = top_k(left, right, k, tuple(each[::-1] for each in is_barred.nonzero()))
    np.testing.assert_array_equal(scores, best)
    np.testing.assert_array_equal(places, np.where(np.isfinite(best), order, -1))
