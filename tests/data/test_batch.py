import numpy as np
import pytest

from distnn.data.batch import MiniBatch, RowError, apply_transforms
from distnn.data.readers import read_rows

X, Y = np.arange(6, dtype=np.float32).reshape(3, 2), np.arange(3)
ENCODED = [b"\1\0", b"\2\0", b"\3\0"]


def decode(batch, rng):
    return np.array(list(map(list, batch)), float)


def test_transform_runs_before_augment_with_the_given_generator():
    noise = [lambda x, rng: x + rng.random()]
    batch = apply_transforms(MiniBatch((X,), (Y,)), [lambda x, rng: x * 2.0], noise, np.random.default_rng(1))
    np.testing.assert_allclose(batch.features[0], X * 2 + np.random.default_rng(1).random())
    assert batch.labels[0] is Y


def test_several_inputs_come_as_a_tuple_and_leave_as_float32_or_int64():
    def swap(pair, rng):
        return pair[1].astype(np.uint8), pair[0].astype(float)

    assert [x.dtype for x in apply_transforms(MiniBatch((X, Y)), [swap], [], None).features] == [np.int64, np.float32]


def test_an_encoded_autoencoder_target_is_transformed_but_not_augmented():
    def erase(x, rng):
        x[:] = 0
        return x

    [batch] = read_rows((ENCODED, ENCODED)).shards(1)[0].in_order(3)
    batch = apply_transforms(batch, [decode], [erase], None)
    assert sorted(batch.labels[0].tolist()) == [[1, 0], [2, 0], [3, 0]] and not batch.features[0].any()
    assert batch.labels[0].dtype == np.float32


def test_a_bad_row_is_named_by_its_place_in_the_data():
    def refuse(batch, rng):
        raise RowError(batch.tolist().index(ENCODED[2]), "it is bad")

    [batch] = read_rows((ENCODED, Y), "validation").shards(1)[0].in_order(3)
    with pytest.raises(ValueError, match="Row 2 of the validation data: it is bad"):
        apply_transforms(batch, [refuse], [], None)


@pytest.mark.parametrize("wrong", [lambda x, rng: None, lambda x, rng: x[:1], lambda x, rng: ()])
def test_a_transform_must_keep_the_rows(wrong):
    with pytest.raises(ValueError, match="was given 3 rows"):
        apply_transforms(MiniBatch((X,)), [], [wrong], None)


def test_bytes_must_be_decoded():
    with pytest.raises(ValueError, match="DecodeImage"):
        apply_transforms(read_rows((ENCODED, Y)).summary.example, [], [], None)
