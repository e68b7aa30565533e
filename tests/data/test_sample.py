import pickle

import numpy as np
import pytest
import scipy.sparse
from pyspark.ml.linalg import Vectors

from distnn.data.sample import TensorSample
from distnn.kernels.sparse import SparseRows

A, B, IDS = np.zeros((2, 3), np.float32), np.ones(4, np.float32), np.arange(5)


@pytest.mark.parametrize("make", [TensorSample, TensorSample.create])
@pytest.mark.parametrize("features", [A, [A], [A, IDS], (IDS, A, B)])
@pytest.mark.parametrize("labels", [None, [], B, [B], [B, IDS]])
def test_every_form_holds_its_tensors_by_reference(make, features, labels):
    sample = make(features, labels)
    for held, given in (sample.features, features), (sample.labels, [] if labels is None else labels):
        assert list(map(id, held)) == list(map(id, [given] if isinstance(given, np.ndarray) else given))


@pytest.mark.parametrize(
    ("label", "dtype"), [(3, np.int64), (0.5, np.float32), (np.int32(3), np.int32), (2**60, np.int64)]
)
def test_a_number_becomes_a_tensor_of_one(label, dtype):
    held = TensorSample(A, label).label()
    assert (held.tolist(), held.dtype) == ([label], dtype)


def test_accessors_answer_for_the_tensor_asked_about():
    sample = pickle.loads(pickle.dumps(TensorSample([A, B], [B, IDS, A])))
    assert (sample.num_features, sample.num_labels) == (2, 3)
    assert (sample.feature_shapes, sample.label_shapes) == ([(2, 3), (4,)], [(4,), (5,), (2, 3)])
    assert (sample.feature_length(1), sample.label_length(1), sample.label(2).shape) == (4, 5, (2, 3))
    assert TensorSample(A).feature() is A and TensorSample(A).label() is None
    for call in sample.feature, sample.label:
        with pytest.raises(ValueError, match="needs an index"):
            call()
    with pytest.raises(IndexError, match="none at index 1"):
        TensorSample([A, B], B).label(1)


@pytest.mark.parametrize(
    "tensor",
    [
        scipy.sparse.csr_matrix([[0, 2, 0]]),
        scipy.sparse.coo_array(np.array([0, 2, 0])),
        Vectors.sparse(3, [1], [2]),
        SparseRows(np.array([0, 1]), np.array([1]), np.array([2.0]), 3),
    ],
)
def test_sparse_tensors(tensor):
    sample = TensorSample(tensor, 1)
    assert sample.feature() is tensor and sample.feature_shapes == [(3,)]


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (A.T, ValueError, "contiguous"),
        ([], ValueError, "at least one feature"),
        ([1.0, 2.0], TypeError, "list of numbers"),
        ("text", TypeError, "not str"),
        ([A, None], TypeError, "not NoneType"),
        (np.array(["a"]), TypeError, "must hold numbers"),
    ],
)
def test_other_kinds_are_refused(features, error, message):
    with pytest.raises(error, match=message):
        TensorSample(features)
