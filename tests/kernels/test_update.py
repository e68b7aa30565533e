import re

import numpy as np
import pytest

from distnn.kernels import update

RULES = [rule for rule in update._SHARED if rule.__code__.co_varnames[:3] == ("w", "g", "state")]


def arguments(rule, start=0, stop=700):
    rng = np.random.default_rng(0)
    numbers = rng.uniform(0.1, 0.9, rule.__code__.co_argcount - 1).astype(np.float32)
    return *rng.standard_normal((2, 700), np.float32), rng.random((3, 700), np.float32), start, stop, numbers


@pytest.mark.parametrize(("start", "stop"), [(0, 700), (3, 259), (3, 260), (690, 693), (5, 5)])
def test_loops_match_numpy_on_any_range(start, stop):
    for rule, which in ((update.adam, 0), (update.lamb_moments, 1)):
        fused, reference = arguments(rule, start, stop), arguments(rule, start, stop)
        result = update.fused_loops(rule)[which](*fused)
        assert (result or 0) == pytest.approx(update.reference_loops(rule)[which](*reference) or 0, rel=1e-12)
        for ours, expected in zip(fused, reference):
            np.testing.assert_array_equal(ours, expected)


def test_decay_takes_a_weight_to_zero_without_stopping_at_subnormals():
    weights, store = np.full(40, 1e-37, np.float32), update.fused_loops(update.descent)[0]
    for _ in range(30):
        store(weights, np.zeros_like(weights), np.empty((0, 40), np.float32), 0, 40, np.float32([1, np.inf, 0.1, 1]))
    assert not weights.any()


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_every_rule_compiles_to_float32_vectors(rule, monkeypatch, tmp_path):
    monkeypatch.setenv("DISTNN_CACHE_DIR", str(tmp_path))  # cached code cannot be inspected
    store, _ = update.fused_loops.__wrapped__(rule)
    store(*arguments(rule))
    code = store.inspect_llvm(store.signatures[0])
    assert re.search(r"store <(vscale x )?\d+ x float>", code)
    assert not re.search(r"f(mul|add|sub|div) (<\d+ x )?double", code)
