import io
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

from distnn import nn, util
from distnn.autodiff import constant
from distnn.nn.flat import compact


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 2))


def offsets(arrays):
    first = min(array.ctypes.data for array in arrays)
    return [(array.ctypes.data - first) // 4 for array in arrays]


def test_pyspark_is_imported_only_for_the_function_that_needs_it():
    script = """
import sys, distnn.inference, distnn.util
assert "pyspark" not in sys.modules
from distnn.util import *
assert set_extra_parameters_from_model_rdd.__module__.startswith("distnn.spark")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("kind", [list, np.array])
def test_kth_largest(kind):
    assert [util.kth_largest(kind([5, 1, 9, 3, 9]), 0, 4, k) for k in range(4)] == [2**63 - 1, 9, 9, 5]
    values = kind([5, 1, 9, 3, 9])
    assert util.kth_largest(values, 1, 3, 2) == 3
    assert list(values) == [5, 9, 3, 1, 9]


def test_kth_largest_agrees_with_sorting():
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = rng.integers(8, size=20)
        l, r = sorted(rng.integers(20, size=2))
        k, before = rng.integers(1, r - l + 2), values.tolist()
        assert util.kth_largest(values, l, r, k) == sorted(before[l : r + 1])[-k]
        assert [*values[:l], *sorted(values[l : r + 1]), *values[r + 1 :]] == [
            *before[:l],
            *sorted(before[l : r + 1]),
            *before[r + 1 :],
        ]


def test_sorted_input_is_not_quadratic():
    assert util.kth_largest(np.arange(1_000_000), 0, 999_999, 500_000) == 500_000


@pytest.mark.parametrize(("l", "r", "k"), [(0, 2, -1), (1, 2, 3), (0, 3, 1), (-1, 1, 1), (2, 0, 0)])
def test_a_bad_rank_or_range_is_refused(l, r, k):
    with pytest.raises(ValueError, match="range"):
        util.kth_largest([1, 2, 3], l, r, k)


def test_swap():
    values, rows = [1, 2, 3], np.arange(4).reshape(2, 2)
    util.swap(values, 0, 2)
    util.swap(rows, 0, 1)
    assert (values, rows.tolist()) == ([3, 2, 1], [[2, 3], [0, 1]])


def test_clearing_empties_only_the_given_holders():
    flat = np.ones(4, np.float32)
    first, sibling = constant(flat[:2]), constant(flat)
    util.clear_tensor([None, first])
    assert (first.forward.size, sibling.forward.tolist()) == (0, [1] * 4)


def test_clones_of_compact_parameters_are_compact():
    flat = np.arange(10, dtype=np.float32)
    params = [flat[4:].reshape(2, 3), flat[:4]]
    clones = util.clone_parameters(params)
    assert offsets(clones) == [4, 0] and clones[0].base is clones[1].base
    assert clones[0].base.tolist() == flat.tolist() and not np.shares_memory(clones[0].base, flat)
    assert [clone.shape for clone in clones] == [(2, 3), (4,)]


def test_other_clones_are_separate():
    params = [np.ones(2, np.float32), np.zeros(3, np.float32)]
    clones = util.clone_parameters(params)
    assert [clone.tolist() for clone in clones] == [[1, 1], [0, 0, 0]]
    assert all(clone.base is None and clone is not array for clone, array in zip(clones, params))
    assert (util.clone_parameters(None), util.clone_parameters([])) == (None, [])


@pytest.mark.parametrize("is_compact", [False, True])
def test_weights_leave_uncopied_and_are_shared_by_replicas(is_compact):
    model, x = network(), np.ones((1, 2, 2, 2), np.float32)
    if is_compact:
        compact(model)
    expected, arrays = model.predict(x), [parameter.forward for parameter in model.parameters()]
    model(x).activate_sgd(np.ones((1, 2)))
    weights = util.get_and_clear_weight_bias(model)
    assert list(map(id, weights)) == list(map(id, arrays))
    assert all(parameter.forward.size == 0 and parameter.grad is None for parameter in model.parameters())

    replicas = [util.deserialize(cloudpickle.dumps(model)) for _ in range(2)]
    for replica in replicas:
        util.put_weight_bias(weights, replica)
        util.init_grad_weight_bias(weights, replica)
    weights[-1] += 1
    for replica in replicas:
        np.testing.assert_allclose(replica.predict(x), expected + 1, atol=1e-6)

    replicas[0](x).activate_sgd(np.ones((1, 2)))
    used, unused = ([parameter.grad for parameter in replica.parameters()] for replica in replicas)
    assert used[-1].tolist() == [1, 1] and not any(gradient.any() for gradient in unused)
    assert offsets(used) == [0, 24, 27, 33] and [g.shape for g in used] == [w.shape for w in weights]
    util.put_weight_bias(util.clone_parameters(weights), replicas[0])
    assert replicas[0].parameters()[-1].grad is used[-1]


def test_a_model_without_parameters_has_no_weights():
    assert util.get_and_clear_weight_bias(nn.ReLU()) == []


def test_weights_that_do_not_fit_change_nothing():
    model = network()
    first, weights = model.parameters()[0].forward, util.get_and_clear_weight_bias(network())
    with pytest.raises(ValueError, match="4 parameters, but 3"):
        util.put_weight_bias(weights[:3], model)
    with pytest.raises(ValueError, match=r"'2.bias' has shape \(2,\)"):
        util.put_weight_bias([*weights[:3], weights[1]], model)
    assert model.parameters()[0].forward is first


def test_constants_travel_by_name():
    outer, inner = nn.Constant([1.0], name="a"), nn.Constant([2.0, 3.0], name="b")
    model, value = nn.Sequential(outer, nn.Sequential(nn.Sequential(inner))), inner.value
    consts = util.get_and_clear_consts(model)
    assert list(consts) == ["a", "b"] and consts["b"] is value and outer.value.size == inner.value.size == 0
    with pytest.raises(ValueError, match="'b'"):
        util.put_consts(model, {"a": consts["a"]})
    util.put_consts(model, {**consts, "surplus": value})
    assert inner.value is value and outer.value.tolist() == [1]


def test_duplicate_constant_names_are_found_before_clearing():
    layers = nn.Constant([1.0], name="a"), nn.Constant([2.0], name="a")
    with pytest.raises(ValueError, match="named 'a'"):
        util.get_and_clear_consts(nn.Sequential(*layers))
    assert [layer.value.tolist() for layer in layers] == [[1], [2]]


def test_deserialize_reads_one_object_and_closes_the_stream():
    stream = io.BytesIO(cloudpickle.dumps(lambda: 7) + pickle.dumps("more"))
    assert util.deserialize(stream)() == 7 and stream.closed
    with pytest.raises(TypeError, match="NoneType"):
        util.deserialize(None)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "corrupt"),
        (pickle.dumps([1, 2])[:-3], "corrupt"),
        (b"cdistnn.nn\nNoSuchLayer\n.", "NoSuchLayer"),
        (b"cno_such_module\nLayer\n.", "no_such_module"),
    ],
)
def test_bad_data_is_an_error_that_still_closes_the_stream(content, problem):
    stream = io.BytesIO(content)
    with pytest.raises(ValueError, match=problem):
        util.deserialize(stream)
    assert stream.closed
