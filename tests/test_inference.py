import logging

import numpy as np
import pytest

from distnn import inference, nn, util
from distnn.autodiff import constant


@pytest.fixture
def clock(monkeypatch, caplog):
    """Makes the next call seem to take the given seconds."""
    caplog.set_level(logging.INFO, "distnn")
    return lambda seconds: monkeypatch.setattr("distnn.inference.perf_counter", iter([8, 8 + seconds]).__next__)


def test_timings_return_the_result_and_log_one_line(clock, caplog):
    results = iter([1, 2, 0.5]).__next__
    clock(2.125)
    assert inference.timing("load 100%", results) == 1
    clock(0.25)
    assert inference.throughputing("score", 128, results) == 2
    clock(0.25)
    assert inference.throughputing_with_loss("step", 128, results) == 0.5
    assert caplog.messages == [
        "load 100% took 2 s 125 ms",
        "score took 0 s 250 ms, 512.0 records/s",
        "step took 0 s 250 ms, 512.0 records/s, loss 0.5",
    ]


def test_an_instant_call_has_a_finite_throughput(clock, caplog):
    clock(0)
    inference.throughputing("score", 128, list)
    assert np.isfinite(float(caplog.messages[0].split()[-2]))


def test_a_call_that_raises_logs_nothing(clock, caplog):
    with pytest.raises(ZeroDivisionError):
        inference.timing("load", lambda: 1 / 0)
    assert caplog.messages == []


def test_a_jtensor_shares_just_the_memory_of_its_view():
    whole = np.arange(12, dtype=np.float32).reshape(3, 4)
    for tensor in whole[1:, ::2], constant(whole[1:, ::2]):
        jtensor = inference.tensor_to_jtensor(tensor)
        assert jtensor.tolist() == [[4, 6], [8, 10]] and np.shares_memory(jtensor, whole)


def test_stacking_copies():
    row = np.ones(2, np.float32)
    batch = inference.tensors_to_batch([row, [2, 3]])
    assert (batch.tolist(), batch.dtype) == ([[1, 1], [2, 3]], np.float32) and not np.shares_memory(batch, row)


def test_requests_become_a_tensor_or_a_table():
    assert inference.activities_to_batch([[[1, 2]], [[3, 4]]], 2).tolist() == [[1, 2], [3, 4]]
    values, ids = inference.activities_to_batch([[[1.0, 2.0], [2**60 + 1]], [[3.0, 4.0], [6]]], 2)
    assert (values.tolist(), ids.tolist()) == ([[1, 2], [3, 4]], [[2**60 + 1], [6]])


def test_batches_become_replies():
    def lists(replies):
        return [[tensor.tolist() for tensor in reply] for reply in replies]

    batch = np.array([[1, 2], [3, 4]], np.float32)
    assert lists(inference.batch_tensor_to_lists(batch, 2)) == [[[1, 2]], [[3, 4]]]
    assert lists(inference.batch_table_to_lists([constant(batch), [5, 6]], 2)) == [[[1, 2], 5], [[3, 4], 6]]
    [[only]] = inference.batch_tensor_to_lists(batch[1:], 1)
    assert only.tolist() == [3, 4] and only.base is None


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: inference.tensors_to_batch([np.ones((2, 3)), np.ones((3, 2))]), r"Sample 1 has shape \(3, 2\)"),
        (lambda: inference.tensors_to_batch([]), "none"),
        (lambda: inference.activities_to_batch([[[1]]], 2), "there are 1 samples"),
        (lambda: inference.activities_to_batch([[], []], 2), "none"),
        (lambda: inference.activities_to_batch([[[1]], [[1], [2]]], 2), "Sample 1 has 2 tensors"),
        (lambda: inference.activities_to_batch([np.ones(3)], 1), "list of tensors"),
        (lambda: inference.batch_tensor_to_lists(np.ones((3, 2)), 2), r"shape \(3, 2\)"),
        (lambda: inference.batch_table_to_lists([np.ones(2), np.ones(3)], 2), "tensor 1"),
    ],
)
def test_mistakes_are_explained(call, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        call()


def trained():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))
    x = np.random.default_rng(0).random((5, 3), np.float32)
    model(x).activate_sgd(np.ones((5, 2)))
    return model, x


def test_a_meta_model_is_made_up_with_shared_weights():
    model, x = trained()
    expected, weights = model.predict(x), [parameter.forward for parameter in model.parameters()]
    meta = inference.make_meta_model(model)
    assert all(parameter.forward.size == 0 and parameter.grad is None for parameter in meta.parameters())
    assert all(parameter.forward.size and parameter.grad is not None for parameter in model.parameters())
    assert not np.shares_memory(meta.extra_parameters()[0], model.extra_parameters()[0])

    assert inference.make_up_model(meta, weights) is meta
    assert all(p.forward is weight and p.grad is None for p, weight in zip(meta.parameters(), weights))
    assert model.training and not any(module.training for module in meta.modules())
    np.testing.assert_allclose(meta(x).forward, expected, atol=1e-6)


@pytest.mark.parametrize("release", [inference.release_weight_bias, inference.clear_weight_bias])
def test_releasing_a_replica_leaves_shared_weights_alone(release):
    model, x = trained()
    expected, replica = model.predict(x), inference.make_meta_model(model)
    weights = [parameter.forward for parameter in model.parameters()]
    util.init_grad_weight_bias(weights, inference.make_up_model(replica, weights))
    release(replica)
    assert all(parameter.forward.size == 0 and parameter.grad is None for parameter in replica.parameters())
    np.testing.assert_array_equal(model.predict(x), expected)
