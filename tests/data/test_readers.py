"""Keys, summaries and policies, on rows in one process."""

import numpy as np
import pytest
import scipy.sparse
from pyspark.ml.linalg import Vectors
from xxhash import xxh3_128_digest, xxh3_128_intdigest

from distnn.data.readers import read_rows
from distnn.data.sample import TensorSample
from distnn.kernels.sparse import SparseRows
from tests.data.row_checks import epoch

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(50, 20)).astype(np.float32), RNG.integers(0, 4, 50)


def identity(data, **options):
    rows = read_rows(data, **options)
    return rows.summary.key_sum, epoch(rows.shards(2))


def test_keys_keep_their_definition():
    """Checkpoints hold the sum of the keys, and every trained model depends on their order."""
    rows = (xxh3_128_digest(x.tobytes()) + np.float32(y).tobytes() + bytes(8) for x, y in zip(X, Y))
    assert read_rows((X, Y)).summary.key_sum == sum(map(xxh3_128_intdigest, rows))


def test_keys_ignore_types_order_and_the_sign_of_zero():
    x = np.round(X)
    assert np.signbit(x[x == 0]).any()
    order = RNG.permutation(50)
    expected = identity((x + 0, Y))
    assert identity((np.asfortranarray(x, ">f8"), Y.astype(np.uint8))) == expected
    assert identity((x[order].tolist(), Y[order].tolist())) == expected
    assert identity(iter([TensorSample(*row) for row in zip(x, Y)])) == expected
    assert identity((x.astype(int), Y.astype(float)))[0] == expected[0]


@pytest.mark.parametrize("width", [1, 40, 3000])
def test_large_ids_stay_exact_and_apart(width):
    ids = np.zeros((4, width), np.int64)
    ids[:, 0] = [2**53, 2**53 + 1, 2**63 - 1, -(2**63)]
    rows = read_rows((ids, np.zeros(4)))
    assert len(np.unique(rows.block.keys, axis=0)) == 4
    [batch] = rows.shards(1)[0].in_order(4)
    assert sorted(batch.features[0].tolist()) == sorted(ids.tolist())


@pytest.mark.parametrize(("width", "density", "sparse"), [(30, 0.02, False), (4000, 0.002, True), (4000, 0.5, False)])
def test_values_decide_sparseness_not_storage(width, density, sparse):
    x = np.round(RNG.normal(size=(50, width)), 2).astype(np.float32) * (RNG.random((50, width)) < density)
    x[3], x[7:30] = 1, 0
    stores = [np.array, Vectors.dense, lambda row: Vectors.sparse(width, range(width), row), scipy.sparse.coo_array]
    expected = identity((x, Y))
    assert identity((scipy.sparse.csc_array(x), Y)) == expected
    for kinds in stores, stores[2:3], [lambda row: scipy.sparse.csr_matrix(row[None])]:
        assert identity([TensorSample(kinds[i % len(kinds)](x[i]), Y[i]) for i in range(50)]) == expected
    [batch] = read_rows((x, Y)).shards(1)[0].in_order(50)
    assert isinstance(batch.features[0], SparseRows) == sparse
    assert sorted((batch.features[0].toarray() if sparse else batch.features[0]).tolist()) == sorted(x.tolist())


def test_unsorted_and_repeated_sparse_indices():
    messy = SparseRows(np.array([0, 4]), np.array([4000, 2, 4000, 9]), np.array([1.0, 5, 2, 0]), 5000)
    clean = scipy.sparse.csr_array(([5.0, 3.0], ([0, 0], [2, 4000])), shape=(1, 5000))
    assert identity((messy, [0])) == identity([TensorSample(messy, 0)]) == identity((clean, [0]))


def test_several_features_and_labels_with_shapes():
    samples = [TensorSample([x, np.array([y, y])], [y, x[:2]]) for x, y in zip(X, Y)]
    arrays = (X.reshape(50, 4, 5), np.stack([Y, Y], 1)), (Y, X[:, :2])
    assert identity(samples, input_shape=[(4, 5), None]) == identity(arrays)


def test_arrays_are_neither_copied_nor_exposed_to_transforms():
    rows = read_rows((X, X))
    assert len(rows.block.columns) == 1 and np.shares_memory(rows.block.columns[0], X)
    batch = rows.summary.example
    assert not np.shares_memory(batch.features[0], X) and not np.shares_memory(batch.features[0], batch.labels[0])


def test_label_extremes_show_what_an_ignore_index_would_hide():
    labels = [-100, 3, -1, 2.5, 4, 1.5, 0, 255, 10] * 20
    extremes = read_rows([TensorSample(X[0], float(label)) for label in labels]).summary.labels[0].extremes
    assert extremes.tolist() == [-100, -1, 1.5, 10, 255]
    many = np.resize(labels, (50, 9000))
    assert read_rows((X, many)).summary.labels[0].extremes.tolist() == extremes.tolist()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X[:0], Y[:0]), "training data has no rows"),
        ([], "training data has no rows"),
        ((X, Y[:49]), "x has 50 rows, but array y has 49"),
        (((X, X * np.nan), Y), r"x\[1\] holds nan"),
        ((X, Y + np.inf), "y holds inf"),
        ((X, Y + 1e300), r"y holds 1e\+300"),
        ((X, np.full(50, 2**63, np.uint64)), "does not fit in int64"),
        ((X, Y.astype(str)), "not numbers"),
        ((X, [None] * 50), "objects of type NoneType"),
        ((X, np.ma.masked_equal(Y, 0)), "masked"),
        ((X, [b"a"] * 50), "labels must be numbers"),
        (([[1], [1, 2]], [0, 1]), "several shapes"),
        ((X[:, :0], Y), "rows with no values"),
        ((X, Y, Y - 1), "the weight -1"),
        ((X, Y, Y * 0), "only zeros"),
        ((X, Y, X), "one number a row"),
        ((SparseRows(np.array([0, 1]), np.array([5]), np.ones(1), 5), [0]), "size 5 with the index 5"),
        ((scipy.sparse.coo_array((1, 2**31)), [0]), "past the limit"),
        ([TensorSample(X[0], 1)] * 16 + [TensorSample(X[0, :3], 1)], r"Feature 0 .* \(3,\) and of shape \(20,\)"),
        ([TensorSample(X[0], 1), TensorSample(X[0])], r"0 label\(s\), and others 1 feature"),
        ([TensorSample(X[0], 1), TensorSample(b"a", 1)], "both bytes and numbers"),
    ],
)
def test_bad_rows(data, message):
    with pytest.raises(ValueError, match=message) as caught:
        read_rows(data)
    assert caught.type is ValueError


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((3, 7), "holds 20 values a row, but"),
        ((4, -1), "positive sizes"),
        (20, "tuple"),
        ([(20,), (20,)], "1 features"),
    ],
)
def test_bad_input_shape(shape, message):
    with pytest.raises(ValueError, match=f"In the validation data: .*{message}"):
        read_rows((X, Y), "validation", shape)
